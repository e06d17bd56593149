"""Finding the modules that a plan's layers stand for, without tracing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from explorer.formats.floats import FLOAT32, FloatFormat, widest
from explorer.graph.naming import join
from explorer.importers.onnx.support import EXPANDED
from explorer.ops import find_operator
from explorer.plan.patterns import covers, select_layers
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision, changed

ANY_OPERATOR = "(operators)"  # Stands for whichever ones a container has.
_OPERATOR = re.compile(r"\*?([A-Z][A-Za-z0-9]*)(_\d+|_?\*)?")
# These compute nothing in inference, so they are no layers, and a glob must not convert there.
_MOVERS = (
    nn.modules.dropout._DropoutNd,
    nn.Identity,
    nn.Flatten,
    nn.Unflatten,
    nn.PixelShuffle,
    nn.PixelUnshuffle,
)


@dataclass(frozen=True)
class Placement:
    modules: dict[str, Precision]  # The layers that are modules, by path.
    operators: dict[str, Precision]  # Those that sit directly in a container.

    def containers(self) -> dict[str, FloatFormat]:
        """Return the format that holds those of each container's operators."""
        found: dict[str, list[FloatFormat]] = {}
        for path, precision in self.operators.items():
            found.setdefault(path.rpartition(".")[0], []).append(precision.dtype)
        return {path: widest(formats) for path, formats in found.items()}


def place(plan: Plan, root: nn.Module, loaded: Mapping[str, FloatFormat]) -> Placement:
    """Find each layer's precision. One that the plan omits keeps its ``loaded`` format."""
    modules = dict(root.named_modules(remove_duplicate=False))
    wholes = [path for path, each in modules.items() if _is_one_layer(each)]
    inside = {join(path, name) for path in wholes for name in modules[path]._modules}
    leaves = [path for path in wholes if path and path not in inside]
    containers = [path for path in modules if not path or not _is_one_layer(modules[path])]
    named = [name for pattern in plan for name in _operators_in(pattern, containers, modules)]
    unnamed = [join(path, ANY_OPERATOR) for path in containers if _may_compute(modules[path])]
    paths = dict.fromkeys([*leaves, *named, *unnamed])

    found: dict[str, Precision] = {}
    for path in leaves:
        own = [loaded.get(join(path, name)) for name, _ in modules[path].named_parameters()]
        if any(own) and not is_batch_norm(modules[path]):
            found[path] = Precision(widest(filter(None, own)))
    for pattern, precision in plan.items():
        for path in select_layers(paths, pattern):
            if path == pattern or not isinstance(modules.get(path), _MOVERS):
                found[path] = changed(found.get(path, Precision(FLOAT32)), precision)
    operators = {path: each for path, each in found.items() if path not in modules}
    if _is_one_layer(root) and len(precisions := set(operators.values())) == 1:
        return Placement({"": precisions.pop()}, {})
    return Placement({path: each for path, each in found.items() if path in modules}, operators)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def _is_one_layer(module: nn.Module) -> bool:
    """Whether it has no children, or is PyTorch's attention, which never calls its child."""
    return type(module).forward is nn.MultiheadAttention.forward or not any(
        child is not None for child in module._modules.values()
    )


def _may_compute(container: nn.Module) -> bool:
    return type(container).forward not in (nn.Sequential.forward, torch.nn.Module.forward)


def _operators_in(pattern: str, containers: list[str], modules: Mapping[str, object]) -> list[str]:
    """Return the operators that a path or a glob such as ``*.Add`` names, if they exist."""
    above, _, last = str(pattern).rpartition(".")
    match = _OPERATOR.fullmatch(last)
    if pattern in modules or not match or not (find_operator(match[1]) or match[1] in EXPANDED):
        return []
    name = last if "*" not in last else match[1]
    if "*" not in pattern:
        return [pattern] if above in containers else []
    return [path for each in containers if covers(pattern, path := join(each, name))]
