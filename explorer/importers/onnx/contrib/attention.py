"""ONNX Runtime's fused attention, as its products and its Softmax."""

from collections.abc import Sequence

import numpy as np

from explorer.formats.floats import FLOAT32, format_of
from explorer.importers.onnx.contrib.expansion import Expander, expands
from explorer.importers.onnx.contrib.integers import scaled_product

_HIDDEN = -10000.0
_HEADS_FIRST = [0, 2, 1, 3]


def _heads(g: Expander, x: str, count: int) -> str:
    """Turn ``(batch, sequence, features)`` into ``(batch, heads, sequence, size)``."""
    return g.emit("Transpose", g.regrouped(x, 1, count, -1), perm=_HEADS_FIRST)


def _shown(g: Expander, mask: str, keys: str) -> str:
    """Return flags for the keys that a mask shows, to broadcast against the scores."""
    rank = g.ranks.of(mask)
    if rank == 1:  # Where each sample ends, and then perhaps where each starts.
        rows = g.emit("Concat", g.integers(-1), g.length(keys, 0), g.integers(1, 1, 1), axis=0)
        bounds = g.emit("Reshape", g.cast(mask, np.int64), rows)
        ends = g.emit("Gather", bounds, g.constant(np.array(0, np.int64)))
        starts = g.emit("Sub", g.emit("ReduceSum", bounds, g.integers(0), keepdims=0), ends)
        places = g.positions(keys, 2)
        return g.emit("And", g.emit("Less", places, ends), g.emit("GreaterOrEqual", places, starts))
    if rank not in (2, 3):
        raise g.refusal(f"with a mask of {'an unknown number of' if rank is None else rank} axes")
    flags = g.emit("Greater", mask, g.scalar(0, mask))
    return g.emit("Unsqueeze", flags, g.integers(1, 2) if rank == 2 else g.integers(1))


def _attended(
    g: Expander,
    operands: Sequence[str],
    mask: str | None,
    bias: str | None,
    scale: float,
    hidden: float,
    is_causal: int,
) -> str:
    """Attend with queries, keys and values in heads. A ``scale`` of 0 stands for the usual one."""
    q, k, v = operands
    if scale:
        q = g.times(q, scale)
    else:
        q = g.emit("Div", q, g.emit("Sqrt", g.cast(g.length(q, 3), g.dtype(q))))
    scores = g.plus(g.emit("MatMul", q, g.emit("Transpose", k, perm=[0, 1, 3, 2])), bias)
    lowest = -(format_of(g.dtype(q)) or FLOAT32).max
    if mask:
        penalty = g.scalar(max(hidden, lowest), q)
        scores = g.plus(scores, g.emit("Where", _shown(g, mask, k), g.scalar(0, q), penalty))
    if is_causal:
        rows = g.plus(g.positions(q, 2), g.emit("Sub", g.length(k, 2), g.length(q, 2)))
        earlier = g.emit("LessOrEqual", g.positions(k, 2), g.reshaped(rows, -1, 1))
        scores = g.emit("Where", earlier, scores, g.scalar(lowest, q))
    y = g.emit("MatMul", g.emit("Softmax", scores, axis=-1), v)
    return g.reshaped(g.emit("Transpose", y, perm=_HEADS_FIRST), 0, 0, -1)


def _split(g: Expander, packed: str, heads: int, sizes: Sequence[int] = ()) -> list[str]:
    parts = g.emit_all("Split", 3, packed, g.integers(*sizes) if sizes else None, axis=-1)
    return [_heads(g, part, heads) for part in parts]


@expands("Attention")
def _(
    g: Expander,
    x: str,
    weights: str,
    bias: str | None = None,
    mask: str | None = None,
    past: str | None = None,
    attention_bias: str | None = None,
    past_sequence_length: str | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> str:
    g.refuse_any(
        past=past,
        past_sequence_length=past_sequence_length,
        past_present_share_buffer=past_present_share_buffer,
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
    )
    operands = _split(g, g.emit("Gemm", x, weights, bias), num_heads, qkv_hidden_sizes)
    return _attended(g, operands, mask, attention_bias, scale, mask_filter_value, unidirectional)


@expands("QAttention")
def _(
    g: Expander,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: str | None = None,
    x_zero: str | None = None,
    weight_zero: str | None = None,
    past: str | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> str:
    g.refuse_any(
        past=past, past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary
    )
    packed = scaled_product(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    operands = _split(g, packed, num_heads)
    return _attended(g, operands, mask, None, scale, mask_filter_value, unidirectional)


@expands("MultiHeadAttention")
def _(
    g: Expander,
    query: str,
    key: str,
    value: str,
    bias: str | None = None,
    mask: str | None = None,
    attention_bias: str | None = None,
    past_key: str | None = None,
    past_value: str | None = None,
    past_sequence_length: str | None = None,
    cache_indirection: str | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _HIDDEN,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[str, ...]:
    g.refuse_any(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if (rank := g.ranks.of(key)) not in (3, None):
        raise g.refusal(f"with keys of {rank} axes")
    if bool(past_key) != bool(past_value):
        raise g.refusal("with just one of past_key and past_value")
    given = [query, key, value]
    if bias:
        sizes = g.emit("Concat", *(g.length(x, -1) for x in given), axis=0)
        given = list(map(g.plus, given, g.emit_all("Split", 3, bias, sizes)))
    q, k, v = (_heads(g, x, num_heads) for x in given)
    if past_key:
        k, v = g.emit("Concat", past_key, k, axis=2), g.emit("Concat", past_value, v, axis=2)
    y = _attended(g, (q, k, v), mask, attention_bias, scale, mask_filter_value, unidirectional)
    return y, k, v
