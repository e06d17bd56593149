"""The tokenizer, image processor and feature extractor that transformers reads from a folder.

transformers takes seconds to import, so it is imported only once one of them is used. No code from
the folder is run.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from logging import getLogger
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.errors import CorruptFileError, ExplorerError, InputError, UnsupportedError, listing
from explorer.importers.data.preprocessing import Features, Preprocessing
from explorer.storage.text_files import check_text_file, read_json_object

if TYPE_CHECKING:
    from PIL.Image import Image

VOCABULARIES = ("vocab.txt", "vocab.json", "*.model", "*.spm")
PROCESSORS = ("processor_config.json", "preprocessor_config.json")
FILES = (
    *("config.json", "sentence_bert_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "normalizer.json"),
    *VOCABULARIES,
    *PROCESSORS,
)
MAX_SIDE = 8192
MAX_CHARACTERS = 5_000_000  # Of one text. A tokenizer takes over 100 bytes for each.

_RANDOM_SAMPLES = 2
_USUAL_PADS = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type", "auto_map")
_GENERIC_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")
# Settings with which some processors compute something else under the same steps.
_SPECIAL_SETTINGS = ("keep_aspect_ratio", "include_top", "rescale_offset", "size_divisor")


def preprocessing_in(
    folder: Callable[[], Path | None],
    *,
    takes: Collection[str] | None = None,
    max_length: int | None = None,
    lower_case: bool = False,
    prompt: str = "",
    tokenizer: Any = None,
) -> Preprocessing:
    """Return preprocessing that reads its files when it is first used.

    Args:
        folder: Gives the folder, or None if the model has none.
        takes: The arguments of a module's ``forward``. Without them, a batch offers all that an
            exported graph may ask for.
        max_length: The tokens at which texts are cut, in place of the tokenizer's own limit.
        lower_case: Whether texts are put in lower case.
        prompt: What is put before each text.
        tokenizer: One that is already loaded.
    """
    files = _Files(folder, None if takes is None else frozenset(takes))
    texts = _Texts(files, max_length, lower_case, prompt, tokenizer)
    return Preprocessing(texts, _Images(files), _Audio(files), text_of=texts.text_of)


def random_features(preprocessing: Preprocessing, main_input: str) -> Features:
    """Return seeded noise, as images for ``pixel_values`` and otherwise as sounds."""
    from PIL import Image

    rng = np.random.default_rng(0)
    if main_input == "pixel_values" and preprocessing.images:
        pixels = rng.integers(256, size=(_RANDOM_SAMPLES, 256, 256, 3), dtype=np.uint8)
        return preprocessing.images([Image.fromarray(each) for each in pixels])
    if not (audio := preprocessing.audio):
        raise InputError(f"Nothing tells what the model's {main_input} looks like. Pass inputs.")
    return audio(list(rng.normal(0, 0.1, (_RANDOM_SAMPLES, audio.rate))))


def files_in(folder: Path, patterns: Sequence[str] = FILES) -> list[Path]:
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return [file for file in found if file.is_file() and not file.name.startswith(".")]


def config_in(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """Any program may have left a config.json, so one that cannot be read counts as empty."""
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
class _Files:
    find: Callable[[], Path | None]
    takes: frozenset[str] | None

    @functools.cached_property
    def folder(self) -> Path | None:
        return self.find()

    def load(self, read: Callable[[Path], Any], title: str) -> Any:
        if self.folder is None:
            raise InputError(f"The model has no {title}. Pass arrays as inputs.")
        files = [(file, file.stat()) for file in files_in(self.folder)]
        state = tuple((file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in files)
        with _explained(f"The model has no usable {title} in {self.folder}"):
            return _read(read, self.folder.absolute(), state)

    def taken(self, features: Mapping[str, Any], kind: str) -> Features:
        """Return those that the model takes, with the tokens, pixels or wave first."""
        offered = sorted(features, key=lambda name: name.endswith("mask"))
        names = [name for name in offered if self.takes is None or name in self.takes]
        if offered[0] not in names:
            raise InputError(f"The inputs are {kind}, but the model takes no {offered[0]}.")
        return {name: np.asarray(features[name]) for name in names}


@dataclass
class _Texts:
    files: _Files
    max_length: int | None
    lower_case: bool
    prompt: str
    given: Any

    def __call__(self, texts: Sequence[str], length: int | None = None, /) -> Features:
        if (longest := max(map(len, texts))) > MAX_CHARACTERS:
            raise InputError(
                f"A text has {longest:,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
            )
        tokenizer, limit = self._tokenizer, length or self._limit
        whole = [self.prompt + text for text in texts]
        # Eager modules treat absent token types otherwise than zeros, but a graph needs all inputs.
        is_graph = self.files.takes is None
        with _explained("The tokenizer cannot encode the texts"):
            encoded = tokenizer(
                [text.lower() for text in whole] if self.lower_case else whole,
                padding="max_length" if length else True,
                truncation=limit is not None,
                max_length=limit,
                return_attention_mask=True,
                return_token_type_ids=is_graph or None,
                return_tensors="np",
            )
        mask = encoded["attention_mask"]
        if not mask.any(1).all():
            raise InputError(
                f"The text {texts[mask.any(1).argmin()]!r} has no tokens. Leave it out."
            )
        positions = {"position_ids": np.maximum(mask.cumsum(1) - 1, 0)} if is_graph else {}
        return self.files.taken({**encoded, **positions}, "texts")

    def text_of(self, tokens: Sequence[int]) -> str | None:
        """Special tokens are left out, unless there is just one token."""
        with contextlib.suppress(ExplorerError), _explained("The tokens cannot be decoded"):
            return self._tokenizer.decode(list(tokens), skip_special_tokens=len(tokens) > 1)
        return None

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self.given is None:
            return self.files.load(_read_tokenizer, "tokenizer")
        return self.given if self.given.pad_token else _padded(copy.deepcopy(self.given))

    @functools.cached_property
    def _limit(self) -> int | None:
        if self.max_length:
            return self.max_length
        config = config_in(self.files.folder) if self.files.folder else {}
        positions = map(config.get, ("max_position_embeddings", "n_positions"))
        limits = [self._tokenizer.model_max_length, *positions]
        # A tokenizer without a limit states 1e30.
        return min((n for n in limits if isinstance(n, int) and 0 < n < 2**31), default=None)


@dataclass
class _Images:
    files: _Files

    def __call__(self, images: Sequence["Image"]) -> Features:
        processor = self._processor
        with _explained("The image processor cannot prepare the images"):
            from transformers.utils import is_torch_available

            for image in images:
                _check_resized(image, processor)
            # Some that need PyTorch return nothing else.
            kind = "pt" if is_torch_available() else "np"
            features = processor(images=list(images), return_tensors=kind)
        return self.files.taken(features, "images")

    @functools.cached_property
    def _processor(self) -> Any:
        return self.files.load(_read_image_processor, "image processor")


@dataclass
class _Audio:
    files: _Files

    @property
    def rate(self) -> int:
        return self._extractor.sampling_rate

    @property
    def max_samples(self) -> int | None:
        return getattr(self._extractor, "n_samples", None)

    def __call__(self, waves: Sequence[np.ndarray], /) -> Features:
        extractor = self._extractor
        with _explained("The feature extractor cannot prepare the sounds"):
            features = extractor(list(waves), sampling_rate=self.rate, return_tensors="np")
        return self.files.taken(features, "sounds")

    @functools.cached_property
    def _extractor(self) -> Any:
        return self.files.load(_read_feature_extractor, "feature extractor")


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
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
    """The state of the files is part of the key, since they may be saved again."""
    for file in files_in(folder):
        check_text_file(file, "a tokenizer's or a processor's file")
    return read(folder)


def _read_tokenizer(folder: Path) -> Any:
    import transformers

    settings = folder / "tokenizer_config.json"
    is_typed = settings.is_file() and {"tokenizer_class", "auto_map"} & set(
        read_json_object(settings)
    )
    options = {"trust_remote_code": False, "local_files_only": True}
    if "model_type" in config_in(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    else:
        # An empty configuration keeps it from reading a config.json that is another program's.
        kind = transformers.AutoTokenizer if is_typed else transformers.TokenizersBackend
        config = {"config": transformers.PreTrainedConfig()} if is_typed else {}
        tokenizer = kind.from_pretrained(folder, **options, **config)
    # Without a vocabulary, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1 and not files_in(
        folder, ["tokenizer.json"]
    ):
        raise ValueError("it has no vocabulary")
    return _padded(tokenizer)


def _padded(tokenizer: Any) -> Any:
    """Give a tokenizer a padding token if it has none. The mask hides it, so any will do."""
    if tokenizer.pad_token is None:
        known = tokenizer.get_vocab()
        usual = (tokenizer.eos_token, *_USUAL_PADS, min(known, key=known.get))
        tokenizer.pad_token = next(token for token in usual if token in known)
    return tokenizer


def _settings(folder: Path, *parts: str) -> dict[str, Any]:
    """Return a processor's settings, from where transformers looks for them."""
    joint, alone = (folder / name for name in PROCESSORS)
    nested = read_json_object(joint) if joint.is_file() else {}
    found = next((nested[part] for part in parts if part in nested), None)
    return found or (read_json_object(alone) if alone.is_file() else {})


