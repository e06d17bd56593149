"""Scaled rounding on the CPU, in parts that any thread may take."""

import functools
import math

import numpy as np

from explorer.devices.cpu import buffers
from explorer.devices.cpu.kernels import quantize as kernels
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.parallel import parallel_for, parallel_kernel, pieces
from explorer.devices.cpu.products import slices
from explorer.formats.elements import Element

_PART, _SHARED_PART = 2**18, 2**14  # Values.
_NO_ZEROS = np.empty((0, 0, 0), np.float32)

Subscript = tuple[slice, ...]


def block_absmax(x: np.ndarray, block: int) -> np.ndarray:
    x = readable(x)
    sizes = np.zeros((len(x), math.ceil(x.shape[1] / block), x.shape[2]), np.int32)
    parallel_for(
        lambda part: kernels.block_absmax(x[part[0]], block, sizes[part[1]]), _parts(x, block)
    )
    return sizes.view(np.float32).astype(np.float64)


def quantize(
    x: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    block: int,
    element: Element,
    rescale: bool,
    limits: np.ndarray,
) -> tuple[np.ndarray, float, float]:
    """Return the rounded values, their largest finite magnitude before, and the count clipped."""
    y, each = buffers.empty(x.shape), max(_SHARED_PART // x.shape[2], 1)
    found = np.empty((math.ceil(x.shape[0] * x.shape[1] / each), 2))
    scales = scales.astype(np.float32, order="C")
    zeros = _NO_ZEROS if zeros is None else zeros.astype(np.float32, order="C")
    given = readable(x), scales, zeros, block, described(element), rescale
    parallel_kernel(functools.partial(kernels.quantize, *given, limits, y, found, each), len(found))
    return y, found[:, 0].max(), found[:, 1].sum()


@functools.cache
def described(element: Element) -> tuple[np.float32, ...]:
    """Return an element as the kernels take it."""
    # Adding +0 turns -0 into +0, and adding -0 changes nothing.
    zero, to_shifter = 0.0 if element.is_integer else -0.0, 2.0 ** (23 - element.mantissa_bits)
    limits = element.smallest_normal, to_shifter, element.lowest, element.max, zero
    return tuple(map(np.float32, limits))


def _parts(x: np.ndarray, block: int) -> list[tuple[Subscript, Subscript]]:
    """Return the subscripts of contiguous parts of ``x``, each with that of its whole blocks."""
    outer, length, inner = x.shape
    if outer > 1:
        return [((rows,), (rows,)) for rows in slices(outer, _PART // (length * inner))]
    return [
        (np.s_[:, start:stop], np.s_[:, start // block : math.ceil(stop / block)])
        for start, stop in pieces(length, _PART // inner, multiple=block)
    ]
