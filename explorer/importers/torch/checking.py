"""Comparing a module's graph with the module, and finding the sizes for which it holds."""

from collections.abc import Mapping, Sequence

import numpy as np

from explorer.errors import InputError
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph
from explorer.importers.data.size_conditions import holds, sizes_of
from explorer.importers.plain_run import run_reference
from explorer.importers.torch.adapter import Adapter, Arrays
from explorer.importers.torch.axis_names import with_named_axes
from explorer.importers.torch.cache import Record
from explorer.importers.torch.conversion import ConversionError
from explorer.importers.torch.draws import with_one_seed
from explorer.quantize.fit import fingerprint_of

# Far above rounding, and far below what a wrong graph gives.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.1
_FEW, _SHORT = 2, 7  # Samples, and the length of any other axis, in a quick trial.
_PIECE = 2**18  # Values at a time, since a language model's logits are too large to copy freely.


def tolerance_for(graph: Graph) -> float:
    """How far a module that computes in the graph's loaded plan may be from its reference."""
    is_narrow = any(precision.dtype.bits < 32 for precision in graph.plan.values())
    return _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE


class Check:
    """Compares a graph with its module. ``record`` has the keys of batches that agreed."""

    def __init__(self, graph: Graph, adapter: Adapter, tolerance: float, record: Record) -> None:
        self._graph, self._adapter = with_one_seed(graph), adapter
        self._tolerance, self._record = tolerance, record

    def fault(self, batch: Arrays, key: object) -> str | None:
        """Say how they differ on a batch. Raise an InputError if the module refuses it."""
        if self._record.get(key):
            return None
        expected = self._adapter.run(batch, one_seed=True)
        if not (fault := _fault(self._graph, batch, expected, self._tolerance)):
            self._record.put(key, True)
        return fault


def checked(
    graph: Graph,
    conditions: Sequence[str],
    check: Check,
    batches: Sequence[Arrays],
    example: Arrays,
) -> Graph:
    """Return the graph, marked with the sizes for which it can be trusted once it is exported."""
    firsts: dict[object, Arrays] = {}
    for batch in batches:
        firsts.setdefault(shapes_of(batch), batch)
    distinct = list(firsts.values())
    seen = [sizes_of(batch, graph.inputs) for batch in distinct]
    # Between the least and the largest sizes that meet the trace's conditions, it holds too.
    covered = [at for at, sizes in enumerate(seen) if _allow(conditions, sizes)]
    ends = {
        choose(covered, key=lambda at: shapes_of(distinct[at])[slot][axis])
        for slot, shape in enumerate(shapes_of(example) if covered else ())
        for axis in range(len(shape))
        for choose in (min, max)
    }
    for batch in (x for at, x in enumerate(distinct) if at in {0, *ends} or at not in covered):
        if fault := check.fault(batch, fingerprint_of(batch)):
            raise ConversionError(
                f"The module's graph differs from the module on inputs of shape "
                f"{', '.join(map(str, shapes_of(batch)))}: {fault}. If its code branches on a "
                "size, give batches of one shape. If it draws random numbers, draw them with "
                "PyTorch's rand, randn, normal, bernoulli or dropout."
            )
    condition = " and ".join(_SizeCheck(graph, check, example, seen, conditions).tested())
    others = [_equal_to(sizes) for sizes in seen if condition and not holds(condition, sizes)]
    return with_named_axes(graph, " or ".join([condition, *others]))


def shapes_of(batch: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape for x in batch.values())


def resized(x: np.ndarray, sizes: Mapping[int, int]) -> np.ndarray:
    """Cut or repeat along some axes."""
    for axis, size in sizes.items():
        x = np.take(x, range(size), axis, mode="wrap")
    return x


