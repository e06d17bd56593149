"""Products, activations and normalisations that ONNX Runtime's optimisers have fused."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from explorer.importers.onnx.contrib.expansion import Expander, expands
from explorer.importers.onnx.contrib.integers import dequantized

_EPSILON = 1e-12
# The activations that may follow a product, each with its attributes in order.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(g: Expander, x: str, activation: str, given: dict[str, float]) -> str:
    if not activation and not given:
        return x
    if activation not in _ACTIVATIONS:
        raise g.refusal(f"with the activation {activation!r}")
    if activation == "Clip" and given.keys() == {"min", "max"}:
        return g.emit("Clip", x, g.scalar(given["min"], x), g.scalar(given["max"], x))
    return g.emit_all(activation, 1, x, **dict[str, Any](given))[0]


@expands("FusedConv")
def _(
    g: Expander,
    x: str,
    weight: str,
    bias: str | None = None,
    residual: str | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> str:
    names = _ACTIVATIONS.get(activation, ())
    if activation in _ACTIVATIONS and len(names) != len(activation_params):
        raise g.refusal(f"with {len(activation_params)} activation_params for {activation}")
    y = g.plus(g.emit("Conv", x, weight, bias, **geometry), residual)
    return _activated(g, y, activation, dict(zip(names, activation_params, strict=False)))


@expands("FusedGemm")
def _(
    g: Expander, a: str, b: str, c: str | None = None, *, activation: str = "", **attributes: Any
) -> str:
    own = [name for name in attributes if name.startswith("activation_")]
    given = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(g, g.emit("Gemm", a, b, c, **attributes), activation, given)


@expands("FusedMatMul")
def _(
    g: Expander,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    def operand(x: str, is_transposed: int, has_rows_first: int) -> str:
        x = g.emit("Einsum", x, equation="i...j->...ij") if has_rows_first else x
        return g.emit("SwapAxes", x, axes=[-1, -2]) if is_transposed else x

    left, right = operand(a, transA, transBatchA), operand(b, transB, transBatchB)
    return g.times(g.emit("MatMul", left, right), alpha)


@expands("Gelu")
def _(g: Expander, x: str) -> str:
    return g.emit("Gelu", x)


@expands("BiasGelu")
def _(g: Expander, x: str, bias: str) -> str:
    return g.emit("Gelu", g.plus(x, bias))


@expands("FastGelu")
def _(g: Expander, x: str, bias: str | None = None) -> str:
    return g.emit("Gelu", g.plus(x, bias), approximate="tanh")


@expands("QuickGelu")
def _(g: Expander, x: str, *, alpha: float = 1.702) -> str:
    return g.emit("Mul", x, g.emit("Sigmoid", g.times(x, alpha)))


@expands("SimplifiedLayerNormalization", domain="")
def _(g: Expander, x: str, scale: str, **attributes: Any) -> str:
    return g.emit("RMSNormalization", x, scale, **attributes)


@expands("SkipLayerNormalization")
def _(
    g: Expander,
    x: str,
    skip: str,
    gamma: str,
    beta: str | None = None,
    bias: str | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[str | None, ...]:
    total = g.plus(g.plus(x, skip), bias)
    return g.emit("LayerNormalization", total, gamma, beta, epsilon=epsilon), None, None, total


@expands("SkipSimplifiedLayerNormalization")
def _(
    g: Expander,
    x: str,
    skip: str,
    gamma: str,
    bias: str | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[str | None, ...]:
    total = g.plus(g.plus(x, skip), bias)
    return g.emit("RMSNormalization", total, gamma, epsilon=epsilon), None, None, total


def _lengths(g: Expander, ids: str, mask: str | None) -> str:
    """Count each sample's real tokens. Without a mask, ONNX Runtime gives zeros."""
    if mask:
        flags = g.cast(g.emit("Equal", mask, g.scalar(1, mask)), np.int32)
        counts = g.emit("ReduceSum", flags, g.integers(1), keepdims=0)
    else:
        counts = g.emit("ConstantOfShape", g.length(ids, 0), value=np.zeros(1, np.int32))
    g.ranks.note(counts, 1)
    return counts


@expands("EmbedLayerNormalization")
def _(
    g: Expander,
    ids: str,
    segment_ids: str | None,
    words: str,
    positions: str,
    segments: str | None,
    gamma: str,
    beta: str,
    mask: str | None = None,
    position_ids: str | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[str | None, ...]:
    if bool(segment_ids) != bool(segments):
        raise g.refusal("with just one of segment_ids and segment_embedding")
    places = position_ids or g.positions(ids, 1)
    total = g.plus(g.emit("Gather", words, ids), g.emit("Gather", positions, places))
    total = g.plus(total, segments and g.emit("Gather", segments, segment_ids))
    y = g.emit("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    return y, _lengths(g, ids, mask) if mask_index_type == 1 else None, total


@expands("QEmbedLayerNormalization")
def _(
    g: Expander,
    ids: str,
    segment_ids: str | None,
    words: str,
    positions: str,
    segments: str | None,
    gamma: str,
    beta: str,
    mask: str | None,
    word_scale: str,
    position_scale: str,
    segment_scale: str | None,
    gamma_scale: str,
    beta_scale: str,
    word_zero: str,
    position_zero: str,
    segment_zero: str | None,
    gamma_zero: str,
    beta_zero: str,
    *,
    epsilon: float = _EPSILON,
) -> tuple[str, ...]:
    def rows(table: str, indices: str, scale: str, zero: str | None) -> str:
        return dequantized(g, g.emit("Gather", table, indices), scale, zero)

    total = g.plus(
        rows(words, ids, word_scale, word_zero),
        rows(positions, g.positions(ids, 1), position_scale, position_zero),
    )
    if segment_ids and segments and segment_scale:
        total = g.plus(total, rows(segments, segment_ids, segment_scale, segment_zero))
    elif segment_ids or segments:
        raise g.refusal("with just some of segment_ids, segment_embedding and its scale")
    gamma = dequantized(g, gamma, gamma_scale, gamma_zero)
    beta = dequantized(g, beta, beta_scale, beta_zero)
    return g.emit("LayerNormalization", total, gamma, beta, epsilon=epsilon), _lengths(g, ids, mask)
