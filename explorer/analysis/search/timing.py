"""What a search's plans and options cost in time, as measured in the target's runtime."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.search.choices import Choices, Group, Option
from explorer.formats.floats import FLOAT32
from explorer.plan.plan import Plan, with_target
from explorer.plan.precision import Precision
from explorer.runtime.compile import reference_plan
from explorer.targets.base import Target
from explorer.targets.measurement import Runtime

_NANOSECONDS = 1e9
_WORTH_OF_BYTES = 0.02  # Saving all bytes counts as this share of the time, which settles ties.


class Timer:
    def __init__(
        self, evaluator: Evaluator, target: Target, prepared: Callable[[Plan], Plan]
    ) -> None:
        self._evaluator, self._target, self._prepared = evaluator, target, prepared

    def measure(self, plans: Sequence[Plan]) -> list[Runtime]:
        """Time some plans' exports on the first batch, in turns with the model in float32."""
        evaluator = self._evaluator
        plain = with_target(reference_plan(evaluator.graph, FLOAT32), self._target.name)
        ready = [plain, *map(self._prepared, plans)]
        graphs = [evaluator.engine.deployed(plan, self._target) for plan in ready]
        wide, *others = self._target.timed(graphs, evaluator.batches[0], evaluator.shapes)
        return [replace(each, float32=wide) for each in others]

    def costs(self, choices: Choices) -> list[list[float]]:
        """Return each option's time: its layers' part of a run with that format throughout."""
        options = [option for group in choices.groups for option in group.options]
        formats = list(dict.fromkeys([Precision(FLOAT32), *map(_in_float32, options)]))
        plans = [choices.wherever_it_fits(each) for each in formats]
        runtimes = dict(zip(formats, self.measure(plans), strict=True))
        per_byte = _WORTH_OF_BYTES * runtimes[formats[0]].time / (choices.bytes(choices.base) or 1)

        def cost(group: Group, option: Option) -> float:
            runtime = runtimes[_in_float32(option)]
            share = sum(runtime.shares.get(path, 0) for path in group.layers)
            return _NANOSECONDS * (share * runtime.time + per_byte * option.bytes)

        return [[cost(group, option) for option in group.options] for group in choices.groups]


def _in_float32(option: Option) -> Precision:
    """A dtype changes no kernel, since the runtime computes in float32."""
    return Precision(FLOAT32, option.precision.weights, option.precision.inputs)
