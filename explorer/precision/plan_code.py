"""A plan as the few calls that rebuild it."""

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from explorer.errors import UnknownLayerError
from explorer.precision.blocks import repeated_blocks, role_of
from explorer.precision.layer import Precision, narrow_fields
from explorer.precision.patterns import containers_of, select_layers
from explorer.precision.plan import Plan


def as_code(plan: Plan, loaded: Plan) -> str:
    """Later lines may make exceptions to earlier ones."""
    lines = ["ex.reset()"]
    lines += [_call(pattern, [each.dtype.name], each) for pattern, each in _settings(plan, loaded)]
    # Naming a dtype would end these layers' upcasts.
    upcasts = (path for path in plan if path in plan.upcasts and plan[path] != loaded[path])
    lines += [_call(path, [], plan[path]) for path in upcasts if narrow_fields(plan[path])]
    if plan.calibration.percentile != loaded.calibration.percentile:
        lines.append(f"ex.calibrate({plan.calibration.percentile!r})")
    return "\n".join(lines)


def _settings(plan: Plan, loaded: Plan) -> Iterator[tuple[str, Precision]]:
    """Each time, take the call that leaves the fewest layers wrong."""
    precisions = list(dict.fromkeys(plan.values()))
    wanted = {path: precisions.index(each) for path, each in plan.items()}
    wrong = {path for path in plan if plan[path] != loaded[path] or path in loaded.upcasts}
    wrong -= plan.upcasts
    options = [
        (pattern, layers, *Counter(wanted[path] for path in layers).most_common(1)[0])
        for pattern, layers in _patterns(tuple(plan)).items()
        if plan.upcasts.isdisjoint(layers)
    ]
    while wrong:
        pattern, layers, choice, _ = max(
            options, key=lambda option: option[3] - len(option[1] - wrong)
        )
        wrong = (wrong - layers) | {path for path in layers if wanted[path] != choice}
        yield pattern, precisions[choice]


@functools.lru_cache(maxsize=4)
def _patterns(paths: tuple[str, ...]) -> Mapping[str, frozenset[str]]:
    """Return the patterns worth trying, with the plainest first, and the layers of each."""
    blocks, known = repeated_blocks(paths), dict.fromkeys(paths)
    containers = [container for path in paths for container in containers_of(path)]
    roles = [role_of(name, blocks) for name in (*paths, *containers)]
    endings = [f"*.{path.rpartition('.')[2]}" for path in paths if "." in path]
    found = {path: frozenset([path]) for path in paths}
    for pattern in dict.fromkeys(["*", *containers, *roles, *endings]):
        found.setdefault(pattern, _selected(known, pattern))
    found = {"*": found["*"], **found}
    return {pattern: layers for pattern, layers in found.items() if layers}


def _selected(paths: Collection[str], pattern: str) -> frozenset[str]:
    # A name with brackets in it makes a glob that matches nothing.
    with contextlib.suppress(UnknownLayerError):
        return frozenset(select_layers(paths, pattern))
    return frozenset()


def _call(pattern: str, dtype: list[str], precision: Precision) -> str:
    arguments = [json.dumps(text, ensure_ascii=False) for text in (pattern, *dtype)]
    arguments += [f'{field}="{fmt}"' for field, fmt in narrow_fields(precision).items()]
    return f"ex.set({', '.join(arguments)})"
