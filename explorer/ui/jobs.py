"""Running a button's job: its progress, Cancel, the questions that it asks, and how it ended."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from explorer.errors import InputError
from explorer.plan.editor import PlanEditor
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Cancelled
from explorer.ui.downloads import Download
from explorer.ui.state import State
from explorer.ui.view import View
from explorer.ui.wording import explain
from explorer.ui.worker import LatestOnly

Tone = Literal["good", "bad", "calm", "question"]

_MOST_EXPORTS = 4  # That stay on offer for download.
_IDS = itertools.count()


@dataclass(frozen=True)
class Outcome:
    """A line of the widget, which stays until it is dismissed or another takes its place."""

    message: str
    tone: Tone
    plan: Plan | None = None  # That the job applied or wrote.
    files: tuple[Download, ...] = ()
    runtime: State | None = None  # What the target's runtime measured of that plan.
    answers: State | None = None  # To a prompt.
    yes: str | None = None  # The button that answers a question.
    go_on: Callable[[], None] = lambda: None  # After that answer.
    job: str = ""  # Its name, which Jobs fills in.
    id: int = field(default_factory=_IDS.__next__)

    @property
    def line(self) -> str:
        """The key of its line: the file that it wrote, or else the name of its job."""
        return str(self.files[0].path) if self.files else self.job


@dataclass(frozen=True)
class Job:
    """What a running job is given."""

    plan: Plan  # In force at the click.
    report: Callable[[str], None]
    cancelled: Callable[[], bool]
    confirmed: frozenset[str]

    def confirm(self, question: str, yes: str = "Replace") -> None:
        """End the job with a question. After a yes it starts again, and then passes this call."""
        if question not in self.confirmed:
            raise _Unconfirmed(question, yes)


Work = Callable[[Job], Outcome | None]


class _Unconfirmed(Exception):
    pass


class Jobs:
    """Runs one job at a time, and keeps the lines that say how the latest ones ended."""

    def __init__(self, editor: PlanEditor, view: View) -> None:
        self._editor, self._view = editor, view
        self.worker, self._cancelled = LatestOnly(), threading.Event()
        self._outcomes: dict[str, Outcome] = {}  # By line.
        self._showing = threading.RLock()

    def start(
        self, name: str, work: Work, *, here: bool = False, confirmed: frozenset[str] = frozenset()
    ) -> None:
        """Start a job on the worker, or ``here``, where the kernel's interrupt reaches it."""
        if self._view.task:
            raise InputError("Another job is at work. Wait for it to end, or cancel it.")
        self._cancelled.clear()
        job = Job(self._editor.plan, self._report, self._cancelled.is_set, confirmed)

        def run() -> None:
            outcome = None
            try:
                outcome = work(job)
            except _Unconfirmed as unconfirmed:
                question, yes = unconfirmed.args

                def go_on() -> None:
                    self.start(name, work, here=here, confirmed=confirmed | {question})

                outcome = Outcome(question, "question", yes=yes, go_on=go_on)
            except (Cancelled, KeyboardInterrupt):
                outcome = Outcome("Cancelled.", "calm")
            except Exception as error:  # The widget says it, and no later cell is to blame.
                outcome = Outcome(explain(error), "bad")
            finally:
                if outcome:
                    self._add(replace(outcome, job=name))
                self._view.task = {}

        self._remove(name)
        self._view.task = {"name": name, "running": True}
        if here:
            run()
        else:
            self.worker.submit(lambda _: run())

    def cancel(self) -> None:
        self._cancelled.set()

    def confirm(self, outcome: int) -> None:
        if line := self._line_of(outcome):
            self._outcomes[line].go_on()

    def dismiss(self, outcome: int) -> None:
        if line := self._line_of(outcome):
            self._remove(line)

    def download(self, outcome: int, file: int, piece: int) -> State:
        """Answer with a piece of a file that a job wrote. An empty piece is the end."""
        if not (line := self._line_of(outcome)):
            raise InputError("That export has been replaced or dismissed, so its download ended.")
        return {"buffers": [self._outcomes[line].files[file].piece(piece)]}

    def adopt_exports(self, earlier: "Jobs") -> None:
        """Go on offering the files of the widget that this one replaces."""
        for each in earlier._outcomes.values():
            if each.files:
                heading = "This export is from before the latest Load.\n" * (each.plan is not None)
                tone: Tone = "bad" if each.tone == "bad" else "calm"
                self._add(replace(each, message=heading + each.message, tone=tone, plan=None))

    def follow_plan(self) -> None:
        """Mark what is of an earlier plan, so that a file does not pass for the current one's."""
        with self._showing:
            self._view.outcomes = {
                line: {
                    "id": each.id,
                    "job": each.job,
                    "message": each.message,
                    "tone": each.tone,
                    "runtime": each.runtime,
                    "answers": each.answers,
                    "yes": each.yes,
                    "files": [file.path.name for file in each.files],
                    "applied": each.plan is not None,
                    "earlier": each.plan is not None
                    and not self._editor.are_equal(each.plan, self._editor.plan),
                }
                for line, each in self._outcomes.items()
            }

    def _line_of(self, outcome: int) -> str | None:
        with self._showing:
            return next((line for line, each in self._outcomes.items() if each.id == outcome), None)

    def _add(self, outcome: Outcome) -> None:
        with self._showing:
            self._outcomes.pop(outcome.line, None)
            self._outcomes[outcome.line] = outcome
            exports = [line for line, each in self._outcomes.items() if each.files]
            for line in exports[:-_MOST_EXPORTS]:
                del self._outcomes[line]
            self.follow_plan()

    def _remove(self, line: str) -> None:
        with self._showing:
            self._outcomes.pop(line, None)
            self.follow_plan()

    def _report(self, step: str) -> None:
        if task := self._view.task:
            self._view.task = {**task, "step": step}
