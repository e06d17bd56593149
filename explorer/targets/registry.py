"""The targets, by name and by the suffix of their files."""

from explorer.errors import InputError, did_you_mean
from explorer.storage.files import PathLike, as_path
from explorer.targets.base import Target
from explorer.targets.llama_cpp.target import LlamaCpp
from explorer.targets.mxnet import Mxnet
from explorer.targets.onnx.target import Onnx, OnnxRuntime
from explorer.targets.safetensors import Safetensors

TARGETS = {
    target.name: target for target in (Safetensors(), Onnx(), OnnxRuntime(), Mxnet(), LlamaCpp())
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        hint = did_you_mean(str(name), TARGETS)
        raise InputError(f"Unknown target {name!r}. Use one of {', '.join(TARGETS)}.{hint}")
    return TARGETS[name]


def target_of(path: PathLike, wanted: str | None = None) -> Target:
    """Return the target that writes files with this suffix: the wanted one, or else the first."""
    name = as_path(path).name
    for target in sorted(TARGETS.values(), key=lambda each: each.name != wanted):
        if name.lower().endswith(target.suffix):
            return target
    *others, last = dict.fromkeys(target.suffix for target in TARGETS.values())
    raise InputError(
        f"Cannot tell a format from {name!r}. End it in {', '.join(others)} or {last}."
    )


def formats_of(name: str | None) -> tuple[str, ...]:
    """Return the formats that a search chooses among by default."""
    return Target.formats if name is None else target_named(name).formats
