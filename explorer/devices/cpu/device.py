"""The CPU, which holds 16-bit values in float32 arrays so that BLAS can multiply them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from explorer.devices.base import Array, Device, Outcome, StatsRequest
from explorer.devices.cpu import buffers, memory, products, queueing
from explorer.devices.cpu.parallel import parallel_for
from explorer.devices.fitting import Fitting
from explorer.devices.fusion import Formula, Window2d
from explorer.devices.statistics import COLUMNS
from explorer.formats.elements import Element
from explorer.formats.floats import FLOAT32, FloatFormat

_KEEP_ALL = np.ones(1, bool)


class Cpu(Device):
    name = "cpu"
    label = "CPU (NumPy)"
    xp = np
    most_idle_bytes = buffers.MOST_IDLE
    workspace_values = 2**20
    fuses_from = 2**10

    def upload(self, array: Array) -> Array:
        array = np.asarray(array)
        return self.widen(array) if array.itemsize == 2 else array

    def download(self, array: Array) -> np.ndarray:
        return self.upload(array)

    def round(
        self,
        x: Array,
        fmt: FloatFormat,
        *,
        saturate: bool = False,
        probe: StatsRequest | None = None,
        overwrite: bool = False,
        later: bool = False,
    ) -> Array:
        if isinstance(x, Formula) or self._is_large(x, fmt, probe):
            from explorer.devices.cpu.formulas import evaluate

            x = x if isinstance(x, Formula) else Formula.of("copy", x, spare=overwrite)
            if _is_single(fmt, probe):
                return evaluate(x, fmt, saturate, probe, later)
            x, overwrite = self.round(x, FLOAT32), True
        x = self.upload(x)
        dtype = np.promote_types(x.dtype, fmt.arithmetic)
        exact = dtype == fmt.dtype and fmt.is_native
        if exact and probe is None:
            if not (later and x.dtype == dtype and x.flags.c_contiguous):
                queueing.wait(x)
            return np.asarray(x, dtype, order="C")
        queueing.wait(x, probe and probe.reference)
        # numba takes a moment to import, and a float32 Block never needs it.
        from explorer.devices.cpu.kernels.rounding import limits_of, round_and_measure

        in_place = (overwrite or exact) and x.flags.writeable
        y = np.array(x, dtype, order="C", copy=None if in_place else True)
        probe = probe or StatsRequest(np.zeros(len(COLUMNS)))
        reference = np.empty(0, dtype) if probe.reference is None else probe.reference
        round_and_measure(
            y.reshape(-1),
            limits_of(fmt, dtype, saturate),
            np.require(reference, requirements=["C", "W"]).reshape(-1),
            _KEEP_ALL if probe.keep is None else probe.keep.reshape(-1),
            dtype.type(math.nan if probe.floor is None else probe.floor),
            self.scale_of(probe.reference),
            probe.row,
        )
        return y.astype(fmt.arithmetic, copy=False)

    def measure(self, x: Array, fmt: FloatFormat, probe: StatsRequest) -> None:
        if not self._is_large(x, fmt, probe):
            return super().measure(x, fmt, probe)
        from explorer.devices.cpu.formulas import measure

        measure(x, fmt, probe)

    def hold(self, x: Array, fmt: FloatFormat) -> Array:
        if x.dtype != fmt.arithmetic:
            queueing.wait(x)
        return x.astype(fmt.arithmetic, copy=False)

    def queued(self, work: Callable[[], Outcome], allowed: bool = True) -> Outcome:
        return queueing.queued(work, allowed)

    def wait(self, *arrays: Array) -> None:
        queueing.wait(*arrays)

    def flush(self) -> None:
        queueing.flush()

    def when_done(self, array: Array, callback: Callable[[], object]) -> None:
        queueing.when_done(array, callback)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        from explorer.devices.cpu import copying

        return copying.reshaped(x, shape)

    def concatenate(self, pieces: Sequence[Array], axis: int) -> Array:
        from explorer.devices.cpu import copying

        return copying.joined(pieces, axis)

    def row_means(self, x: Array) -> Array:
        from explorer.devices.cpu.formulas import row_means

        return row_means(x)

    def block_absmax(self, x: Array, block: int) -> Array:
        from explorer.devices.cpu import scaling

        queueing.wait(x)
        return scaling.block_absmax(x, block)

    def quantize(
        self,
        x: Array,
        scales: Array,
        block: int,
        element: Element,
        *,
        zeros: Array | None = None,
        rescale: bool = True,
        fmt: FloatFormat = FLOAT32,
        probe: StatsRequest | None = None,
        later: bool = False,
    ) -> Array:
        from explorer.devices.cpu import scaling

        return scaling.quantize(x, scales, zeros, block, element, rescale, fmt, probe, later)

    def matmul(self, a: Array, b: Array, *, later: bool = False) -> Array:
        return products.matmul(a, b, later)

    def gram(self, rows: Array, total: Array) -> None:
        products.add_gram(rows, total)

    def convolve(self, x: Array, weight: Array, window: Window2d, group: int) -> Array:
        from explorer.devices.cpu import gemm, windows

        if group > 1 and group == x.shape[1]:
            queueing.wait(x, weight)
            return windows.slide(x, weight.reshape(len(weight), -1), window)
        return gemm.convolve(x, weight, window, group)

    def pool(self, x: Array, window: Window2d, *, largest: bool) -> Array:
        from explorer.devices.cpu import windows

        queueing.wait(x)
        ones = None if largest else np.ones((x.shape[1], math.prod(window.kernel)), np.float32)
        return windows.slide(x, ones, window)

    def compare_scores(self, y: Array, reference: Array, floor: float) -> np.ndarray:
        from explorer.devices.cpu import scores

        return scores.compare(y, reference, floor)

    @property
    def fitting(self) -> Fitting:
        from explorer.devices.cpu import fitting

        return fitting

    def for_each(self, work: Callable[[Any], object], tasks: Sequence[Any]) -> None:
        parallel_for(work, tasks)

    def erf(self, x: Array) -> Array:
        from scipy.special import erf

        return erf(x)

    def free_bytes(self, process_limit: float = math.inf) -> int:
        return int(min(memory.free_bytes(), process_limit))

    def _is_large(self, x: Array, fmt: FloatFormat, probe: StatsRequest | None) -> bool:
        """Whether the kernel of formulas is the quicker way to round an array."""
        if x.size < self.fuses_from or x.dtype != np.float32 or not _is_single(fmt, probe):
            return False
        return fmt is not FLOAT32 or probe is not None or not x.flags.c_contiguous


def _is_single(fmt: FloatFormat, probe: StatsRequest | None) -> bool:
    reference = probe.reference if probe else None
    return fmt.arithmetic == np.float32 and (reference is None or reference.dtype == np.float32)


CPU = Cpu()
