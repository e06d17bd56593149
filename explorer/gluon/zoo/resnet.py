"""ResNets for ImageNet."""

import functools
from collections.abc import Sequence
from typing import Any

from explorer import nn
from explorer.gluon.zoo.units import Unit, UnitV1, UnitV2, convolution, sequence, stage

# The number of units in each stage.
DEPTHS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class Classifier(nn.HybridBlock):
    """``output(features(x))``, where the features are a stem, residual stages and pooling."""

    def _build(
        self,
        stem: Sequence[nn.Block],
        unit: Unit,
        units: Sequence[int],
        widths: Sequence[int],
        classes: int,
        *,
        v2: bool,
    ) -> None:
        stages = [
            stage(unit, n, count, widths[n - 1], widths[n]) for n, count in enumerate(units, 1)
        ]
        self.features = sequence(*stem, *stages)
        if v2:
            self.features.add(nn.BatchNorm(in_channels=widths[-1]), nn.Activation("relu"))
        self.features.add(nn.GlobalAvgPool2D(), *[nn.Flatten()] * v2)
        self.output = nn.Dense(classes, in_units=widths[-1])

    def hybrid_forward(self, F: Any, x: nn.Tensor) -> Any:
        return self.output(self.features(x))


class ResNetV1(Classifier):
    """With ``thumbnail``, the stem keeps the image's size, for small images."""

    _v2 = False

    def __init__(
        self, depth: int, classes: int = 1000, thumbnail: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        bottleneck = depth >= 50
        widths = [64, *(width * (4 if bottleneck else 1) for width in (64, 128, 256, 512))]
        with self.name_scope():
            stem: list[nn.Block] = [nn.BatchNorm(scale=False, center=False)] if self._v2 else []
            if thumbnail:
                stem += [convolution(0, 64, 3)]
            else:
                stem += [convolution(0, 64, 7, 2), nn.BatchNorm(in_channels=64)]
                stem += [nn.Activation("relu"), nn.MaxPool2D(3, 2, 1)]
            unit = functools.partial(UnitV2 if self._v2 else UnitV1, bottleneck=bottleneck)
            self._build(stem, unit, DEPTHS[depth], widths, classes, v2=self._v2)


class ResNetV2(ResNetV1):
    _v2 = True
