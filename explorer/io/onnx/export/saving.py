"""Saving a drafted model: inline or with external data, and checked before it is in place."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from explorer.errors import FileAccessError, UnsupportedError
from explorer.files import replacing
from explorer.io.onnx.export.model import Draft
from explorer.io.onnx.tensors import array_of, raw_bytes

LARGEST_INLINE_FILE = 2**31 - 2**20  # Bytes. Protobuf's limit, less room for the length fields.
_PAGE = 4096  # Runtimes map external tensors into memory if they start on a page.


def paths_of(draft: Draft, path: Path) -> tuple[Path, ...]:
    """Return the model's path, and that of its external data if it is too large without."""
    size = draft.model.ByteSize() + sum(content.size for content in draft.contents.values())
    return (path,) if size <= LARGEST_INLINE_FILE else (path, Path(f"{path}.data"))


@contextlib.contextmanager
def saving(draft: Draft, paths: tuple[Path, ...]) -> Iterator[Path]:
    """Yield a checked copy of the model, which replaces ``paths`` only if the block succeeds."""
    with contextlib.ExitStack() as stack:
        scratches = [stack.enter_context(replacing(path)) for path in paths]
        # The model finds its data by name, so both are tried under their final names.
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(".partial", ".", scratches[0].parent)
        )
        copies = [Path(folder, path.name) for path in paths]
        _write(draft, *copies)
        _check(draft, copies[0], paths[0])
        yield copies[0]
        for copy, scratch in zip(copies, scratches, strict=True):
            os.replace(copy, scratch)


def _write(draft: Draft, path: Path, data: Path | None = None) -> None:
    model = onnx.ModelProto()
    model.CopyFrom(draft.model)
    pending = [each for each in model.graph.initializer if each.data_location == each.EXTERNAL]
    if data is None:
        for tensor in pending:
            tensor.ClearField("data_location")
            tensor.raw_data = draft.contents[tensor.name].tobytes()
    else:
        with data.open("wb") as stream:
            for tensor in pending:
                content = draft.contents[tensor.name]
                stream.write(bytes(-stream.tell() % _PAGE))
                entries = {"location": data.name, "offset": stream.tell(), "length": content.size}
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
                stream.write(content.data)
    path.write_bytes(model.SerializeToString())


def _check(draft: Draft, copy: Path, target: Path) -> None:
    try:
        onnx.checker.check_model(copy, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"The model is not valid as ONNX, so {target} was not written: {str(error).strip()}"
        ) from error
    saved = onnx.load_model_from_string(copy.read_bytes()).graph.initializer
    if [tensor.name for tensor in saved] != list(draft.contents) or not all(
        np.array_equal(raw_bytes(array_of(tensor, copy)), draft.contents[tensor.name])
        for tensor in saved
    ):
        raise FileAccessError(f"{target} did not read back as written. Nothing was changed.")
