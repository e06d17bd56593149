"""The targets, by name and by the suffix of their files."""

from explorer.errors import InputError, did_you_mean
from explorer.storage.files import PathLike, as_path
from explorer.targets.base import Target
from explorer.targets.compressed_tensors.target import CompressedTensors
from explorer.targets.llama_cpp.target import LlamaCpp
from explorer.targets.mxnet import Mxnet
from explorer.targets.onnx.target import Onnx, OnnxRuntime
from explorer.targets.safetensors import Safetensors

TARGETS = {
    target.name: target
    for target in (Safetensors(), Onnx(), OnnxRuntime(), Mxnet(), LlamaCpp(), CompressedTensors())
}
SUFFIXES = tuple(dict.fromkeys(each.suffix for each in TARGETS.values() if each.suffix))


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        hint = did_you_mean(str(name), TARGETS)
        raise InputError(f"Unknown target {name!r}. Use one of {', '.join(TARGETS)}.{hint}")
    return TARGETS[name]


def target_of(path: PathLike, wanted: str | None = None) -> Target:
    """Return the target that writes files with this suffix: the wanted one, or else the first.

    Any other name is a folder's, if the wanted target writes one.
    """
    name = as_path(path).name
    for target in sorted(TARGETS.values(), key=lambda each: each.name != wanted):
        if target.suffix and name.lower().endswith(target.suffix):
            return target
    if writes_folder(wanted) and not name.lower().endswith((".json", ".html", ".htm")):
        return target_named(wanted)
    *others, last = SUFFIXES
    raise InputError(
        f"Cannot tell a format from {name!r}. End it in {', '.join(others)} or {last}."
    )


def writes_folder(name: str | None) -> bool:
    return name in TARGETS and not TARGETS[name].suffix


def formats_of(name: str | None) -> tuple[str, ...]:
    """Return the formats that a search chooses among by default."""
    return Target.formats if name is None else target_named(name).formats