def _read_image_processor(folder: Path) -> Any:
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    settings, config = _settings(folder, "image_processor"), config_in(folder)
    if "sampling_rate" in settings or not (settings or "pretrained_cfg" in config):
        raise ValueError("no file there says how to scale images")
    is_known = config.get("model_type") in IMAGE_PROCESSOR_MAPPING_NAMES
    if settings and not is_known and settings.keys().isdisjoint(_TYPE_KEYS):
        return _untyped_image_processor(settings, folder)
    processor = transformers.AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    # Older versions saved null for the default, on which newer ones fail.
    if getattr(processor, "crop_pct", 1) is None:
        processor.crop_pct = getattr(type(processor), "crop_pct", None)
    return processor


def _untyped_image_processor(settings: dict[str, Any], folder: Path) -> Any:
    """Return transformers' generic processor, if the settings mean the same to every model."""
    import transformers

    special = [
        key
        for key, value in settings.items()
        if value
        and key not in _GENERIC_STEPS
        and (key.startswith("do_") or key in _SPECIAL_SETTINGS)
    ]
    if isinstance(settings.get("size"), int) and settings.get("do_center_crop"):
        special.append("a size that may be a square or the shorter side")
    if special:
        raise UnsupportedError(
            f"The image processor in {folder} asks for {listing(special)}, whose meaning depends "
            'on its type. Name that in its settings, as "image_processor_type".'
        )
    steps = {"do_resize": "size" in settings, "do_normalize": "image_mean" in settings}
    settings = {"do_rescale": True, "resample": 2, **steps, **settings}
    if isinstance(settings.get("size"), int) and settings.get("max_size"):
        settings["size"] = {"shortest_edge": settings["size"], "longest_edge": settings["max_size"]}
    if settings.get("crop_pct"):
        return transformers.ConvNextImageProcessorPil.from_dict(settings)
    return transformers.PilBackend.from_dict(settings)


