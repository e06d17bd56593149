"""Convolutions and their transposes, on ``(N, C, ...)``."""

from typing import Any, ClassVar

from explorer.errors import InputError, UnsupportedError
from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.layers.activations import activated, checked_activation
from explorer.gluon.layers.basic import check_positive
from explorer.gluon.nd.tensor import Tensor

Sizes = int | tuple[int, ...] | list[int]
_LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def per_axis(sizes: Sizes, rank: int, name: str) -> tuple[int, ...]:
    expanded = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,) * rank
    if len(expanded) != rank:
        raise InputError(f"{name} must be one number or {rank}, not {sizes!r}.")
    return expanded


def check_layout(layout: str | None, rank: int) -> None:
    if layout not in (None, _LAYOUTS[rank]):
        raise UnsupportedError(
            f"The layout must be {_LAYOUTS[rank]}, not {layout}. Transpose the data."
        )


class _Convolution(HybridBlock):
    _rank: ClassVar[int]
    _operator: ClassVar[str] = "Convolution"

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str | None = None,
        activation: str | None = None,
        use_bias: bool = True,
        weight_initializer: object = None,
        bias_initializer: object = "zeros",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_layout(layout, self._rank)
        kernel = per_axis(kernel_size, self._rank, "kernel_size")
        stride = per_axis(strides, self._rank, "strides")
        dilate = per_axis(dilation, self._rank, "dilation")
        check_positive(
            channels=channels, kernel_size=kernel, strides=stride, dilation=dilate, groups=groups
        )
        if channels % groups or in_channels % groups:
            raise InputError(f"channels and in_channels must be multiples of groups={groups}.")
        self._activation = checked_activation(activation)
        self._options: dict[str, Any] = {
            "kernel": kernel,
            "stride": stride,
            "dilate": dilate,
            "pad": per_axis(padding, self._rank, "padding"),
            "num_filter": channels,
            "num_group": groups,
            "no_bias": not use_bias,
        }
        rows, columns = (channels, in_channels)[:: 1 if self._operator == "Convolution" else -1]
        self.weight = self.params.get(
            "weight",
            shape=(rows, columns // groups, *kernel),
            init=weight_initializer,
            allow_deferred_init=True,
        )
        self.bias = (
            self.params.get("bias", shape=(channels,), init=bias_initializer) if use_bias else None
        )

    def hybrid_forward(self, F: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        y = getattr(F, self._operator)(x, weight, bias, **self._options)
        return activated(y, self._activation)

    def _alias(self) -> str:
        return "conv"


class _TransposedConvolution(_Convolution):
    _operator = "Deconvolution"

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The arguments after ``output_padding`` are a convolution's, from ``dilation`` on."""
        super().__init__(channels, kernel_size, strides, padding, *args, **kwargs)
        self._options["adj"] = per_axis(output_padding, self._rank, "output_padding")


class Conv1D(_Convolution):
    _rank = 1


class Conv2D(_Convolution):
    _rank = 2


class Conv3D(_Convolution):
    _rank = 3


class Conv1DTranspose(_TransposedConvolution):
    _rank = 1


class Conv2DTranspose(_TransposedConvolution):
    _rank = 2


class Conv3DTranspose(_TransposedConvolution):
    _rank = 3
