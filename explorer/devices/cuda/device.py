"""The GPU, which holds real float16 and bfloat16 arrays."""

import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from explorer.devices.base import Array, Device, StatsRequest, is_16_bit
from explorer.devices.cuda import cublas, fitting, scaling, windows
from explorer.devices.cuda.launch import KINDS, THREADS, contiguous, is_shortage, kernel_in, launch
from explorer.devices.cuda.packing import PackedCodes
from explorer.devices.cuda.rounding import round_into
from explorer.devices.fitting import Fitting
from explorer.devices.fusion import Formula, Window2d
from explorer.devices.statistics import ScoreRows
from explorer.formats.elements import Element
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat, format_of
from explorer.formats.layout import QuantLayout


class Gpu(Device):
    name = "gpu"
    xp = cupy
    workspace_values = 2**27
    fuses_from = 1

    def __init__(self) -> None:
        """Compile a kernel and call cuBLAS, so that a broken installation shows at once."""
        self.packer = PackedCodes
        self._id = cupy.cuda.runtime.getDevice()
        properties = cupy.cuda.runtime.getDeviceProperties(self._id)
        self.label = f"GPU (CuPy on {properties['name'].decode()})"
        self._multiplies_bfloat16 = properties["major"] >= 8
        one = self.round(self.upload(np.ones((1, 1), np.float32)), FLOAT16)
        self.download(self.matmul(one, one))

    def upload(self, array: Array) -> Array:
        self._make_current()
        return cupy.asarray(array)

    def statistics_table(self, rows: int) -> Array:
        self._make_current()
        return super().statistics_table(rows)

    def _make_current(self) -> None:
        """Select this GPU for the calling thread, since a new thread starts on the first one."""
        if cupy.cuda.runtime.getDevice() != self._id:
            cupy.cuda.Device(self._id).use()

    def download(self, array: Array) -> np.ndarray:
        host: np.ndarray = cupy.asnumpy(array)
        return host.astype(np.float32) if is_16_bit(host.dtype) else host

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
        is_single = fmt.arithmetic == np.float32
        if isinstance(x, Formula):
            if x.name == "copy" and x.operands[0].flags.c_contiguous:
                x = x.operands[0]
            elif not is_single:
                x = self.round(x, FLOAT32)
        elif not x.flags.c_contiguous:
            strided = is_single and x.dtype in KINDS and x.size
            x = Formula.of("copy", x) if strided else x.copy(order="C")
        exact = not isinstance(x, Formula) and x.dtype == fmt.dtype and fmt.is_native
        if exact and probe is None:
            return x
        # A tensor that is already in its format is only measured, so it can be its own target.
        y = x if exact else cupy.empty(x.shape, fmt.dtype)
        if y.size:
            round_into(y, x, fmt, saturate, probe, self.scale_of(probe and probe.reference))
        return y

    def hold(self, x: Array, fmt: FloatFormat) -> Array:
        return x if x.dtype == fmt.dtype else self.round(x, fmt)

    def block_absmax(self, x: Array, block: int) -> Array:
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
        given = scaling.scaling_by("given", of_blocks=scales, zeros=zeros)
        return scaling.quantize(x, given, block, element, rescale, fmt, probe)

    def fused_quantize(
        self,
        x: Array,
        layout: QuantLayout,
        fixed: tuple[float, float] | None,
        fmt: FloatFormat,
        probe: StatsRequest | None,
    ) -> Array | None:
        fits = x.dtype in KINDS and x.size and fmt.arithmetic == np.float32
        if not fits or (fixed is None and not scaling.has_rule(layout, x.shape)):
            return None
        return scaling.fake_quantize(x, layout, fixed, fmt, probe)

    def matmul(self, a: Array, b: Array, *, later: bool = False) -> Array:
        if format_of(a.dtype) is None:
            return cupy.matmul(a, b)
        if a.dtype != b.dtype or (a.dtype == BFLOAT16.dtype and not self._multiplies_bfloat16):
            a, b = self.widen(a), self.widen(b)
        return cublas.matmul(a, b)

    def weigh(self, shares: Array, values: Array) -> Array:
        """Split float32 shares into three 16-bit terms, which keep their digits on tensor cores."""
        if shares.dtype != np.float32 or not is_16_bit(values.dtype):
            return self.matmul(shares, values)
        *batch, rows, length = shares.shape
        terms = cupy.empty((*batch, 3, rows, length), values.dtype)
        # It lifts small shares clear of float16's subnormals.
        factor = np.float32(2**15 if values.dtype == FLOAT16.dtype else 1)
        _split(shares, factor, *(terms[..., term, :, :] for term in range(3)))
        products = self.matmul(terms.reshape(*batch, 3 * rows, length), values)
        products = products.reshape(*batch, 3, rows, values.shape[-1])
        return _join(*(products[..., term, :, :] for term in range(3)), factor)

    def convolve(self, x: Array, weight: Array, window: Window2d, group: int) -> Array:
        return windows.convolve(x, weight, window, group, self)

    def pool(self, x: Array, window: Window2d, *, largest: bool) -> Array:
        return windows.slide(x, None, window, largest=largest)

    def compare_scores(self, y: Array, reference: Array, floor: float) -> np.ndarray:
        y, reference = contiguous(y), contiguous(reference)
        found = cupy.empty((len(y), len(ScoreRows._fields)), np.float64)
        given = (each for x in (y, reference) for each in (x, np.int64(KINDS[x.dtype])))
        sizes = *map(np.int64, y.shape), np.float64(floor)
        launch(kernel_in("scores.cu", "compare_scores"), len(y) * THREADS, *given, *sizes, found)
        return self.download(found)

    @property
    def fitting(self) -> Fitting:
        return fitting

    def erf(self, x: Array) -> Array:
        return _erf(x)

    def is_shortage(self, error: BaseException) -> bool:
        return is_shortage(error)

    def release_idle(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def free_bytes(self, process_limit: float = math.inf) -> int:
        free, _ = cupy.cuda.Device().mem_info
        pool = cupy.get_default_memory_pool()
        allowed = pool.get_limit() - pool.used_bytes() if pool.get_limit() else math.inf
        return int(max(min(free + pool.free_bytes(), allowed), 0))

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def profile(self, work: Callable[[], object], lock: Any) -> tuple[int, float]:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        with lock:
            work()
            with _PoolWatch() as watch:
                work()
            # Apart, since the watch slows each allocation.
            self.synchronize()
            start.record()
            work()
            end.record()
            end.synchronize()
        return watch.peak, cupy.cuda.get_elapsed_time(start, end) / 1000


class _PoolWatch(cupy.cuda.MemoryHook):
    """Follows what one thread takes from the memory pool, whatever else is in there."""

    name = "explorer"

    def __init__(self) -> None:
        self.peak = self._bytes = 0
        self._blocks: dict[int, int] = {}

    def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
        self._blocks[mem_ptr] = mem_size
        self._bytes += mem_size
        self.peak = max(self.peak, self._bytes)

    def free_postprocess(self, *, mem_ptr: int, **_: int) -> None:
        self._bytes -= self._blocks.pop(mem_ptr, 0)


_erf = cupy.ElementwiseKernel("T x", "T y", "y = erf(x)", "explorer_erf")
_split = cupy.ElementwiseKernel(
    "float32 share, float32 factor",
    "T high, T middle, T low",
    """
    float rest = share * factor;
    high = T(rest);
    rest -= float(high);
    middle = T(rest);
    low = T(rest - float(middle));
    """,
    "explorer_split",
)
# An infinite value times a lesser term of 0 would be NaN.
_join = cupy.ElementwiseKernel(
    "float32 high, float32 middle, float32 low, float32 factor",
    "float32 y",
    "y = (isfinite(high) ? high + (middle + low) : high) / factor",
    "explorer_join",
)
