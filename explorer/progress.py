"""Showing that a long step is still at work."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from explorer.cells import kernel_shell

_DELAY = 2.0  # Seconds before anything is shown.
_LISTENER = contextvars.ContextVar[Callable[[str], None] | None]("listener", default=None)


@contextlib.contextmanager
def progress(subject: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that names the current step. A clock runs beside it."""
    stream = _stream()
    bar = tqdm(
        desc=subject,
        bar_format="{desc} [{elapsed}]",
        delay=_DELAY,
        leave=False,
        file=stream,
        position=None if stream is sys.stderr else 0,  # Only a terminal can move its cursor.
    )
    done = threading.Event()

    def tick() -> None:
        while not done.wait(1):
            bar.update()

    # ipykernel finds the cell that an output belongs to in the context.
    clock = threading.Thread(target=contextvars.copy_context().run, args=(tick,), daemon=True)
    clock.start()
    try:
        yield lambda step: bar.set_description_str(f"{subject}: {step}", refresh=False)
    finally:
        done.set()
        clock.join()
        bar.close()


@contextlib.contextmanager
def reporting_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Pass the lines to a widget, since a click has no cell in which to show them."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def is_in_a_cell() -> bool:
    """Whether a notebook's cell is running, and not a click in a widget."""
    return bool(kernel_shell()) and _LISTENER.get() is None


def _stream() -> Any:
    if listener := _LISTENER.get():
        return SimpleNamespace(write=lambda text: text.strip() and listener(text.strip()))
    return _NotebookLine() if kernel_shell() else sys.stderr


class _NotebookLine:
    """An output that can be emptied. A line on stderr would leave a red band in the cell."""

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        content = {"text/plain": text.strip()} if text.strip() else {}
        if self._handle is not None:
            self._handle.update(content, raw=True)
        elif content:
            self._handle = display(content, raw=True, display_id=True)
