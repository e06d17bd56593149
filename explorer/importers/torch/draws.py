"""Giving PyTorch's random functions the engine's draws, so that two runs can be compared."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from explorer.graph.graph import Graph
from explorer.importers.torch.dispatch import Observer
from explorer.ops import draws

# Draws that nothing reads are not in the graph, so a check cannot pair the others by their order.
_ONE_SEED = 0.0


def with_one_seed(graph: Graph) -> Graph:
    """Return a graph that draws as a module does within ``SeededDraws(one_seed=True)``."""
    if not any(node.operator.draws for node in graph.nodes):
        return graph
    nodes = (
        replace(n, attributes={**n.attributes, "seed": _ONE_SEED}) if n.operator.draws else n
        for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


class SeededDraws(Observer):
    """Replaces PyTorch's draws by the engine's. Each call has its own, unless ``one_seed``."""

    def __init__(self, *, one_seed: bool) -> None:
        super().__init__()
        self._seed, self._calls = _ONE_SEED if one_seed else None, itertools.count()

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ()):
            return result
        if (formula := _FORMULAS.get(function.overloadpacket.__name__.rstrip("_"))) is None:
            return result
        slots = function._schema.arguments
        given = {slot.name: slot.default_value for slot in slots if slot.has_default_value()}
        given |= dict(zip((slot.name for slot in slots), args, strict=False)) | (kwargs or {})
        y = result[0] if isinstance(result, tuple) else result
        stream = draws.stream_of(self._seed, next(self._calls))
        values = formula(_Source(stream, y), given)
        if isinstance(result, tuple):
            return tuple(each.copy_(x) for each, x in zip(result, values, strict=True))
        return y.copy_(values)


class _Source:
    def __init__(self, stream: draws.Stream, like: torch.Tensor) -> None:
        self._stream, self._like = stream, like

    def uniform(self) -> torch.Tensor:
        return self._of(draws.uniform, self._like.shape)

    def normal(self) -> torch.Tensor:
        return self._of(draws.normal, self._like.shape)

    def choices(self, chances: torch.Tensor) -> torch.Tensor:
        noise = self._of(draws.gumbel, (*self._like.shape, chances.shape[-1]))
        return (chances.float().log()[..., None, :] + noise).argmax(-1)

    def _of(self, draw: Callable[..., Any], shape: Any) -> torch.Tensor:
        return torch.as_tensor(draw(self._stream, tuple(shape)), device=self._like.device)


def _between(source: _Source, low: Any, high: Any) -> torch.Tensor:
    return source.uniform() * (high - low) + low


def _dropout(source: _Source, given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    share = 1 - given["p"] if given["train"] is not False else 1
    kept = source.uniform() < share
    return given["input"] * kept / share, kept


# By the name of the ATen operator: its result, from the draws and its arguments.
_FORMULAS: dict[str, Callable[[_Source, dict[str, Any]], Any]] = {
    "randn": lambda source, _: source.normal(),
    "randn_like": lambda source, _: source.normal(),
    "normal": lambda source, given: source.normal() * given["std"] + given["mean"],
    "rand": lambda source, _: source.uniform(),
    "rand_like": lambda source, _: source.uniform(),
    "uniform": lambda source, given: _between(source, given["from"], given["to"]),
    "randint": lambda source, given: _between(source, given.get("low", 0), given["high"]).floor(),
    "randint_like": lambda s, given: _between(s, given.get("low", 0), given["high"]).floor(),
    "bernoulli": lambda source, given: source.uniform() < given.get("p", given["self"]),
    "exponential": lambda source, given: -source.uniform().log() / given["lambd"],
    "multinomial": lambda source, given: source.choices(given["self"]),
    "native_dropout": _dropout,
}


def _onnx() -> Any:
    """Return ONNX's operators. They take seconds to import, and only a conversion needs them."""
    return importlib.import_module("onnxscript").opset18


def _uniform(shape: Any, low: float, high: float, dtype: int = 1, **_placement: Any) -> Any:
    """Translate ``Tensor.uniform_``, which the exporter cannot."""
    from onnxscript.function_libs.torch_lib.ops.core import aten_rand

    op, x = _onnx(), aten_rand(shape, dtype)
    return op.Add(op.Mul(x, op.CastLike(high - low, x)), op.CastLike(low, x))


def _bernoulli(chance: Any) -> Any:
    """Translate it as a comparison: ONNX Runtime's Bernoulli gives 1 with chance 1 - p."""
    op = _onnx()
    return op.CastLike(op.Less(op.RandomUniformLike(chance), chance), chance)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.prims.uniform.default: _uniform,
    torch.ops.aten.bernoulli.default: _bernoulli,
}
