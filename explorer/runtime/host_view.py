"""Outputs that stay on their device until someone needs all of their values."""

from collections.abc import Iterator, Mapping

import numpy as np

from explorer.devices import Array, device_of


class HostView(Mapping[str, np.ndarray]):
    """Read-only NumPy arrays by name. Each is copied from ``resident`` when it is first read."""

    def __init__(self, resident: Mapping[str, Array]) -> None:
        self.resident = resident
        self._read: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._read:
            x = self.resident[name]
            self._read[name] = y = np.asarray(device_of(x).download(x), order="C").view()
            y.flags.writeable = False
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.resident)

    def __len__(self) -> int:
        return len(self.resident)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.resident[name].shape)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.resident.values())

    def copy_of(self, name: str) -> np.ndarray:
        """Return an array that shares no memory with a run's, for a user to keep."""
        y = np.array(self[name])
        y.flags.writeable = False
        return y
