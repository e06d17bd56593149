"""Activation functions as Blocks."""

from typing import Any

from explorer.errors import InputError
from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.mxnet.operators.layers import ACTIVATIONS
from explorer.gluon.nd.namespace import F
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.parameters.initializers import Constant


def checked_activation(name: str | None) -> str | None:
    if name is not None and name not in ACTIVATIONS:
        raise InputError(f"Unknown activation {name!r}. Use one of {', '.join(ACTIVATIONS)}.")
    return name


def activated(x: Tensor, activation: str | None) -> Tensor:
    return x if activation is None else F.Activation(x, act_type=activation)


class Activation(HybridBlock):
    """``relu``, ``sigmoid``, ``tanh``, ``softrelu`` or ``softsign``."""

    def __init__(self, activation: str, **kwargs: Any) -> None:
        self._activation = checked_activation(activation)
        super().__init__(**kwargs)

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return activated(x, self._activation)

    def _alias(self) -> str:
        return str(self._activation)

    _describe = _alias


class LeakyReLU(HybridBlock):
    def __init__(self, alpha: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.LeakyReLU(x, act_type="leaky", slope=self._alpha)


class PReLU(HybridBlock):
    """A LeakyReLU whose slope is learned: one for all, or one for each of ``in_channels``."""

    def __init__(
        self, alpha_initializer: object = None, in_channels: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.alpha = self.params.get(
            "alpha",
            shape=(in_channels,),
            init=alpha_initializer or Constant(0.25),
            allow_deferred_init=True,
        )

    def hybrid_forward(self, F: Any, x: Tensor, alpha: Tensor) -> Any:
        return F.LeakyReLU(x, alpha, act_type="prelu")


class ELU(HybridBlock):
    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.LeakyReLU(x, act_type="elu", slope=self._alpha)


class SELU(HybridBlock):
    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.LeakyReLU(x, act_type="selu")


class GELU(HybridBlock):
    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.LeakyReLU(x, act_type="gelu")


class Swish(HybridBlock):
    """``x * sigmoid(beta * x)``"""

    def __init__(self, beta: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._beta = beta

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return x * F.sigmoid(x if self._beta == 1 else self._beta * x)
