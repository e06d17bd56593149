"""The linear algebra of rounding with feedback: in tiles, with products between them."""

import numpy as np

from explorer.devices import Array, device_of
from explorer.devices.cpu.products import slices
from explorer.devices.fitting import TILE, Tile
from explorer.formats.elements import Element


def cholesky(matrix: Array) -> Array | None:
    """Return the lower factor of a float32 matrix, or None unless it is positive definite.

    NumPy's own works in float64, SciPy's holds the interpreter's lock, and CuPy's needs cuSOLVER.
    """
    device = device_of(matrix)
    lower = device.xp.zeros(matrix.shape, np.float32)
    for part in slices(len(matrix), TILE):
        done, rest = slice(part.start), slice(part.start, None)
        panel = matrix[rest, part] - device.matmul(lower[rest, done], lower[part, done].T)
        lower[rest, part] = device.fitting.factor_panel(panel)
    return lower if (lower.diagonal() > 0).all() else None


def round_with_feedback(
    weights: Array,
    scales: Array,
    zeros: Array | None,
    across: Array,
    down: Array | None,
    element: Element,
) -> Array:
    """Return codes for a contiguous float32 matrix of (inputs, outputs), which is overwritten.

    Each value makes up for the errors of earlier rows by the strictly upper triangle ``across``,
    and for those of earlier columns by ``down``.
    """
    device, (count, width) = device_of(weights), weights.shape
    xp = device.xp
    codes, nothing = xp.empty_like(weights), xp.empty((0, 0), np.float32)
    columns = slices(width, width if down is None else TILE)
    squares = [nothing if down is None else down[each, each].copy() for each in columns]
    no_zeros = xp.zeros((TILE, width), np.float32)
    for rows in slices(count, TILE):
        done, targets, own = slice(rows.start), codes[rows], across[rows, rows].copy()
        xp.add(weights[rows], device.matmul(across[done, rows].T, weights[done]), targets)
        residuals, points = xp.empty_like(targets), no_zeros if zeros is None else zeros[rows]
        given = targets, weights[rows], scales[rows], points, residuals, own
        for part, square in zip(columns, squares, strict=True):
            if down is None:
                carried = xp.zeros_like(targets)
            else:
                carried = device.matmul(residuals[:, : part.start], down[: part.start, part])
            device.fitting.round_tile(Tile(*given, square, carried), element, part.start)
    return codes
