"""The one way from a weight and a format to its QuantizedTensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from explorer.devices import Array
from explorer.formats.layout import QuantLayout
from explorer.quantize.methods.base import Method
from explorer.quantize.methods.nearest import Nearest
from explorer.quantize.tensor import FitKey, QuantizedTensor

_METHOD: Method = Nearest()


def fit_key(name: str, layout: QuantLayout) -> FitKey:
    return FitKey(name, layout, (_METHOD.name,))


def fitted(
    name: str,
    weight: np.ndarray,
    layout: QuantLayout,
    prequantized: Mapping[Any, Any],
    resident: Array | None = None,
) -> QuantizedTensor:
    """Return the copy that a graph has ``prequantized``, or else fit one."""
    if (name, layout) in prequantized:
        return prequantized[name, layout]
    return _METHOD.fit(fit_key(name, layout), weight, weight if resident is None else resident, {})
