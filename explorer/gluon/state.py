"""Each thread's autograd mode, current Block and tracer, and the shared random generator."""

import contextlib
import numbers
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from explorer.errors import InputError
from explorer.gluon.scope import GLOBAL_NAMES, BlockPlan, Named, Scope


class TraceHooks(Protocol):
    """What tensors and operators tell the Tracer, which describes each member."""

    reads_shapes: bool
    replayable: bool
    unrepeatable: str

    def add(self, op: str, attributes: Any, inputs: Any, outputs: Any) -> None: ...
    def depends_on_inputs(self, x: Any) -> bool: ...
    def read(self, x: Any) -> None: ...
    def overwrite(self, x: Any) -> None: ...


class _State(threading.local):
    recording = False  # Inside autograd.record().
    training = False
    names = GLOBAL_NAMES  # Of the Block whose name_scope is open.
    scope: Scope | None = None  # The Block that is being called.
    tracer: TraceHooks | None = None

    @contextlib.contextmanager
    def using(self, **values: Any) -> Iterator[None]:
        """Set attributes for the length of a ``with`` block."""
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def calling(
        self, block: Named, plan: BlockPlan | None, inner: str = ""
    ) -> contextlib.AbstractContextManager[None]:
        counts = self.scope.counts if self.scope else Counter()
        return self.using(scope=Scope(block, plan, inner, counts))


STATE = _State()
RANDOM = np.random.default_rng()  # Initializers and Dropout draw on the host, for either device.


def seed(value: int) -> None:
    """Make initialisation and Dropout repeatable."""
    if not isinstance(value, numbers.Integral) or value < 0:
        raise InputError(f"A seed is a whole number of at least 0, not {value!r}.")
    RANDOM.bit_generator.state = np.random.default_rng(value).bit_generator.state
