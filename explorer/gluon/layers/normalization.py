"""Normalisation layers."""

from typing import Any

from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.parameters.parameter import Parameter


class _Normalization(HybridBlock):
    def _vector(self, name: str, size: int, init: object, *, learned: bool) -> Parameter:
        return self.params.get(
            name, shape=(size,), init=init, allow_deferred_init=True, differentiable=learned
        )


class BatchNorm(_Normalization):
    """Normalises each channel. Cast to 16 bits, its parameters stay float32."""

    def __init__(
        self,
        axis: int = 1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        use_global_stats: bool = False,
        beta_initializer: object = "zeros",
        gamma_initializer: object = "ones",
        running_mean_initializer: object = "zeros",
        running_variance_initializer: object = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._options = {
            "axis": axis,
            "eps": epsilon,
            "momentum": momentum,
            "fix_gamma": not scale,
            "use_global_stats": use_global_stats,
        }
        size = in_channels
        self.gamma = self._vector("gamma", size, gamma_initializer, learned=scale)
        self.beta = self._vector("beta", size, beta_initializer, learned=center)
        self.running_mean = self._vector(
            "running_mean", size, running_mean_initializer, learned=False
        )
        self.running_var = self._vector(
            "running_var", size, running_variance_initializer, learned=False
        )
        for parameter in self.params.values():
            parameter._at_least_float32 = True

    def hybrid_forward(
        self,
        F: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
    ) -> Any:
        return F.BatchNorm(x, gamma, beta, running_mean, running_var, **self._options)


class LayerNorm(_Normalization):
    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: object = "zeros",
        gamma_initializer: object = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._axis, self._epsilon = axis, epsilon
        self.gamma = self._vector("gamma", in_channels, gamma_initializer, learned=scale)
        self.beta = self._vector("beta", in_channels, beta_initializer, learned=center)

    def hybrid_forward(self, F: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        return F.LayerNorm(x, gamma, beta, axis=self._axis, eps=self._epsilon)


class InstanceNorm(LayerNorm):
    def __init__(
        self,
        axis: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are LayerNorm's."""
        super().__init__(axis, epsilon, center, scale, *args, **kwargs)

    def hybrid_forward(self, F: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        if self._axis == 1:
            return F.InstanceNorm(x, gamma, beta, eps=self._epsilon)
        axes = 1, self._axis % x.ndim
        return F.InstanceNorm(x.swapaxes(*axes), gamma, beta, eps=self._epsilon).swapaxes(*axes)


class GroupNorm(_Normalization):
    """Normalises groups of channels. As in MXNet 1.x, each group has one ``gamma`` and ``beta``."""

    def __init__(
        self,
        num_groups: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: object = "zeros",
        gamma_initializer: object = "ones",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._options = {"num_groups": num_groups, "eps": epsilon}
        self.gamma = self._vector("gamma", num_groups, gamma_initializer, learned=scale)
        self.beta = self._vector("beta", num_groups, beta_initializer, learned=center)

    def hybrid_forward(self, F: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        return F.GroupNorm(x, gamma, beta, **self._options)
