"""Scaled rounding on the GPU: one kernel, and one before it where the scales follow the values."""

import math

import cupy
import numpy as np

from explorer.devices.base import Array, StatsRequest
from explorer.devices.cuda.launch import (
    KINDS,
    NULL,
    WARP,
    address,
    contiguous,
    kernel_in,
    launch,
    record,
)
from explorer.formats.elements import Element
from explorer.formats.floats import FloatFormat
from explorer.formats.layout import QuantLayout

_VALUES_PER_THREAD = 16
_SHORTEST_FOR_A_WARP = 128
_RULES = ("fixed", "given", "float32", "e8m0", "e8m0 up", "e4m3")  # As `Rule` in quantize.cu.


def block_absmax(x: Array, block: int, tensor_absmax: Array | None = None) -> Array:
    """Return each block's largest finite magnitude. ``tensor_absmax``, a zero, gets the largest."""
    outer, length, inner = x.shape
    absmax = cupy.empty((outer, -(-length // block), inner), np.float64)
    team = WARP if inner == 1 and min(block, length) >= _SHORTEST_FOR_A_WARP else 1
    launch(
        kernel_in("quantize.cu", "block_absmax"),
        absmax.size * team,
        x,
        np.int64(KINDS[x.dtype]),
        absmax,
        np.uintp(address(tensor_absmax)),
        *map(np.int64, (absmax.size, length, inner, block, team)),
    )
    return absmax


def has_rule(layout: QuantLayout, shape: tuple[int, ...]) -> bool:
    """Whether the kernel can find a tensor's scales itself."""
    if layout.is_whole or layout.format.scale.name not in _RULES:
        return False
    return layout.format.has_blocks or layout.summed(shape) == list(range(*layout.span(shape)))


def fake_quantize(
    x: Array,
    layout: QuantLayout,
    fixed: tuple[float, float] | None,
    fmt: FloatFormat,
    probe: StatsRequest | None,
) -> Array:
    """Round ``x`` under a ``fixed`` scale and zero point, or else under each block's own scale."""
    blocks, block = contiguous(x).reshape(layout.folded(x.shape)), layout.block(x.shape)
    if fixed is None:
        rule = layout.format.scale.name
        tensor_absmax = cupy.zeros((), np.float64) if layout.format.scale.has_tensor_scale else None
        absmax = block_absmax(blocks, block, tensor_absmax)
        scaling = scaling_by(rule, of_blocks=absmax, tensor_absmax=tensor_absmax)
    else:
        scaling = scaling_by("fixed", fixed)
    y = quantize(blocks, scaling, block, layout.format.element, True, fmt, probe)
    return y.reshape(x.shape)


def scaling_by(
    rule: str,
    fixed: tuple[float, float] = (0, 0),
    of_blocks: Array | None = None,
    zeros: Array | None = None,
    tensor_absmax: Array | None = None,
) -> np.ndarray:
    """Return the kernel's ``Scaling``. The caller must keep the arrays alive until the launch."""
    arrays = map(address, (of_blocks, zeros, tensor_absmax))
    return record("qddPPP", _RULES.index(rule), *fixed, *arrays)


def quantize(
    x: Array,
    scaling: np.ndarray,
    block: int,
    element: Element,
    rescale: bool,
    fmt: FloatFormat,
    probe: StatsRequest | None,
) -> Array:
    y = cupy.empty(x.shape, fmt.dtype)
    launch(
        kernel_in("quantize.cu", "quantize"),
        math.ceil(x.size / _VALUES_PER_THREAD),
        x,
        np.int64(KINDS[x.dtype]),
        y,
        np.int64(KINDS[y.dtype]),
        *map(np.int64, (x.size, *x.shape[1:], block)),
        scaling,
        grid_of(element),
        grid_of(fmt),
        np.float64(element.lowest),
        np.int32(not element.is_integer),
        np.int32(rescale),
        probe.row if probe else NULL,
    )
    return y


def grid_of(values: Element | FloatFormat) -> np.ndarray:
    return record("qdd", values.mantissa_bits, values.smallest_normal, values.max)
