"""A plan and its pins as the few calls that rebuild them."""

import contextlib
import functools
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from explorer.errors import UnknownLayerError
from explorer.plan.patterns import containers_of, grouped, select_layers
from explorer.plan.plan import Plan, same_formats
from explorer.plan.precision import Precision, keeps_dtype, narrow_fields
from explorer.plan.repeated_modules import repeated_blocks, role_of
from explorer.plan.ties import Tie, carried

Value = TypeVar("Value", bound=Hashable)
Patterns = Mapping[str, Collection[str]]  # With the layers of each.

_MATCHES_PER_LAYER = 50  # Further globs are not tried, so the time is linear in the layers.


class _Call(NamedTuple):
    pattern: str
    change: Precision


def as_code(
    plan: Plan, loaded: Plan, pinned: Set[str] = frozenset(), ties: Sequence[Tie] = ()
) -> str:
    """Return Python that turns ``loaded`` into ``plan``. Later lines may override earlier ones."""
    patterns = _patterns(tuple(plan))
    changed = {path for path in plan if plan[path] != loaded[path] or path in loaded.upcasts}
    # Naming a dtype would end these layers' upcasts.
    upcasts = plan.upcasts
    settable = {name: layers for name, layers in patterns.items() if upcasts.isdisjoint(layers)}

    lines = ['ex.unpin("*")', "ex.reset()"] if pinned else ["ex.reset()"]
    if plan.target or loaded.target:
        lines.append(f"ex.target = {plan.target and _quoted(plan.target)}")
    if plan.kv_cache != loaded.kv_cache:
        lines.append(f"ex.kv_cache = {plan.kv_cache and _quoted(plan.kv_cache)}")
    calls = [_Call(*each) for each in _fewest_calls(settable, plan, changed - upcasts)]
    for path in filter(upcasts.__contains__, plan):
        if plan[path] != loaded[path] and narrow_fields(plan[path]):
            calls.append(_Call(path, Precision(None, plan[path].weights, plan[path].inputs)))
    lines += _set_lines(calls, loaded, ties)
    if plan.calibration.percentile != loaded.calibration.percentile:
        lines.append(f"ex.calibrate({plan.calibration.percentile!r})")
    refinement = plan.calibration.refinement
    if refinement.methods and refinement != loaded.calibration.refinement:
        lines.append("ex.refine()")
    for pattern, pins in _fewest_calls(patterns, {path: path in pinned for path in plan}, pinned):
        lines.append(f"ex.{'pin' if pins else 'unpin'}({_quoted(pattern)})")
    return "\n".join(lines)


def _fewest_calls(
    patterns: Patterns, wanted: Mapping[str, Value], differing: Set[str]
) -> Iterator[tuple[str, Value]]:
    """Yield patterns with a value for each, always the one that leaves the fewest layers wrong."""
    names, wrong = list(patterns), set(differing)
    values, gains, covering = [], [], defaultdict(list)
    for option, layers in enumerate(patterns.values()):
        ((value, count),) = Counter(wanted[path] for path in layers).most_common(1)
        values.append(value)
        gains.append(count - sum(path not in wrong for path in layers))
        for path in layers:
            covering[path].append(option)
    queue = sorted((-gain, option) for option, gain in enumerate(gains))
    while wrong:
        priority, best = heapq.heappop(queue)
        if priority != -gains[best]:
            continue  # It was queued again when its gain changed.
        yield names[best], values[best]
        for path in patterns[names[best]]:
            is_wrong = wanted[path] != values[best]
            if is_wrong != (path in wrong):
                wrong ^= {path}
                for option in covering[path]:
                    gains[option] += 1 if is_wrong else -1
                    heapq.heappush(queue, (-gains[option], option))


@functools.lru_cache(maxsize=4)
def _patterns(paths: tuple[str, ...]) -> Patterns:
    """Return the patterns worth trying, with the plainest first."""
    beneath = grouped(paths, containers_of)
    having = grouped(paths, lambda path: set(path.split(".")))
    found = {"*": _selected(paths, "*")} | {path: [path] for path in paths}
    found |= {name: layers for name, layers in beneath.items() if name not in found}

    blocks, matches_left = repeated_blocks(paths), _MATCHES_PER_LAYER * len(paths)
    roles = [role_of(name, blocks) for name in (*paths, *beneath)]
    endings = [f"*.{path.rpartition('.')[2]}" for path in paths if "." in path]
    for glob in dict.fromkeys([*roles, *endings]):
        if glob in found or "[" in glob:
            continue
        # A match has each of the glob's plain names, so only the rarest one's layers are tried.
        plain = (having.get(name, []) for name in glob.split(".") if set(name).isdisjoint("*?"))
        candidates = min([paths, *plain], key=len)
        if 1 < len(candidates) <= matches_left:
            matches_left -= len(candidates)
            found[glob] = _selected(candidates, glob)
    return {pattern: layers for pattern, layers in found.items() if layers}


def _selected(paths: Collection[str], pattern: str) -> list[str]:
    with contextlib.suppress(UnknownLayerError):
        return select_layers(paths, pattern)
    return []


def _set_lines(calls: Sequence[_Call], loaded: Plan, ties: Sequence[Tie]) -> list[str]:
    """Write ``ex.set``, unless what it carries to tied layers would give another plan."""
    exact, following, carrying = loaded, loaded, set[int]()
    for number, (pattern, change) in enumerate(calls if ties else ()):
        named, before = loaded.select(pattern), exact
        exact = exact.set(pattern, change)
        if carried(before, exact, ties, named) is not exact:
            carrying.add(number)
        following = carried(following, following.set(pattern, change), ties, named)
    if same_formats(following, exact):
        carrying.clear()
    return [
        f"{'ex.plan = ex.plan' if number in carrying else 'ex'}.set({_arguments(*call)})"
        for number, call in enumerate(calls)
    ]


def _arguments(pattern: str, change: Precision) -> str:
    arguments = [_quoted(pattern)] + [_quoted(change.dtype.name)] * (not keeps_dtype(change))
    arguments += [f'{field}="{fmt}"' for field, fmt in narrow_fields(change).items()]
    return ", ".join(arguments)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
