"""How an operator describes its work to a device's own kernels."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Pair = tuple[int, int]

# Each formula of operands a, b, c and d that broadcast together, as CUDA spells it.
POINTWISE = {
    "copy": "a",
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "over_constant": "a / constant",
    "power": "powf(a, b)",
    "affine": "(a - b) * c + d",
    "over_root": "a / sqrtf(b + constant)",
    "negate": "-a",
    "root": "sqrtf(a)",
    "reciprocal": "1 / a",
    "relu": "a < 0 ? 0 : a",
    "clip": "at_most(at_least(a, b), c)",
    "sigmoid": "1 / (1 + expf(-a))",
    "swish": "a * (1 / (1 + expf(-constant * a)))",
    "hard_swish": "a * at_most(at_least(a * (1.0f / 6) + 0.5f, 0), 1)",
    "erf": "erff(a)",
    "gelu": "a * (0.5f + 0.5f * erff(a * 0.70710678f))",
    "gelu_tanh": "a * (0.5f + 0.5f * tanhf(0.79788456f * (a + 0.044715f * a * a * a)))",
}
CODES = {name: code for code, name in enumerate(POINTWISE)}
# Along the last axis of a. Layer norm has a scale, perhaps a bias, and epsilon as its constant.
ROWWISE = ("softmax", "layer_norm")


@dataclass(frozen=True, slots=True)
class Formula:
    """A float32 tensor that is not computed until ``Device.round``, in the pass that rounds it.

    The operands are floats of at most 32 bits, as the device holds them, and none is empty.
    """

    name: str
    operands: tuple[Any, ...]
    shape: tuple[int, ...]
    constant: float = 0.0
    spare: bool = False  # Nothing else needs the first operand, so the result may replace it.

    dtype = np.dtype(np.float32)

    @classmethod
    def of(cls, name: str, *operands: Any, constant: float = 0.0, spare: bool = False) -> "Formula":
        shape = _broadcast(*(x.shape for x in operands))
        return cls(name, operands, shape, constant, spare)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Window2d(NamedTuple):
    """The geometry of a window that slides over the last two axes of ``(N, C, H, W)``."""

    size: Pair
    kernel: Pair
    strides: Pair
    dilations: Pair
    before: Pair  # Padding.
    output: Pair

    @property
    def is_identity(self) -> bool:
        plain = self.kernel == self.strides == (1, 1) and self.before == (0, 0)
        return plain and self.size == self.output


_broadcast = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


@functools.lru_cache(maxsize=4096)
def merged_axes(
    shape: tuple[int, ...], own: tuple[int, ...], steps: tuple[int, ...]
) -> tuple[Pair, ...]:
    """Say how to read an operand of shape ``own`` and strides ``steps`` as if it had ``shape``.

    The result is the length and the stride of each axis, the innermost first. Axes that can be
    read as one are merged.
    """
    axes: list[Pair] = []
    for back, length in enumerate(reversed(shape), 1):
        step = steps[-back] if back <= len(own) and own[-back] > 1 else 0
        if length > 1 and axes and step == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * length, axes[-1][1]
        elif length > 1:
            axes.append((length, step))
    return tuple(axes) or ((1, 1),)
