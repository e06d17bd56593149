"""MXNet's ``.params`` files, in every record version that it has written."""

import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from explorer.errors import CorruptFileError, UnsupportedError
from explorer.storage.archives import allowed_bytes
from explorer.storage.destinations import Destination, Kind, starting_with, writing
from explorer.storage.files import PathLike, existing_file
from explorer.storage.mapping import Content, open_content

MAGIC = struct.pack("<QQ", 0x112, 0)
PARAMS = Kind("a .params file", starting_with(re.escape(MAGIC)))
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = 0, 1, 2
_MAX_RANK = 32
_MAX_ARRAYS = 100_000
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(dtype)
    for code, dtype in {
        0: np.float32,
        1: np.float64,
        2: np.float16,
        3: np.uint8,
        4: np.int32,
        5: np.int8,
        6: np.int64,
        7: np.bool_,
        12: ml_dtypes.bfloat16,
    }.items()
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def read_params(path: Path, *, may_map: bool = True) -> dict[str, np.ndarray]:
    """Return the arrays by name. Those of a list without names are ``arr_0``, ``arr_1``, ..."""
    with open_content(existing_file(path), may_map=may_map) as content:
        return _arrays(_Reader(path, content))


def _arrays(reader: "_Reader") -> dict[str, np.ndarray]:
    if reader.take(len(MAGIC)) != MAGIC:
        raise reader.corrupt("does not start as a .params file does")
    if (count := reader.number("Q")) > _MAX_ARRAYS:
        raise reader.corrupt(f"claims {count:,} arrays, and {_MAX_ARRAYS:,} is the limit")
    arrays = [reader.record() for _ in range(count)]
    count = reader.number("Q")
    if count not in (0, len(arrays)):
        raise reader.corrupt(f"has {len(arrays)} arrays but {count} names")
    names = [reader.take(reader.number("Q")).decode(errors="replace") for _ in range(count)]
    if len(set(names)) < count:
        raise reader.corrupt("has two arrays with one name")
    names = names or [f"arr_{index}" for index in range(len(arrays))]
    return {name: array for name, array in zip(names, arrays, strict=True) if array is not None}


def save_params(
    path: PathLike, arrays: Mapping[str, np.ndarray], *, overwrite: bool, named: bool = True
) -> None:
    """Save arrays at a user's path. As in Gluon, this replaces any other ``.params`` file."""
    with writing(Destination(path, PARAMS, overwrite)) as (scratch,):
        write_params(scratch, arrays, named=named)


def write_params(path: Path, arrays: Mapping[str, np.ndarray], *, named: bool = True) -> None:
    with path.open("wb") as stream:
        stream.write(MAGIC + struct.pack("<Q", len(arrays)))
        for name, array in arrays.items():
            if array.dtype not in CODES:
                raise UnsupportedError(
                    f"A .params file cannot hold {name}, which is {array.dtype}."
                )
            # MXNet 1.x reads V3 only in NumPy mode, so it is kept for what V2 cannot hold.
            version = _V2 if array.ndim and array.size else _V3
            header = (version, _DENSE, array.ndim, *array.shape, 1, 0, CODES[array.dtype])
            stream.write(struct.pack(f"<Iii{array.ndim}qiii", *header))
            stream.write(array.tobytes())
        names = list(arrays) if named else []
        stream.write(struct.pack("<Q", len(names)))
        for encoded in (name.encode() for name in names):
            stream.write(struct.pack("<Q", len(encoded)) + encoded)


class _Reader:
    def __init__(self, path: Path, content: Content) -> None:
        self._path, self._content, self._offset = path, content, 0
        self._room = allowed_bytes(path)  # A sparse record can claim any shape in a few bytes.

    def corrupt(self, problem: str) -> CorruptFileError:
        return CorruptFileError(f"{self._path} {problem}. Copy or save it again.")

    def take(self, count: int) -> bytes:
        return self._span(count, 1).tobytes()

    def _span(self, count: int, alignment: int) -> np.ndarray:
        if count > self._content.size - self._offset:
            raise self.corrupt(f"is truncated: it ends at byte {self._content.size:,}, in a record")
        self._offset += count
        return self._content.span(self._offset - count, count, alignment)

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0])

    def record(self) -> np.ndarray | None:
        version = self.number("I")
        storage = self.number("i") if version in (_V2, _V3) else _DENSE
        if storage not in (_DENSE, _ROW_SPARSE, _CSR):
            raise self.corrupt(f"has the unknown storage type {storage}")
        stored_shape = self._shape() if storage != _DENSE else ()
        shape = self._shape() if version in (_V1, _V2, _V3) else self._sizes(version, "I")
        if not shape and version != _V3:
            return None
        self.take(8)  # The device that it was saved from.
        dtype = self._dtype()
        if storage == _DENSE:
            return self._values(dtype, shape)
        layouts = [(self._dtype(), self._shape()) for _ in range(storage)]
        values = self._values(dtype, stored_shape)
        return self._expand(shape, values, [self._values(*layout) for layout in layouts])

    def _expand(
        self, shape: tuple[int, ...], values: np.ndarray, indices: list[np.ndarray]
    ) -> np.ndarray:
        self._room -= math.prod(shape) * values.itemsize
        if self._room < 0:
            raise self.corrupt(f"has a sparse array of shape {shape}, too large to make dense")
        try:
            dense = np.zeros(shape, values.dtype)
            if len(indices) == _CSR and values.size:
                indices[0] = np.searchsorted(indices[0], np.arange(values.size), "right") - 1
            if values.size:
                dense[tuple(indices)] = values
        except (IndexError, ValueError, TypeError) as error:
            raise self.corrupt("has a sparse array whose indices do not fit it") from error
        return dense

    def _shape(self) -> tuple[int, ...]:
        return self._sizes(self.number("i"), "q")

    def _sizes(self, rank: int, code: str) -> tuple[int, ...]:
        if not 0 <= rank <= _MAX_RANK:
            raise self.corrupt(f"is corrupt at byte {self._offset:,}: an array has {rank} axes")
        sizes = tuple(self.number(code) for _ in range(rank))
        if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) >= 2**56:
            raise self.corrupt(f"is corrupt at byte {self._offset:,}: an array has shape {sizes}")
        return sizes

    def _dtype(self) -> np.dtype[Any]:
        if (code := self.number("i")) not in DTYPES:
            raise self.corrupt(f"has the unknown dtype code {code}")
        return DTYPES[code]

    def _values(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
        content = self._span(math.prod(shape) * dtype.itemsize, dtype.itemsize)
        return content.view(dtype).reshape(shape)
