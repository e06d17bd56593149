"""Rounding to nearest, under scales that fit the largest magnitudes."""

from collections.abc import Mapping

import numpy as np

from explorer.devices import Array, device_of
from explorer.formats.floats import FLOAT32
from explorer.quantize.scales import absmax_scales
from explorer.quantize.tensor import FitKey, QuantizedTensor


class Nearest:
    name = "nearest"
    statistics: tuple[str, ...] = ()

    def fit(
        self, key: FitKey, weight: np.ndarray, resident: Array, statistics: Mapping[str, Array]
    ) -> QuantizedTensor:
        device = device_of(resident)
        x = device.round(resident, FLOAT32, saturate=True)
        return QuantizedTensor(key, absmax_scales(device, x, key.layout), weight)
