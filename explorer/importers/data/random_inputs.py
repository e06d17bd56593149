"""Seeded random inputs, for a model that was given none."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from explorer.errors import InputError, listing
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Node, Port
from explorer.importers.data.limits import within_memory

Shape = tuple[int, ...]
Candidate = TypeVar("Candidate")

MAX_VALUES = 2**26  # Of all inputs together.
_BATCH = 4
_IMAGE_SIDES = (32, 224, 28, *range(8, 65), 96, 112, 128, 227, 256, 299, 384, 416, 512)
_LENGTHS = (16, *range(1, 65), 128, 256, 512)
_MAX_ID = 1000


def candidates_for_graph(graph: Graph) -> Iterator[dict[str, np.ndarray]]:
    """Yield batches of likely shapes, the likeliest first. Only running the model can tell."""
    weights = [_first_weight(graph, port) for port in graph.inputs]
    guesses = [
        _shapes_for(*weight) if port.shape is None else _declared_shapes(port)
        for port, weight in zip(graph.inputs, weights, strict=True)
    ]
    attempts = range(max(map(len, guesses), default=1))
    for shapes in _small([[each[min(at, len(each) - 1)] for each in guesses] for at in attempts]):
        inputs = enumerate(zip(graph.inputs, shapes, weights, strict=True))
        yield {
            port.name: _draw(seed, shape, *weight, None if port.shape is None else port)
            for seed, (port, shape, weight) in inputs
        }


def candidates_for_weight(weight: Shape, is_table: bool) -> Iterator[np.ndarray]:
    """Yield likely inputs for a Block or a module, from the shape of its first weight."""
    for (shape,) in _small([[shape] for shape in _shapes_for(weight, is_table)]):
        yield _draw(0, shape, weight, is_table)


def first_that_runs(
    candidates: Iterable[Candidate], run: Callable[[Candidate], object]
) -> Candidate:
    """Return the first candidate for which ``run`` raises no InputError."""
    first: InputError | None = None
    for candidate in candidates:
        try:
            run(candidate)
        except InputError as error:
            first = first or error
        else:
            return candidate
    raise InputError(f"No random input of a usual shape fits the model, so pass inputs. {first}")


def _small(attempts: list[list[Shape]]) -> list[list[Shape]]:
    small = [shapes for shapes in attempts if sum(map(math.prod, shapes)) <= MAX_VALUES]
    if not small:
        raise InputError(
            f"Random inputs of shape {listing(attempts[0])} would have more than {MAX_VALUES:,} "
            "values, which is the limit. Pass inputs."
        )
    return small


def _declared_shapes(port: Port) -> list[Shape]:
    assert port.shape is not None
    shapes = (
        tuple(
            size if isinstance(size, int) else length if axis else _BATCH
            for axis, size in enumerate(port.shape)
        )
        for length in (_IMAGE_SIDES if len(port.shape) == 4 else _LENGTHS)
    )
    return list(dict.fromkeys(shapes))


def _shapes_for(weight: Shape, is_table: bool) -> list[Shape]:
    if is_table or len(weight) < 2:
        return [(_BATCH, length) for length in _LENGTHS]
    if len(weight) == 2:
        return [(_BATCH, weight[1]), *((_BATCH, length, weight[1]) for length in _LENGTHS)]
    sides = _IMAGE_SIDES if len(weight) == 4 else _LENGTHS[:65]
    return [(_BATCH, weight[1], *[side] * (len(weight) - 2)) for side in sides]


@within_memory("random inputs")
def _draw(
    seed: int, shape: Shape, weight: Shape, is_table: bool, port: Port | None = None
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if is_table:
        return rng.integers(min(weight[0], _MAX_ID), size=shape)
    # Other integers and masks are flags or counts, for which 1 hides nothing.
    if port and (not format_of(port.dtype) or "mask" in port.name.lower()):
        is_image = port.dtype == np.uint8 and len(shape) > 2
        return rng.integers(256, size=shape) if is_image else np.ones(shape, port.dtype)
    return rng.standard_normal(shape, np.float32)


def _first_weight(graph: Graph, port: Port) -> tuple[Shape, bool]:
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


def _matrix_of(graph: Graph, node: Node) -> Shape:
    if not (node.operator.product or node.operator.indices):
        return ()
    shapes = (graph.weights[name].shape for name in node.inputs if name in graph.weights)
    return next((shape for shape in shapes if len(shape) > 1), ())
