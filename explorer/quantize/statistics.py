"""What fitting needs to know of a weight's data, in memory that does not grow with the data.

If a weight moves by E, the model's squared error grows by the sum of (g·Ex)² over the rows x that
meet it, where g is the gradient at that row's output. That is taken to be trace(Eᵀ G E H), with H
the sum of |g|² x xᵀ and G that of g gᵀ. Plain GPTQ has G = I, and leaves out the |g|².
"""

import numpy as np

from explorer.devices import CPU, Array, Device, moved, namespace
from explorer.quantize.tails import Tails

WIDEST = 2**14  # Channels. Of more, only the Hessian's diagonal is kept.
WIDEST_OUTPUT = 2**13  # Of more, all count alike.
_FEW_OUTPUTS = (
    2**10
)  # Beyond this and the inputs' count, their Hessian costs much and gains little.
KEPT_ROWS = 384


class Moments:
    """Weighted sums of rows and of their outer products, for each group."""

    def __init__(self, device: Device, groups: int, width: int, is_full: bool) -> None:
        self._device, xp = device, device.xp
        self._squares = xp.zeros((groups, width, width)[: 2 + is_full], np.float32)
        self._sums = xp.zeros((groups, width), np.float64)
        self._totals = xp.zeros((3, groups), np.float64)  # Of weights, energies and their squares.

    def add(self, rows: Array, weights: Array | None = None) -> None:
        device, xp = self._device, self._device.xp
        if weights is None:
            self._totals[0] += rows.shape[1]
        else:
            self._totals[0] += weights.sum(1, dtype=np.float64)
            self._sums += device.matmul(weights[:, None], rows)[:, 0]
            rows = rows * xp.sqrt(weights)[..., None]
        energies = squared_norms(rows).astype(np.float64)
        self._totals[1] += energies.sum(1)
        self._totals[2] += (energies * energies).sum(1)
        if self._squares.ndim == 2:
            self._squares += xp.einsum("grc,grc->gc", rows, rows)
        elif len(rows) == 1:
            device.gram(rows[0], self._squares[0])
        else:
            self._squares += device.matmul(rows.swapaxes(1, 2), rows)

    def finished(self, device: Device) -> "Hessian":
        sums, (weight, energy, squared) = map(self._device.download, (self._sums, self._totals))
        with np.errstate(all="ignore"):
            mean, rows = np.nan_to_num(sums / weight[:, None]), np.nan_to_num(energy**2 / squared)
        return Hessian(moved(self._squares, device), mean.astype(np.float32), weight, rows)


class Hessian:
    """Finished Moments. The matrices are on a device, and the vectors on the host."""

    def __init__(
        self, squares: Array, mean: np.ndarray, weight: np.ndarray, rows: np.ndarray
    ) -> None:
        self.upper = squares if squares.ndim == 3 else None  # Its lower triangles may be missing.
        diagonal = squares if squares.ndim == 2 else squares.diagonal(0, 1, 2).copy()
        self.diagonal: np.ndarray = moved(diagonal, CPU)
        self.mean, self.weight = mean, weight
        self.rows = rows  # How many equally large rows would tell as much: Kish's effective size.

    def whole(self, group: int) -> Array:
        assert self.upper is not None
        upper, xp = self.upper[group], namespace(self.upper)
        return xp.where(xp.tri(len(upper), dtype=bool), upper.T, upper)

    @property
    def is_usable(self) -> bool:
        return bool(np.isfinite(self.diagonal).all() and self.diagonal.any())


class RowSample:
    """A few rows that stand for all, by priority sampling: large ones are likelier to be kept."""

    def __init__(self, seed: int) -> None:
        self._rng, self._threshold = np.random.default_rng(seed), 0.0
        self._sizes, self._priorities = np.empty(0), np.empty(0)
        self.arrays: list[Array] = []  # On the device, each of (groups, rows, ...).

    def add(self, device: Device, sizes: Array, arrays: list[Array]) -> None:
        sizes = np.nan_to_num(device.download(sizes).astype(np.float64), nan=0, posinf=0)
        old = len(self._sizes)
        priorities = np.r_[self._priorities, sizes / (1 - self._rng.random(len(sizes)))]
        order = np.argsort(-priorities, kind="stable")
        self._threshold = priorities[order[KEPT_ROWS:]].max(initial=self._threshold)
        kept = np.sort(order[:KEPT_ROWS])
        kept = kept[priorities[kept] > 0]
        chosen, remaining = map(device.upload, (kept[kept >= old] - old, kept[kept < old]))
        new = [each[:, chosen] for each in arrays]
        earlier = [each[:, remaining] for each in self.arrays]
        pairs = zip(earlier, new, strict=True)
        self.arrays = [device.xp.concatenate(pair, 1) for pair in pairs] if earlier else new
        self._sizes, self._priorities = np.r_[self._sizes, sizes][kept], priorities[kept]

    @property
    def counts(self) -> np.ndarray:
        """For how many rows each stands."""
        return np.maximum(self._threshold / self._sizes, 1).astype(np.float32)


class WeightStatistics:
    """One weight's Hessians, its channels' extremes, and some rows that are held out of both."""

    def __init__(
        self, device: Device, shape: tuple[int, int, int], *, is_whole: bool, seed: int
    ) -> None:
        groups, outputs, inputs = shape
        self._device, self._shape = device, shape
        self.inputs = Moments(device, groups, inputs, inputs <= WIDEST)
        self.outputs = None
        if is_whole and 1 < outputs <= WIDEST_OUTPUT:
            self.outputs = Moments(device, groups, outputs, _is_two_sided(outputs, inputs))
        self.held_out = RowSample(seed)  # The rows, their weights, and with `outputs` gradients.
        self.tails = Tails(device)
        self.output_rank: int | None = None

    @staticmethod
    def bytes(shape: tuple[int, int, int]) -> int:
        groups, outputs, inputs = shape
        squares = inputs**2 * (inputs <= WIDEST) + outputs**2 * _is_two_sided(outputs, inputs)
        return 4 * groups * (squares + KEPT_ROWS * (inputs + min(outputs, WIDEST_OUTPUT)))

    def add(self, rows: Array, gradients: Array | None, *, is_held_out: bool) -> None:
        """Without ``gradients``, all rows and all outputs count alike."""
        xp = self._device.xp
        if rows.shape[2] != self._shape[2] or not rows.size:
            return
        if gradients is None:
            self.outputs, weights = None, xp.ones(rows.shape[:2], np.float32)
        else:
            weights = squared_norms(gradients)
        if is_held_out:
            arrays = [rows, weights, *([gradients] if self.outputs else [])]
            self.held_out.arrays = self.held_out.arrays[: len(arrays)]
            self.held_out.add(self._device, (weights * squared_norms(rows)).sum(0), arrays)
            return
        self.inputs.add(rows, weights)
        if self.outputs:
            self.outputs.add(gradients)


def _is_two_sided(outputs: int, inputs: int) -> bool:
    return outputs <= min(max(inputs, _FEW_OUTPUTS), WIDEST_OUTPUT)


def squared_norms(rows: Array) -> Array:
    return namespace(rows).einsum("grc,grc->gr", rows, rows)
