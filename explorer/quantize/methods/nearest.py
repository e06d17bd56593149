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
    """Fit a weight. ``resident`` is the same weight on the device that is to read the result."""
    if layout.format.super_block:
        return gguf_fitting.fitted(name, weight, layout)
    resident = weight if resident is None else resident
    device = device_of(resident)
    source = weight if layout.format.scale.is_searched else resident  # The search is on the host.
    worker = device_of(source)
    scales = scales_of(worker, worker.round(source, FLOAT32, saturate=True), layout)
    placed = Scales(*(each if each is None else device.upload(each) for each in scales))
    return QuantizedTensor(name, layout, placed, weight)
