"""Writing a GGUF file, which is read back and compared before it is put in place."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, Keys

from explorer.errors import FileAccessError
from explorer.importers.checkpoints.gguf_files.container import Reader
from explorer.importers.checkpoints.gguf_files.seal import BLANK, DIGEST_KEY, DRIFT_KEY, seal
from explorer.importers.models import Origin
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.storage.destinations import Destination, writing
from explorer.storage.mapping import release
from explorer.targets.base import Written
from explorer.targets.llama_cpp.rope import Metadata
from explorer.targets.llama_cpp.settings import settings_of
from explorer.targets.llama_cpp.tensors import Tensor, rounding_notes, tensors_of
from explorer.targets.llama_cpp.tokenizer import tokenizer_metadata

_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    gguf.TokenType: GGUFValueType.INT32,
}
# llama.cpp changes how it reads special tokens if it finds one of these in a model's name.
_TELLING_NAMES = re.compile(r"phi-?3|modern-bert", re.IGNORECASE)
_PIECE_BYTES = 2**22
_ENTRY_BYTES = 112  # A tensor's name, shape, place and padding.
_GENERAL_BYTES = 1024  # The digest, the drift, the names and RoPE's divisors.


def write_gguf(
    destination: Destination, compiled: CompiledPlan, origin: Origin, drift: float
) -> Written:
    settings = settings_of(origin, compiled.graph.weights)
    vocabulary, notes = tokenizer_metadata(origin, settings.tokens)
    tensors, architecture = tensors_of(compiled, settings), settings.arrangement.architecture.name
    metadata: Metadata = {
        Keys.General.TYPE: "model",
        Keys.General.NAME: _TELLING_NAMES.sub("", origin.name).encode(errors="replace").decode(),
        Keys.General.FILE_TYPE: _file_type(tensors),
        Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        **({} if math.isnan(drift) else {DRIFT_KEY: float(drift)}),
        **settings.metadata,
        **vocabulary,
    }
    with writing(destination) as (scratch,):
        _write(scratch, architecture, {DIGEST_KEY: BLANK, **metadata}, tensors)
        seal(scratch)
        if not _holds(scratch, metadata, tensors):
            raise FileAccessError(
                f"{destination.path} did not read back as it was written. Nothing was changed."
            )
        size = scratch.stat().st_size
    opening = (
        f"It is a {architecture} model for llama.cpp, where it was not run. With its tokenizer, "
        f"the file has {size:,} bytes."
    )
    return Written(
        [destination],
        {name: tensor.data for name, tensor in tensors.items()},
        [opening, *notes, *rounding_notes(compiled)],
        {name: {"format": tensor.format} for name, tensor in tensors.items()},
    )


def header_bytes(origin: Origin, weights: Mapping[str, np.ndarray]) -> int:
    """Return a close upper bound on all that a file holds beside its weights."""
    settings = settings_of(origin, weights)
    metadata = {**settings.metadata, **tokenizer_metadata(origin, settings.tokens)[0]}
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "header"), origin.name, metadata, {})
        return path.stat().st_size + _ENTRY_BYTES * len(weights) + _GENERAL_BYTES


def _type_of(tensor: Tensor) -> GGMLQuantizationType:
    return GGMLQuantizationType[_FLOATS.get(tensor.format) or tensor.format.upper()]


def _file_type(tensors: Mapping[str, Tensor]) -> int:
    """Return the label that tools show for a file: the type of most of its weights."""
    counts = Counter[str]()
    for tensor in tensors.values():
        counts[_type_of(tensor).name] += math.prod(tensor.shape)
    ((name, _),), labels = counts.most_common(1), gguf.LlamaFileType.__members__
    return next(
        int(labels[x]) for x in (f"ALL_{name}", f"MOSTLY_{name}", f"MOSTLY_{name}_S") if x in labels
    )


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)


def _write(
    path: Path, architecture: str, metadata: Metadata, tensors: Mapping[str, Tensor]
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_key_value(key, value, GGUFValueType.ARRAY, _VALUE_TYPES[type(value[0])])
        else:
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for name, tensor in tensors.items():
        rows = _bytes_of(tensor.data)
        writer.add_tensor_info(name, rows.shape, rows.dtype, rows.nbytes, _type_of(tensor))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(_bytes_of(tensor.data))
            release(tensor.data)
    finally:
        writer.close()


def _holds(path: Path, metadata: Metadata, tensors: Mapping[str, Tensor]) -> bool:
    try:
        reader = Reader(path)
    except (ValueError, TypeError, LookupError):
        return False
    listed = [(x.name, x.tensor_type, tuple(x.shape[::-1]), x.n_bytes) for x in reader.tensors]
    if listed != [(name, _type_of(x), x.shape, x.data.nbytes) for name, x in tensors.items()]:
        return False
    # The file is read in pieces, since the pages of the reader's map would stay in memory.
    with path.open("rb") as stream:
        for found, tensor in zip(reader.tensors, tensors.values(), strict=True):
            stream.seek(found.data_offset)
            expected = _bytes_of(tensor.data).reshape(-1)
            for piece in np.split(expected, range(_PIECE_BYTES, expected.size, _PIECE_BYTES)):
                if stream.read(piece.size) != piece.tobytes():
                    return False
            release(tensor.data)
    return all(reader.value(key) == _as_stored(value) for key, value in metadata.items())


def _as_stored(value: Any) -> Any:
    first = value[0] if isinstance(value, list) else value
    return np.asarray(value, np.float32).tolist() if isinstance(first, float) else value
