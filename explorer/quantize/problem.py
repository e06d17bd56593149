"""One weight to be fitted, and the error that a candidate makes on rows held out of the fitting."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from explorer.devices import Array, Device, device_of, moved
from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout
from explorer.formats.quantized import QuantFormat
from explorer.graph.weight_uses import Use
from explorer.quantize.rows import as_matrices
from explorer.quantize.scales import fake_quantize
from explorer.quantize.statistics import WeightStatistics
from explorer.quantize.tensor import Draft


@dataclass(frozen=True, eq=False)
class Scaling:
    """How a product's activation is fitted to its format."""

    factors: np.ndarray | None = None  # Of a Balance, for each channel.
    reach: float = 1  # A fixed range, as a multiple of the one that was seen.


UNSCALED = Scaling()


@dataclass(frozen=True, eq=False)
class Candidate:
    methods: tuple[str, ...] = ()
    scaling: Scaling = UNSCALED
    weight: Draft | None = None  # None if it is rounded to nearest.
    difference: Array | None = field(default=None, repr=False)  # As matrices: fitted less own.
    shift: np.ndarray | None = None  # What the bias adds to each (group, output).


class Problem:
    """A weight with its statistics. Its matrices are on the device, and its vectors on the host."""

    def __init__(
        self, use: Use, weight: np.ndarray, statistics: WeightStatistics, device: Device
    ) -> None:
        self.use, self._stored, self.device = use, weight, device
        self.inputs = statistics.inputs.finished(device)
        self.outputs = statistics.outputs.finished(device) if statistics.outputs else None
        if self.outputs and not self.outputs.is_usable:
            self.outputs = None
        self._tails, self.extremes = statistics.tails, statistics.tails.extremes
        self._held = [moved(each, device) for each in statistics.held_out.arrays]
        self._counts = statistics.held_out.counts
        self.has_bias = use.bias is not None and use.bias.rank in (None, statistics.output_rank)

    @property
    def weight(self) -> Array:
        # The CPU widens a 16-bit weight each time, rather than hold the copy.
        stored = self._stored if self.device.owns(self._stored) else self._uploaded
        return self.device.round(stored, FLOAT32, saturate=True)

    @functools.cached_property
    def _uploaded(self) -> Array:
        return self.device.upload(self._stored)

    @functools.cached_property
    def is_usable(self) -> bool:
        """Whether data reached it on both sides of the split, and all is finite."""
        if not (self._held and self._held[0].size and self.inputs.is_usable):
            return False
        arrays = self.weight, *self._held, *self.extremes
        return all(device_of(each).xp.isfinite(each).all() for each in arrays)

    def column_sums(self, shares: np.ndarray, matrices: Array) -> np.ndarray:
        """Sum (groups, outputs, inputs) over the outputs, each by its share."""
        device = self.device
        return device.download(device.matmul(device.upload(shares[:, None]), matrices))[:, 0]

    @functools.cached_property
    def output_shares(self) -> np.ndarray:
        """How much each (group, output) matters. Those of a group sum to 1."""
        groups, outputs, _ = as_matrices(self.use, self._stored).shape
        sizes = self.outputs.diagonal if self.outputs else np.ones((groups, outputs), np.float32)
        sizes = sizes + np.float32(1e-3) * sizes.mean()
        return np.asarray(sizes / sizes.sum(1, keepdims=True))

    @functools.cached_property
    def channel_costs(self) -> np.ndarray:
        """What a mean squared error in each channel of the activation costs."""
        shares = self.output_shares * self.inputs.weight[:, None]
        squares = self.device.xp.square(as_matrices(self.use, self.weight), dtype=np.float64)
        columns = self.column_sums(shares, squares)
        return np.asarray(columns.reshape(self.extremes[0].size, -1).sum(1))

    def clipping(self, fmt: QuantFormat | None, scaling: Scaling) -> float:
        """Estimate what the rare values beyond a fixed range add to the model's squared error."""
        if not (fmt and fmt.is_static):
            return 0
        layout, costs = self.input_layout(fmt, scaling), self.channel_costs
        factors = np.ones_like(costs) if scaling.factors is None else scaling.factors
        high = layout.range or 0
        low = layout.low if fmt.has_zero_point else -high
        return float(costs @ self._tails.clipping(low * factors, high * factors))

    def per_input(self, factors: np.ndarray) -> np.ndarray:
        """Spread a value for each channel over (groups, 1, inputs), as a kernel's taps need."""
        groups, inputs = self.inputs.diagonal.shape
        return factors.reshape(groups, 1, -1).repeat(groups * inputs // factors.size, 2)

    def input_layout(self, fmt: QuantFormat, scaling: Scaling) -> QuantLayout:
        """Return the layout of the activation once it is divided by the factors, as rows."""
        if not fmt.is_static:
            return QuantLayout(fmt, (-1,))
        factors = 1 if scaling.factors is None else scaling.factors
        low, high = (scaling.reach * each / factors for each in self.extremes)
        return QuantLayout.of_range(fmt, float(low.min()), float(high.max()))

    def error(self, candidate: Candidate, inputs: QuantFormat | None) -> float:
        """Estimate what a candidate adds to the model's squared error."""
        total = float(self.row_errors(candidate, inputs).sum())
        return total if math.isfinite(total) else math.inf

    def row_errors(self, candidate: Candidate, inputs: QuantFormat | None) -> np.ndarray:
        """Return each held-out row's part of that estimate."""
        device, rows = self.device, self._held[0]
        rounded, shift = rows, candidate.shift
        errors: Array = 0.0 if shift is None else device.upload(shift)[:, None]
        if inputs:
            given = candidate.scaling.factors
            factors = np.float32(1) if given is None else device.upload(self.per_input(given))
            layout = self.input_layout(inputs, candidate.scaling)
            rounded = fake_quantize(device, rows / factors, layout) * factors
            errors = errors + _product(rounded - rows, as_matrices(self.use, self.weight))
        if candidate.difference is not None:
            errors = errors + _product(rounded, candidate.difference)
        each = device.matmul(errors * errors, device.upload(self.output_shares[..., None]))[..., 0]
        if (directions := self._directions) is not None:
            # Errors can also cancel between outputs. Held-out gradients show that without bias,
            # but they are few, so they get half of the say.
            each = (each + device.xp.square(_product(errors, directions)).sum(2)) / 2
        weights, scale = self._row_weights
        found = device.download((each * weights).sum(0, dtype=np.float64)) * scale
        clipping, total = self.clipping(inputs, candidate.scaling), found.sum()
        return np.asarray(found + clipping * (found / total if total else 1 / len(found)))

    @functools.cached_property
    def _row_weights(self) -> tuple[Array, float]:
        """What each held-out row stands for, and the factor from them to the fitted rows."""
        weights = self._held[1] * self.device.upload(self._counts)
        return weights, self.inputs.weight.sum() / float(weights.sum(dtype=np.float64))

    @functools.cached_property
    def _directions(self) -> Array | None:
        if self.outputs is None:
            return None
        xp, totals = self.device.xp, self._row_weights[0].sum(1, keepdims=True)
        shares = self.device.upload(self._counts) / xp.maximum(totals, FLOAT32.smallest_normal)
        return self._held[2] * xp.sqrt(shares)[..., None]


def _product(rows: Array, matrices: Array) -> Array:
    return device_of(rows).matmul(rows, matrices.swapaxes(1, 2))
