"""Choosing an option for each group: a multiple-choice knapsack, with a price on conversions."""

import heapq
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from explorer.analysis.search.choices import Choices, Picks
from explorer.quiet import stdout_to

_CONVERSIONS = 0.005  # What converting between all neighbours costs, as a share of the least bytes.
_OPTIONS = {"mip_rel_gap": 5e-4, "node_limit": 500}  # A time limit would make plans differ.


class Knapsack:
    """Solves for one option a group. Each has a column, with its predicted squared error."""

    def __init__(
        self,
        choices: Choices,
        errors: Sequence[Sequence[float]] | None = None,
        costs: Sequence[Sequence[float]] | None = None,
    ) -> None:
        """With ``costs``, such as times, each option has that in place of its bytes."""
        self._choices, groups = choices, choices.groups
        self._starts = np.cumsum([0, *(len(group.options) for group in groups)])
        self._columns = [range(*pair) for pair in itertools.pairwise(self._starts)]
        options = [option for group in groups for option in group.options]
        self._dtypes = [option.precision.dtype for option in options]
        self._bytes = np.array([option.bytes for option in options], float)
        self._bytes = np.concatenate([[], *costs]) if costs else self._bytes
        found = np.concatenate([[], *errors]) if errors else np.zeros(len(options))
        self._finite = np.isfinite(found)
        self._errors = np.where(self._finite, found, 0)
        self._narrow = [(option.precision.weights, option.precision.inputs) for option in options]
        edges = choices.neighbours.total() + choices.pinned_neighbours.total()
        self._price = _CONVERSIONS * max(self.least_bytes, 1) / max(edges, 1)
        # Other things being equal, narrower activations take less memory, and digits do no harm.
        ties = [fmt.bits / 64 - fmt.mantissa_bits / 640 for fmt in self._dtypes]
        self._costs = self._bytes + self._price / 10 * np.array(ties)
        for (place, dtype), count in choices.pinned_neighbours.items():
            self._charge(self._costs, place, dtype, count)

    @property
    def least_bytes(self) -> int:
        usable = self._usable
        return int(sum(self._bytes[c][usable[c]].min() for c in self._columns))

    @property
    def _usable(self) -> np.ndarray:
        return self._finite & np.array(self._choices.fitting(), bool)

    def error(self, picks: Picks) -> float:
        return float(self._errors[self._starts[:-1] + np.array(picks, int)].sum())

    def bytes(self, picks: Picks) -> int:
        return int(self._bytes[self._starts[:-1] + np.array(picks, int)].sum())

    def smallest(self, max_error: float = math.inf, *, greedy: bool = False) -> Picks:
        """Return the fewest bytes within a predicted squared error."""
        if not self._columns:
            return []
        costs, usable = self._with_settled_dtypes(max_error)
        picks = self._greedy(costs, usable, max_error)
        if greedy or math.isinf(max_error) or max_error <= 0:
            return picks
        shares = self._solve(costs, usable, self._errors / max_error)
        return picks if shares is None else self._picks(shares)

    def tidied(self, picks: Picks, max_error: float) -> Picks:
        """Spend the rest of a predicted squared error on fewer conversions, at no more bytes."""
        usable, own = self._usable, self._starts[:-1] + np.array(picks, int)
        for columns, chosen in zip(self._columns, own, strict=True):
            usable[columns] &= [
                self._narrow[c] == self._narrow[chosen] and self._bytes[c] <= self._bytes[chosen]
                for c in columns
            ]
        count = self._choices.conversions(self._choices.plan(picks))
        if not count or max_error <= self.error(picks) or not usable[own].all():
            return picks
        settled = self._settled(usable & (self._errors <= max_error), max_error)
        tidy = (np.array(settled) - self._starts[:-1]).tolist()
        return tidy if self._choices.conversions(self._choices.plan(tidy)) < count else picks

    def best(self, max_bytes: int) -> Picks:
        """Return the least predicted error within some bytes, by bisection on the error."""
        picks = self.smallest()
        high = self.error(picks)
        low = high * 1e-14
        for _ in range(14 if high else 0):
            middle = math.sqrt(low * high)
            found = self.smallest(middle, greedy=high / low > 1.5)
            if self.bytes(found) <= max_bytes:
                picks, high = found, middle
            else:
                low = middle
        if picks and self.bytes(picks) > max_bytes:  # Even conversions that save a few are needed.
            return self._greedy(self._bytes, self._usable, math.inf)
        return picks

    def _with_settled_dtypes(self, max_error: float) -> tuple[np.ndarray, np.ndarray]:
        """Choose dtypes by the linear relaxation, which prices conversions exactly and quickly.

        A layer with parameters may still change its own, and then pays for the conversions.
        """
        usable = self._usable & (self._errors <= max_error)
        settled = [self._dtypes[column] for column in self._settled(usable, max_error)]
        costs = self._costs.copy()
        for (first, second), count in self._choices.neighbours.items():
            self._charge(costs, first, settled[second], count)
            self._charge(costs, second, settled[first], count)
        for columns, dtype in zip(self._columns, settled, strict=True):
            if not self._bytes[columns].any():
                usable[columns] &= [self._dtypes[column] is dtype for column in columns]
        return costs, usable

    def _settled(self, usable: np.ndarray, max_error: float) -> list[int]:
        """Return each group's most precise column among those that the relaxation uses."""
        shares = self._relaxed(usable, max_error)
        return [
            min((c for c in columns if shares[c] > 1e-6), key=self._errors.__getitem__)
            for columns in self._columns
        ]

    def _charge(self, costs: np.ndarray, place: int, dtype: object, count: int) -> None:
        for column in self._columns[place]:
            costs[column] += self._price * count * (self._dtypes[column] is not dtype)

    def _relaxed(self, usable: np.ndarray, max_error: float) -> np.ndarray:
        """Solve the linear relaxation, with a variable for each conversion between neighbours."""
        size, rows, prices = len(self._costs), [], list[float]()
        for (first, second), count in self._choices.neighbours.items():
            for dtype in dict.fromkeys(self._dtypes[column] for column in self._columns[first]):
                signed = (
                    (column, sign)
                    for place, sign in ((first, 1), (second, -1))
                    for column in self._columns[place]
                    if self._dtypes[column] is dtype
                )
                rows.append([*signed, (size + len(prices), -1)])
                prices.append(self._price * count)
        errors = self._errors / max_error if max_error > 0 else np.zeros(size)
        shares = self._solve(np.concatenate([self._costs, prices]), usable, errors, rows)
        assert shares is not None, "the reference's precision has no error"
        return shares

    def _solve(
        self,
        costs: np.ndarray,
        usable: np.ndarray,
        errors: np.ndarray,
        conversions: list[list[tuple[int, int]]] | None = None,
    ) -> np.ndarray | None:
        """Return each column's share, whole unless there are conversions. The budget is 1."""
        from scipy import optimize, sparse

        rows: list[Any] = [[(column, 1) for column in columns] for columns in self._columns]
        rows += [list(enumerate(np.where(usable, errors, 0))), *(conversions or ())]
        entries = [(row, column, value) for row, each in enumerate(rows) for column, value in each]
        places, columns, values = zip(*entries, strict=True)
        matrix = sparse.csr_matrix((values, (places, columns)), (len(rows), len(costs)), float)
        position, groups = np.arange(len(rows)), len(self._columns)
        highest = np.ones(len(costs))
        highest[: len(usable)] = usable
        # HiGHS has a debugging line that no option turns off.
        with open(os.devnull, "w") as nowhere, stdout_to(nowhere.fileno()):
            found = optimize.milp(
                costs / self._price,
                integrality=np.full(len(costs), conversions is None),
                bounds=optimize.Bounds(0, highest),
                constraints=optimize.LinearConstraint(
                    matrix,
                    np.where(position < groups, 1, -np.inf),
                    np.where(position <= groups, 1, 0),
                ),
                options=dict(_OPTIONS),
            )
        return None if found.x is None else np.asarray(found.x)

    def _picks(self, shares: np.ndarray) -> Picks:
        return [int(shares[columns].argmax()) for columns in self._columns]

    def _greedy(self, costs: np.ndarray, usable: np.ndarray, max_error: float) -> Picks:
        """From the most precise, take the step that saves most for its error, while one fits."""
        errors, prices = self._errors.tolist(), costs.tolist()
        options = [[column for column in each if usable[column]] for each in self._columns]
        chosen = [min(each, key=lambda c: (errors[c], prices[c])) for each in options]
        total = sum(errors[column] for column in chosen)

        def offers(place: int) -> Iterator[tuple[float, int, int, int]]:
            now = chosen[place]
            for column in options[place]:
                if (saved := prices[now] - prices[column]) > 0:
                    yield (errors[column] - errors[now]) / saved, column, place, now

        heap = sorted(offer for place in range(len(chosen)) for offer in offers(place))
        while heap:
            _, column, place, before = heapq.heappop(heap)
            added = errors[column] - errors[before]
            if chosen[place] == before and added <= max_error - total:
                chosen[place], total = column, total + added
                for offer in offers(place):
                    heapq.heappush(heap, offer)
        return [column - each.start for column, each in zip(chosen, self._columns, strict=True)]
