"""A fitted weight that stays packed on its device, and is unpacked for each use."""

from dataclasses import dataclass

from explorer.devices import Array, Device
from explorer.devices.base import Packed
from explorer.errors import UnsupportedError
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import Shape
from explorer.quantize.tensor import QuantizedTensor


@dataclass(frozen=True, eq=False)
class PackedWeight:
    device: Device
    codes: Packed
    shape: Shape
    factors: Array | None  # Of its balance.

    @classmethod
    def of(cls, weight: QuantizedTensor, device: Device) -> "PackedWeight | None":
        """Return None if the device packs nothing, or if the weight has no codes."""
        layout, shape = weight.layout, weight.weight_shape
        if not (device.packer and layout.format.is_scaled and weight.source.size):
            return None
        try:
            packed = device.packer(weight.blocks())
        except UnsupportedError:  # It has a NaN, which a run must show.
            return None
        return cls(
            device, packed, shape, layout.balance and device.upload(layout.balance.shaped(shape))
        )

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + (0 if self.factors is None else int(self.factors.nbytes))

    def values(self, fmt: FloatFormat) -> Array:
        if self.factors is None and fmt.arithmetic == FLOAT32.dtype:
            return self.codes.unpacked(fmt).reshape(self.shape)
        y = self.codes.unpacked(FLOAT32).reshape(self.shape)
        if self.factors is not None:
            y = (y / self.factors).clip(-FLOAT32.max, FLOAT32.max)
        return self.device.from_float32(y, fmt)
