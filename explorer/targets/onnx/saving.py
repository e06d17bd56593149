"""Saving a drafted model: inline or with external data, and checked before it is in place."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from explorer.errors import FileAccessError, UnsupportedError
from explorer.importers.onnx.record import unchanged_export
from explorer.importers.onnx.tensors import array_of, data_files, raw_bytes
from explorer.storage.destinations import Destination, Kind, writing
from explorer.targets.onnx.model import Draft

LARGEST_INLINE_FILE = 2**31 - 2**20  # Bytes. Protobuf's limit, less room for the length fields.
_PAGE = 4096  # Runtimes map external tensors into memory if they start on a page.


def onnx_destinations(path: Path) -> tuple[Destination, Destination]:
    """Return the model's, and that of its external data."""

    def is_its_data(data: Path) -> bool:
        model = unchanged_export(path)
        return model is not None and data.resolve() in data_files(model, path)

    own = Kind("an earlier export", lambda file: unchanged_export(file) is not None, is_model=True)
    its_data = Kind("the data of an earlier export", is_its_data, is_model=True)
    return Destination(path, own), Destination(Path(f"{path}.data"), its_data)


def needed(draft: Draft, destinations: Sequence[Destination]) -> Sequence[Destination]:
    """Return the model's destination, and that of its data only if it is too large without."""
    size = draft.model.ByteSize() + sum(content.size for content in draft.contents.values())
    return destinations[:1] if size <= LARGEST_INLINE_FILE else destinations


@contextlib.contextmanager
def saving(draft: Draft, destinations: Sequence[Destination]) -> Iterator[Path]:
    """Yield a checked copy of the model, which is put in place only if the block succeeds."""
    paths = [Path(each.path) for each in destinations]
    with writing(*destinations) as scratches:
        # The model finds its data by name, so both are tried under their final names.
        copies = [scratches[0].with_name(path.name) for path in paths]
        _write(draft, *copies)
        _check(draft, copies[0], paths[0])
        yield copies[0]
        for copy, scratch in zip(copies, scratches, strict=True):
            shutil.move(copy, scratch)


def write_unchecked(draft: Draft, path: Path) -> None:
    _write(draft, *(Path(each.path) for each in needed(draft, onnx_destinations(path))))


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
