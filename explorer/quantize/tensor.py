"""A weight that has been fitted to a quantised format."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, Device, device_of
from explorer.devices.base import Blocks, StatsRequest
from explorer.errors import UnsupportedError
from explorer.formats.elements import Element
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape
from explorer.quantize.scales import Scales, fake_quantize

_LARGEST = np.float32(FLOAT32.max)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A weight's codes and scales. Runs, exports and ``apply`` all read this one copy.

    A method may leave the codes implicit: ``source`` is then a float array that rounds to them
    under these scales. That takes no memory if it is the weight itself.
    """

    name: str  # Of the weight.
    layout: QuantLayout
    scales: Scales
    source: np.ndarray
    is_encoded: bool = False  # Whether `source` holds the codes, in the element's dtype.

    @property
    def nbytes(self) -> int:
        """The memory of its scales."""
        return sum(each.nbytes for each in self.scales if each is not None)

    def codes(self) -> np.ndarray:
        """Return the elements in the weight's shape and the element's dtype, not packed."""
        if self.is_encoded:
            return self.source
        layout, x = self.layout, CPU.round(self.source, FLOAT32, saturate=True)
        element = layout.format.element
        if not element.has_nan and np.isnan(x).any():
            raise UnsupportedError(
                f"{self.name} has NaNs, which {layout.format} cannot hold. Keep it in a "
                "float dtype."
            )
        if not x.size:
            return x.astype(element.dtype)
        return encode(x, layout, self.scales).astype(element.dtype, copy=False)

    @property
    def weight_shape(self) -> Shape:
        return self.source.shape

    def blocks(self) -> Blocks:
        """Return it for a device to pack. It must be scaled, and not empty."""
        layout, shape = self.layout, self.source.shape
        codes = self.codes().reshape(layout.folded(shape))
        scales, zeros = self.scales.per_block(CPU, layout, shape)
        return Blocks(codes, layout.format.element, layout.block(shape), scales, zeros)

    def dequantized(
        self,
        device: Device = CPU,
        fmt: FloatFormat = FLOAT32,
        probe: StatsRequest | None = None,
        resident: Array | None = None,
        later: bool = False,
    ) -> Array:
        """Return the values that it stands for. ``resident`` is ``source``, if on the device."""
        if not self.is_encoded:
            x = device.upload(self.source) if resident is None else resident
            return fake_quantize(device, x, self.layout, probe, fmt, self.scales, later)
        values = _decode(self.source, self.layout, self.scales)
        return device.from_float32(device.upload(values), fmt)


class Draft(NamedTuple):
    """A weight that has been fitted on a device. Only one that is chosen goes to the host."""

    values: Callable[[], Array]  # What it stands for, in float32.
    finished: Callable[[], QuantizedTensor]

    @classmethod
    def of(cls, name: str, layout: QuantLayout, scales: Scales, codes: Array) -> "Draft":
        element, device = layout.format.element, device_of(codes)
        codes = codes.astype(holder_of(element), copy=False)

        def finished() -> QuantizedTensor:
            stored = device.download(codes).astype(element.dtype, copy=False)
            return QuantizedTensor(name, layout, scales.on_host(), stored, True)

        return cls(functools.partial(_decode, codes, layout, scales), finished)


def holder_of(element: Element) -> type:
    """Return a small type for its codes that every device has."""
    if element.is_integer:
        return np.uint8 if element.is_unsigned else np.int8
    return np.float16 if element.bits <= 8 else np.float32


def encode(x: Array, layout: QuantLayout, scales: Scales) -> Array:
    """Return the nearest codes of a float32 tensor that is not empty, in float32."""
    device = device_of(x)
    if not layout.format.is_scaled:
        return fake_quantize(device, x, layout)
    steps, zeros = scales.per_block(device, layout, x.shape)
    blocks, block = x.reshape(layout.folded(x.shape)), layout.block(x.shape)
    codes = device.quantize(blocks, steps, block, layout.format.element, zeros=zeros, rescale=False)
    codes = codes.reshape(x.shape)
    if zeros is not None:
        codes += scales.per_value(device, layout, x.shape)[1]
    return codes


def _decode(codes: Array, layout: QuantLayout, scales: Scales) -> Array:
    device, values = device_of(codes), codes.astype(np.float32)
    if layout.format.is_scaled and values.size:
        steps, zeros = scales.per_value(device, layout, codes.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            if zeros is not None:
                values -= zeros
            values *= steps
        if layout.format.element.is_integer:
            values += 0  # A negative scale must not give zero a sign.
    if layout.balance:
        values /= device.upload(layout.balance.shaped(codes.shape))
    return values.clip(-_LARGEST, _LARGEST, out=values)
