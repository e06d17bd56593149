"""Initializers, as in ``mx.init``, and the seed that they and Dropout draw from."""

from explorer.gluon.parameters.initializers import (
    Constant,
    Initializer,
    MSRAPrelu,
    Normal,
    One,
    Orthogonal,
    Uniform,
    Xavier,
    Zero,
)
from explorer.gluon.state import seed

__all__ = [
    "Constant",
    "Initializer",
    "MSRAPrelu",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "Xavier",
    "Zero",
    "seed",
]
