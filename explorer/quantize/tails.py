"""How far new data will reach beyond the values that calibration has seen.

A few held-out rows seldom show a clipped value, though a few such values outweigh all rounding. So
each channel's tail is taken to be exponential, and is fitted to its largest samples.
"""

import functools
import math

import numpy as np

from explorer.devices import Array, Device

_KEPT = 8  # Samples at each end of a channel.


class Tails:
    """The samples that reach farthest below and above zero, in each channel of an activation."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._peaks: Array = None  # On the device.
        self._samples = self._values = 0  # Of one channel.

    def add(self, x: Array, axis: int) -> None:
        if not x.size:
            return
        x = self._device.xp.moveaxis(x, max(axis, -x.ndim), -1)
        x, within = x if x.ndim > 1 else x[None], tuple(range(1, x.ndim - 1))
        self._samples += len(x)
        self._values += math.prod(x.shape[:-1])
        xp = self._device.xp
        peaks = xp.stack([-x.min(within), x.max(within)])
        peaks = peaks if self._peaks is None else xp.concatenate([self._peaks, peaks], 1)
        self._peaks = xp.sort(peaks, 1)[:, -_KEPT:].copy()

    @functools.cached_property
    def peaks(self) -> np.ndarray:
        """As (below or above, sample, channel), rising. It is read once all has been added."""
        if self._peaks is None:
            return np.empty((2, 0, 0), np.float32)
        return self._device.download(self._peaks)

    @property
    def extremes(self) -> list[np.ndarray]:
        """Each channel's lowest and highest value. It is empty if there was no data."""
        return [-self.peaks[0, -1], self.peaks[1, -1]] if self.peaks.size else []

    def clipping(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the mean squared error of each channel's values, from clipping to these ends."""
        peaks = np.maximum(self.peaks, 0).astype(np.float64)
        starts, above = peaks[:, 0], max(peaks.shape[1] - 1, 1)
        widths = (peaks - starts[:, None]).sum(1) / above
        # A channel that a ReLU seldom lets through may, when it does, be as large as any.
        usual = np.median(widths, 1, keepdims=True)
        widths = np.where(starts > 0, widths, np.maximum(widths, usual))
        widths *= 1.05 + 2 / self._samples  # Tails are often heavier, which few samples hide.
        gaps = np.stack([-low, high]) - starts
        inside, beyond = np.maximum(-gaps, 0), np.maximum(gaps, 0)
        chances = np.exp(-beyond / np.maximum(widths, 1e-100))
        squares = chances * (np.square(inside + widths) + np.square(widths))
        return np.asarray(squares.sum(0) * above / self._values)