class _SizeCheck:
    """Tries the example at other sizes, where the trace's conditions are least to be believed.

    Most operators make it rule out a size of 1 for no reason, and a few, such as an LSTM, fix a
    length without saying so.
    """

    def __init__(
        self,
        graph: Graph,
        check: Check,
        example: Arrays,
        seen: Sequence[Mapping[str, int]],
        conditions: Sequence[str],
    ) -> None:
        self._graph, self._check, self._example, self._seen = graph, check, example, seen
        self._sizes, self._conditions = sizes_of(example, graph.inputs), conditions

    def tested(self) -> list[str]:
        kept = list(self._conditions)
        for group in self._groups():
            size = self._sizes[group[0]]
            others = (dict.fromkeys(group, n) for n in (size + 1, size - 1, 2 * size))
            allowed = (each for each in others if _allow(self._conditions, self._sizes | each))
            if next((v for v in map(self._takes, allowed) if v is not None), True) is False:
                seen = (_equal_to({s: sizes[s] for s in group}) for sizes in self._seen)
                kept.append(f"({' or '.join(dict.fromkeys(seen))})")
            not_one = {f"{symbol} != 1" for symbol in group}
            if not_one & set(kept) and self._takes(dict.fromkeys(group, 1)):
                kept = [each for each in kept if each not in not_one]
        return kept

    def _takes(self, changed: dict[str, int]) -> bool | None:
        """Try some sizes beside short other axes, which is quick, or else beside the example's."""
        firsts = {port.shape[0] for port in self._graph.inputs if port.shape}
        short = {s: min(n, _FEW if s in firsts else _SHORT) for s, n in self._sizes.items()}
        is_shorter = short | changed != self._sizes | changed and _allow(self._conditions, short)
        return (is_shorter and self._agrees(short | changed)) or self._agrees(self._sizes | changed)

    def _groups(self) -> list[list[str]]:
        """Group the symbols of one axis and size, such as the lengths of ids and their mask."""
        places = {
            symbol: (axis, self._sizes[symbol])
            for port in self._graph.inputs
            for axis, symbol in enumerate(port.shape or ())
            if isinstance(symbol, str) and symbol in self._sizes
        }
        return [
            [s for s in places if places[s] == place] for place in dict.fromkeys(places.values())
        ]

    def _agrees(self, sizes: Mapping[str, int]) -> bool | None:
        """Whether graph and module agree at these sizes, or None if the module refuses them."""
        batch = {
            port.name: resized(
                self._example[port.name],
                {axis: sizes[s] for axis, s in enumerate(port.shape or ()) if isinstance(s, str)},
            )
            for port in self._graph.inputs
        }
        try:
            return not self._check.fault(batch, shapes_of(batch))
        except InputError:
            return None


def _allow(conditions: Sequence[str], sizes: Mapping[str, int]) -> bool:
    return all(holds(each, sizes) for each in conditions)


def _equal_to(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{symbol} == {size}" for symbol, size in sizes.items())


def _fault(graph: Graph, batch: Arrays, expected: Arrays, tolerance: float) -> str | None:
    try:
        outputs = run_reference(graph, batch)
    except InputError:
        return "it holds only for the sizes that were traced"
    if len(outputs) != len(expected):
        return f"it has {len(outputs)} outputs, not {len(expected)}"
    for (name, want), got in zip(expected.items(), outputs, strict=True):
        difference = _difference(got, want)
        if difference > tolerance:
            return f"{name!r} is off by {difference:.2g}"
    return None


def _difference(got: np.ndarray, want: np.ndarray) -> float:
    """Relative error, where PyTorch's own result is finite. Integers may flip in a near tie."""
    if got.shape != want.shape:
        return np.inf
    if format_of(want.dtype) is None:
        return float(np.mean(got != want)) / 100 if want.size else 0
    squares, got, want = np.zeros(2), got.reshape(-1), want.reshape(-1)
    for part in (slice(start, start + _PIECE) for start in range(0, want.size, _PIECE)):
        finite = np.isfinite(want[part])
        counted = slice(None) if finite.all() else finite
        ours, theirs = (x[part][counted].astype(np.float64) for x in (got, want))
        squares += np.linalg.norm(ours - theirs) ** 2, np.linalg.norm(theirs) ** 2
    error = np.sqrt(squares[0] / (squares[1] or 1))
    return float(np.nan_to_num(error, nan=np.inf))
