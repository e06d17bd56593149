"""The weights in what ``torch.save`` wrote, read without PyTorch and without running any code."""

import math
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from explorer.errors import CorruptFileError, ExplorerError, ModelError, UnsupportedError, listing
from explorer.importers.checkpoints.pickles import Name, Pickled, Reference, items_of, read_pickle
from explorer.storage.archives import allowed_bytes, mapped_member, open_archive
from explorer.storage.mapping import open_content

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_DEPTH = 4
_MAX_RANK = 32
_WIDEST = 8  # Bytes of a value. One storage may be viewed in several dtypes.
# Where training scripts keep the weights, the likeliest first.
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net")
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "Untyped": "uint8",
}
_NEWER_DTYPES = (
    *("uint16", "uint32", "uint64", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
_REBUILD = "torch._utils._rebuild_"

Storages = Callable[[str], np.ndarray]  # The bytes of a storage, by its key.


def is_checkpoint(path: Path, start: bytes) -> bool:
    if not start.startswith(b"PK"):
        return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]
    with open_archive(path) as archive:
        return _pickle_name(archive) is not None


def read_state_dict(path: Path, *, legacy: bool) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the tensors by name, and notes. Tied names get the same array object."""
    try:
        # The pickle's text opcodes warn of escapes that are not valid.
        with warnings.catch_warnings(action="ignore"):
            return _read_legacy(path) if legacy else _read_archive(path)
    except (ExplorerError, MemoryError):
        raise
    except Exception as error:  # From zipfile, zlib, or a pickle that has another structure.
        raise CorruptFileError(f"{path} is truncated or corrupt: {error}.") from error


def _pickle_name(archive: zipfile.ZipFile) -> str | None:
    return next((n for n in archive.namelist() if n.partition("/")[2] == "data.pkl"), None)


def _read_archive(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    def storage(key: str) -> np.ndarray:
        member = archive.getinfo(f"{root}data/{key}")
        mapped = mapped_member(content, member, _WIDEST)
        return np.frombuffer(archive.read(member), np.uint8) if mapped is None else mapped

    with open_archive(path) as archive, open_content(path) as content:
        root, names = str(_pickle_name(archive)).removesuffix("data.pkl"), archive.namelist()
        if f"{root}constants.pkl" in names:
            raise UnsupportedError(
                f"{path} is a TorchScript program, and code in a file is never run. Save "
                "torch.jit.load(path).state_dict() instead."
            )
        if f"{root}byteorder" in names and archive.read(f"{root}byteorder") != b"little":
            raise UnsupportedError(f"{path} is big-endian. Save it again as safetensors.")
        saved = read_pickle(archive.read(f"{root}data.pkl"))
        return _weights(saved, storage, path)


def _read_legacy(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Read the old format: five pickles, then the storages in the order that the last gives."""
    with open_content(path) as file:
        stream = file.stream
        # A pickle may claim any length, which `read` would allocate.
        content = SimpleNamespace(
            read=lambda count: stream.read(min(count, file.size)),
            readline=stream.readline,
            tell=stream.tell,
        )
        references: list[Reference] = []
        _, _, _, saved, keys = (read_pickle(content, references) for _ in range(5))
        dtypes = {
            _text(each.key[2]): each.key[1] for each in references if each.key[0] == "storage"
        }
        spans, start = {}, content.tell()
        for key in map(_text, keys):
            count = int.from_bytes(file.span(start, 8, 1).tobytes(), "little")
            size = _storage_dtype(dtypes[key], path).itemsize
            stop = start + 8 + count * size
            if stop > file.size:
                raise ValueError(f"it ends at byte {file.size:,}, in a tensor")
            spans[key], start = (start + 8, count * size, size), stop
        return _weights(saved, lambda key: file.span(*spans[key]), path)


def _weights(saved: Any, storages: Storages, path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    entries, keys = _state_dict(saved, path)
    tensors = _Tensors(storages, path)
    arrays = {name: tensors.array(name, x) for name, x in entries.items() if _is_tensor(x)}
    where = "".join(f"[{key!r}]" for key in keys)
    return arrays, [f"The weights are those under {where} in {path.name}."] if keys else []


def _is_tensor(value: Any) -> bool:
    return (
        isinstance(value, Pickled) and value.name.startswith("torch") and "._rebuild" in value.name
    )


def _state_dict(saved: Any, path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return the dict that holds the weights, and the keys that lead to it."""
    keys: list[str] = []
    for _ in range(_MAX_DEPTH + 1):
        entries = items_of(saved)
        nests = [key for key in _NESTS if items_of(entries.get(key))][:1]
        if not nests and not any(key in entries and _is_object(entries[key]) for key in _NESTS):
            if any(map(_is_tensor, entries.values())):
                return entries, keys
            inner = {id(each): items_of(each) for each in entries.values()}
            full = {key for key, each in inner.items() if any(map(_is_tensor, each.values()))}
            nests = [key for key, each in entries.items() if id(each) in full]
        if len(nests) > 1:
            raise ModelError(
                f"{path} holds several sets of weights: {listing(map(repr, nests))}. Save the one "
                "that you want by itself."
            )
        if not nests:
            raise _no_weights(saved, path)
        keys.append(nests[0])
        saved = entries[nests[0]]
    raise CorruptFileError(f"{path} is cyclic, or nests its weights more than {_MAX_DEPTH} deep.")


def _is_object(value: Any) -> bool:
    return isinstance(value, Pickled) and not (
        _is_tensor(value) or value.name.startswith("collections")
    )


def _no_weights(saved: Any, path: Path) -> ModelError:
    candidates = [saved, *(items_of(saved).get(key) for key in _NESTS)]
    if pickled := next(filter(_is_object, candidates), None):
        return UnsupportedError(
            f"{path} holds a pickled object ({pickled.name}), and code in a file is never run. "
            "Save model.state_dict() instead."
        )
    return ModelError(f"{path} holds no dict of tensors. Save model.state_dict().")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a storage has no name")
    return value


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def _storage_dtype(kind: Name, path: Path) -> np.dtype[Any]:
    name = kind.path.rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGES:
        raise UnsupportedError(f"{path} holds a {kind.path}, which is not supported.")
    return _dtype(_STORAGES[name])


class _Tensors:
    """Rebuilds tensors, as strided views of storages that several may share."""

    def __init__(self, storages: Storages, path: Path) -> None:
        self._storages, self._path = storages, path
        self._contents: dict[str, np.ndarray] = {}
        self._arrays: dict[object, np.ndarray] = {}
        self._room = allowed_bytes(path)

    def array(self, name: str, tensor: Pickled) -> np.ndarray:
        if tensor.name.startswith(f"{_REBUILD}parameter"):
            tensor = tensor.arguments[0]
        if tensor.name == "torch._tensor._rebuild_from_type_v2":  # A tensor with attributes.
            function, kind, arguments, _ = tensor.arguments
            tensor = (
                Pickled(function, arguments) if kind.path == "torch.Tensor" else Pickled(kind, ())
            )
        version = tensor.name.removeprefix(_REBUILD)
        if version not in ("tensor", "tensor_v2", "tensor_v3"):
            raise self._unsupported(name, f"is made by {tensor.name}")
        storage, offset, shape, strides, *rest = tensor.arguments
        _, kind, key, _, _, *view = storage.key
        dtype = _storage_dtype(kind, self._path)
        if version == "tensor_v3":
            stated = rest.pop(2).path.removeprefix("torch.")
            if stated not in _NEWER_DTYPES:
                raise self._unsupported(name, f"is {stated}")
            dtype = _dtype(stated)
        if any(items_of(flags) for flags in rest[2:]):
            raise self._unsupported(name, "is a negated or conjugated view")
        numbers = (offset, view[0][1] if any(view) else 0, *shape, *strides)
        if len(shape) > _MAX_RANK or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
            raise ValueError(f"{name!r} has no valid shape")
        layout = (_text(key), dtype, offset + numbers[1], tuple(shape), tuple(strides))
        if layout not in self._arrays:
            self._arrays[layout] = self._view(name, *layout)
        return self._arrays[layout]

    def _view(
        self,
        name: str,
        key: str,
        dtype: np.dtype[Any],
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> np.ndarray:
        if not math.prod(shape):
            return np.empty(shape, dtype)
        # With a stride of 0, a few bytes can claim any shape.
        self._room -= math.prod(shape) * dtype.itemsize
        if self._room < 0:
            raise ValueError(f"{name!r} has shape {shape}, far more than the file can hold")
        if key not in self._contents:
            self._contents[key] = self._storages(key)
        flat = np.frombuffer(self._contents[key], dtype)
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if last >= flat.size:
            raise ValueError(f"{name!r} needs {last + 1:,} values, and has {flat.size:,}")
        steps = [
            step * dtype.itemsize * (size > 1) for size, step in zip(shape, strides, strict=True)
        ]
        return np.asarray(
            np.ndarray(shape, dtype, self._contents[key], offset * dtype.itemsize, steps), order="C"
        )

    def _unsupported(self, name: str, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{name!r} in {self._path} {what}, which is not supported. Save plain, dense tensors."
        )
