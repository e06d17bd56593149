"""The latest Results, so that going back to a plan runs nothing."""

from explorer.analysis.result import Result
from explorer.plan.plan import Plan
from explorer.runtime.cache import ActivationCache
from explorer.runtime.program import Program

_MOST_RESULTS = 32
_BUDGET_SHARE = 0.25  # Their outputs must not crowd out the activations.


class ResultCache:
    """A least-recently-used cache, whose bytes count towards the activations' budget."""

    def __init__(self, activations: ActivationCache) -> None:
        self._activations = activations
        self._entries: dict[Plan, tuple[Program, Result]] = {}

    def get(self, plan: Plan) -> tuple[Program, Result] | None:
        return self._entries.get(plan)

    def put(self, program: Program, result: Result) -> None:
        self._entries.pop(result.plan, None)
        self._entries[result.plan] = program, result
        cache, size = self._activations.whole, result._outputs.nbytes
        room = cache.room(int(size * len(self._entries) / _BUDGET_SHARE))
        count = min(int(max(room, 0) * _BUDGET_SHARE) // max(size, 1), _MOST_RESULTS)
        for plan in list(self._entries)[: -max(count, 1)]:
            del self._entries[plan]
        cache.reserve(self._activations, size * min(len(self._entries), count))

    def clear(self) -> None:
        self._entries.clear()
