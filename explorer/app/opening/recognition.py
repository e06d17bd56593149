"""Telling a PyTorch or Hugging Face model from the others, without importing either."""

import importlib.util
import os
import re
import sys
from typing import Any

from explorer.errors import UnsupportedError
from explorer.files import as_path

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(onnx|json|safetensors|params|pt|pth|bin|ckpt|np[yz]|h5|pb)$", re.I)
_NEEDED = ("torch", "onnxscript", "transformers")


def as_module_source(model: object) -> Any:
    """Return a ModuleSource for a module, a model's folder or a Hugging Face id, and else None."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        _require(_NEEDED[:2], "A PyTorch module")
    elif isinstance(model, str | os.PathLike) and os.path.isfile(as_path(model) / "config.json"):
        model = str(as_path(model))
        _require(_NEEDED, f"The Hugging Face model in {model}")
    elif isinstance(model, str) and _is_hub_id(model):
        _require(_NEEDED, f"There is no file {model}. A Hugging Face model of that name")
    else:
        return None
    from explorer.app.pytorch.module_sources import ModuleSource

    return ModuleSource.of(model)


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not (_FILE_SUFFIX.search(name) or os.path.exists(name))


def _require(packages: tuple[str, ...], subject: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"{subject} needs {', '.join(missing)}. Install the extra: `pip install '.[torch]'` in "
            "a clone of precision-explorer."
        )
