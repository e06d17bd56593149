"""Gluon's initializers. Values are drawn in float64, and rounded once to the parameter's dtype."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.gluon.state import RANDOM

Shape = tuple[int, ...]


class Initializer:
    """Subclass it, and return a NumPy array from ``draw``."""

    def draw(self, shape: Shape) -> np.ndarray:
        raise NotImplementedError


@dataclass
class Constant(Initializer):
    value: Any

    def draw(self, shape: Shape) -> np.ndarray:
        try:
            return np.broadcast_to(np.asarray(self.value), shape)
        except ValueError as error:
            raise InputError(
                f"A constant of shape {np.shape(self.value)} is not {shape}."
            ) from error


class Zero(Initializer):
    def draw(self, shape: Shape) -> np.ndarray:
        return np.zeros(shape)


class One(Initializer):
    def draw(self, shape: Shape) -> np.ndarray:
        return np.ones(shape)


@dataclass
class Uniform(Initializer):
    scale: float = 0.07

    def draw(self, shape: Shape) -> np.ndarray:
        return RANDOM.uniform(-self.scale, self.scale, shape)


@dataclass
class Normal(Initializer):
    sigma: float = 0.01

    def draw(self, shape: Shape) -> np.ndarray:
        return RANDOM.normal(0, self.sigma, shape)


@dataclass
class Orthogonal(Initializer):
    scale: float = 1.414
    rand_type: str = "uniform"

    def draw(self, shape: Shape) -> np.ndarray:
        source = Uniform(1) if self.rand_type == "uniform" else Normal(1)
        left, _, right = np.linalg.svd(source.draw(shape).reshape(shape[0], -1), False)
        return np.asarray(self.scale * (left @ right)).reshape(shape)


@dataclass
class Xavier(Initializer):
    rnd_type: str = "uniform"
    factor_type: str = "avg"
    magnitude: float = 3

    def draw(self, shape: Shape) -> np.ndarray:
        if len(shape) < 2:
            raise InputError(f"Xavier needs at least two axes, not shape {shape}.")
        fan_out, fan_in = (size * math.prod(shape[2:]) for size in shape[:2])
        factors = {"avg": (fan_in + fan_out) / 2, "in": fan_in, "out": fan_out}
        sources = {"uniform": Uniform, "gaussian": Normal}
        if self.factor_type not in factors or self.rnd_type not in sources:
            raise InputError("Xavier takes 'uniform' or 'gaussian', and 'avg', 'in' or 'out'.")
        scale = math.sqrt(self.magnitude / factors[self.factor_type])
        return sources[self.rnd_type](scale).draw(shape)


class MSRAPrelu(Xavier):
    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + slope**2))


_BY_NAME: dict[str, type[Initializer]] = {"zeros": Zero, "ones": One} | {
    kind.__name__.lower(): kind
    for kind in (Zero, One, Uniform, Normal, Orthogonal, Xavier, MSRAPrelu)
}
# An initializer given to a whole Block is for weights: these keep their usual start.
_BY_SUFFIX = {"bias": Zero, "beta": Zero, "mean": Zero, "gamma": One, "var": One}


def parse_initializer(spelling: object) -> Initializer | None:
    if spelling is None or isinstance(spelling, Initializer):
        return spelling
    if str(spelling).lower() not in _BY_NAME:
        raise InputError(f"Unknown initializer {spelling!r}. Use one of {', '.join(_BY_NAME)}.")
    return _BY_NAME[str(spelling).lower()]()


def default_for(name: str, for_weights: Initializer | None) -> Initializer:
    usual = [kind() for suffix, kind in _BY_SUFFIX.items() if name.endswith(suffix)]
    return usual[0] if usual else for_weights or Uniform()
