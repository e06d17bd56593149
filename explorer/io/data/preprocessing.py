"""What a model knows about turning texts, images and class names into numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


TextOf = Callable[[Sequence[int]], str | None]  # Of tokens. None if there is no tokenizer.


def _no_text(_tokens: Sequence[int]) -> None:
    return None


@dataclass(frozen=True)
class Vocabulary:
    """The way back, from numbers to words. It does not keep the model in memory."""

    classes: Sequence[str] = ()
    text_of: TextOf = _no_text


@dataclass(frozen=True)
class Preprocessing:
    """Each function makes one batch, by input name. The model takes the names that it knows."""

    texts: Callable[[Sequence[str]], dict[str, np.ndarray]] | None = None
    images: Callable[[Sequence["Image"]], dict[str, np.ndarray]] | None = None  # Given RGB.
    classes: Sequence[str] = ()  # Class names by index.
    text_of: TextOf = _no_text


class Prepared(dict[str, np.ndarray]):
    """A batch that we made of texts or images, so it may offer inputs that the model lacks."""
