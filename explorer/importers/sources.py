"""Binding batches to a model from a file. They are random if none were given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from explorer.devices import Device
from explorer.errors import InputError
from explorer.graph.graph import Graph
from explorer.importers import teacher_forcing
from explorer.importers.data.binding import Given
from explorer.importers.data.random_inputs import candidates_for_graph
from explorer.importers.models import Model
from explorer.importers.plain_run import run_reference
from explorer.runtime.batch_pass import Batch

Candidate = TypeVar("Candidate")


def with_batches(
    model: Model, given: list[Given] | None, device: Device
) -> tuple[Model, Sequence[Batch]]:
    given = given or [_random_for_graph(model.graph)]
    batches, decoded = teacher_forcing.bound_with_answers(model.graph, given, device)
    return replace(model, notes=(*model.notes, *[f"{teacher_forcing.NOTE}."] * decoded)), batches


def _random_for_graph(graph: Graph) -> Given:
    return first_that_runs(candidates_for_graph(graph), lambda batch: run_reference(graph, batch))


def first_that_runs(
    candidates: Iterable[Candidate], run: Callable[[Candidate], object]
) -> Candidate:
    first: InputError | None = None
    for candidate in candidates:
        try:
            run(candidate)
        except InputError as error:
            first = first or error
        else:
            return candidate
    raise InputError(f"No random input of a usual shape fits the model, so pass inputs. {first}")
