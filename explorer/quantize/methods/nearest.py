"""Rounding to nearest, under the scales of the format's own rule."""

import numpy as np

from explorer.devices import Array, device_of
from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout
from explorer.quantize import gguf_fitting
from explorer.quantize.scales import fake_quantize, scales_of
from explorer.quantize.tensor import QuantizedTensor


def nearest(
    name: str, weight: np.ndarray, layout: QuantLayout, resident: Array | None = None
) -> QuantizedTensor:
    """Fit a weight. ``resident`` is the same weight on a device, which then does the work."""
    source = weight if resident is None else resident
    if layout.format.super_block:
        return gguf_fitting.nearest(name, source, layout)
    device = device_of(source)
    scales = scales_of(device, device.round(source, FLOAT32, saturate=True), layout)
    return QuantizedTensor(name, layout, scales.on_host(), weight)


def nearest_values(name: str, weight: Array, layout: QuantLayout) -> Array:
    """Return what ``nearest`` makes of a float32 weight, on its device."""
    if layout.format.super_block:
        return gguf_fitting.draft(name, weight, layout).values()
    device = device_of(weight)
    return fake_quantize(device, weight, layout, scales=scales_of(device, weight, layout))
