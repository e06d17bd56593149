"""Fused attention and rotary embeddings. Each is one operator, so it rounds once."""

import math
from dataclasses import dataclass
from typing import Any

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.formats.floats import FLOAT32
from explorer.ops.activations import softmax
from explorer.ops.helpers import check_range
from explorer.ops.products import matmul
from explorer.ops.registry import op


def _split_heads(x: Array, heads: int | None) -> Array:
    """Return ``(batch, heads, sequence, size)``, splitting the last of three axes into heads."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ValueError("it needs four axes, or three and the number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _heads_like(x: Array, like: Array) -> Array:
    """Undo ``_split_heads``."""
    if like.ndim == 4:
        return x
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _grouped(x: Array, groups: int) -> Array:
    """Stack the queries that share a key head along the rows, so that no key is copied."""
    return x.reshape(len(x), groups, x.shape[1] // groups * x.shape[2], x.shape[3])


@dataclass(frozen=True)
class _Attended:
    query: Array
    key: Array  # With the past before it, like the value.
    value: Array
    scale: float
    softcap: float
    scores: Array  # Scaled and capped.
    biased: Array
    weights: Array
    shown: int  # Which of the three the operator returns.


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    lengths: Array = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> _Attended:
    xp = namespace(q)
    q, k, v = _split_heads(q, q_num_heads), *(_split_heads(x, kv_num_heads) for x in (k, v))
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")
    offset: Any = 0  # How many keys come before the first query.
    if past_key is not None:
        offset = past_key.shape[2]
        k, v = xp.concatenate([past_key, k], 2), xp.concatenate([past_value, v], 2)
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    scores = matmul(_grouped(q, k.shape[1]), k.swapaxes(2, 3)).reshape(*q.shape[:3], k.shape[2])
    scores *= scale
    if softcap > 0:
        scores = xp.tanh(scores / softcap) * softcap

    places = xp.arange(k.shape[2])
    allowed: Any = True
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        allowed, offset = places < lengths, lengths - q.shape[2]
    if is_causal or max(left_window_size, right_window_size) >= 0:
        ahead = places - (xp.arange(q.shape[2])[:, None] + offset)
        if is_causal or right_window_size >= 0:
            allowed = allowed & (ahead <= (0 if is_causal else right_window_size))
        if left_window_size >= 0:
            allowed = allowed & (ahead >= -left_window_size)
    bias = _bias(mask, scores)
    if allowed is not True:
        bias = xp.where(allowed, bias, -math.inf).astype(scores.dtype, copy=False)

    hides = mask is not None or allowed is not True
    biased = scores + bias if hides else scores
    weights = _softmax(biased)
    if hides:
        # A query with nothing to attend to gives zeros. One whose scores overflowed gives NaN.
        xp.copyto(weights, 0, where=(bias == -math.inf).all(-1, keepdims=True))
    return _Attended(q, k, v, scale, softcap, scores, biased, weights, qk_matmul_output_mode)


def _softmax(scores: Array) -> Array:
    device = device_of(scores)
    if scores.dtype == FLOAT32.dtype and scores.size >= device.fuses_from:
        return device.round(Formula.of("softmax", scores), FLOAT32)
    return softmax(scores)


def _bias(mask: Array, scores: Array) -> Array:
    """Return a mask as what it adds to the scores. Keys beyond its end are hidden."""
    xp = namespace(scores)
    if mask is None:
        return xp.zeros(1, scores.dtype)
    bias = xp.full((*mask.shape[:-1], scores.shape[-1]), -math.inf, scores.dtype)
    given = xp.where(mask, 0, -math.inf) if mask.dtype == bool else device_of(mask).widen(mask)
    bias[..., : mask.shape[-1]] = given
    return bias


@op("Attention", returns=(0, 1, 2, 0), product=True, fills=(3,), indices=(6,), signature_of=_attend)
def attention(q: Array, *others: Array, narrow: Any = None, **attributes: Any) -> tuple[Array, ...]:
    """Compute attention. ``narrow`` rounds the probabilities to the layer's format for inputs."""
    found = _attend(q, *others, **attributes)
    weights = narrow(found.weights) if narrow else found.weights
    y = device_of(q).weigh(_grouped(weights, found.value.shape[1]), found.value)
    y = y.reshape(*found.query.shape[:3], y.shape[3])
    shown = (found.scores, found.scores, found.biased, found.weights)[found.shown]
    return _heads_like(y, q), found.key, found.value, shown


