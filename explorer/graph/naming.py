"""Layer paths, from the modules in which a model's operators sit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from explorer.plan.patterns import containers_of


@dataclass(frozen=True, slots=True)
class Place:
    """Where an operator sits in the source model."""

    module: str = ""  # A dotted path; "" is the model itself.
    name: str = ""  # In a model without modules: the operator's own name, if it has one.
    call: object = None  # Nodes that share it were one operator in the source.


def name_layers(operators: Sequence[tuple[str, Place]], modules: Iterable[str]) -> list[str]:
    """Return the layer of each operator, given as its type and place.

    A module without child modules is one layer. An operator that sits directly in a container
    is a layer of its own, named by type and order: ``block.Add``, then ``block.Add_1``.
    """
    modules = set(modules)
    containers = {""} | {container for module in modules for container in containers_of(module)}
    names = {place.name for _, place in operators}
    taken = modules | containers | {above for name in names for above in containers_of(name)}
    repeats: Counter[str] = Counter()
    by_call: dict[object, str] = {}
    layers = []
    for op, place in operators:
        if place.module not in containers:
            path = place.module
        elif place.call in by_call:
            path = by_call[place.call]
        else:
            path = stem = place.name or join(place.module, op)
            while path in taken:
                repeats[stem] += 1
                path = f"{stem}_{repeats[stem]}"
            taken.add(path)
            if place.call is not None:
                by_call[place.call] = path
        layers.append(path)
    return layers


def join(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name
