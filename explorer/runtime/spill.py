"""Keeping tensors in a temporary file, so that they take no memory until they are needed."""

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Hashable
from typing import IO, Any

import numpy as np

from explorer.devices import Array, Device


class Spill:
    """It takes at most half of the free disk. What does not fit is simply not kept.

    With ``on_device``, a GPU keeps them itself until a quarter of its free memory is gone.
    """

    def __init__(self, device: Device, *, on_device: bool = False) -> None:
        self._device, self._places = device, dict[Hashable, int]()
        self._file: IO[bytes] | None = None
        self._end = self._room = 0
        self._resident: dict[Hashable, object] = {}
        self._least_free = device.free_bytes() * 3 / 4 if on_device else None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places or key in self._resident

    def put(self, key: Hashable, value: object) -> None:
        if self._least_free is not None and self._device.free_bytes() > self._least_free:
            self._resident[key] = value
            return
        with contextlib.suppress(OSError):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                self._room = shutil.disk_usage(tempfile.gettempdir()).free // 2
            if self._end < self._room:
                self._file.seek(self._end)
                _Pickler(self._file, self._device).dump(value)
                self._file.flush()
                self._places[key], self._end = self._end, self._file.tell()

    def pop(self, key: Hashable) -> Any:
        """Return what was kept, or None."""
        if key in self._resident:
            return self._resident.pop(key)
        if self._file is None or key not in self._places:
            return None
        self._file.seek(self._places.pop(key))
        return pickle.load(self._file)

    def close(self) -> None:
        self._resident.clear()
        with contextlib.suppress(OSError):
            if self._file:
                self._file.close()


class _Pickler(pickle.Pickler):
    """Keeps the order of an array's axes in memory, on which the last bits of a sum depend."""

    def __init__(self, file: IO[bytes], device: Device) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._device = device

    def reducer_override(self, x: Any) -> Any:
        if not self._device.owns(x) or x.flags.c_contiguous:
            return NotImplemented
        order = np.argsort([-abs(step) for step in x.strides], kind="stable").tolist()
        return _transposed, (x.transpose(order).copy(), np.argsort(order).tolist())


def _transposed(x: Array, order: list[int]) -> Array:
    return x.transpose(order)
