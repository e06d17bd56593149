"""Looking at the activations that enter products, without changing them."""

from collections.abc import Callable

from explorer.devices import Array
from explorer.formats.floats import FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.graph.operands import Place
from explorer.runtime.executor import Executor
from explorer.runtime.measurements import Measurements


class Observer(Executor):
    """Hands each activation that a plan would narrow to ``observe`` instead."""

    def __init__(self, executor: Executor, observe: Callable[[Place, Array], None]) -> None:
        super().__init__(executor.graph, executor.device, executor.weights)
        self._observe = observe

    def _narrow(
        self,
        place: Place,
        layout: QuantLayout,
        fmt: FloatFormat,
        measurements: Measurements | None,
        x: Array,
        later: bool = False,
    ) -> Array:
        self._observe(place, x)
        return x
