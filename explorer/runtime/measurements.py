"""The statistics of one batch, gathered on the device and copied to the host once."""

from collections.abc import Container, Mapping

from explorer.devices import Array, Device
from explorer.devices.base import StatsRequest
from explorer.devices.statistics import COLUMNS, Statistics
from explorer.graph.graph import Storage

# A computed tensor by name; a conversion on the way into a node, by the positions of the node and
# the input, and with NARROWED that input's passage through a narrow format; or the rounding of a
# stored tensor to a format. In a branch or a loop, a node's position with COMPARED says that it
# ran where the reference did too.
Tag = str | tuple[int, int] | tuple[int, int, str] | tuple[str, Storage]
NARROWED = "narrowed"
COMPARED = -1
_NOTHING = Statistics()


class Measurements:
    def __init__(
        self, device: Device, capacity: int, known: Container[Tag], masks: Mapping[str, Array]
    ) -> None:
        """``masks`` has flags for the first two axes of some tensors, false on padding."""
        self._device = device
        self._table = device.statistics_table(capacity)
        self._rows: list[Tag] = []  # A node in a loop takes new rows in each iteration.
        self._totals: dict[Tag, Statistics] = {}
        self._known = known
        self._masks = masks

    def lacks(self, tag: Tag) -> bool:
        return tag not in self._totals and tag not in self._known

    def mark(self, tag: Tag) -> None:
        self._totals.setdefault(tag, _NOTHING)

    def probe(
        self, tag: Tag, *, like: Array = None, reference: Array = None, floor: float | None = None
    ) -> StatsRequest:
        if len(self._rows) == len(self._table):
            self.collect()
        self.mark(tag)
        row = self._table[len(self._rows)]
        self._rows.append(tag)
        if reference is None:
            return StatsRequest(row, floor=floor)
        if like.shape != reference.shape:
            row[COLUMNS["broken"]] = 1
            return StatsRequest(row, floor=floor)
        keep = self._masks.get(tag) if isinstance(tag, str) else None
        fits = keep is not None and keep.shape == like.shape[:2]
        return StatsRequest(row, reference, floor, keep if fits else None)

    def count_changes(self, tag: Tag, y: Array, reference: Array) -> None:
        """Measure integers or booleans, which either equal the reference or do not."""
        probe = self.probe(tag, like=y, reference=reference)
        if probe.reference is not None:
            probe.row[COLUMNS["squared_error"]] = (y != reference).sum()
            probe.row[COLUMNS["squared_reference"]] = y.size
            probe.row[COLUMNS["scale"]] = 1

    def collect(self) -> dict[Tag, Statistics]:
        self._device.flush()
        rows = self._device.download(self._table).tolist() if self._rows else []
        for tag, row in zip(self._rows, rows, strict=False):
            before, found = self._totals[tag], Statistics.from_row(row)
            self._totals[tag] = found if before is _NOTHING else before + found
        if self._rows:
            self._rows, self._table = [], self._device.statistics_table(len(self._table))
        return self._totals
