"""What a model of the ``transformers`` library tells of itself: its files, tokens and classes."""

import contextlib
import functools
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import transformers

from explorer.errors import ExplorerError, InputError
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.data.pretrained import preprocessing_in, random_features
from explorer.importers.huggingface import repositories
from explorer.importers.huggingface.hub import Repository
from explorer.importers.torch.sentences import head_of

_SETTINGS = ("generation_config", "config")
_SAMPLES = 2  # Of random input.


def identity_of(model: Any) -> object:
    """The library's version, the configuration and the parts present decide the graph."""
    settings = {
        key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"
    }
    parts = list(model.state_dict()), repr(head_of(model))
    return transformers.__version__, type(model).__name__, sorted(settings.items(), key=str), parts


def call_options(model: Any) -> dict[str, bool]:
    """A cache of keys and values is an output that no one compares."""
    parameters = inspect.signature(model.forward).parameters
    return {"use_cache": False} if "use_cache" in parameters else {}


def files_in(folder: Path | None) -> tuple[Path, ...]:
    """Return the files of a folder that its model is read from."""
    if folder is None:
        return ()
    files = repositories.local_files(folder)
    with contextlib.suppress(ExplorerError):  # A module has been loaded, whatever they now hold.
        return tuple(f.resolve() for f in repositories.fetch_pytorch_model(files, folder.joinpath))
    return tuple((folder / file).resolve() for file in files)


def folder_of(model: Any) -> Path | None:
    """Return the folder that it was read from, which for an id is in Hugging Face's cache."""
    return _local_folder(model.name_or_path)


def _local_folder(source: str) -> Path | None:
    if not source or Path(source).is_dir():
        return Path(source) if source else None
    with contextlib.suppress(ValueError):  # It is not an id.
        config = huggingface_hub.try_to_load_from_cache(source, "config.json")
        return Path(config).parent if isinstance(config, str) else None
    return None


def _settings_folder(source: str) -> Path | None:
    """Whoever loaded a module by its id may not have downloaded its tokenizer."""
    if not source or Path(source).is_dir() or Path(source).is_absolute():
        return _local_folder(source)
    repository = Repository(source, None)
    paths = list(map(repository.fetch, repositories.settings_in("", repository.files)))
    return paths[0].parent if paths else None


def generates(model: Any) -> bool:
    """A classifier or a detector may have a decoder too, which needs no tokens from us."""
    return bool(model.config.is_encoder_decoder and model.can_generate())


def start_and_ends(model: Any) -> tuple[int, list[int]]:
    """Return the token with which a decoder starts, and those with which it ends."""

    def setting(name: str) -> Any:
        found = (getattr(getattr(model, owner, None), name, None) for owner in _SETTINGS)
        return next((value for value in found if value is not None), [])

    start = setting("decoder_start_token_id")
    if not isinstance(start, int):
        raise InputError("The model names no token to start from, so pass decoder_input_ids.")
    return start, np.ravel(setting("eos_token_id")).tolist()


def preprocessing_of(model: Any) -> Preprocessing:
    head, names = head_of(model), model.config.id2label or {}
    preprocessing = preprocessing_in(
        functools.cache(functools.partial(_settings_folder, str(model.name_or_path))),
        takes=set(inspect.signature(model.forward).parameters),
        **(vars(head.texts) if head else {}),
    )
    if "Classification" not in type(model).__name__:
        return replace(preprocessing, classes=())
    return replace(preprocessing, classes=[str(names.get(at, at)) for at in range(len(names))])


def random_inputs(model: Any) -> dict[str, np.ndarray]:
    if model.main_input_name != "input_ids":
        return random_features(preprocessing_of(model), model.main_input_name)
    count = model.get_input_embeddings().num_embeddings
    ids = np.random.default_rng(0).integers(count, size=(_SAMPLES, 16))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
