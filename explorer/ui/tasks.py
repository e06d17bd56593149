"""What the widget's buttons do, as jobs."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.analysis.sensitivity.forecast import parts_of
from explorer.analysis.sensitivity.sensitivity import USUAL_FORMATS, named_formats
from explorer.storage.files import as_path
from explorer.ui.backend import Backend
from explorer.ui.downloads import Download
from explorer.ui.jobs import Job, Jobs, Outcome, Tone
from explorer.ui.runtime_figures import figures_of, without_figures
from explorer.ui.summary import alarms_of
from explorer.ui.wording import reworded


class Tasks:
    def __init__(self, backend: Backend, jobs: Jobs) -> None:
        self._backend, self._start = backend, jobs.start

    def fix(self) -> None:
        def work(job: Job) -> None:
            self._backend.fix(cancelled=job.cancelled)  # The verdict says what changed.

        self._start("fix", work)

    def refine(self) -> None:
        def work(job: Job) -> Outcome:
            editor, refined = self._backend.editor, self._backend.refine(job.report, job.cancelled)
            message, plan = reworded(refined.message), refined.result.plan
            if not editor.are_equal(plan, editor.plan):
                return Outcome(
                    f"The plan changed meanwhile, so this was not applied.\n{message}", "calm"
                )
            if not refined.helped:
                return Outcome(message, "calm", plan)
            return _judged(Outcome(message, "good", plan), refined.result, "The refined plan")

        self._start("refine", work)

    def sensitivity(self) -> None:
        """Estimate the usual formats and those of the plan, unless they are known."""

        def work(job: Job) -> None:
            backend, wanted = self._backend, named_formats(USUAL_FORMATS)
            for path, precision in job.plan.items():
                wanted |= parts_of(precision, backend.evaluator.reference_plan[path])
            known = {name for _, name in backend.history.sensitivities_for(job.plan.target)}
            if formats := [each for name, each in wanted.items() if name not in known]:
                backend.sensitivity(formats, job.report, job.cancelled)

        self._start("sensitivity", work)

    def search(self, formats: list[str], budget: dict[str, Any], minimize: str = "bytes") -> None:
        """Apply a plan that meets the budget, unless the user chose another meanwhile.

        From a refined plan, it finds a refined one.
        """

        def work(job: Job) -> Outcome:
            request = {"formats": formats, "budget": Budget(**budget), "minimize": minimize}
            refine = self._backend.evaluator.engine.calibrator.needs_fitting(job.plan)
            found = self._backend.search(job.report, job.cancelled, refine=refine, **request)
            message = reworded(without_figures(repr(found), found.runtime))
            figures = figures_of(found.runtime, found.result.drift)
            if not (found.met and self._backend.editor.propose(found.plan, job.plan)):
                tone: Tone = "calm" if found.met else "bad"
                return Outcome(f"{message} It was not applied.", tone, runtime=figures)
            outcome = Outcome(f"{message} It was applied.", "good", found.plan, runtime=figures)
            return _judged(outcome, found.result, "The plan that was found")

        self._start("search", work)

    def measure(self) -> None:
        """Run an export of the plan in its target's runtime, and keep no file."""

        def work(job: Job) -> Outcome:
            result = self._backend.run(job.plan)
            job.report("exporting the plan, and timing it beside float32")
            written = self._backend.measure(job.plan)
            shown = {repr(written.runtime), *result.notes}
            message = reworded(" ".join(note for note in written.notes if note not in shown))
            tone: Tone = "calm" if written.runtime else "bad"
            figures = figures_of(written.runtime, result.drift)
            return Outcome(message, tone, job.plan, runtime=figures)

        self._start("measure", work)

    def generate(self, prompt: str, tokens: int, is_chat: bool) -> None:
        def work(job: Job) -> Outcome:
            given = [{"role": "user", "content": prompt}] if is_chat else prompt
            made = self._backend.generate(job.plan, given, tokens, job.report, job.cancelled)
            ours, theirs = made.text or "", made.reference_text or ""
            shared = os.path.commonprefix([ours, theirs])  # noqa: RUF071  These are texts.
            rests = {"plan": ours.removeprefix(shared), "reference": theirs.removeprefix(shared)}
            tone: Tone = "good" if made.first_difference is None else "calm"
            return Outcome(made.verdict, tone, job.plan, answers={"shared": shared, **rests})

        self._start("generate", work)

    def keep(self, name: str) -> None:
        def work(job: Job) -> None:
            kept = self._backend.history.kept.get(name)
            if kept and not self._backend.editor.are_equal(kept.plan, job.plan):
                job.confirm(f"Another plan is kept as “{name}”. Replace it?")
            self._backend.keep(job.plan, name)

        self._start("keep", work)

    def rename_kept(self, name: str, new_name: str) -> None:
        def work(job: Job) -> None:
            history = self._backend.history
            if new_name != name and new_name in history.kept and history.kept_as(name):
                job.confirm(f"Another plan is kept as “{new_name}”. Replace it?")
                self._backend.delete_kept(new_name)
            self._backend.rename_kept(name, new_name)

        self._start("keep", work, here=True)

    def delete_kept(self, name: str) -> None:
        def work(job: Job) -> None:
            job.confirm(f"Delete “{name}”? Undo will not bring it back.", "Delete")
            self._backend.delete_kept(name)

        self._start("keep", work, here=True)

    def export(self, path: str) -> None:
        """Write the model, the report or the plan, as the name's ending asks."""

        def work(job: Job) -> Outcome:
            backend, ending = self._backend, path.lower()
            if occupants := backend.occupants(path):
                job.confirm(f"{' '.join(occupants)} Replace {'them' if occupants[1:] else 'it'}?")
            overwrite, result = bool(occupants), backend.run(job.plan)

            def outcome(message: str, tone: Tone, *paths: Path) -> Outcome:
                return Outcome(message, tone, job.plan, tuple(map(Download, paths)))

            if ending.endswith((".html", ".htm")):
                backend.report(job.plan, path, overwrite)
                return outcome(f"Wrote the report to {path}.", "calm", as_path(path))
            if ending.endswith(".json") and not ending.endswith("-symbol.json"):
                result.plan.save(path, overwrite=overwrite)
                done = outcome(f"Wrote the plan to {path}.", "good", as_path(path))
            else:
                written = backend.export(job.plan, path, overwrite)
                tone: Tone = "bad" if written.loads_in_onnxruntime is False else "good"
                message = reworded(without_figures(repr(written), written.runtime))
                figures = figures_of(written.runtime, result.drift)
                done = replace(outcome(message, tone, *written.paths), runtime=figures)
            return _judged(done, result, "The exported plan")

        self._start("export", work)


def _judged(outcome: Outcome, result: Result, subject: str) -> Outcome:
    """Turn a success into a warning if its plan harms the model."""
    if not (alarms := alarms_of(result)):
        return outcome
    warning = f"{subject} needs checking: {', '.join(alarms)}."
    return replace(outcome, message=f"{warning}\n{outcome.message}", tone="bad")
