"""A tensor that is another one, or a part of it, perhaps in another layout."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class View:
    """The steps from the owner to the view, in order. One that is None is left out."""

    owner: str
    flatten: bool = False
    bounds: tuple[tuple[int, int], ...] | None = None  # A start and a stop for each axis.
    shape: tuple[int, ...] | None = None
    axes: tuple[int, ...] | None = None

    @property
    def is_whole(self) -> bool:
        return self == View(self.owner)

    def of(self, owner: np.ndarray) -> np.ndarray:
        x = owner.reshape(-1) if self.flatten else owner
        x = x if self.bounds is None else x[tuple(slice(*pair) for pair in self.bounds)]
        x = x if self.shape is None else x.reshape(self.shape)
        return x if self.axes is None else x.transpose(self.axes)
