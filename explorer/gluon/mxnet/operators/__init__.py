"""MXNet's operators in terms of ONNX's.

Each is a function of a Builder, then MXNet's inputs, then its attributes with its defaults. The
symbol reader and a Block's ``F`` both call them, so a Block and its export cannot disagree.
"""

from explorer.gluon.mxnet.operators import (  # noqa: F401
    arithmetic,
    detection,
    indexing,
    layers,
    layout,
    pooling,
    recurrent,
    reductions,
    resampling,
)
from explorer.gluon.mxnet.operators.registry import TRANSLATIONS, Builder, Translation

__all__ = ["TRANSLATIONS", "Builder", "Translation"]
