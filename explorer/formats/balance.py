"""Factors that move a product's large channels from its activation into its weight."""

from dataclasses import dataclass

import numpy as np

FACTOR_DTYPE = np.dtype(np.float16)


@dataclass(frozen=True, slots=True)
class Balance:
    """One factor for each summed channel. It divides the activation and multiplies the weight.

    Each operand is rounded while so scaled and then scaled back, so all tensors between layers
    keep their meaning. In a runtime the two scalings back cancel, and are left out.
    """

    content: bytes  # The factors. As bytes, they can be compared and hashed.
    axis: int  # Of the channels in this operand.
    groups: int = 1  # Of a convolution's kernel, whose rows each read one group of channels.

    @classmethod
    def of(cls, factors: np.ndarray, axis: int, groups: int = 1) -> "Balance":
        return cls(factors.astype(FACTOR_DTYPE).tobytes(), axis, groups)

    @property
    def factors(self) -> np.ndarray:
        return np.frombuffer(self.content, FACTOR_DTYPE)

    def shaped(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the factors in float32, ready to broadcast against an operand."""
        factors = self.factors.astype(np.float32).reshape(self.groups, -1)
        after = (1,) * (len(shape) - 1 - max(self.axis, -len(shape)) % len(shape))
        if self.groups == 1:
            return factors.reshape(-1, *after)
        return factors.repeat(shape[0] // self.groups, 0).reshape(shape[0], -1, *after)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a weight of this shape has a channel for each factor."""
        return (
            0 <= self.axis < len(shape)
            and self.factors.size == shape[self.axis] * self.groups
            and shape[0] % self.groups == 0
        )
