"""Max, average and global pooling, on ``(N, C, ...)``."""

from typing import Any, ClassVar

from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.layers.basic import check_positive
from explorer.gluon.layers.convolution import Sizes, check_layout, per_axis
from explorer.gluon.nd.tensor import Tensor


class _Pooling(HybridBlock):
    _rank: ClassVar[int]
    _options: dict[str, Any]

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return F.Pooling(x, **self._options)

    def _alias(self) -> str:
        return "pool"


class _WindowPool(_Pooling):
    """Pools over windows. MXNet's default is their maximum."""

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_layout(layout, self._rank)
        kernel = per_axis(pool_size, self._rank, "pool_size")
        stride = kernel if strides is None else per_axis(strides, self._rank, "strides")
        check_positive(pool_size=kernel, strides=stride)
        self._options = {
            "kernel": kernel,
            "stride": stride,
            "pad": per_axis(padding, self._rank, "padding"),
            "pooling_convention": "full" if ceil_mode else "valid",
        }


class _AvgPool(_WindowPool):
    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        # Gluon takes these two in the other order in two and three dimensions.
        if isinstance(layout, bool):
            layout, ceil_mode = ceil_mode or None, layout
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)
        self._options |= {"pool_type": "avg", "count_include_pad": count_include_pad}


class _GlobalPool(_Pooling):
    _kind: ClassVar[str]

    def __init__(self, layout: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_layout(layout, self._rank)
        self._options = {"kernel": (1,) * self._rank, "global_pool": True, "pool_type": self._kind}


class MaxPool1D(_WindowPool):
    _rank = 1


class MaxPool2D(_WindowPool):
    _rank = 2


class MaxPool3D(_WindowPool):
    _rank = 3


class AvgPool1D(_AvgPool):
    _rank = 1


class AvgPool2D(_AvgPool):
    _rank = 2


class AvgPool3D(_AvgPool):
    _rank = 3


class GlobalMaxPool1D(_GlobalPool):
    _rank, _kind = 1, "max"


class GlobalMaxPool2D(_GlobalPool):
    _rank, _kind = 2, "max"


class GlobalMaxPool3D(_GlobalPool):
    _rank, _kind = 3, "max"


class GlobalAvgPool1D(_GlobalPool):
    _rank, _kind = 1, "avg"


class GlobalAvgPool2D(_GlobalPool):
    _rank, _kind = 2, "avg"


class GlobalAvgPool3D(_GlobalPool):
    _rank, _kind = 3, "avg"
