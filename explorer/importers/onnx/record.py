"""What an ONNX export records in order to load here as the model that it was.

Its metadata is that of the castable checkpoint, and says which initializer holds each of that
checkpoint's tensors. Digests tell whether another tool has changed the graph or the weights since.
"""

import base64
import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from explorer.castable.file import Castable, Content, castable_from, is_edited
from explorer.errors import CorruptFileError, ExplorerError
from explorer.importers.onnx.tensors import (
    CODES,
    DTYPES,
    array_of,
    from_raw_bytes,
    parse,
    raw_bytes,
)
from explorer.storage.safetensors import OWN_PREFIX

SPARE_BYTES = 2**14  # A tensor that no node reads is kept in the metadata if it is this small.
_TENSORS, _DIGEST = f"{OWN_PREFIX}tensors", f"{OWN_PREFIX}digest"


def write(model: onnx.ModelProto, content: Content, places: Mapping[str, dict[str, Any]]) -> None:
    """Add the record. ``places`` says which initializer is each tensor, and in what form."""
    entries = {
        name: {"type": CODES[array.dtype], "shape": array.shape}
        | (places.get(name) or {"base64": base64.b64encode(array.tobytes()).decode()})
        for name, array in content.tensors.items()
    }
    own = {_TENSORS: json.dumps(entries, separators=(",", ":")), _DIGEST: _digest(model)}
    for key, text in {**content.metadata, **own}.items():
        model.metadata_props.add(key=key, value=text)


def properties(model: onnx.ModelProto) -> dict[str, str]:
    """Return the metadata that is the model's own."""
    return {e.key: e.value for e in model.metadata_props if not str(e.key).startswith(OWN_PREFIX)}


def has_record(model: onnx.ModelProto) -> bool:
    """Whether it began as an export, even if another tool has changed it since."""
    return _DIGEST in _metadata(model)


def unchanged_export(path: Path) -> onnx.ModelProto | None:
    """Return a file's model, without external data, if it is an export as we wrote it."""
    with contextlib.suppress(ExplorerError):
        if path.is_file() and _recorded_tensors(model := parse(path), path) is not None:
            return model
    return None


def read(model: onnx.ModelProto, path: Path) -> Castable | None:
    """Return what an export records, or None if the file is not one or has been changed."""
    tensors = _recorded_tensors(model, path)
    return None if tensors is None else castable_from(tensors, _metadata(model), path)


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _recorded_tensors(model: onnx.ModelProto, path: Path) -> dict[str, np.ndarray] | None:
    metadata = _metadata(model)
    if _DIGEST not in metadata or metadata[_DIGEST] != _digest(model):
        return None
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def tensor(entry: Mapping[str, Any]) -> np.ndarray:
        if "initializer" in entry:
            array = array_of(initializers[entry["initializer"]], path)
            if codes := entry.get("codes"):
                array = from_raw_bytes(raw_bytes(array), DTYPES[codes["type"]], codes["shape"])
            content = raw_bytes(array.T if entry.get("transposed") else array)
            content = content ^ np.uint8(entry["xor"]) if "xor" in entry else content
        else:
            content = np.frombuffer(base64.b64decode(entry["base64"]), np.uint8)
        return content.view(DTYPES[entry["type"]]).reshape(entry["shape"])

    try:
        tensors = {name: tensor(entry) for name, entry in json.loads(metadata[_TENSORS]).items()}
    except CorruptFileError:
        raise
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise CorruptFileError(f"The list of tensors in {path} is corrupt: {error}.") from error
    return None if is_edited(sorted(tensors.items()), metadata) else tensors


def _digest(model: onnx.ModelProto) -> str:
    """Hash all that decides the outputs, other than the weights' values."""
    graph, digest = model.graph, hashlib.sha256()
    for part in (*model.opset_import, *graph.input, *graph.output, *graph.node):
        digest.update(part.SerializeToString(deterministic=True))
    layout = sorted((each.name, each.data_type, list(each.dims)) for each in graph.initializer)
    digest.update(json.dumps(layout).encode())
    return digest.hexdigest()
