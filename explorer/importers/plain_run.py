"""One plain run of a graph's reference on the CPU, to check a model or its data."""

from collections.abc import Mapping, Sequence

import numpy as np

from explorer.devices import CPU
from explorer.graph.graph import Graph
from explorer.importers.data.binding import bind_batches
from explorer.importers.data.size_conditions import traced_inputs
from explorer.runtime.compile import compile, reference_plan
from explorer.runtime.executor import Executor


def run_reference(
    graph: Graph, batch: Mapping[str, np.ndarray], wanted: Sequence[str] = ()
) -> list[np.ndarray]:
    """Return the ``wanted`` tensors, or else the outputs."""
    (bound,) = bind_batches([dict(batch)], traced_inputs(graph))
    feeds = {port.tensor: bound[port.name] for port in graph.inputs}
    wanted = wanted or [port.tensor for port in graph.outputs]
    executor = Executor(graph, CPU)
    executor.weights.capacity = 0
    return executor.run(compile(graph, reference_plan(graph)), feeds, wanted)
