"""What a model knows about turning texts, images, sounds and class names into numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


Features = dict[str, np.ndarray]  # One batch, by input name.
Conversation = Sequence[Mapping[str, Any]]  # Messages, each with a role and a content.
TextOf = Callable[[Sequence[int]], str | None]  # Of tokens. None if there is no tokenizer.


def _no_text(_tokens: Sequence[int]) -> None:
    return None


class TextEncoder(Protocol):
    def __call__(self, texts: Sequence[str], length: int | None = None, /) -> Features:
        """Pad to the longest text, or cut and pad to ``length`` tokens."""


class CausalEncoder(Protocol):
    """The tokenizer of a causal language model. It truncates nothing."""

    @property
    def limit(self) -> int | None:
        """The most tokens that the model takes."""

    @property
    def start(self) -> list[int]:
        """The tokens that it puts before every text."""

    @property
    def is_present(self) -> bool:
        """False if the model turns out to have no tokenizer's files. The rest then raises."""

    @property
    def ends(self) -> list[int]:
        """The tokens that end an answer."""

    @property
    def chats(self) -> bool:
        """Whether it has a chat template."""

    def tokens_of(self, sample: str | Conversation, /) -> list[int]: ...

    def padded(self, rows: Sequence[list[int]], length: int | None = None, /) -> Features:
        """Pad on the right, to the longest row or to ``length``."""


class AudioEncoder(Protocol):
    @property
    def rate(self) -> int:
        """The samples a second that it expects."""

    @property
    def max_samples(self) -> int | None:
        """How much of a sound it uses, if it cuts long ones."""

    def __call__(self, waves: Sequence[np.ndarray], /) -> Features: ...


@dataclass(frozen=True)
class Vocabulary:
    """The way back, from numbers to words. It does not keep the model in memory."""

    classes: Sequence[str] = ()
    text_of: TextOf = _no_text
    encoder: CausalEncoder | None = None  # For prompts.


@dataclass(frozen=True)
class Preprocessing:
    """Each function makes one batch. The model takes the names that it knows."""

    texts: TextEncoder | None = None
    images: Callable[[Sequence["Image"]], Features] | None = None  # Given RGB.
    audio: AudioEncoder | None = None  # Given one channel, at its rate.
    classes: Sequence[str] = ()  # Class names by index.
    text_of: TextOf = _no_text
    sources: tuple[Path, ...] = ()  # The files beside a model file that all this comes from.
    causal: CausalEncoder | None = None  # Beside `texts`, for a causal language model.


class Prepared(Features):
    """A batch that we made, so it may be cut anew, and offer inputs that the model lacks."""

    # Makes it again, for a model that takes a fixed number of tokens or of a sound's samples.
    at_length: Callable[[int], Features] | None = None


class Rows(Prepared):
    """Rows of a table of numbers, as its one array."""

    path: Path
    columns: Sequence[str] = ()  # Empty if it has no header.
