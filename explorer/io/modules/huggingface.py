"""Models of the ``transformers`` library, with their tokenizers and processors."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from explorer.errors import InputError, MissingFileError, ModelError, listing
from explorer.io.data.preprocessing import Preprocessing
from explorer.io.modules.adapter import first_line

_SETTINGS = ("generation_config", "config")
_SAMPLES = 2  # Of random input.


def load_pretrained(source: str) -> Any:
    """Return the model of an id or a folder, in its saved dtypes. None of its own code is run."""
    try:
        with _quiet():
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            names = config.architectures or [""]
            kind = getattr(transformers, names[0], transformers.AutoModel)
            model, report = kind.from_pretrained(
                source, dtype="auto", output_loading_info=True, trust_remote_code=False
            )
    except OSError as error:
        raise MissingFileError(
            f"{source} is no file here, and cannot be loaded as a Hugging Face model: "
            f"{first_line(error)}"
        ) from error
    except Exception as error:  # transformers passes on whatever its readers raise.
        raise ModelError(f"Cannot load the model {source}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise ModelError(
            f"The checkpoint of {source} lacks {listing(sorted(report['missing_keys']))}, which "
            "would be left random."
        )
    return model


def identity_of(model: Any) -> object:
    """The library's version and the configuration decide the graph."""
    settings = {
        key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"
    }
    return transformers.__version__, type(model).__name__, sorted(settings.items(), key=str)


def call_options(model: Any) -> dict[str, bool]:
    """A cache of keys and values is an output that no one compares."""
    parameters = inspect.signature(model.forward).parameters
    return {"use_cache": False} if "use_cache" in parameters else {}


def files_of(model: Any) -> tuple[Path, ...]:
    """Return the files of its folder, if it came from one."""
    folder = Path(model.name_or_path)
    return tuple(folder.resolve().glob("*")) if model.name_or_path and folder.is_dir() else ()


def folder_of(model: Any) -> Path | None:
    """Return the folder that it was read from, which for an id is in Hugging Face's cache."""
    with contextlib.suppress(OSError):
        config = transformers.utils.cached_file(
            model.name_or_path, "config.json", local_files_only=True
        )
        return Path(config).parent if config else None
    return None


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
    names = model.config.id2label or {}
    classes = [str(names.get(index, index)) for index in range(len(names))]
    classifies = "Classification" in type(model).__name__
    return Preprocessing(
        texts=functools.partial(_tokenized, model)
        if model.main_input_name == "input_ids"
        else None,
        images=functools.partial(_processed, model)
        if model.main_input_name == "pixel_values"
        else None,
        classes=classes if classifies else (),
        text_of=functools.partial(decoded, model.name_or_path),
    )


def decoded(source: str, ids: Sequence[int]) -> str | None:
    """Special tokens are left out, unless there is just one token."""
    with contextlib.suppress(InputError):
        return _helper(source, "AutoTokenizer").decode(ids, skip_special_tokens=len(ids) > 1)
    return None


def random_inputs(model: Any) -> dict[str, np.ndarray]:
    rng, name = np.random.default_rng(0), model.main_input_name
    if name == "input_ids":
        ids = rng.integers(model.get_input_embeddings().num_embeddings, size=(_SAMPLES, 16))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if name == "pixel_values":
        return _processed(
            model, list(rng.integers(256, size=(_SAMPLES, 256, 256, 3), dtype=np.uint8))
        )
    extractor = _helper(model.name_or_path, "AutoFeatureExtractor")
    noise = list(rng.normal(0, 0.1, (_SAMPLES, extractor.sampling_rate)))
    return _taken_by(
        model, extractor(noise, sampling_rate=extractor.sampling_rate, return_tensors="np")
    )


def _tokenized(model: Any, texts: Sequence[str]) -> dict[str, np.ndarray]:
    tokenizer = _helper(model.name_or_path, "AutoTokenizer")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 0)]
    longest = min((limit for limit in limits if 0 < (limit or 0) < 2**31), default=None)
    encoded = tokenizer(
        list(texts), padding=True, truncation=bool(longest), max_length=longest, return_tensors="np"
    )
    return _taken_by(model, encoded)


def _processed(model: Any, images: Sequence[Any]) -> dict[str, np.ndarray]:
    processor = _helper(model.name_or_path, "AutoImageProcessor")
    return _taken_by(model, processor(images=list(images), return_tensors="pt"))


def _taken_by(model: Any, features: Any) -> dict[str, np.ndarray]:
    parameters = inspect.signature(model.forward).parameters
    return {name: np.asarray(value) for name, value in features.items() if name in parameters}


def _helper(source: str, kind: str) -> Any:
    folder = Path(source).resolve()
    files = sorted(filter(Path.is_file, folder.glob("*"))) if source else []
    state = [(file, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    return _read_helper(source, kind, tuple(state))


@functools.lru_cache(maxsize=4)
def _read_helper(source: str, kind: str, _files: object) -> Any:
    """A folder's files are part of the key, since they may be saved again."""
    try:
        with _quiet():
            helper = getattr(transformers, kind).from_pretrained(source, trust_remote_code=False)
        # Without a vocabulary, transformers makes a tokenizer that knows only its special tokens.
        if kind == "AutoTokenizer" and len(helper) <= len(helper.get_added_vocab()) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise InputError(
            f"The model has no {kind.removeprefix('Auto')} at {source!r} ({first_line(error)}). "
            "Pass arrays as inputs."
        ) from error
    return helper


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    # Its own bars would stay in the cell. Those of downloads are not its own, and still show.
    set_hook = getattr(transformers.logging, "set_tqdm_hook", lambda _: None)
    hook = set_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        set_hook(hook)
        transformers.logging.set_verbosity(level)
