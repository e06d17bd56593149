"""Keeping the view in step with an Explorer, and answering its clicks."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from explorer.analysis.result import Partial
from explorer.analysis.sensitivity.forecast import forecast
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.worker import Cancel
from explorer.ui import state
from explorer.ui.backend import Backend
from explorer.ui.detail_panels import DetailPanels
from explorer.ui.edits import Edits
from explorer.ui.jobs import Jobs
from explorer.ui.sample_counts import SampleCounts
from explorer.ui.snapshot import Snapshot
from explorer.ui.summary import is_refined, partial_values
from explorer.ui.tasks import Tasks
from explorer.ui.view import View
from explorer.ui.wording import explain
from explorer.ui.worker import LatestOnly

_GAP = 0.02  # Seconds between refreshes, so that a loop of calls does not send every plan.
_PARTIAL_GAP, _SLOW = 0.1, 1.0  # Seconds.


class ExplorerWidget:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._wanted = backend, backend.editor.plan
        self._reference = backend.run(backend.evaluator.reference_plan)
        # A slow model shows its table at once, with the reference's figures dimmed.
        is_slow = self._reference.seconds > _SLOW and self._wanted != self._reference.plan
        self._shown = self._reference if is_slow else backend.run(self._wanted)
        self._writing = threading.RLock()  # Between a new plan and the figures of the one before.
        self._refreshes, self._runs, self._snapshot = LatestOnly(), LatestOnly(), Snapshot()
        self._partials = LatestOnly()
        self._samples, self._is_closed = SampleCounts(backend.evaluator), False
        self._frontier = state.Frontier(backend.model.graph, self._samples)
        self.view = view = View(
            structure=state.structure(backend, self._reference),
            figures=state.figures(self._shown),
            **self._current_state(),
        )
        self.jobs, self._panels = jobs, panels = (
            Jobs(backend.editor, view),
            DetailPanels(backend, view),
        )
        edits, tasks = Edits(backend), Tasks(backend, jobs)
        actions: list[Callable[..., state.State | None]] = [
            *(
                edits.set,
                edits.limits,
                edits.retarget,
                edits.set_kv_cache,
                edits.pin,
                edits.apply,
                edits.restore,
                backend.editor.undo,
                backend.editor.reset,
            ),
            *(tasks.fix, tasks.refine, tasks.sensitivity, tasks.search, tasks.export),
            *(tasks.measure, tasks.generate, tasks.keep, tasks.rename_kept, tasks.delete_kept),
            *(jobs.cancel, jobs.confirm, jobs.dismiss, jobs.download),
            *(panels.watch, panels.suggest_size, self.sync),
        ]
        self.actions = {action.__name__: action for action in actions}
        view.on_msg(self._on_click)
        if is_slow:
            self._start(self._wanted)
        else:
            panels.follow(self._shown)

    def refresh(self) -> None:
        """Show the plan at once, and its figures when they are ready. Any thread may call it."""
        with self._writing:
            if self._is_closed:
                return
            if self._backend.editor.plan is not self._wanted:
                self._start(self._backend.editor.plan)
            pinned = self.view.pinned
            for name, value in self._current_state().items():
                setattr(self.view, name, value)
            if self.view.pinned != pinned and not self.view.rerun:
                self._panels.follow(self._shown)
            self.jobs.follow_plan()

    def refresh_soon(self) -> None:
        """Refresh on another thread, once for changes that come in quick succession."""

        def job(_outdated: Cancel) -> None:
            self.refresh()
            time.sleep(_GAP)

        self._refreshes.submit(job)

    def sync(self) -> None:
        """Answer a browser that has just connected, or has waited long for something."""
        self._snapshot.watch()
        self.view.send_all()

    def keep_current(self, snapshot: Snapshot) -> None:
        """Have the notebook's snapshot follow the figures."""
        self._snapshot, snapshot.on_update = (
            snapshot,
            functools.partial(setattr, self.view, "snapshot"),
        )
        with self._writing:
            snapshot.follow(self._backend.name, None if self.view.rerun else self._shown)

    def wait(self) -> None:
        self.jobs.worker.join()
        self.refresh()
        self._runs.wait()
        self._refreshes.wait()
        self._panels.worker.wait()

    def close(self) -> None:
        self.jobs.cancel()
        self.jobs.worker.join()
        self.refresh()
        with self._writing:
            self._is_closed = True
        self._runs.submit(lambda _: None)
        self._panels.follow(None)
        for worker in (self._refreshes, self._runs, self._partials, self._panels.worker):
            worker.join()
        self.view.on_msg(self._on_click, remove=True)
        self.view.layout.close()
        self.view.close()

    def _current_state(self) -> dict[str, object]:
        editor, plan, history = self._backend.editor, self._wanted, self._backend.history
        is_current = functools.partial(editor.are_equal, plan)
        return {
            "plan": state.plan(plan, can_undo=editor.can_undo, can_reset=editor.can_reset),
            "pinned": state.positions(editor.pinned, plan),
            "changed": state.positions(editor.automatic, plan),
            "verdict": state.verdict(self._shown, self._backend, self._samples),
            "sensitivity": state.sensitivity(history.sensitivities_for(plan.target), list(plan)),
            "kept": state.kept(history.kept, is_current, self._samples),
            "frontier": self._frontier.of(history.points(plan.target), is_current),
        }

    def _estimate(self, plan: Plan) -> float | str | None:
        graph, known = (
            self._backend.model.graph,
            self._backend.history.sensitivities_for(plan.target),
        )
        shown = self._shown.plan
        if not known or plan.target != shown.target or plan.kv_cache or shown.kv_cache:
            return None
        # Sensitivities are of rounding to nearest, and say nothing of what refining gains.
        if is_refined(plan) or is_refined(self._shown.plan):
            return None
        drift = forecast(graph, known, plan, reference=self._reference, latest=self._shown)
        return None if drift is None else state.number(drift)

    def _start(self, plan: Plan) -> None:
        self._wanted, self.view.rerun = plan, {"estimate": self._estimate(plan)}
        self._panels.follow(None)
        self._snapshot.follow(self._backend.name, None)
        self._runs.submit(functools.partial(self._rerun, plan))

    def _rerun(self, plan: Plan, outdated: Cancel) -> None:
        has_ended = threading.Event()

        def show(found: Partial, _superseded: Cancel) -> None:
            with self._writing:
                if not (outdated() or has_ended.is_set()):
                    shown = {"done": found.done, "batches": found.batches}
                    self.view.rerun = {"partial": {**shown, "values": partial_values(found)}}
            has_ended.wait(_PARTIAL_GAP)

        def watch(found: Partial) -> None:
            # In another thread: this one holds the engine's lock, for which a writer may wait.
            self._partials.submit(functools.partial(show, found))

        try:
            try:
                result = self._backend.run(plan, outdated, watch)
            finally:
                has_ended.set()
            _ = result.inference  # On a GPU it runs the model, which must not hold up a click.
            with self._writing:
                if outdated():
                    return
                self._shown = result
                self.view.figures = state.figures(result)
                self.view.verdict = state.verdict(result, self._backend, self._samples)
                self.view.rerun = {}
                self._panels.follow(result)
                self._snapshot.follow(self._backend.name, result)
        except Cancelled:
            pass
        except Exception as error:
            with self._writing:
                if not outdated():
                    self.view.rerun = {"error": f"This plan could not be run. {explain(error)}"}
            raise

    def _on_click(self, _view: View, click: dict[str, Any], _buffers: object) -> None:
        """Answer each message, once the traits show what it did."""
        arguments = dict(click)
        action, answer = self.actions[arguments.pop("action")], {"id": arguments.pop("id")}
        try:
            answer |= action(**arguments) or {}
        except Exception as error:  # A click has no cell in which to raise it.
            answer["refusal"] = explain(error)
        finally:
            self.refresh()
            buffers = answer.pop("buffers", None)
            self.view.send(answer, buffers)
