"""What the running thread is in the middle of."""

import numbers
import threading
from typing import TYPE_CHECKING

import numpy as np

from explorer.errors import InputError

if TYPE_CHECKING:
    from explorer.gluon.blocks.scope import Scope
    from explorer.gluon.symbols.recording import Recording


class _State(threading.local):
    differentiating = False  # Inside autograd.record().
    training = False
    scope: "Scope | None" = None  # The Block that is being called.
    recording: "Recording | None" = None  # The symbol that is being traced.


STATE = _State()
RANDOM = np.random.default_rng()  # Initializers and Dropout draw on the host, for either device.


def seed(value: int) -> None:
    """Make initialisation and Dropout repeatable."""
    if not isinstance(value, numbers.Integral) or value < 0:
        raise InputError(f"A seed is a whole number of at least 0, not {value!r}.")
    RANDOM.bit_generator.state = np.random.default_rng(value).bit_generator.state
