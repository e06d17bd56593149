"""The tensors, types and attributes of an ONNX file, with sizes checked before they are read."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from explorer.errors import CorruptFileError, UnsupportedError
from explorer.graph.graph import Shape
from explorer.ops.helpers import NARROW_DTYPES, ONNX_CODES, ONNX_DTYPES
from explorer.ops.narrow import bits_of, pack_codes
from explorer.storage.files import existing_file, read_bytes
from explorer.storage.mapping import open_content

_LARGEST_MESSAGE = 2**31 - 1  # Bytes, in protobuf.
DTYPES = ONNX_DTYPES | NARROW_DTYPES
CODES = ONNX_CODES | {dtype: code for code, dtype in NARROW_DTYPES.items()}


def parse(path: Path) -> onnx.ModelProto:
    """Return a file's model, without its external data."""
    if existing_file(path).stat().st_size > _LARGEST_MESSAGE:
        raise CorruptFileError(
            f"{path} is over 2 GB, which no ONNX file can be. Save its weights as external data."
        )
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except DecodeError as error:
        raise CorruptFileError(
            f"{path} is truncated, is nested too deeply, or is not an ONNX file ({error})."
        ) from error
    if not model.graph.output or not model.opset_import:
        raise CorruptFileError(f"{path} has no graph or no opset: it is truncated, or is not ONNX.")
    return model


def array_of(tensor: onnx.TensorProto, path: Path) -> np.ndarray:
    """Return a tensor's values. Its external data lies beside the model at ``path``."""
    dtype = dtype_of(tensor.data_type, f"The tensor {tensor.name!r}")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {tuple(tensor.dims)}")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        content = _external_bytes(tensor, _size(dtype, math.prod(tensor.dims)), path)
        return from_raw_bytes(content, dtype, tuple(tensor.dims))
    except ValueError as error:
        raise CorruptFileError(
            f"Cannot read the tensor {tensor.name!r} of {path}: {error}."
        ) from error


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """Return an array's bytes as a file has them, with values of under 8 bits packed."""
    if CODES[array.dtype] in NARROW_DTYPES and bits_of(array.dtype) < 8:
        return pack_codes(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_raw_bytes(content: np.ndarray, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    if CODES[dtype] not in NARROW_DTYPES:
        return content.view(dtype).reshape(shape)
    inline = onnx.TensorProto(dims=shape, data_type=CODES[dtype], raw_data=content.tobytes())
    return numpy_helper.to_array(inline)


def data_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    """Return the files of a model's external data."""
    return {(path.parent / location).resolve() for location in locations_in(model)}


def locations_in(model: onnx.ModelProto) -> set[str]:
    """Return the location of every external tensor, also in attributes, branches and functions."""
    tensors = list(model.graph.initializer)
    nodes = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    while nodes:
        for attribute in nodes.pop().attribute:
            tensors += [attribute.t, *attribute.tensors, *attribute.g.initializer]
            nodes += attribute.g.node
    return {each.value for x in tensors for each in x.external_data if each.key == "location"}


def _size(dtype: np.dtype[Any], count: int) -> int:
    bits = bits_of(dtype) if CODES[dtype] in NARROW_DTYPES else 8 * dtype.itemsize
    return -(-count * bits // 8)


def _external_bytes(tensor: onnx.TensorProto, size: int, path: Path) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _data_file(entries.get("location", ""), path)
    offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
    if length != size:
        raise ValueError(f"its shape takes {size:,} bytes, but its length is given as {length:,}")
    if offset < 0 or offset + size > file.stat().st_size:
        raise ValueError(f"{file} is truncated: it lacks bytes {offset:,} to {offset + size:,}")
    with open_content(file) as content:
        return content.span(offset, size, DTYPES[tensor.data_type].itemsize)


def _data_file(location: str, path: Path) -> Path:
    # In Hugging Face's cache, a model and its data are both links into one other folder.
    folders = {Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent}
    file = path.parent / location
    is_plain = location and not Path(location).anchor and ".." not in Path(location).parts
    if not is_plain or folders.isdisjoint(Path(os.path.realpath(file)).parents):
        raise ValueError(f"its data, at {location!r}, lies outside the model's folder")
    if not existing_file(file).is_file():
        raise ValueError(f"{file} is not a regular file")
    return file


def attribute_value(attribute: onnx.AttributeProto, path: Path) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value, path)
    if isinstance(value, list):
        return [
            item.decode(errors="replace") if isinstance(item, bytes) else item for item in value
        ]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def dtype_of(code: int, subject: str) -> np.dtype[Any]:
    if code not in DTYPES:
        raise UnsupportedError(f"{subject} has the type {type_name(code)}, which is not supported.")
    return DTYPES[code]


def type_name(code: int) -> str:
    types = onnx.TensorProto.DataType
    return str(types.Name(code)).lower() if code in types.values() else f"number {code}"


def shape_of(value: onnx.ValueInfoProto) -> Shape | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in dims)
