"""What a device supplies: its arrays and the few primitives that are written for each."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from explorer.devices.fitting import Fitting
from explorer.devices.fusion import Window2d
from explorer.devices.statistics import COLUMNS
from explorer.errors import DeviceError
from explorer.formats.elements import Element
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout

Array = Any  # A NumPy or a CuPy array; CuPy has no type stubs.
Outcome = TypeVar("Outcome")


@dataclass(frozen=True, slots=True)
class StatsRequest:
    """A request to measure a tensor in the pass that rounds it."""

    row: Array  # Zeros on the device, which receive the Statistics.
    reference: Array | None = None  # The same tensor in the reference run.
    floor: float | None = None  # At most -1. Values up to it are attention masks, and left out.
    keep: Array | None = None  # A flag for each place on the leading axes: false on padding.


class Blocks(NamedTuple):
    """A weight as ``(codes - zeros) * scales + offsets``, laid out as for ``Device.quantize``."""

    codes: np.ndarray  # A byte for each.
    element: Element
    block: int
    scales: np.ndarray
    zeros: np.ndarray | None = None
    offsets: np.ndarray | None = None


class Packed(Protocol):
    """A weight's codes and scales, as a device holds them."""

    @property
    def nbytes(self) -> int: ...

    def unpacked(self, fmt: FloatFormat) -> Array:
        """Return its values in a format that computes in float32, where they saturate."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device ran out of memory. A cache catches it as a MemoryError, shrinks and retries."""

    detail = ""  # In the words of the library that failed.


