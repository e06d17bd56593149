"""Residual units (He et al., 2015 and 2016).

Layers are made in the order in which Gluon makes them, since its prefixed names count them.
"""

from collections.abc import Callable
from typing import Any

from explorer.gluon.blocks.block import Block, HybridBlock
from explorer.gluon.layers.activations import Activation
from explorer.gluon.layers.containers import HybridSequential
from explorer.gluon.layers.convolution import Conv2D
from explorer.gluon.layers.normalization import BatchNorm
from explorer.gluon.nd.tensor import Tensor

Unit = Callable[[int, int, int], HybridBlock]  # From in_channels, channels and stride.


def convolution(
    in_channels: int, channels: int, size: int, stride: int = 1, *, bias: bool = False
) -> Conv2D:
    return Conv2D(channels, size, stride, size // 2, use_bias=bias, in_channels=in_channels)


def sequence(*blocks: Block) -> HybridSequential:
    container = HybridSequential(prefix="")
    container.add(*blocks)
    return container


def stage(unit: Unit, number: int, units: int, in_channels: int, channels: int) -> HybridSequential:
    """Return a sequence of residual units. Every stage but the first halves the image."""
    container = HybridSequential(prefix=f"stage{number}_")
    with container.name_scope():
        container.add(unit(in_channels, channels, 1 if number == 1 else 2))
        container.add(*(unit(channels, channels, 1) for _ in range(units - 1)))
    return container


def _shapes(in_channels: int, channels: int, bottleneck: bool) -> list[tuple[int, int, int]]:
    """Return each convolution's input channels, channels and kernel size."""
    if not bottleneck:
        return [(in_channels, channels, 3), (channels, channels, 3)]
    narrow = channels // 4
    return [(in_channels, narrow, 1), (narrow, narrow, 3), (narrow, channels, 1)]


class UnitV1(HybridBlock):
    """``relu(body(x) + x)``"""

    def __init__(
        self, in_channels: int, channels: int, stride: int, *, bottleneck: bool = False
    ) -> None:
        super().__init__(prefix="")
        layers: list[Block] = []
        for position, (before, after, size) in enumerate(
            _shapes(in_channels, channels, bottleneck)
        ):
            layers += [Activation("relu")] if position else []
            # Gluon's 1x1 convolutions have a bias here, so its checkpoints do too.
            layers += [convolution(before, after, size, 1 if position else stride, bias=size == 1)]
            layers += [BatchNorm(in_channels=after)]
        self.body = sequence(*layers)
        self.downsample = None
        if in_channels != channels:
            projection = convolution(in_channels, channels, 1, stride)
            self.downsample = sequence(projection, BatchNorm(in_channels=channels))

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        y = self.body(x)
        return F.Activation(y + (x if self.downsample is None else self.downsample(x)), "relu")


class UnitV2(HybridBlock):
    """A pre-activation unit: BatchNorm and ReLU come before each convolution."""

    def __init__(
        self,
        in_channels: int,
        channels: int,
        stride: int,
        *,
        bottleneck: bool = False,
        projects_raw_input: bool = False,
    ) -> None:
        super().__init__(prefix="")
        shapes = _shapes(in_channels, channels, bottleneck)
        self._depth, self._projects_raw_input = len(shapes), projects_raw_input
        for number, (before, after, size) in enumerate(shapes, 1):
            step = stride if number == 1 + bottleneck else 1
            setattr(self, f"bn{number}", BatchNorm(in_channels=before))
            setattr(self, f"conv{number}", convolution(before, after, size, step))
        changes = in_channels != channels
        self.downsample = convolution(in_channels, channels, 1, stride) if changes else None

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        y = shortcut = x
        for number in range(1, self._depth + 1):
            y = F.Activation(getattr(self, f"bn{number}")(y), "relu")
            if number == 1 and self.downsample is not None:
                shortcut = self.downsample(x if self._projects_raw_input else y)
            y = getattr(self, f"conv{number}")(y)
        return y + shortcut