def _check_resized(image: "Image", processor: Any) -> None:
    """A thin image grows without bound when its shorter side is enlarged."""
    size, crop, pad = (
        dict(getattr(processor, name, None) or {}) for name in ("size", "crop_size", "pad_size")
    )
    sides = [each.get(key) or 0 for each in (size, crop, pad) for key in ("height", "width")]
    if shorter := size.get("shortest_edge"):
        longer = shorter * max(image.size) // min(image.size)
        # With a longest_edge, some processors count both in pixels of area.
        sides.append(0 if size.get("longest_edge") else longer)
    if max(sides) > MAX_SIDE:
        raise InputError(
            f"An image of {image.width} × {image.height} would be resized to {max(sides):,} pixels "
            f"a side, and the limit is {MAX_SIDE:,}."
        )


def _read_feature_extractor(folder: Path) -> Any:
    import transformers

    settings = _settings(folder, "feature_extractor", "audio_processor")
    rate = settings.get("sampling_rate", 16_000)
    if not settings or "image_mean" in settings:
        raise ValueError("no file there says how to prepare sounds")
    if not isinstance(rate, int) or not 1000 <= rate <= 384_000:
        raise CorruptFileError(f"The feature extractor in {folder} has the sampling_rate {rate!r}.")
    is_typed = "model_type" in config_in(folder) or not settings.keys().isdisjoint(_TYPE_KEYS)
    if not is_typed and "sampling_rate" in settings and settings.get("feature_size", 1) == 1:
        # It passes the wave on, normalised if the settings say so.
        return transformers.Wav2Vec2FeatureExtractor.from_dict({"do_normalize": False, **settings})
    return transformers.AutoFeatureExtractor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
