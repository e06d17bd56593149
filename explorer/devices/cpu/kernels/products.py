"""Matrix products and convolutions in float32, as one kernel.

Part of the second operand is copied into panels that stay in the cache, and the first is read where
it lies. The order of each sum depends on its length alone, so any division of the work gives the
same bits.
"""

from typing import Any, NamedTuple

from explorer.devices.cpu.kernels.compiling import at, helper, prefetch
from explorer.devices.cpu.kernels.instructions import (
    Floats,
    Instruction,
    Longs,
    Output,
    Singles,
    words_at,
)
from explorer.devices.cpu.kernels.registers import (
    SQUARE,
    TILE_COLUMNS,
    TILE_ROWS,
    VECTOR,
    copy_vector,
    multiply_tile,
    transpose,
)

_AHEAD = 8  # Rows, which are fetched while those before them are copied.


class Geometry(NamedTuple):
    """How ``(m, k) @ (k, n)`` lies in memory. Strides count values."""

    m: int
    n: int
    a_stride: int  # Between the first operand's rows,
    a_step: int  # and along one.
    b_step: int  # Between the second's columns. Unless that is 1, its rows are adjacent.
    # The columns form images: so many in a line, and so many lines.
    width: int
    height: int
    b_line: int
    b_image: int
    y_image: int


class Division(NamedTuple):
    """The size of a task, and how many terms of each sum it takes at a time."""

    rows: int
    columns: int
    depth: int


@helper
def _pack_lines(
    b: Any, starts: Any, depth: int, left: int, stop: int, shape: Any, pieces: Any, panel: Any
) -> None:
    """Copy columns that are adjacent within each line. ``starts`` has the offset of each row."""
    column, count = left, 0
    while column < stop:
        line, inner = divmod(column, shape.width)
        image, line = divmod(line, shape.height)
        pieces[count] = image * shape.b_image + line * shape.b_line + inner
        pieces[count + 1] = length = min(shape.width - inner, stop - column, VECTOR)
        column, count = column + length, count + 2
    for row in range(depth):
        # What a vector writes past its piece, the next replaces. A panel has a row to spare.
        source, target = at(b, starts[row]), at(panel, row * TILE_COLUMNS)
        ahead = at(b, starts[min(row + _AHEAD, depth - 1)])
        for piece in range(0, count, 2):
            prefetch(at(ahead, pieces[piece] + pieces[piece + 1] - 1))
            copy_vector(at(source, pieces[piece]), target, pieces[piece + 1])
            target = at(target, pieces[piece + 1])


@helper
def _pack_transposed(b: Any, depth: int, count: int, step: int, panels: Any) -> None:
    for left in range(0, count, SQUARE):
        source, inner = at(b, left * step), left % TILE_COLUMNS
        target = at(panels, (left - inner) * (depth + 1) + inner)
        whole = depth // SQUARE * SQUARE if left + SQUARE <= count else 0
        for row in range(0, whole, SQUARE):
            transpose(at(source, row), step, at(target, row * TILE_COLUMNS), TILE_COLUMNS)
        for row in range(whole, depth):
            for column in range(min(SQUARE, count - left)):
                target[row * TILE_COLUMNS + column] = source[column * step + row]


@helper
def _copy_strip(a: Any, rows: int, depth: int, stride: int, step: int, strip: Any) -> None:
    """Copy rows that are too few for a tile, or whose values lie apart. The last one repeats."""
    whole = depth // SQUARE * SQUARE if stride == 1 and rows == SQUARE else 0
    for index in range(0, whole, SQUARE):
        transpose(at(a, index * step), step, at(strip, index), depth)
    for index in range(whole, depth):
        for row in range(TILE_ROWS):
            strip[row * depth + index] = a[min(row, rows - 1) * stride + index * step]


@helper
def _spread(tile: Any, y: Any, rows: int, left: int, stop: int, shape: Any, adds: bool) -> None:
    """Write a tile that is not whole, or whose columns belong to several images."""
    column, size = left, shape.width * shape.height
    while column < stop:
        image, inner = divmod(column, size)
        count = min(size - inner, stop - column)
        for row in range(rows):
            source = at(tile, row * TILE_COLUMNS + column - left)
            target = at(y, image * shape.y_image + row * size + inner)
            for index in range(count):
                target[index] = target[index] + source[index] if adds else source[index]
        column += count


@Instruction
def multiply(
    part: int,
    scratch: Singles,
    results: Output,
    firsts: Floats,
    seconds: Floats,
    offsets: Longs,
    starts: Longs,
    k: int,
    sizes: Longs,
) -> None:
    """Compute a task of some products, each of which has ``offsets`` for a, b and y.

    ``starts`` has the offset of each of b's ``k`` rows, and ``sizes`` a Geometry and a Division.
    """
    shape = Geometry(
        sizes[0], sizes[1], sizes[2], sizes[3], sizes[4],
        sizes[5], sizes[6], sizes[7], sizes[8], sizes[9],
    )  # fmt: skip
    task = Division(sizes[10], sizes[11], sizes[12])
    size, across, down = (
        shape.width * shape.height,
        -(-shape.n // task.columns),
        -(-shape.m // task.rows),
    )
    pieces = words_at(scratch)
    tile = at(scratch, 2 * TILE_COLUMNS * 2)
    panels = at(tile, TILE_ROWS * TILE_COLUMNS)
    strip, own = (
        at(panels, (task.depth + 1) * task.columns),
        at(offsets, part // (across * down) * 3),
    )
    a, b, y = at(firsts, own[0]), at(seconds, own[1]), at(results, own[2])
    first, top = part // down % across * task.columns, part % down * task.rows
    stop = min(first + task.columns, shape.n)
    for done in range(0, k, task.depth):
        depth = min(task.depth, k - done)
        last = (stop - first) // TILE_COLUMNS * TILE_COLUMNS
        for index in range(depth * TILE_COLUMNS if first + last < stop else 0):
            panels[last * (depth + 1) + index] = 0  # Leftovers may be subnormal, and so slow.
        if shape.b_step == 1:
            for left in range(first, stop, TILE_COLUMNS):
                panel = at(panels, (left - first) * (depth + 1))
                right = min(left + TILE_COLUMNS, stop)
                _pack_lines(b, at(starts, done), depth, left, right, shape, pieces, panel)
        else:
            source = at(b, first * shape.b_step + done)
            _pack_transposed(source, depth, stop - first, shape.b_step, panels)
        for row in range(top, min(top + task.rows, shape.m), TILE_ROWS):
            rows, stride = min(TILE_ROWS, shape.m - row), shape.a_stride
            source = at(a, row * stride + done * shape.a_step)
            if rows < TILE_ROWS or shape.a_step != 1:
                _copy_strip(source, rows, depth, stride, shape.a_step, strip)
                source, stride = strip, depth
            image, inner = divmod(first, size)
            for left in range(first, stop, TILE_COLUMNS):
                panel = at(panels, (left - first) * (depth + 1))
                count = min(TILE_COLUMNS, stop - left)
                fits = rows == TILE_ROWS and count % VECTOR == 0 and inner + count <= size
                target = at(y, image * shape.y_image + row * size + inner) if fits else tile
                pitch, vectors = size if fits else TILE_COLUMNS, (count + VECTOR - 1) // VECTOR
                multiply_tile(
                    vectors, source, stride, panel, depth, target, pitch, fits and done > 0
                )
                if not fits:
                    _spread(tile, at(y, row * size), rows, left, left + count, shape, done > 0)
                inner += count
                while inner >= size:
                    image, inner = image + 1, inner - size
