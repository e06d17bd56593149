"""MindSpore's ``.ckpt`` files: a protocol buffer of named tensors, with no graph."""

import functools
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from explorer.errors import CorruptFileError, UnsupportedError
from explorer.ops.helpers import ONNX_CODES
from explorer.storage.files import read_bytes

_DTYPES = {dtype.name: dtype for dtype in ONNX_CODES}
_CRC_MARK, _CRC_LENGTH = b"crc_num", 17
_ENTRY = b"\x0a"  # Field 1, length-delimited: both the file's entries and an entry's name.


def is_checkpoint(start: bytes) -> bool:
    after_length = start[1:].lstrip(bytes(range(128, 256)))[1:]
    return start.startswith(_ENTRY) and after_length.startswith(_ENTRY)


def read_checkpoint(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors by name. Text that was saved beside them is left out."""
    content = read_bytes(path)
    if content[-_CRC_LENGTH:].startswith(_CRC_MARK):
        content, trailer = content[:-_CRC_LENGTH], content[-_CRC_LENGTH + len(_CRC_MARK) :]
        if zlib.crc32(content) != int.from_bytes(trailer, "big"):
            raise CorruptFileError(f"{path} is corrupt: its checksum does not match.")
    try:
        entries = _message_class().FromString(content).entries
    except DecodeError as error:
        raise CorruptFileError(f"{path} is truncated, or is not a MindSpore checkpoint.") from error

    # A large tensor is split over several entries with the same name.
    parts: dict[str, list[Any]] = {}
    for entry in entries:
        if entry.tensor.type != b"str":
            parts.setdefault(entry.name.decode(errors="replace"), []).append(entry.tensor)
    return {name: _array(name, tensors, path) for name, tensors in parts.items()}


def _array(name: str, tensors: list[Any], path: Path) -> np.ndarray:
    kind, shape = tensors[0].type.decode(errors="replace"), tuple(tensors[0].sizes)
    if kind.lower() not in _DTYPES:
        raise UnsupportedError(f"{name!r} in {path} has the type {kind!r}, which is not supported.")
    dtype, content = _DTYPES[kind.lower()], b"".join(tensor.content for tensor in tensors)
    # Some releases wrote a scalar's shape as a single 0.
    shape = () if shape == (0,) and content else shape
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(content):
        raise CorruptFileError(f"{name!r} in {path} has {len(content)} bytes for shape {shape}.")
    try:
        return np.frombuffer(content, dtype).reshape(shape).copy()
    except ValueError as error:  # Too many axes, or an empty array with a vast one.
        raise CorruptFileError(f"{name!r} in {path} has no valid shape: {error}.") from error


@functools.cache
def _message_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    layout: dict[str, list[tuple[str, Any, Any]]] = {
        "Tensor": [
            ("sizes", many, field.TYPE_INT64),
            ("type", one, field.TYPE_BYTES),
            ("content", one, field.TYPE_BYTES),
        ],
        "Entry": [("name", one, field.TYPE_BYTES), ("tensor", one, "Tensor")],
        "File": [("entries", many, "Entry")],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto")
    for message, fields in layout.items():
        added = schema.message_type.add(name=message)
        for number, (name, label, kind) in enumerate(fields, 1):
            of_type: Any = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            added.field.add(name=name, number=number, label=label, **of_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("File"))
