"""safetensors files: tensors by name, and their metadata."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from explorer.errors import (
    CorruptFileError,
    FileAccessError,
    UnsupportedError,
)
from explorer.storage.destinations import Destination, Kind, writing
from explorer.storage.files import PathLike
from explorer.storage.mapping import open_content

OWN_PREFIX = "precision_explorer."  # Of the metadata that an export records.
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a file's tensors and its metadata."""
    try:
        # The library checks every size against the file, but gives NumPy no float8.
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
        return dict(each_tensor(path)), metadata
    except UnsupportedError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise CorruptFileError(f"{path} is truncated or corrupt: {error}.") from error


def metadata_of(path: Path) -> dict[str, str] | None:
    """Return a file's metadata, or None if it is not a whole safetensors file."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return None


def _is_weights_alone(path: Path) -> bool:
    metadata = metadata_of(path)
    return metadata is not None and not any(key.startswith(OWN_PREFIX) for key in metadata)


WEIGHTS = Kind("a safetensors file of weights alone", _is_weights_alone)


def write_tensors(
    target: PathLike | Destination,
    tensors: Mapping[str, np.ndarray],
    metadata: dict[str, str] | None = None,
) -> None:
    """Write tensors and read them back. A plain path, unlike a Destination, is overwritten."""
    destination = target if isinstance(target, Destination) else Destination(target, WEIGHTS, True)
    path = destination.path
    # safetensors writes memory as it lies, which would scramble a transposed array.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    with writing(destination) as (scratch,):
        try:
            safetensors.numpy.save_file(contiguous, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise FileAccessError(f"Cannot write {path}: {error}. Nothing was changed.") from error
        if not _holds(scratch, contiguous, metadata or {}):
            raise FileAccessError(f"{path} did not read back as written. Nothing was changed.")


def each_tensor(path: Path, *, may_map: bool = True) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the tensors of a file that the library has checked, in the order of their names."""
    with open_content(path, may_map=may_map) as content:
        stream = content.stream
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = stream.tell()
        for name, entry in sorted(header.items()):
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedError(
                    f"{name!r} in {path} is {entry['dtype']}, which is not supported."
                )
            (start, stop), dtype = entry["data_offsets"], _DTYPES[entry["dtype"]]
            span = content.span(data_start + start, stop - start, dtype.itemsize)
            yield name, span.view(dtype).reshape(entry["shape"])


def _holds(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bool:
    if metadata_of(path) != metadata:
        return False
    same = {
        name
        for name, array in each_tensor(path, may_map=False)
        if name in tensors and array.tobytes() == tensors[name].tobytes()
    }
    return same == set(tensors)
