"""A quantised format as it applies to one tensor: which values share a scale."""

import math
from dataclasses import dataclass, replace

from explorer.formats.balance import Balance
from explorer.formats.quantized import QuantFormat

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True, repr=False)
class QuantLayout:
    """A format with the axes of one tensor. A weight is stored once for each layout."""

    format: QuantFormat
    # The axes that the product sums over; for an activation they may count from the end.
    # A channel is all of them. Blocks run along the first of them that are adjacent, flattened.
    axes: Shape = ()
    # An activation with a fixed scale is calibrated to this magnitude, or with a zero point to the
    # values from `low` up to it.
    range: float | None = None
    low: float = 0
    balance: Balance | None = None  # The tensor is rounded with its channels rescaled by it.
    fit: str = ""  # Tells a refined weight from the one that is rounded to nearest.
    # Whether the sums of neighbouring codes must fit 8 bits too: see `quantize.pairs`.
    paired: bool = False

    @classmethod
    def of_weight(cls, fmt: QuantFormat, summed: Shape) -> "QuantLayout":
        """Return the layout of a weight whose product sums over these axes."""
        return cls(fmt, summed if fmt.granularity in ("channel", "block") else ())

    @classmethod
    def of_range(cls, fmt: QuantFormat, low: float, high: float) -> "QuantLayout":
        """Return the layout of an activation with a fixed scale, for values within a range."""
        if fmt.has_zero_point:
            return cls(fmt, range=max(high, 0), low=min(low, 0))
        return cls(fmt, range=max(high, -low))

    @property
    def unrefined(self) -> "QuantLayout":
        """The layout as a file states it, without how its codes and scales were chosen."""
        is_plain = not (self.balance or self.fit or self.paired)
        return self if is_plain else replace(self, balance=None, fit="", paired=False)

    @property
    def has_channels(self) -> bool:
        return self.format.granularity == "channel" and self.range is None

    @property
    def name(self) -> str:
        return self.format.name

    @property
    def is_whole(self) -> bool:
        """Whether the tensor has one scale, or none."""
        return self.range is not None or self.format.granularity in (None, "tensor")

    def summed(self, shape: Shape) -> list[int]:
        """Return `axes` for a tensor of this shape. A vector has only its one axis to sum over."""
        axes = {max(axis + len(shape), 0) if axis < 0 else axis for axis in self.axes}
        return sorted(axis for axis in axes if axis < len(shape))

    def span(self, shape: Shape) -> tuple[int, int]:
        """Return the start and the stop of the axes along which blocks run."""
        if self.is_whole:
            return 0, len(shape)
        summed = self.summed(shape)
        return summed[0], next(
            axis for axis in range(summed[0], len(shape) + 1) if axis not in summed
        )

    def folded(self, shape: Shape) -> tuple[int, int, int]:
        """Return the tensor's shape as ``(outer, length, inner)``, with blocks along the length."""
        start, stop = self.span(shape)
        return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])

    def block(self, shape: Shape) -> int:
        """Return how many values along the length share a scale. The last block may be short."""
        length = max(self.folded(shape)[1], 1)
        return min(self.format.block or length, length)

    def scale_shape(self, shape: Shape) -> Shape:
        """Return the scales' shape: one that broadcasts for channels, or one axis of blocks."""
        if self.is_whole:
            return ()
        if self.has_channels:
            summed = self.summed(shape)
            return tuple(1 if axis in summed else size for axis, size in enumerate(shape))
        start, stop = self.span(shape)
        return (*shape[:start], -(-self.folded(shape)[1] // self.block(shape)), *shape[stop:])

    def bytes(self, shape: Shape) -> int:
        """Count packed elements, their scales and their packed zero points."""
        fmt = self.format
        if fmt.super_block:
            outer, length, inner = self.folded(shape)
            return outer * inner * -(-length // fmt.super_block) * fmt.super_block_bytes
        elements = -(-math.prod(shape) * fmt.element.bits // 8)
        scales = math.prod(self.scale_shape(shape)) if fmt.is_scaled else 0
        zeros = -(-scales * fmt.element.bits // 8) * fmt.has_zero_point
        return elements + scales * fmt.scale.dtype.itemsize + zeros + 4 * fmt.scale.has_tensor_scale

    def __repr__(self) -> str:
        fields = self.format.key, self.axes, self.range, self.low, self.balance, self.fit
        return f"QuantLayout{(*fields, self.paired)}"
