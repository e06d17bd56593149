"""Holding back the kernel's interrupt while a module is being imported."""

import _thread
import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_RETRY = 0.05  # Seconds.


@contextlib.contextmanager
def interrupts_after_imports() -> Iterator[None]:
    """Let an import end first. Half of PyTorch would stay broken until the kernel restarts."""
    if threading.current_thread() is not threading.main_thread():
        yield  # No interrupt reaches it.
        return
    retries: list[threading.Timer] = []

    def on_interrupt(_number: int, frame: FrameType | None) -> None:
        files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if "<frozen importlib._bootstrap>" not in files:
            raise KeyboardInterrupt
        retries.append(threading.Timer(_RETRY, _thread.interrupt_main))
        retries[-1].start()

    earlier = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()
        signal.signal(signal.SIGINT, earlier)
