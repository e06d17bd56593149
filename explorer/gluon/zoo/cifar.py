"""GluonCV's ResNets for 32x32 images."""

import functools
from typing import Any

from explorer import nn
from explorer.gluon.zoo.resnet import Classifier
from explorer.gluon.zoo.units import UnitV1, UnitV2, convolution

_WIDTHS = (16, 16, 32, 64)


class CIFARResNetV1(Classifier):
    def __init__(self, depth: int, classes: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            stem = [convolution(0, 16, 3), nn.BatchNorm(in_channels=16)]
            self._build(stem, UnitV1, [(depth - 2) // 6] * 3, _WIDTHS, classes, v2=False)


class CIFARResNetV2(Classifier):
    def __init__(self, depth: int, classes: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            stem = [nn.BatchNorm(scale=False, center=False), convolution(0, 16, 3)]
            unit = functools.partial(UnitV2, projects_raw_input=True)
            self._build(stem, unit, [(depth - 2) // 6] * 3, _WIDTHS, classes, v2=True)
