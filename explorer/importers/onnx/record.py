"""What an ONNX export records in order to load here as the model that it was.

Its metadata is that of the castable checkpoint, and says which initializer holds each of that
checkpoint's tensors. A digest tells whether another tool has changed the graph since.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from explorer.castable.file import Castable, Content, castable_from
from explorer.errors import CorruptFileError
from explorer.importers.onnx.tensors import CODES, DTYPES, array_of, parse, raw_bytes
from explorer.storage.safetensors import OWN_PREFIX

SPARE_BYTES = 2**14  # A tensor that no node reads is kept in the metadata if it is this small.
_TENSORS, _DIGEST = f"{OWN_PREFIX}tensors", f"{OWN_PREFIX}digest"


def write(model: onnx.ModelProto, content: Content, places: Mapping[str, dict[str, Any]]) -> None:
    """Add the record. ``places`` says which initializer is each tensor, and if transposed."""
    entries = {
        name: {"type": CODES[array.dtype], "shape": array.shape}
        | (places.get(name) or {"base64": base64.b64encode(array.tobytes()).decode()})
        for name, array in content.tensors.items()
    }
    entries_text = json.dumps(entries, separators=(",", ":"))
    for key, text in {**content.metadata, _TENSORS: entries_text, _DIGEST: _digest(model)}.items():
        model.metadata_props.add(key=key, value=text)


def properties(model: onnx.ModelProto) -> dict[str, str]:
    """Return the metadata that is the model's own."""
    return {e.key: e.value for e in model.metadata_props if not str(e.key).startswith(OWN_PREFIX)}


def is_outdated(model: onnx.ModelProto) -> bool:
    """Whether an export has been through a tool that changed its graph and kept its metadata."""
    return any(e.key == _DIGEST and e.value != _digest(model) for e in model.metadata_props)


def unchanged_export(path: Path) -> onnx.ModelProto | None:
    """Return a file's model, without external data, if it is an export as we wrote it."""
    if not path.is_file():
        return None
    try:
        model = parse(path)
    except CorruptFileError:
        return None
    digests = [entry.value for entry in model.metadata_props if entry.key == _DIGEST]
    return model if digests and digests == [_digest(model)] else None


def read(model: onnx.ModelProto, path: Path) -> Castable | None:
    """Return what an export records, or None if the file is not one or has been changed."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if _DIGEST not in metadata or is_outdated(model):
        return None
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def tensor(entry: Mapping[str, Any]) -> np.ndarray:
        if "initializer" in entry:
            array = array_of(initializers[entry["initializer"]], path)
            content = raw_bytes(array.T if entry.get("transposed") else array)
        else:
            content = np.frombuffer(base64.b64decode(entry["base64"]), np.uint8)
        return content.view(DTYPES[entry["type"]]).reshape(entry["shape"])

    try:
        tensors = {name: tensor(entry) for name, entry in json.loads(metadata[_TENSORS]).items()}
    except CorruptFileError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptFileError(f"The list of tensors in {path} is corrupt: {error}.") from error
    return castable_from(tensors, metadata, path)


def _digest(model: onnx.ModelProto) -> str:
    """Hash all that decides the outputs, other than the weights' values."""
    graph, digest = model.graph, hashlib.sha256()
    for part in (*model.opset_import, *graph.input, *graph.output, *graph.node):
        digest.update(part.SerializeToString(deterministic=True))
    layout = sorted((each.name, each.data_type, list(each.dims)) for each in graph.initializer)
    digest.update(json.dumps(layout).encode())
    return digest.hexdigest()