class Device(abc.ABC):
    name: str  # "cpu" or "gpu"
    label: str  # For people: the library and the hardware.
    xp: ModuleType
    most_idle_bytes = 0  # Of freed buffers that wait for reuse, and count towards a cache's budget.
    workspace_values: int  # How many values an operator may gather at once.
    fuses_from: int  # The fewest values for which a fused kernel is worth its call.
    packer: Callable[[Blocks], Packed] | None = None  # If it keeps narrow weights packed.

    @contextlib.contextmanager
    def reporting_shortage(self) -> Iterator[None]:
        """Raise an OutOfMemoryError for any error within that means too little memory."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OutOfMemoryError) or not self.is_shortage(error):
                raise
            raise self.out_of_memory(str(error)) from error

    def out_of_memory(self, detail: str, despite: str = "") -> OutOfMemoryError:
        cause = f" ({detail.rstrip('.')})" if detail else ""
        elsewhere = ", or pass device='cpu'" if self.name == "gpu" else ""
        error = OutOfMemoryError(
            f"The {self.label} ran out of memory{despite}{cause}. Split the inputs into a list of "
            f"smaller batches, or make them shorter or smaller{elsewhere}."
        )
        error.detail = detail
        return error

    def is_shortage(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError)

    def release_idle(self) -> None:  # noqa: B027
        """Give back the memory that the device's allocator keeps for later use."""

    def owns(self, array: object) -> bool:
        """Whether an array is in this device's memory, so that reading it needs no transfer."""
        return isinstance(array, self.xp.ndarray)

    @abc.abstractmethod
    def upload(self, array: Array) -> Array:
        """Return a NumPy array as this device holds it. The result may share its memory."""

    @abc.abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """Return a NumPy array, with 16-bit floats as float32. The result may share memory."""

    @abc.abstractmethod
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
        """Round floats to ``fmt``, to nearest even, and measure them in the same pass.

        A finite value beyond the range becomes infinite, or with ``saturate`` the largest
        value of its sign. NaN, infinities and the sign of zero are kept. With ``overwrite``,
        the result may take the memory of ``x``. It is always in C order, since the last bits of
        a sum depend on the layout. ``x`` may be a Formula, which is computed in that pass too.
        """

    @abc.abstractmethod
    def hold(self, x: Array, fmt: FloatFormat) -> Array:
        """Return floats that need no rounding in the dtype that this device uses for ``fmt``."""

    @abc.abstractmethod
    def block_absmax(self, x: Array, block: int) -> Array:
        """Return, in float64, the largest finite magnitude of each block along axis 1.

        ``x`` is float32 in C order, has three axes and is not empty. The last block may be short.
        """

    @abc.abstractmethod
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
        """Divide each block by its scale, round to an element, saturate, and multiply back.

        The arithmetic is float32's. ``scales`` may be negative, and they and any ``zeros`` are laid
        out as ``block_absmax`` returns them. Without ``rescale``, the result is the elements less
        their zero points. It saturates in ``fmt``, which must compute in float32.
        """

    @abc.abstractmethod
    def matmul(self, a: Array, b: Array, *, later: bool = False) -> Array:
        """Return ``a @ b``, accumulated and returned in float32 if they are 16-bit floats."""

    @abc.abstractmethod
    def convolve(self, x: Array, weight: Array, window: Window2d, group: int) -> Array:
        """Return the float32 convolution of images, for later. Operands are as a Formula's."""

    @abc.abstractmethod
    def pool(self, x: Array, window: Window2d, *, largest: bool) -> Array:
        """Return the maximum or the sum of each window, in float32."""

    @abc.abstractmethod
    def compare_scores(self, y: Array, reference: Array, floor: float) -> np.ndarray:
        """Return on the host a row of ScoreRows' figures for each row of two matrices of logits.

        They are as a Formula's operands must be. A reference at or below ``floor`` is banned.
        """

    @property
    @abc.abstractmethod
    def fitting(self) -> Fitting: ...

    @abc.abstractmethod
    def erf(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def free_bytes(self, process_limit: float = math.inf) -> int:
        """Return the memory left for arrays, if the process may take only so much of the host's."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy or a pickle give the same object, since devices are compared by identity."""
        from explorer.devices import select_device

        return select_device, (self.name,)

    def queued(self, work: Callable[[], Outcome], allowed: bool = True) -> Outcome:
        """Call ``work``, during which what is asked for ``later`` may go on behind Python.

        Such a result may have views taken of it, and be rounded, quantised, multiplied, pooled or
        moved by this device. Any other use, ``download`` too, must ``wait`` first.
        A GPU orders all work by itself, and needs none of this.
        """
        return work()

    def wait(self, *arrays: Array) -> None:  # noqa: B027
        """Return once ``xp`` may read some arrays."""

    def flush(self) -> None:  # noqa: B027
        """Return once ``xp`` may read any array, and the row of any probe."""

    def when_done(self, array: Array, callback: Callable[[], object]) -> None:
        """Call a function once an array is sure to get its values. An error may drop both."""
        callback()

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        """Return ``x``, which is as a Formula's operand, in another shape, for later."""
        return x.reshape(shape)

    def concatenate(self, pieces: Sequence[Array], axis: int) -> Array:
        """Join such arrays for later. Their shapes agree, and the axis is not negative."""
        return self.xp.concatenate(pieces, axis)

    def row_means(self, x: Array) -> Array:
        """Return, for later, the float32 means of such an array. Its last axis becomes 1."""
        return self.widen(x).sum(-1, keepdims=True) / x.shape[-1]

    def for_each(self, work: Callable[[Any], object], tasks: Sequence[Any]) -> None:
        """Do independent tasks, side by side if that is quicker."""
        for task in tasks:
            work(task)

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the work that was asked for is done."""

    def profile(self, work: Callable[[], object], lock: Any) -> tuple[int, float] | None:
        """Return the peak bytes and the seconds of some work, warmed up and under a lock.

        A device that emulates formats predicts neither, and returns None without running it.
        """
        return None

    def widen(self, x: Array) -> Array:
        """Return ``x`` in the dtype that arithmetic uses: 16-bit floats become float32."""
        return x.astype(np.float32) if is_16_bit(x.dtype) else x

    def weigh(self, shares: Array, values: Array) -> Array:
        """Return ``shares @ values`` for shares from 0 to 1, which may be the wider of the two."""
        return self.matmul(shares, values)

    def convert(
        self,
        x: Array,
        source: FloatFormat,
        target: FloatFormat,
        *,
        saturate: bool = False,
        probe: StatsRequest | None = None,
        later: bool = False,
    ) -> Array:
        """Take values from one format to another. ``probe`` is filled only if that can lose."""
        if target.holds(source):
            return self.hold(x, target)
        return self.round(x, target, saturate=saturate, probe=probe, later=later)

    def measure(self, x: Array, fmt: FloatFormat, probe: StatsRequest) -> None:
        """Find, for later, what rounding with saturation would do to ``x``."""
        self.round(x, fmt, saturate=True, probe=probe)

    def from_float32(self, x: Array, fmt: FloatFormat) -> Array:
        """Round float32 values to ``fmt``, with saturation. ``x`` may be overwritten."""
        if fmt.holds(FLOAT32):
            return self.hold(x, fmt)
        return self.round(x, fmt, saturate=True, overwrite=True)

    def gram(self, rows: Array, total: Array) -> None:
        """Add ``rows.T @ rows`` to ``total``, at least on and above its diagonal."""
        total += self.matmul(rows.T, rows)

    def fused_quantize(
        self,
        x: Array,
        layout: QuantLayout,
        fixed: tuple[float, float] | None,
        fmt: FloatFormat,
        probe: StatsRequest | None,
    ) -> Array | None:
        """Fake-quantise in fused kernels, or return None if the device has none for this case.

        ``fixed`` has the scale and the zero point of a calibrated range.
        """
        return None

    def statistics_table(self, rows: int) -> Array:
        return self.xp.zeros((rows, len(COLUMNS)), np.float64)

    def scale_of(self, reference: Array | None) -> float:
        """Return a power of two that keeps the squares of ``reference`` within float64."""
        if reference is None or reference.dtype != np.float64 or not reference.size:
            return 1.0
        xp = self.xp
        largest = float(xp.where(xp.isfinite(reference), xp.abs(reference), 0).max())
        return math.ldexp(1, max(math.frexp(largest)[1] - 1, -1000))


def is_16_bit(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"
