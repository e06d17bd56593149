"""The loops of fitting a weight, which each device has as kernels, and what they share."""

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np

from explorer.formats.elements import Element
from explorer.formats.quantized import QuantFormat

Array = Any

TILE = 64  # The most columns of a panel, and the most rows of a tile.
_SHORT = 64  # In a longer block the extreme is rarer, and clipping far more of it can pay.


class Fitting(Protocol):
    """Arrays are float32 matrices.

    Both searches give the same bits on every device, unless the values' squares are subnormal.
    """

    def search_scales(
        self, rows: Array, importance: Array | None, block: int, fmt: QuantFormat
    ) -> tuple[Array, Array]:
        """Return the scale and the zero point with the least weighted error, for each block.

        ``importance`` has one row, or one for each.
        """

    def try_grids(
        self,
        blocks: Array,
        importance: Array,
        steps: Array,
        offsets: Array,
        element: Element,
        rounds: int,
    ) -> tuple[Array, Array, Array]:
        """Return each block's best step and offset, and which of its 16 candidates led to them.

        After each round but the last, a candidate is fitted to its codes by least squares.
        """

    def factor_panel(self, panel: Array) -> Array:
        """Return the first columns of a Cholesky factor, from those of the matrix.

        Their diagonal has a NaN unless the square at the top is positive definite.
        """

    def round_tile(self, tile: "Tile", element: Element, first: int) -> None:
        """Round the columns of a tile from ``first`` on, as many as it has ``carried``."""


class Tile(NamedTuple):
    """Rows that are rounded together, each an input channel. All arrays are contiguous."""

    targets: Array  # The weights with the errors of earlier tiles added. They become the codes.
    weights: Array  # They become the errors, which go to later rows by `across`.
    scales: Array
    zeros: Array
    residuals: Array  # It gets what is left of each target, which goes to later columns by `down`.
    across: Array
    down: Array  # If it is empty, nothing goes to later columns.
    carried: Array  # What the columns before `first` have passed on.


def divisors(element: Element, block: int) -> np.ndarray:
    """Return the codes that a block's extreme may become, or the steps that its range may span."""
    return _divisors(element, block > _SHORT)


@functools.cache
def _divisors(element: Element, is_long: bool) -> np.ndarray:
    top = element.max
    if element.is_unsigned:
        near = top + np.arange(-5, 11) / 5
        far = (top + 2) * np.geomspace(1.03, 1 + 12 / element.bits**1.3, 16)
    else:  # A negative scale gives the extreme the one code that the positive side lacks.
        near = np.r_[-(top + 1 + np.arange(-4, 7) / 4), top + np.array([0, -0.35, 0.35, 0.7, 1.1])]
        far = -(top + 2.5) * np.geomspace(1.03, 1 + 12 / element.bits**1.3, 16)
    return np.array(np.r_[near, far] if is_long else near, np.float32)


def scale_limits(fmt: QuantFormat) -> tuple[np.float32, ...]:
    """Return the least normal scale, the factor to a number that rounds one, the least and most."""
    info = np.finfo(fmt.scale.dtype)
    is_half = info.bits < 32
    to_shifter = 2.0 ** (23 - info.nmant) if is_half else 0
    least = info.smallest_subnormal if is_half else info.smallest_normal
    return tuple(map(np.float32, (info.smallest_normal, to_shifter, least, info.max)))


@functools.cache
def described(element: Element) -> tuple[np.float32, ...]:
    """Return an element as the kernels take it."""
    # Adding +0 turns -0 into +0, and adding -0 changes nothing.
    zero, to_shifter = 0.0 if element.is_integer else -0.0, 2.0 ** (23 - element.mantissa_bits)
    limits = element.smallest_normal, to_shifter, element.lowest, element.max, zero
    return tuple(map(np.float32, limits))
