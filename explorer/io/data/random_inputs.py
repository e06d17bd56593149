"""Seeded random inputs, for a model that was given none."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from explorer.graph.graph import Graph, Node, Port
from explorer.precision.formats import format_of

_BATCH = 4
_IMAGE_SIDES = (32, 224, 28, *range(8, 65), 96, 112, 128, 227, 256, 299, 384, 416, 512)
_LENGTHS = (16, *range(1, 65), 128, 256, 512)
_MAX_ID = 1000


def candidates_for_graph(graph: Graph) -> Iterator[dict[str, np.ndarray]]:
    """Yield batches of likely shapes, the likeliest first. Only running the model can tell."""
    guesses = []
    for port in graph.inputs:
        weight, is_table = _first_weight(graph, port)
        if port.shape is None:
            guesses.append([_draw(s, weight, is_table) for s in _shapes_for(weight, is_table)])
        else:
            guesses.append([_draw(s, weight, is_table, port) for s in _declared_shapes(port)])
    for attempt in range(max(map(len, guesses), default=1)):
        yield {
            port.name: draws[min(attempt, len(draws) - 1)](np.random.default_rng(position))
            for position, (port, draws) in enumerate(zip(graph.inputs, guesses, strict=True))
        }


def candidates_for_weight(weight: tuple[int, ...], is_table: bool) -> Iterator[np.ndarray]:
    """The same for a Block, of which only the shape of its first weight is known."""
    for shape in _shapes_for(weight, is_table):
        yield _draw(shape, weight, is_table)(np.random.default_rng(0))


def _declared_shapes(port: Port) -> list[tuple[int, ...]]:
    assert port.shape is not None
    shapes = (
        tuple(
            size if isinstance(size, int) else length if axis else _BATCH
            for axis, size in enumerate(port.shape)
        )
        for length in (_IMAGE_SIDES if len(port.shape) == 4 else _LENGTHS)
    )
    return list(dict.fromkeys(shapes))


def _shapes_for(weight: tuple[int, ...], is_table: bool) -> Iterable[tuple[int, ...]]:
    if is_table or len(weight) < 2:
        return [(_BATCH, length) for length in _LENGTHS]
    if len(weight) == 2:
        return [(_BATCH, weight[1]), *((_BATCH, length, weight[1]) for length in _LENGTHS)]
    sides = _IMAGE_SIDES if len(weight) == 4 else _LENGTHS[:65]
    return [(_BATCH, weight[1], *[side] * (len(weight) - 2)) for side in sides]


def _draw(
    shape: tuple[int, ...], weight: tuple[int, ...], is_table: bool, port: Port | None = None
) -> Callable[[np.random.Generator], np.ndarray]:
    def draw(rng: np.random.Generator) -> np.ndarray:
        if is_table:
            return rng.integers(min(weight[0], _MAX_ID), size=shape)
        # Other integers and masks are flags or counts, for which 1 hides nothing.
        if port and (not format_of(port.dtype) or "mask" in port.name.lower()):
            is_image = port.dtype == np.uint8 and len(shape) > 2
            return rng.integers(256, size=shape) if is_image else np.ones(shape, port.dtype)
        return rng.standard_normal(shape, np.float32)

    return draw


def _first_weight(graph: Graph, port: Port) -> tuple[tuple[int, ...], bool]:
    """Return the shape of the first matrix that an input meets, and whether it indexes it."""
    reached = {port.tensor}
    for node in graph.nodes:
        slots = [slot for slot, name in enumerate(node.inputs) if name in reached]
        if all(slot in node.operator.shapes for slot in slots):
            continue
        if shape := _matrix_of(graph, node):
            return shape, slots[0] in node.operator.indices
        reached.update(node.outputs)
    return (), False


def _matrix_of(graph: Graph, node: Node) -> tuple[int, ...]:
    if not (node.operator.product or node.operator.indices):
        return ()
    shapes = (graph.weights[name].shape for name in node.inputs if name in graph.weights)
    return next((shape for shape in shapes if len(shape) > 1), ())
