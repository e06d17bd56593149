"""A quantised weight on the GPU, at its own width. Each use unpacks it in one kernel."""

import math

import cupy
import numpy as np

from explorer.devices.base import Array, Blocks
from explorer.devices.cuda.launch import KINDS, address, kernel_in, launch, record
from explorer.devices.cuda.scaling import grid_of
from explorer.formats.floats import FloatFormat

_VALUES_PER_THREAD = 16


class PackedCodes:
    def __init__(self, given: Blocks) -> None:
        codes, element = given.codes, given.element
        self._shape, self._block = codes.shape, given.block
        # Adding +0 turns -0 into +0, and adding -0 changes nothing.
        self._absent = 1.0, 0.0, 0.0 if element.is_integer else -0.0
        raw, used = np.ascontiguousarray(codes).view(np.uint8), np.zeros(256, bool)
        used[raw] = True
        self._width = max(int(used.sum() - 1).bit_length(), 1)
        self._table = cupy.asarray(np.flatnonzero(used).astype("u1").view(codes.dtype).astype("f4"))
        of_blocks = given.scales, given.zeros, given.offsets
        self._of_blocks = [x if x is None else _narrowest(x) for x in of_blocks]
        self._codes = cupy.empty(math.ceil(raw.size / 8) * self._width, np.uint8)
        arrays = cupy.asarray(raw), cupy.asarray((used.cumsum() - 1).astype(np.uint8))
        sizes = np.int64(raw.size), np.int64(self._width)
        launch(kernel_in("quantize.cu", "pack"), raw.size / 8, *arrays, *sizes, self._codes)

    @property
    def nbytes(self) -> int:
        parts = self._codes, self._table, *self._of_blocks
        return sum(each.nbytes for each in parts if each is not None)

    def unpacked(self, fmt: FloatFormat) -> Array:
        y = cupy.empty(self._shape, fmt.dtype)
        launch(
            kernel_in("quantize.cu", "unpack"),
            y.size / _VALUES_PER_THREAD,
            *(self._codes, np.int64(self._width), self._table),
            *(
                record("Pqd", address(x), 0 if x is None else KINDS[x.dtype], otherwise)
                for x, otherwise in zip(self._of_blocks, self._absent, strict=True)
            ),
            y,
            *map(np.int64, (KINDS[y.dtype], y.size, *y.shape[1:], self._block)),
            grid_of(fmt),
        )
        return y


def _narrowest(values: np.ndarray) -> Array:
    """Send float32 values to the GPU, in 16 bits if that loses nothing."""
    with np.errstate(over="ignore"):
        copies = (values.astype(dtype, order="C") for dtype in reversed(KINDS))
        exact = next((x for x in copies if (x.astype(float) == values).all()), None)
    return cupy.asarray(values.astype(np.float32, order="C") if exact is None else exact)