@attention.gradient
def _(dy: Any, y: Any, q: Array, k: Array, v: Array, *rest: Array, **attributes: Any) -> Any:
    found = _attend(q, k, v, *rest, **attributes)
    groups, weights = found.key.shape[1], found.weights
    dkey, dvalue, dshown = (*dy[1:], 0, 0, 0)[:3]
    dout = _grouped(_split_heads(dy[0], found.query.shape[1]), groups)
    dvalue = dvalue + matmul(_grouped(weights, groups).swapaxes(2, 3), dout)
    dweights = matmul(dout, found.value.swapaxes(2, 3)).reshape(weights.shape)
    dweights = dweights + dshown * (found.shown == 3)
    dbiased = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))
    dbiased = dbiased + dshown * (found.shown == 2)
    dscores = dbiased + dshown * (found.shown < 2)
    if found.softcap > 0:
        dscores = dscores * (1 - (found.scores / found.softcap) ** 2)
    dscores = _grouped(dscores * found.scale, groups)
    dq = matmul(dscores, found.key).reshape(found.query.shape)
    dkey = dkey + matmul(dscores.swapaxes(2, 3), _grouped(found.query, groups))
    past = found.key.shape[2] - k.shape[-2]
    return (
        _heads_like(dq, q),
        _heads_like(dkey[:, :, past:], k),
        _heads_like(dvalue[:, :, past:], v),
        dbiased[..., : rest[0].shape[-1]] if rest and rest[0] is not None else None,
        dkey[:, :, :past],
        dvalue[:, :, :past],
    )


def _pairs(size: int, interleaved: int) -> tuple[tuple[Any, slice], tuple[Any, slice]]:
    """The subscripts of the real and the imaginary parts, among the first ``size`` features."""
    if interleaved:
        return (..., slice(0, size, 2)), (..., slice(1, size, 2))
    return (..., slice(0, size // 2)), (..., slice(size // 2, size))


@op("RotaryEmbedding", indices=(3,))
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = _split_heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[-1] != size:
        raise ValueError(f"rotating {size} features takes {size // 2} angles, not {cos.shape[-1]}")
    cos, sin = ((table if positions is None else table[positions])[:, None] for table in (cos, sin))
    real, imaginary = _pairs(size, interleaved)
    y = heads.copy()
    y[real] = cos * heads[real] - sin * heads[imaginary]
    y[imaginary] = sin * heads[real] + cos * heads[imaginary]
    return _heads_like(y, x)


@rotary_embedding.check
def _(x: Array, cos: Array, sin: Array, positions: Array = None, **_attributes: Any) -> None:
    if positions is not None:
        check_range(positions, len(cos))


@rotary_embedding.gradient
def _(
    dy: Array, y: Array, x: Array, cos: Array, sin: Array, positions: Array = None, **given: Any
) -> tuple[Array, ...]:
    xp = namespace(x)
    heads, dheads = (_split_heads(each, given.get("num_heads")) for each in (x, dy))
    real, imaginary = _pairs(2 * cos.shape[-1], given.get("interleaved", 0))
    tables = [
        (dheads[real] * heads[real] + dheads[imaginary] * heads[imaginary]).sum(1),
        (dheads[imaginary] * heads[real] - dheads[real] * heads[imaginary]).sum(1),
    ]
    if positions is not None:
        for index, rows in enumerate(tables):
            tables[index] = xp.zeros_like(cos)
            xp.add.at(tables[index], xp.broadcast_to(positions, rows.shape[:2]), rows)
    return rotary_embedding(dy, cos, -sin, positions, **given), *tables
