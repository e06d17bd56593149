"""Turning texts into tokens with a model's tokenizer, and back."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import ExplorerError, InputError
from explorer.importers.data.limits import MAX_CHARACTERS
from explorer.importers.data.preprocessing import Conversation, Features
from explorer.importers.huggingface.processors.files import (
    Folder,
    config_in,
    explained,
    files_in,
)
from explorer.storage.text_files import read_json_object

_OFFSET = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod", "camembert"),
    *("mpnet", "longformer", "luke", "ibert", "data2vec-text", "esm", "markuplm", "layoutlmv3"),
)
_USUAL_PADS = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")


@dataclass(frozen=True)
class TextSettings:
    """What sentence-transformers adds to a tokenizer's own settings."""

    max_length: int | None = None  # Tokens, in place of the tokenizer's own limit.
    prompt: str = ""  # It is put before each text.
    lower_case: bool = False
    tokenizer: Any = None  # One that is already loaded. Without it, the folder's is read.


@dataclass
class Tokenizer:
    folder: Folder
    settings: TextSettings = TextSettings()

    def __call__(self, texts: Sequence[str], length: int | None = None, /) -> Features:
        _check_length(max(texts, key=len))
        tokenizer, limit = self._tokenizer, length or self.limit
        # Eager modules treat absent token types otherwise than zeros, but a graph needs all inputs.
        is_graph = self.folder.takes is None
        with explained("The tokenizer cannot encode the texts"):
            encoded = tokenizer(
                list(map(self._prompted, texts)),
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
        return self._features(encoded)

    def tokens_of(self, sample: str | Conversation, /) -> list[int]:
        """Return all tokens of a text, or of messages in the model's chat template."""
        is_text = isinstance(sample, str)
        text = self._prompted(sample) if isinstance(sample, str) else self._rendered(sample)
        _check_length(text)
        tokenizer = self._tokenizer
        with explained("The tokenizer cannot encode the texts"):
            # A template writes its own special tokens.
            tokens = tokenizer(text, add_special_tokens=is_text, truncation=False)["input_ids"]
        if not tokens:
            raise InputError(f"The text {text!r} has no tokens. Leave it out.")
        return list(tokens)

    @functools.cached_property
    def start(self) -> list[int]:
        tokenizer = self._tokenizer
        with explained("The tokenizer cannot encode the texts"):
            encoded = tokenizer("a", return_special_tokens_mask=True)
        added = itertools.takewhile(bool, encoded["special_tokens_mask"])
        return [token for token, _ in zip(encoded["input_ids"], added, strict=False)]

    @property
    def is_present(self) -> bool:
        with contextlib.suppress(ExplorerError):
            return self._tokenizer is not None
        return False

    @property
    def ends(self) -> list[int]:
        return [token for token in [self._tokenizer.eos_token_id] if token is not None]

    @property
    def chats(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def padded(self, rows: Sequence[list[int]], length: int | None = None, /) -> Features:
        lengths = np.array(list(map(len, rows)))
        mask = np.arange(length or lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self._tokenizer.pad_token_id, np.int64)
        ids[mask] = np.concatenate(rows)
        types = {"token_type_ids": np.zeros_like(ids)} if self.folder.takes is None else {}
        return self._features({"input_ids": ids, "attention_mask": mask.astype(np.int64), **types})

    def text_of(self, tokens: Sequence[int]) -> str | None:
        """Decode tokens. Special ones are left out, unless there is just one token."""
        with contextlib.suppress(ExplorerError), explained("The tokens cannot be decoded"):
            return self._tokenizer.decode(list(tokens), skip_special_tokens=len(tokens) > 1)
        return None

    def prompt_length(self) -> int:
        """Count the prompt's tokens, with the one that starts a text but not one that ends it."""
        ids = self._tokenizer(self._prompted(""))["input_ids"]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _features(self, encoded: Mapping[str, np.ndarray]) -> Features:
        features = dict(encoded)
        if self.folder.takes is None:
            features["position_ids"] = np.maximum(encoded["attention_mask"].cumsum(1) - 1, 0)
        return self.folder.taken(features, "texts")

    def _rendered(self, messages: Conversation) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            raise InputError(
                "The inputs are chat messages, and the model's tokenizer has no chat template. "
                "Pass texts."
            )
        with explained("The model's chat template does not take these messages"):
            return tokenizer.apply_chat_template(
                list(map(dict, messages)),
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
            )

    def _prompted(self, text: str) -> str:
        whole = self.settings.prompt + text
        return whole.lower() if self.settings.lower_case else whole

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if (given := self.settings.tokenizer) is None:
            return self.folder.load(_read_tokenizer, "tokenizer")
        return given if given.pad_token else _padded(copy.deepcopy(given))

    @functools.cached_property
    def limit(self) -> int | None:
        if self.settings.max_length:
            return self.settings.max_length
        config = config_in(self.folder.path) if self.folder.path else {}
        positions = map(config.get, ("max_position_embeddings", "n_positions"))
        # These number their positions from the one after the padding token's.
        skipped = (
            (config.get("pad_token_id", 1) or 0) + 1 if config.get("model_type") in _OFFSET else 0
        )
        limits = [n - skipped for n in positions if isinstance(n, int)]
        limits.append(self._tokenizer.model_max_length)
        # A tokenizer without a limit states 1e30.
        return min((n for n in limits if isinstance(n, int) and 0 < n < 2**31), default=None)


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"A text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
        )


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
