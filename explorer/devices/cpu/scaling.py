"""Scaled rounding on the CPU, in parts that any thread may take."""

import functools
import math

import numpy as np

from explorer.devices.base import StatsRequest
from explorer.devices.cpu import queueing
from explorer.devices.cpu.copying import contiguous
from explorer.devices.cpu.kernels import quantize as kernels
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.kernels.rounding import limits_of
from explorer.devices.cpu.parallel import parallel_for, pieces
from explorer.devices.cpu.products import slices
from explorer.devices.fitting import described
from explorer.devices.statistics import COLUMNS
from explorer.formats.elements import Element
from explorer.formats.floats import FloatFormat

_PART, _SHARED_PART = 2**18, 2**14  # Values.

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
    fmt: FloatFormat,
    probe: StatsRequest | None,
    later: bool,
) -> np.ndarray:
    x, size = contiguous(x), x.size
    y, each = queueing.empty(x.shape), max(_SHARED_PART // x.shape[2], 1)
    found = np.empty((math.ceil(x.shape[0] * x.shape[1] / each), 2))

    def report(row: np.ndarray) -> None:
        row[COLUMNS["absmax"]], row[COLUMNS["overflows"]] = found[:, 0].max(), found[:, 1].sum()
        row[COLUMNS["count"]] = size

    queueing.launch(
        kernels.quantize,
        len(found),
        y,
        x,
        *x.shape,
        scales.astype(np.float32, order="C"),
        None if zeros is None else zeros.astype(np.float32, order="C"),
        zeros is not None,
        block,
        np.array(described(element)),
        rescale,
        limits_of(fmt, y.dtype, True),
        found,
        each,
        then=functools.partial(report, probe.row) if probe else None,
        later=later,
    )
    return y


def _parts(x: np.ndarray, block: int) -> list[tuple[Subscript, Subscript]]:
    """Return the subscripts of contiguous parts of ``x``, each with that of its whole blocks."""
    outer, length, inner = x.shape
    if outer > 1:
        return [((rows,), (rows,)) for rows in slices(outer, _PART // (length * inner))]
    return [
        (np.s_[:, start:stop], np.s_[:, start // block : math.ceil(stop / block)])
        for start, stop in pieces(length, _PART // inner, multiple=block)
    ]
