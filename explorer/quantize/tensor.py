"""A weight that has been fitted to a quantised format."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, Device, device_of
from explorer.devices.base import StatsRequest
from explorer.errors import UnsupportedError
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.quantize.scales import Scales, fake_quantize

_LARGEST = np.float32(FLOAT32.max)


class FitKey(NamedTuple):
    """All that a fitted weight depends on."""

    weight: str
    layout: QuantLayout
    method: tuple[str, ...]  # Its name, and a fingerprint of any calibration data that it used.


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A weight's codes and scales. Runs, exports and ``apply`` all read this one copy.

    A method may leave the codes implicit: ``source`` is then a float array that rounds to them
    under these scales. That takes no memory if it is the weight itself.
    """

    key: FitKey
    scales: Scales
    source: np.ndarray
    is_encoded: bool = False  # Whether `source` holds the codes, in the element's dtype.

    @property
    def nbytes(self) -> int:
        """The memory of its scales."""
        return sum(each.nbytes for each in self.scales if each is not None)

    def host_scales(self) -> Scales:
        return Scales(
            *(x if x is None else np.asarray(device_of(x).download(x)) for x in self.scales)
        )

    def codes(self) -> np.ndarray:
        """Return the elements in the weight's shape and the element's dtype, not packed."""
        if self.is_encoded:
            return self.source
        layout, x = self.key.layout, CPU.round(self.source, FLOAT32, saturate=True)
        element = layout.format.element
        if not layout.format.is_scaled:
            return fake_quantize(CPU, x, layout)
        if not element.has_nan and np.isnan(x).any():
            raise UnsupportedError(
                f"{self.key.weight} has NaNs, which {layout.format} cannot hold. Keep it in a "
                "float dtype."
            )
        if not x.size:
            return x.astype(element.dtype)
        scales = self.host_scales().per_block(CPU, layout, x.shape)
        blocks = x.reshape(layout.folded(x.shape))
        codes = CPU.quantize(blocks, scales, layout.block(x.shape), element, rescale=False)
        return codes.reshape(x.shape).astype(element.dtype)

    def dequantized(
        self,
        device: Device = CPU,
        fmt: FloatFormat = FLOAT32,
        probe: StatsRequest | None = None,
        resident: Array | None = None,
    ) -> Array:
        """Return the values that it stands for. ``resident`` is ``source``, if on the device."""
        layout, shape = self.key.layout, self.source.shape
        if not self.is_encoded:
            x = device.upload(self.source) if resident is None else resident
            scales = self.scales if device.owns(self.scales.first) else self.host_scales()
            return fake_quantize(device, x, layout, probe, fmt, scales)
        values = self.source.astype(np.float32)
        if layout.format.is_scaled and values.size:
            scales = self.scales.per_block(CPU, layout, shape).astype(np.float32)
            if scales.shape[1] > 1:
                scales = scales.repeat(layout.block(shape), axis=1)[:, : layout.folded(shape)[1]]
            with np.errstate(over="ignore", invalid="ignore"):
                values = (values.reshape(layout.folded(shape)) * scales).reshape(shape)
            values.clip(-_LARGEST, _LARGEST, out=values)
        return device.from_float32(device.upload(values), fmt)
