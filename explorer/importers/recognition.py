"""Finding a Hugging Face model's files, and telling PyTorch's models from the others."""

import importlib.util
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.errors import InputError, UnsupportedError
from explorer.graph.graph import Graph
from explorer.importers.data.binding import is_instance
from explorer.importers.huggingface import repositories
from explorer.importers.huggingface.hub import Repository
from explorer.importers.huggingface.sentence_files import MODULES, has_embedding
from explorer.progress import progress
from explorer.storage.files import as_path

if TYPE_CHECKING:
    from explorer.importers.torch.source import ModuleSource

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_FILE = re.compile(r"hf://(?P<name>[^/]+/[^/]+)(/(?P<file>.+))?")
_FILE_SUFFIX = re.compile(r"\.(onnx|json|safetensors|params|pt|pth|bin|ckpt|np[yz]|h5|pb)$", re.I)
_NEEDED = ("torch", "onnxscript")


def located(model: object, revision: str | None) -> object:
    """Download what a Hugging Face id names, and return its folder or its ONNX file.

    A model's folder that has only an ONNX file gives that file. Anything else is returned as it is.
    """
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision must be a branch, a tag or a commit, not {revision!r}.")
    if isinstance(model, str) and (match := _HUB_FILE.fullmatch(model)):
        return _downloaded(match["name"], match["file"], revision)
    if isinstance(model, str) and _is_hub_id(model):
        return _downloaded(model, None, revision)
    if revision is not None:
        raise InputError("revision is only for a model that is given by its Hugging Face id.")
    if folder := _model_folder(model):
        files = repositories.local_files(folder)
        has_onnx = any(file.lower().endswith(".onnx") for file in files)
        if has_onnx and not repositories.has_pytorch_model(files):
            return folder / repositories.onnx_file(files, str(folder))
    return model


def as_module_source(model: Any, like: Graph | None = None) -> "ModuleSource | None":
    """Return the source of a module or a Hugging Face folder, and None for any other model.

    A sentence model is only its encoder if it is to be ``like`` a graph without the embedding.
    """
    embeds = like is None or has_embedding(like)
    if is_instance(model, "torch", "Module"):
        _require_torch("A PyTorch module")
        from explorer.importers.huggingface.modules.source import source_of
        from explorer.importers.torch.snapshot import unwrapped

        return source_of(unwrapped(model), embeds=embeds)
    if folder := _model_folder(model):
        _require_torch(f"The Hugging Face model in {folder}")
        from explorer.importers.huggingface.modules.folder_source import FolderSource

        return FolderSource(folder, embeds=embeds)
    return None


def _downloaded(name: str, file: str | None, revision: str | None) -> Path:
    with progress(f"Downloading {name}"):
        repository = Repository(name, revision)
        files = repository.files
        if file is None and repositories.has_pytorch_model(files):
            _require_torch(f"The Hugging Face model {name}")
            repositories.fetch_pytorch_model(files, repository.fetch)
            return repository.fetch(MODULES if MODULES in files else "config.json").parent
        file = file or repositories.onnx_file(files, f"hf://{name}")
        if not file.lower().endswith(".onnx"):
            raise InputError(f"Only an ONNX file of a repository can be named, not {file}.")
        return repositories.fetch_onnx_model(file, files, repository.fetch)


def _model_folder(model: object) -> Path | None:
    if not isinstance(model, str | os.PathLike):
        return None
    folder = as_path(model)
    return folder if any(os.path.isfile(folder / n) for n in ("config.json", MODULES)) else None


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not (_FILE_SUFFIX.search(name) or os.path.exists(name))


def _require_torch(subject: str) -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"{subject} needs {', '.join(missing)}. Install the extra: `pip install '.[torch]'` in "
            "a clone of precision-explorer."
        )
