"""Finding and reading the files of a tokenizer or a processor."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import ExplorerError, InputError
from explorer.importers.data.preprocessing import Features
from explorer.storage.text_files import check_text_file, read_json_object

VOCABULARIES = ("vocab.txt", "vocab.json", "*.model", "*.spm")
PROCESSORS = ("processor_config.json", "preprocessor_config.json")
FILES = (
    *("config.json", "sentence_bert_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "normalizer.json"),
    "chat_template.jinja",
    *VOCABULARIES,
    *PROCESSORS,
)
TYPE_KEYS = ("image_processor_type", "feature_extractor_type", "auto_map")


def files_in(folder: Path, patterns: Sequence[str] = FILES) -> list[Path]:
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return [file for file in found if file.is_file() and not file.name.startswith(".")]


def config_in(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """Return a JSON file's settings, or none if it is unreadable: it may be another program's."""
    with contextlib.suppress(ExplorerError):
        return read_json_object(folder / name)
    return {}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' warnings and its own progress bars. Those of downloads still show."""
    # On import it warns if PyTorch is absent, which nothing here needs.
    logger = getLogger("transformers")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        from transformers import logging
    finally:
        logger.disabled = was_disabled
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **{**options, "disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(level)


@dataclass
class Folder:
    """Where a model's processors are saved, which is looked up when one is first used."""

    find: Callable[[], Path | None]  # It gives None if the model has no folder.
    # The arguments of a module's `forward`. Without them, a batch offers all that a graph may take.
    takes: Collection[str] | None = None

    @functools.cached_property
    def path(self) -> Path | None:
        return self.find()

    def load(self, read: Callable[[Path], Any], title: str) -> Any:
        """Return ``read(path)``, cached while the files are unchanged. ``title`` is for errors."""
        if self.path is None:
            raise InputError(f"The model has no {title}. Pass arrays as inputs.")
        files = [(file, file.stat()) for file in files_in(self.path)]
        state = tuple((file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in files)
        with explained(f"The model has no usable {title} in {self.path}"):
            return _read(read, self.path.absolute(), state)

    def taken(self, features: Mapping[str, Any], kind: str) -> Features:
        """Return the features that the model takes, with the tokens, pixels or wave first."""
        offered = sorted(features, key=lambda name: name.endswith("mask"))
        names = [name for name in offered if self.takes is None or name in self.takes]
        if offered[0] not in names:
            raise InputError(f"The inputs are {kind}, but the model takes no {offered[0]}.")
        return {name: np.asarray(features[name]) for name in names}


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Silence transformers, and turn its errors into an InputError that says ``failure``."""
    try:
        with quiet():
            yield
    except (ExplorerError, MemoryError):
        raise
    except Exception as error:  # transformers passes on whatever its readers raise.
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise InputError(f"{failure}: {cause}. Arrays can be passed instead.") from error


@functools.lru_cache(maxsize=4)
def _read(read: Callable[[Path], Any], folder: Path, _state: object) -> Any:
    """Check the files and call ``read``. Their state is in the key: they may be saved again."""
    for file in files_in(folder):
        check_text_file(file, "a tokenizer's or a processor's file")
    return read(folder)


def processor_settings(folder: Path, *parts: str) -> dict[str, Any]:
    """Return a processor's settings, from where transformers looks for them."""
    joint, alone = (folder / name for name in PROCESSORS)
    nested = read_json_object(joint) if joint.is_file() else {}
    found = next((nested[part] for part in parts if part in nested), None)
    return found or (read_json_object(alone) if alone.is_file() else {})
