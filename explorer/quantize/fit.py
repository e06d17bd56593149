"""What refining has made of one weight, and of the products that use it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from explorer.formats.layout import QuantLayout
from explorer.formats.quantized import QuantFormat
from explorer.graph.operands import Place
from explorer.quantize.tensor import QuantizedTensor
from explorer.storage.mapping import release


@dataclass(frozen=True, eq=False)
class Fit:
    key: str  # A hash of all that it depends on. Empty if it came with an export.
    name: str  # Of the weight.
    origin: str  # A fingerprint of the weight as it was loaded.
    formats: Mapping[Place, QuantFormat | None]  # It holds only while these operands have them.
    layers: tuple[str, ...]
    methods: tuple[str, ...] = ()  # Those that helped, and were kept.
    weight: QuantizedTensor | None = None  # None if it is rounded to nearest.
    inputs: Mapping[Place, QuantLayout] = field(default_factory=dict)
    biases: Mapping[str, np.ndarray] = field(default_factory=dict)  # In the stored ones' place.

    def exported(self) -> "Fit":
        """Return what is left to say once a graph has its weight and biases as its own."""
        return replace(self, key="", weight=None, biases={})


def fingerprint_of(weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode(errors="replace"))
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        release(array)
    return digest.hexdigest()[:32]
