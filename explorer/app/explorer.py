"""The object that a user holds: a model, its data, and the plan being tried."""

import warnings
from collections.abc import Iterable, Mapping
from operator import methodcaller
from types import MappingProxyType
from typing import Any

from explorer import cells
from explorer.analysis.changes import Change, changes_of
from explorer.analysis.detail import Detail, detail_of
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.generation import Generation
from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.result import SearchResult
from explorer.analysis.sensitivity.sensitivity import (
    USUAL_FORMATS,
    Errors,
)
from explorer.app.clusters import Clusters
from explorer.app.display import Display
from explorer.app.exporting import Export
from explorer.app.session import Session
from explorer.importers.models import Model
from explorer.plan.calibration import Calibration
from explorer.plan.editor import PlanEditor
from explorer.plan.plan import Plan, describe, without_ranges
from explorer.progress import progress
from explorer.runtime.worker import never
from explorer.storage.files import PathLike


class Explorer:
    """Made by ``explorer.load``. As the last line of a cell, it shows the widget.

    Exploring never changes the weights, so any plan can be taken back without loss.
    """

    def __init__(self, session: Session, clusters: Clusters) -> None:
        self._session = session
        self._display = Display(self._session)
        self._clusters = clusters

    @property
    def layers(self) -> list[str]:
        """The layers' paths, in order of execution."""
        return list(self._model.graph.layers)

    @property
    def device(self) -> str:
        """``"cpu"`` or ``"gpu"``."""
        return self._evaluator.device.name

    @property
    def plan(self) -> Plan:
        """Each layer's Precision. In a plan that is assigned, layers left out are as loaded."""
        return self._evaluator.engine.calibrator.deferred(self._editor.plan)

    @plan.setter
    def plan(self, plan: Mapping[str, object]) -> None:
        if remark := self._session.apply(self._editor.completed(plan)):
            warnings.warn(remark, stacklevel=2)

    @property
    def target(self) -> str | None:
        """A runtime or a file format, such as ``"onnxruntime"`` or ``"llama.cpp"``, or None.

        Runs predict what it will compute, and ``search`` and ``export`` are for it. It is part of
        the plan, so assigning a plan that has a target sets it too.
        """
        return self._editor.plan.target

    @target.setter
    def target(self, name: str | None) -> None:
        self._session.retarget(name)

    @property
    def kv_cache(self) -> str | None:
        """The format of a language model's cached keys and values, which is part of the plan.

        It is float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, q8_0 or q4_0. With None, they
        stay as their layers hold them.
        """
        return self._editor.plan.kv_cache

    @kv_cache.setter
    def kv_cache(self, fmt: object) -> None:
        self._session.set_kv_cache(fmt)

    @property
    def pinned(self) -> list[str]:
        """The layers that keep their Precision through every change of plan, until unpinned."""
        return list(filter(self._editor.pinned.__contains__, self.layers))

    @pinned.setter
    def pinned(self, patterns: str | Iterable[str]) -> None:
        self._editor.pin_only(self._selected(patterns))

    def pin(self, patterns: str | Iterable[str]) -> None:
        """Add layers, containers or globs' matches to ``pinned``."""
        self._editor.pin(self._selected(patterns), True)

    def unpin(self, patterns: str | Iterable[str]) -> None:
        """Take layers, containers or globs' matches out of ``pinned``."""
        self._editor.pin(self._selected(patterns), False)

    def set(
        self,
        pattern: str,
        dtype: object = None,
        *,
        weights: object = None,
        inputs: object = None,
        group_size: int | str | None = None,
    ) -> None:
        """Give formats to a layer, to a container with all beneath it, or to a glob's matches.

        A dtype replaces a layer's whole Precision. A narrow format alone is for its weights.
        Layers that share a weight matrix with these take its format too. Pinned layers are left
        out.
        """
        given = {"weights": weights, "inputs": inputs, "group_size": group_size}
        change = methodcaller("set", pattern, dtype, **given)
        self._editor.change(change, self._editor.plan.select(pattern))

    def calibrate(self, percentile: float = 100) -> None:
        """Measure anew the fixed ranges of inputs: a percentile of their magnitudes."""
        checked = Calibration(percentile).percentile
        self._editor.change(lambda plan: without_ranges(plan, checked))

    def refine(self) -> Result:
        """Fit the plan's narrow formats to the calibration data, and run the refined plan.

        Each step is kept only where it helps on samples that it was not fitted to. The Result's
        first note says what changed. Later changes of format refit just their own layers.
        """
        with progress("Refining") as announce:
            return self._session.refine(announce).result

    def undo(self) -> None:
        """Take back the latest change of plan or of pins, if there is one."""
        self._editor.undo()

    def reset(self) -> None:
        """Return to the dtypes that the model was loaded with, but for pinned layers."""
        self._editor.reset()

    def run(self, *, client: Any = None) -> Result:
        """Return the figures of the current plan, recomputing only what has changed.

        With a Dask ``client``, its workers share the batches.
        """
        with self._clusters.using(client):
            return self._session.run(self._editor.plan)

    def generate(self, prompt: object, max_new_tokens: int = 64) -> Generation:
        """Return the greedy answers of the current plan and of the reference.

        The prompt is a text, a list of chat messages or token ids. An answer stops at the model's
        end token, or where its context is full.
        """
        with progress("Generating") as announce:
            return self._session.generate(self._editor.plan, prompt, max_new_tokens, announce)

    def fix(self, headroom: float = 2) -> Result:
        """Widen just the unpinned layers whose values do not fit, and run the new plan.

        Values must fit even if they grow ``headroom`` times. The Result's first note says what
        changed, and whether it is still broken.
        """
        return self._session.fix(headroom).result

    def sensitivity(
        self,
        formats: object = USUAL_FORMATS,
        *,
        exact: bool = False,
        objective: str | None = None,
        client: Any = None,
    ) -> Errors:
        """Return ``{(layer, format): drift}``, if only that layer left the reference.

        It is estimated from a few backward passes, and is infinite where values would not fit.
        With ``exact``, each is run, which takes far longer. ``objective`` is "drift" or "kl", and
        by default "kl" for a causal language model. A Dask ``client``'s workers share the work.
        """
        with self._clusters.using(client), progress("Sensitivities") as announce:
            return self._session.sensitivity(formats, announce, exact=exact, objective=objective)

    def search(
        self,
        formats: object = None,
        *,
        max_drift: float | None = None,
        max_kl: float | None = None,
        max_accuracy_drop: float | None = None,
        max_metric_drop: float | None = None,
        max_bytes: float | None = None,
        pinned: str | Iterable[str] = (),
        minimize: str = "bytes",
        target: str | None = None,
        validate: Any = None,
        validate_labels: Any = None,
        headroom: float = 2,
        refine: bool = False,
        client: Any = None,
    ) -> SearchResult:
        """Find the smallest plan within a budget of error, or the closest within ``max_bytes``.

        A budget of error is for new inputs: samples that had no part in choosing the plan must
        give a bound within it. The plan in force stays, until ``ex.plan = found.plan``.

        Args:
            formats: Dtypes, narrow formats and Precisions to choose among, or else the target's.
                A layer can always keep the reference's dtype.
            max_drift: The largest drift.
            max_kl: The largest KL divergence from the reference, in nats a position.
            max_accuracy_drop: How far the accuracy may fall: 0.01 for one point.
            max_metric_drop: How far the user's metric, of which more is better, may fall.
            max_bytes: The most bytes of parameters.
            pinned: Layers, containers or globs to pin for this search, besides ``self.pinned``.
            minimize: ``"bytes"``, or ``"time"`` as measured in the target's runtime.
            target: The target that the plan is for, or else ``self.target``.
            validate: Other inputs, which certify the plan.
            validate_labels: Their labels.
            headroom: How many times larger a layer's values may grow and still fit its dtype.
            refine: Choose by the errors that layers have once refined, and return a refined plan.
            client: A Dask client, whose workers share the batches.
        """
        budget = Budget(
            max_drift=max_drift,
            max_kl=max_kl,
            max_accuracy_drop=max_accuracy_drop,
            max_metric_drop=max_metric_drop,
            max_bytes=max_bytes,
        )
        with self._clusters.using(client), progress("Searching") as announce:
            found = self._session.search(
                announce,
                formats=formats,
                budget=budget,
                pinned=self._selected(pinned),
                minimize=minimize,
                target=target,
                validate=validate,
                validate_labels=validate_labels,
                headroom=headroom,
                refine=refine,
            )
        for note in found.notes:
            warnings.warn(note, stacklevel=2)
        return found

    def detail(self, layer: str) -> Detail:
        """Return histograms of a layer's weights and activations, and its worst channels."""
        return detail_of(self._evaluator, self._editor.plan, layer, never)

    def changes(self, count: int = 8) -> list[Change]:
        """Return the samples whose output changed most, with their answers before and after."""
        return changes_of(self._evaluator, self._editor.plan, self._model.vocabulary, count, never)

    def plot(self, kind: str, layer: str | None = None) -> Any:
        """Return one of the widget's plots as a matplotlib Figure.

        It is ``"drift"``, ``"memory"``, ``"sensitivity"``, ``"frontier"``, or a layer's
        ``"values"``.
        """
        from explorer.ui.plots import figure_of

        return figure_of(self._session, kind, layer)

    def keep(self, name: str) -> None:
        """Remember the current plan's Result in ``kept``."""
        self._session.keep(self._editor.plan, name)

    def rename_kept(self, name: str, new_name: str) -> None:
        """Give a kept plan a name that no other has."""
        self._session.rename_kept(name, new_name)

    def delete_kept(self, name: str) -> None:
        """Remove a plan from ``kept``."""
        self._session.delete_kept(name)

    @property
    def kept(self) -> Mapping[str, Result]:
        """By name. ``ex.plan = ex.kept[name].plan`` restores one."""
        return MappingProxyType(self._session.history.kept)

    def code(self) -> str:
        """Return the few calls that rebuild the current plan and its pins."""
        return self._editor.code(self._editor.plan)

    def export(self, path: PathLike, *, overwrite: bool = False) -> Export:
        """Write the model as ``.safetensors``, ``.onnx``, ``.gguf`` or ``-symbol.json``.

        Under the target "compressed-tensors", any other name is that of a folder.
        It replaces an earlier export, once the new one has been read back and checked. Replacing
        any other file, or one that the model was loaded from, needs ``overwrite``.
        """
        return self._session.export(self._editor.plan, path, overwrite)

    def report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the current plan's figures, findings, plots and layers as one HTML file.

        Replacing a file that is not an earlier report needs ``overwrite``.
        """
        self._session.report(self._editor.plan, path, overwrite)

    def wait(self) -> None:
        """Wait until the widget shows the current plan, and raise the error if its run failed."""
        self._display.wait()

    def close(self) -> None:
        """Free the caches, and remove the widget and workers' copies, which hold the model."""
        self._clusters.close()
        self._hide()
        cells.forget(self)
        self._session.free_caches()

    def __repr__(self) -> str:
        target = f" for {self.target}" if self.target else ""
        return f"<Explorer of {self._session.name}{target}: {describe(self._editor.plan)}>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        if cells.shows_only_text():
            return {"text/plain": repr(self)}
        self._display.is_outside_cells = True
        return {**self._live(), "image/png": self._display.snapshot_png(), "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        if run := cells.current_run():
            self._display.show(self._live())
            cells.hold(run, self, self._leave_cells)
        elif cells.kernel_shell():
            self._display.is_outside_cells = True
            self._display.show_once(self._live(), repr(self))
        else:
            raise NotImplementedError  # IPython then takes the bundle.

    def _selected(self, patterns: str | Iterable[str] | None) -> list[str]:
        if isinstance(patterns, str) or not isinstance(patterns, Iterable):
            patterns = [] if patterns is None else [patterns]
        plan = self._editor.plan
        return [path for pattern in patterns for path in plan.select(pattern)]

    def _leave_cells(self) -> None:
        if not self._display.is_outside_cells:
            self._hide()

    def _live(self) -> dict[str, Any]:
        return self._display.live()

    def _hide(self) -> None:
        self._display.close()

    @property
    def _editor(self) -> PlanEditor:
        return self._session.editor

    @property
    def _model(self) -> Model:
        return self._session.model

    @property
    def _evaluator(self) -> Evaluator:
        return self._session.evaluator
