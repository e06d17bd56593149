"""Dense, Embedding, Dropout and Flatten."""

from typing import Any

from explorer.errors import InputError
from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.layers.activations import activated, checked_activation
from explorer.gluon.nd.tensor import Tensor


class Dense(HybridBlock):
    """``activation(x @ weight.T + bias)``.

    It reads all axes but the first, or without ``flatten`` only the last.
    """

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: object = "float32",
        weight_initializer: object = None,
        bias_initializer: object = "zeros",
        in_units: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(units=units)
        self._activation = checked_activation(activation)
        self._options = {"num_hidden": units, "flatten": flatten, "no_bias": not use_bias}
        self.weight = self.params.get(
            "weight",
            shape=(units, in_units),
            dtype=dtype,
            init=weight_initializer,
            allow_deferred_init=True,
        )
        self.bias = (
            self.params.get("bias", shape=(units,), dtype=dtype, init=bias_initializer)
            if use_bias
            else None
        )

    def hybrid_forward(self, F: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return activated(F.FullyConnected(x, weight, bias, **self._options), self._activation)


class Embedding(HybridBlock):
    """Looks up rows. Indices may be floats; they are truncated, clipped and never cast."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: object = "float32",
        weight_initializer: object = None,
        sparse_grad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(input_dim=input_dim, output_dim=output_dim)
        self._options = {"input_dim": input_dim, "output_dim": output_dim}
        self.weight = self.params.get(
            "weight", shape=(input_dim, output_dim), dtype=dtype, init=weight_initializer
        )

    def hybrid_forward(self, F: Any, x: Tensor, weight: Tensor) -> Any:
        return F.Embedding(x, weight, **self._options)


class Dropout(HybridBlock):
    """Zeroes a share ``rate`` of the values in training, with one draw along ``axes``."""

    def __init__(self, rate: float, axes: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._options = {"p": rate, "axes": axes}

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.Dropout(x, **self._options)


class Flatten(HybridBlock):
    """``(N, ...) -> (N, rest)``"""

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.Flatten(x)


def check_positive(**sizes: Any) -> None:
    for name, size in sizes.items():
        parts = size if isinstance(size, tuple) else (size,)
        if not all(hasattr(part, "__index__") and part > 0 for part in parts):
            raise InputError(f"{name} must be a positive whole number, not {size!r}.")
