"""What the runtime needs of a way to fit weights."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from explorer.devices import Array
from explorer.quantize.tensor import FitKey, QuantizedTensor


class Method(Protocol):
    name: str
    statistics: tuple[str, ...]  # What it needs to know of the activations that meet the weight.

    def fit(
        self, key: FitKey, weight: np.ndarray, resident: Array, statistics: Mapping[str, Array]
    ) -> QuantizedTensor:
        """Fit a weight to ``key.layout``. ``resident`` is the weight on the device to work on."""
