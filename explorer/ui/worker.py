"""Running jobs off the main thread, so that the notebook stays responsive."""

import contextvars
import threading
from collections.abc import Callable

from explorer.runtime.worker import Cancel

Job = Callable[[Cancel], None]  # It is given a way to ask whether it is outdated.


class LatestOnly:
    """Runs one job at a time. A newer job replaces any that waits, and outdates the running one.

    Its thread lives only while there is work.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: tuple[contextvars.Context, Job] | None = None
        self._busy = False
        self._error: Exception | None = None

    def submit(self, job: Job) -> None:
        with self._changed:
            # ipykernel finds the cell that a widget's message belongs to in the context.
            self._waiting = contextvars.copy_context(), job
            if not self._busy:
                self._busy = True
                threading.Thread(target=self._work, name="explorer", daemon=True).start()

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def wait(self) -> None:
        """Wait for all jobs, and raise what the last one raised, once."""
        self.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._waiting is None:
                    self._busy = False
                    self._changed.notify_all()
                    return
                (context, job), self._waiting, self._error = self._waiting, None, None
            try:
                context.run(job, lambda: self._waiting is not None)
            except Exception as error:
                self._error = error
