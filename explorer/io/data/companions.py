"""The tokenizer, processor and class names that Hugging Face saves beside a model file."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.errors import CorruptFileError, ExplorerError, InputError, UnsupportedError
from explorer.io.containers.text_files import read_json_object, read_text
from explorer.io.data.image_processor import process_images
from explorer.io.data.preprocessing import Preprocessing

if TYPE_CHECKING:
    from PIL.Image import Image

_USUAL_PADS = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")


def preprocessing_beside(model: Path) -> Preprocessing:
    """Look beside the file, then a folder up: repositories keep their exports in ``onnx/``."""

    def find(name: str) -> Path | None:
        files = (folder / name for folder in model.absolute().parents[:2])
        return next((file for file in files if file.is_file()), None)

    tokenizer, processor = find("tokenizer.json"), find("preprocessor_config.json")

    def images(batch: Sequence["Image"]) -> dict[str, np.ndarray]:
        assert processor is not None
        return {"pixel_values": process_images(batch, read_json_object(processor), processor)}

    return Preprocessing(
        texts=_Tokenizer(tokenizer) if tokenizer else None,
        images=images if processor else None,
        classes=_class_names(find("config.json")),
        text_of=_Tokenizer(tokenizer).text_of if tokenizer else Preprocessing.text_of,
    )


class _Tokenizer:
    """Its file is read only when there are texts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __call__(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        tokenizer = self._tokenizer
        try:
            encodings = tokenizer.encode_batch(list(texts))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self._path} cannot encode the texts: {error}.") from error
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        for text, count in zip(texts, mask.sum(1), strict=True):
            if not count:
                raise InputError(f"The text {text!r} has no tokens. Leave it out.")
        return {
            "input_ids": np.array([each.ids for each in encodings], np.int64),
            "attention_mask": mask,
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
        }

    def text_of(self, tokens: Sequence[int]) -> str | None:
        with contextlib.suppress(ExplorerError):
            return self._tokenizer.decode(list(tokens), skip_special_tokens=len(tokens) > 1)
        return None

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise UnsupportedError(
                'Texts need the tokenizers library: pip install "tokenizers<1".'
            ) from error
        content = read_text(self._path, [], "a tokenizer")
        try:
            tokenizer = Tokenizer.from_str(content)
        except Exception as error:  # The library raises nothing narrower.
            raise CorruptFileError(f"{self._path} is not a tokenizer: {error}.") from error
        settings = self._path.with_name("tokenizer_config.json")
        config = read_json_object(settings) if settings.is_file() else {}
        limit = config.get("model_max_length")
        # A tokenizer without a limit states 1e30.
        if tokenizer.truncation is None and isinstance(limit, int) and 0 < limit < 2**31:
            tokenizer.enable_truncation(limit)
        if tokenizer.padding is None:
            stated = [config.get(key) for key in ("pad_token", "eos_token")]
            names = [each.get("content") if isinstance(each, dict) else each for each in stated]
            ids = [tokenizer.token_to_id(n) for n in (*names, *_USUAL_PADS) if isinstance(n, str)]
            tokenizer.enable_padding(pad_id=next((i for i in ids if i is not None), 0))
        return tokenizer


def _class_names(config: Path | None) -> list[str]:
    """Any program may have left a config.json here, so one that does not fit names no classes."""
    try:
        names = read_json_object(config)["id2label"] if config else {}
        return [str(names[str(index)]) for index in range(len(names))]
    except (CorruptFileError, KeyError, TypeError):
        return []
