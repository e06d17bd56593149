"""Reading a GGUF file's weights, under the names and in the arrangement of transformers."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import Keys

from explorer.errors import CorruptFileError, ExplorerError, UnsupportedError, listing
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.layout import QuantLayout
from explorer.importers.checkpoints.gguf_files.architectures import ARCHITECTURES, Arrangement
from explorer.importers.checkpoints.gguf_files.container import Reader
from explorer.importers.checkpoints.gguf_files.seal import DRIFT_KEY, is_sealed
from explorer.quantize.gguf_packing import unpacked
from explorer.quantize.tensor import QuantizedTensor
from explorer.storage.mapping import open_content, release

_FLOATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_SETTINGS = ("rope_freqs.weight",)  # The model's own configuration says the same.


class GgufWeights(NamedTuple):
    arrays: dict[str, np.ndarray]  # Every weight as floats.
    blocks: dict[str, QuantizedTensor]  # Those that are in one of our block types.
    notes: tuple[str, ...]
    drift: float | None  # As measured when we exported it.


def read_gguf(path: Path) -> GgufWeights:
    try:
        return _read(path)
    except ExplorerError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise CorruptFileError(f"{path} is truncated or corrupt: {error}.") from error


def _read(path: Path) -> GgufWeights:
    arrays, blocks, others = {}, dict[str, QuantizedTensor](), Counter[str]()
    with open_content(path) as content:
        reader = Reader(path)
        arrangement = _arrangement(reader, path)
        names = {theirs: ours for ours, theirs in arrangement.file_names().items()}
        tensors = [each for each in reader.tensors if each.name not in _SETTINGS]
        if unknown := [each.name for each in tensors if each.name not in names]:
            raise UnsupportedError(
                f"{path} has {listing(unknown, 3)}, which transformers' dense "
                f"{arrangement.architecture.name} models lack."
            )
        for tensor in tensors:
            name, kind = names[tensor.name], tensor.tensor_type.name
            shape = tuple(tensor.shape[::-1].tolist())
            data = content.span(tensor.data_offset, tensor.n_bytes, 4)
            if dtype := _FLOATS.get(kind):
                arrays[name] = arrangement.from_file(name, data.view(dtype.dtype).reshape(shape))
            elif (fmt := GGUF_TYPES.get(kind.lower())) and len(shape) == 2:
                rows = arrangement.from_file(name, data.reshape(shape[0], -1))
                blocks[name] = unpacked(name, QuantLayout.of_weight(fmt, (1,)), rows, shape)
                with np.errstate(over="ignore", invalid="ignore"):
                    arrays[name] = blocks[name].dequantized()
            else:
                values = _dequantized(data, tensor, path).reshape(shape)
                arrays[name] = arrangement.from_file(name, values)
                others[kind.lower()] += 1
            release(data)
        drift = reader.value(DRIFT_KEY) if is_sealed(path) else None
    note = (
        f"{path.name} has tensors of types that are no formats here: "
        f"{listing(f'{count} {kind}' for kind, count in others.items())}. They were loaded as the "
        "float32 values that they stand for, and the memory counts them so."
    )
    return GgufWeights(arrays, blocks, (note,) * bool(others), drift)


def _arrangement(reader: Reader, path: Path) -> Arrangement:
    name = reader.value(Keys.General.ARCHITECTURE)
    if (reader.value(Keys.Split.LLM_KV_SPLIT_COUNT) or 1) > 1:
        raise UnsupportedError(f"{path} is one part of a model. Join them with llama-gguf-split.")
    if reader.byte_order != "I":
        raise UnsupportedError(f"{path} is for a processor with the other byte order.")
    if name not in ARCHITECTURES:
        raise UnsupportedError(
            f"{path} has the architecture {name!r}. Only {listing(ARCHITECTURES)} can be read."
        )

    def count(key: str, default: int | None = None) -> int:
        value = reader.value(key := key.format(arch=name)) or default
        if type(value) is not int or value < 1:
            raise ValueError(f"its {key} is {value}")
        return value

    blocks, heads = count(Keys.LLM.BLOCK_COUNT), count(Keys.Attention.HEAD_COUNT)
    if blocks > len(reader.tensors):
        raise ValueError(f"it has {len(reader.tensors)} tensors for {blocks} blocks")
    key_heads = count(Keys.Attention.HEAD_COUNT_KV, heads)
    return Arrangement(ARCHITECTURES[name], blocks, heads, key_heads)


def _dequantized(data: np.ndarray, tensor: gguf.ReaderTensor, path: Path) -> np.ndarray:
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return gguf.dequantize(data, tensor.tensor_type)
    except NotImplementedError as error:
        raise UnsupportedError(
            f"{path} holds {tensor.name} in {tensor.tensor_type.name}, which the gguf package "
            "cannot dequantise."
        ) from error
