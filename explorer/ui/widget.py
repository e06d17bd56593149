"""Keeping the view in step with an Explorer, and passing its clicks on."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from explorer.analysis.reruns.batch_pass import Cancelled
from explorer.analysis.reruns.station import Cancel
from explorer.analysis.sensitivities.forecast import forecast
from explorer.errors import ExplorerError
from explorer.precision.plan import Plan
from explorer.ui import state
from explorer.ui.backend import Backend
from explorer.ui.closeups import Closeups
from explorer.ui.edits import Edits
from explorer.ui.picture import Picture
from explorer.ui.tasks import Tasks
from explorer.ui.view import View
from explorer.ui.worker import LatestOnly, explain


class ExplorerWidget:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._wanted = backend, backend.plan
        self._reference = backend.run(backend.study.reference_plan)
        self._shown = backend.run(self._wanted)
        self._writing = threading.RLock()  # Between a new plan and the figures of the one before.
        self._runs, self._picture = LatestOnly(), Picture()
        self.view = View(
            structure=state.structure(backend, self._reference),
            figures=state.figures(self._shown),
            **self._current_state(),
        )
        edits, tasks = Edits(backend), Tasks(backend, self.view)
        self._tasks, self._closeups = tasks, Closeups(backend, self.view)
        actions: list[Callable[..., None]] = [
            *(edits.set, edits.apply, edits.restore, edits.undo, edits.reset),
            *(tasks.fix, tasks.sensitivity, tasks.search, tasks.cancel),
            *(tasks.keep, tasks.export, tasks.download, self._closeups.watch),
        ]
        self._actions = {action.__name__: action for action in actions}
        self.view.on_msg(self._on_click)
        self._closeups.follow(self._shown)

    def refresh(self) -> None:
        """Show the plan at once, and its figures when they are ready. Any thread may call it."""
        with self._writing:
            if self._backend.plan is not self._wanted:
                self._wanted = plan = self._backend.plan
                self.view.rerun = {"estimate": self._estimate(plan)}
                self._closeups.follow(None)
                self._picture.postpone()
                self._runs.submit(functools.partial(self._rerun, plan))
            for name, value in self._current_state().items():
                setattr(self.view, name, value)
            self._tasks.follow_plan()

    def keep_current(self, picture: Picture) -> None:
        """Have the notebook's picture follow the figures."""
        self._picture = picture
        picture.follow(self._backend.name, self._shown)

    def wait(self) -> None:
        self._tasks.worker.join()
        self._runs.wait()
        self._closeups.worker.wait()

    def close(self) -> None:
        self._tasks.cancel()
        self._tasks.worker.join()
        self._runs.submit(lambda _: None)
        self._runs.join()
        self._picture.follow(self._backend.name, self._shown)
        self._closeups.follow(None)
        self._closeups.worker.join()
        self.view.on_msg(self._on_click, remove=True)
        self.view.layout.close()
        self.view.close()

    def _current_state(self) -> dict[str, state.State]:
        backend, plan, journal = self._backend, self._wanted, self._backend.journal
        can_reset = plan != backend.model.graph.plan
        return {
            "plan": state.plan(plan, can_undo=backend.can_undo, can_reset=can_reset),
            "verdict": state.verdict(self._shown, journal),
            "sensitivity": state.sensitivity(journal.sensitivities, list(plan)),
            "kept": state.kept(journal.kept, plan),
            "frontier": state.frontier(journal.points(), plan),
        }

    def _estimate(self, plan: Plan) -> float | str | None:
        graph, known = self._backend.model.graph, self._backend.journal.sensitivities
        if not known:
            return None
        drift = forecast(graph, known, plan, reference=self._reference, latest=self._shown)
        return None if drift is None else state.number(drift)

    def _rerun(self, plan: Plan, outdated: Cancel) -> None:
        try:
            result = self._backend.run(plan, outdated)
            _ = result.inference  # On a GPU it runs the model, which must not hold up a click.
            with self._writing:
                if outdated():
                    return
                self._shown = result
                self.view.figures = state.figures(result)
                self.view.verdict = state.verdict(result, self._backend.journal)
                self.view.rerun = {}
                self._closeups.follow(result)
                self._picture.follow(self._backend.name, result)
        except Cancelled:
            pass
        except Exception as error:
            with self._writing:
                if not outdated():
                    self.view.rerun = {"error": f"This plan could not be run. {explain(error)}"}
                    self._picture.follow(self._backend.name, self._shown)
            raise

    def _on_click(self, _view: View, click: dict[str, Any], _buffers: object) -> None:
        arguments = dict(click)
        try:
            self._actions[arguments.pop("action")](**arguments)
        except ExplorerError as error:
            self.view.send({"refusal": str(error)})
        finally:
            if click["action"] in vars(Edits):
                self.view.clicks += 1
