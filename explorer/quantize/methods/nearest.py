"""Rounding to nearest, under the scales of the format's own rule."""

import numpy as np

from explorer.devices import Array, device_of
from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout
from explorer.quantize import gguf_fitting
from explorer.quantize.scales import Scales, scales_of
from explorer.quantize.tensor import QuantizedTensor


def nearest(
    name: str, weight: np.ndarray, layout: QuantLayout, resident: Array | None = None
) -> QuantizedTensor:
    """Fit a weight. ``resident`` is the same weight on a device, if that is at hand."""
    if layout.format.super_block:
        return gguf_fitting.fitted(name, weight, layout)
    # A search is on the host.
    source = weight if resident is None or layout.format.scale.is_searched else resident
    device = device_of(source)
    scales = scales_of(device, device.round(source, FLOAT32, saturate=True), layout)
    found = Scales(*(x if x is None else np.asarray(device.download(x)) for x in scales))
    return QuantizedTensor(name, layout, found, weight)
