"""The first batch's outputs, for a Result. A language model's scores are too many to keep."""

import threading
from collections.abc import Mapping

import numpy as np

from explorer.runtime.batch_pass import Batch
from explorer.runtime.host_view import HostView
from explorer.runtime.program import Program


class FirstOutputs:
    def __init__(
        self, kept: Mapping[str, np.ndarray], program: Program, batch: Batch, lock: threading.RLock
    ) -> None:
        self._arrays, self._program, self._batch, self._lock = dict(kept), program, batch, lock

    def __deepcopy__(self, _memo: object) -> "FirstOutputs":
        """``dataclasses.asdict`` must not copy the model behind it."""
        return self

    @property
    def nbytes(self) -> int:
        return sum(y.nbytes for y in self._arrays.values())

    @property
    def all(self) -> dict[str, np.ndarray]:
        """Runs the batch again, once, if some were not kept."""
        program, graph = self._program, self._program.graph
        if missing := {p.name: p.tensor for p in graph.outputs if p.name not in self._arrays}:
            with self._lock:
                feeds, tensors = graph.feeds(self._batch), list(missing.values())
                made = program.executor.run(program.compiled, feeds, tensors, verify=False)
            found = {**self._arrays, **HostView(dict(zip(missing, made, strict=True)))}
            self._arrays = {port.name: found[port.name] for port in graph.outputs}
        return self._arrays
