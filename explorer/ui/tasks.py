"""The long jobs that the widget's buttons start. One runs at a time, and can be cancelled."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from explorer.analysis.reruns.batch_pass import Cancelled
from explorer.analysis.reruns.station import Cancel
from explorer.analysis.search.budget import Budget
from explorer.analysis.sensitivities.forecast import parts_of
from explorer.analysis.sensitivities.sensitivity import USUAL_FORMATS, named_formats
from explorer.precision.plan import Plan
from explorer.ui.backend import Backend
from explorer.ui.state import State
from explorer.ui.view import View
from explorer.ui.worker import LatestOnly, explain

_CHUNK = 2**22  # Bytes of a download in one message.


class Tasks:
    def __init__(self, backend: Backend, view: View) -> None:
        self._backend, self._view = backend, view
        self.worker, self._cancelled = LatestOnly(), threading.Event()
        self._exported: tuple[Path, ...] = ()
        self._subject: Plan | None = None  # What the latest job applied or wrote.
        self._marking = threading.Lock()

    def fix(self) -> None:
        def work() -> State:
            self._backend.fix(cancelled=self._cancelled.is_set)
            return {}  # The verdict says what changed.

        self._start("fix", work)

    def sensitivity(self) -> None:
        """Estimate the usual formats and those of the plan, unless they are known."""
        backend, wanted = self._backend, named_formats(USUAL_FORMATS)
        for path, precision in backend.plan.items():
            wanted |= parts_of(precision, backend.study.reference_plan[path])
        known = {name for _, name in backend.journal.sensitivities}

        def work() -> State:
            if formats := [each for name, each in wanted.items() if name not in known]:
                backend.sensitivity(formats, self._report, self._cancelled.is_set)
            return {}

        self._start("sensitivity", work)

    def search(self, formats: list[str], budget: dict[str, Any], target: str | None) -> None:
        """A plan that meets the budget is applied, unless the user chose another meanwhile."""
        backend, start = self._backend, self._backend.plan
        paths = list(start)
        pinned = [paths[place] for place in self._view.pinned]

        def work() -> State:
            request = {"formats": formats, "budget": Budget(**budget), "target": target}
            found = backend.search(self._report, self._cancelled.is_set, pinned=pinned, **request)
            backend.change(lambda plan: found.plan if found.met and plan is start else plan)
            self._subject = found.plan if backend.plan == found.plan else None
            fate = "It was not applied." if self._subject is None else "It was applied."
            return {"message": f"{found!r} {fate}", "bad": not found.met}

        self._start("search", work)

    def keep(self, name: str) -> None:
        def work() -> State:
            self._backend.keep(name)
            return {}

        self._start("keep", work)

    def export(self, path: str) -> None:
        def work() -> State:
            plan = self._backend.plan
            written = self._backend.export(path)
            self._subject = plan
            self._exported = tuple(each.resolve() for each in written.paths)
            return {"message": repr(written), "files": [each.name for each in written.paths]}

        self._start("export", work)

    def download(self, file: int, offset: int, token: str) -> None:
        """Send a piece of a file that the latest export wrote. An empty piece is the end."""
        try:
            with self._exported[file].open("rb") as stream:
                stream.seek(offset)
                self._view.send({"token": token}, [stream.read(_CHUNK)])
        except OSError as error:
            self._view.send({"token": token, "error": f"{error}. Export it again."})

    def cancel(self) -> None:
        self._cancelled.set()

    def follow_plan(self) -> None:
        """A file or a search's figures must not pass for those of a later plan."""
        with self._marking:
            if self._subject is not None and "message" in self._view.task:
                earlier = self._subject != self._backend.plan
                self._view.task = {**self._view.task, "earlier": earlier}

    def _report(self, step: str) -> None:
        self._view.task = {**self._view.task, "step": step}

    def _start(self, name: str, work: Callable[[], State]) -> None:
        if self._view.task.get("running"):
            return
        self._cancelled.clear()
        with self._marking:
            self._subject, self._view.task = None, {"name": name, "running": True}

        def job(_outdated: Cancel) -> None:
            outcome: State = {"message": "Cancelled."}
            try:
                outcome = work()
            except Cancelled:
                pass
            except Exception as error:  # The widget says it, and no later cell is to blame.
                outcome = {"message": explain(error), "bad": True}
            finally:
                self._view.task = {"name": name, **outcome}
                self.follow_plan()

        self.worker.submit(job)
