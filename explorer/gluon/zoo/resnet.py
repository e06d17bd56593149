"""Gluon's ResNets for ImageNet, and GluonCV's for CIFAR's 32x32 images."""

import functools
from collections.abc import Sequence
from typing import Any

from explorer.gluon.blocks.block import Block, HybridBlock
from explorer.gluon.layers.activations import Activation
from explorer.gluon.layers.basic import Dense, Flatten
from explorer.gluon.layers.normalization import BatchNorm
from explorer.gluon.layers.pooling import GlobalAvgPool2D, MaxPool2D
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.zoo.units import Unit, UnitV1, UnitV2, convolution, sequence, stage

# The number of units in each stage.
DEPTHS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class Classifier(HybridBlock):
    """``output(features(x))``, where the features are a stem, residual stages and pooling."""

    _v2 = False

    def _build(
        self,
        stem: Sequence[Block],
        unit: Unit,
        units: Sequence[int],
        widths: Sequence[int],
        classes: int,
    ) -> None:
        stages = [
            stage(unit, n, count, widths[n - 1], widths[n]) for n, count in enumerate(units, 1)
        ]
        self.features = sequence(*stem, *stages)
        if self._v2:
            self.features.add(BatchNorm(in_channels=widths[-1]), Activation("relu"))
        self.features.add(GlobalAvgPool2D(), *[Flatten()] * self._v2)
        self.output = Dense(classes, in_units=widths[-1])

    def hybrid_forward(self, F: Any, x: Tensor) -> Any:
        return self.output(self.features(x))


class ResNetV1(Classifier):
    """A ResNet for ImageNet. With ``thumbnail``, its stem keeps the size of small images."""

    def __init__(
        self, depth: int, classes: int = 1000, thumbnail: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        bottleneck = depth >= 50
        widths = [64, *(width * (4 if bottleneck else 1) for width in (64, 128, 256, 512))]
        with self.name_scope():
            stem: list[Block] = [BatchNorm(scale=False, center=False)] if self._v2 else []
            if thumbnail:
                stem += [convolution(0, 64, 3)]
            else:
                stem += [convolution(0, 64, 7, 2), BatchNorm(in_channels=64)]
                stem += [Activation("relu"), MaxPool2D(3, 2, 1)]
            unit = functools.partial(UnitV2 if self._v2 else UnitV1, bottleneck=bottleneck)
            self._build(stem, unit, DEPTHS[depth], widths, classes)


class ResNetV2(ResNetV1):
    _v2 = True


class CIFARResNetV1(Classifier):
    def __init__(self, depth: int, classes: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            if self._v2:
                stem = [BatchNorm(scale=False, center=False), convolution(0, 16, 3)]
            else:
                stem = [convolution(0, 16, 3), BatchNorm(in_channels=16)]
            unit = functools.partial(UnitV2, projects_raw_input=True) if self._v2 else UnitV1
            self._build(stem, unit, [(depth - 2) // 6] * 3, (16, 16, 32, 64), classes)


class CIFARResNetV2(CIFARResNetV1):
    _v2 = True
