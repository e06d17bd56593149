"""The detail panels' contents, which are computed after a run, for the panel that is open."""

import base64
import io
import math
import time
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from explorer.analysis.changes import Change, changes_of
from explorer.analysis.detail import Detail, detail_of
from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.analysis.result import Result
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.worker import Cancel
from explorer.ui.appearance import look_of
from explorer.ui.backend import Backend
from explorer.ui.ranges import spans_for, window_of
from explorer.ui.state import State, number
from explorer.ui.view import View
from explorer.ui.wording import explain
from explorer.ui.worker import LatestOnly

_PAUSE = 0.15  # Seconds for the figures to reach the browser, before a pass takes the CPU again.
_SAMPLES = 12
_THUMBNAIL = 96  # Pixels.


class DetailPanels:
    """Fills the panels on a thread of its own, since each can take as long as a run."""

    def __init__(self, backend: Backend, view: View) -> None:
        self._backend, self._view, self.worker = backend, view, LatestOnly()
        self._result: Result | None = None
        self._layer: int | None = None
        self._panel = ""
        self._search: State | None = None  # The formats that a size is wanted for.
        self._done: dict[str, tuple[Result, object]] = {}  # What each trait is of.

    def follow(self, result: Result | None) -> None:
        """Take the latest result, or None while a run is due."""
        self._result = result
        self.worker.submit(self._catch_up)

    def watch(self, panel: str, layer: int | None) -> None:
        self._panel, self._layer = panel, layer
        self.worker.submit(self._catch_up)

    def suggest_size(self, search: State | None) -> None:
        """Keep a size budget at hand for a search's ``formats``, or stop."""
        self._search = search
        self.worker.submit(self._catch_up)

    def _catch_up(self, outdated: Cancel) -> None:
        backend, result, layer = self._backend, self._result, self._layer
        search, pinned = self._search, backend.editor.pinned
        if result is None:
            return

        def detail() -> State:
            path = list(result.layers)[layer or 0]
            found = detail_of(backend.evaluator, result.plan, path, outdated)
            return _detail(found, result.layers[path])

        def changes() -> State:
            found = changes_of(
                backend.evaluator, result.plan, backend.model.vocabulary, _SAMPLES, outdated
            )
            return {"samples": [_change(each) for each in found]}

        def size() -> State:
            least = backend.least_bytes(**search or {})
            half = result.reference_memory.parameters / 2
            return {"bytes": _rounded_up(max(least, half)), "search": search}

        def own() -> State:
            time.sleep(_PAUSE)
            errors = backend.evaluator.local_errors(result.plan, outdated)
            return {"own": list(map(number, errors.values()))}

        def publish(trait: str, work: Callable[[], State], of: object = None) -> None:
            if outdated() or self._done.get(trait) == (result, of):
                return
            try:
                content = work()
            except Cancelled:
                return
            except Exception as error:
                content = {"error": explain(error)}
            self._done[trait] = result, of
            setattr(self._view, trait, {**content, "layer": layer, "run": str(id(result))})

        if search:
            publish("size", size, (search, pinned))
        if self._panel == "Layer" and layer is not None:
            publish("detail", detail, layer)
        elif self._panel == "Outputs":
            publish("changes", changes)
        elif self._panel == "Plans":
            publish("code", lambda: {"text": backend.editor.code(result.plan)}, pinned)
        publish("own", own)


def _rounded_up(count: float) -> int:
    """Round up to two significant digits."""
    step = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return math.ceil(count / step) * step


def _detail(detail: Detail, layer: LayerResult) -> State:
    histograms = [
        {
            "title": title,
            "counts": list(found.counts.items()),
            "window": window_of(found.counts),
            "zeros": found.zeros,
            "largest": found.largest,
            "spans": [
                {
                    **span._asdict(),
                    "format": span.format.name,
                    "colour": look_of(span.format).colour,
                    "is_dtype": span.format is layer.dtype,
                }
                for span in spans_for(layer.effective, field, found.largest)
            ],
        }
        for title, field, found in (
            ("Weights", "weights", detail.weights),
            ("Activations", "inputs", detail.activations),
        )
        if found.counts
    ]
    channels = [{k: number(v) for k, v in asdict(each).items()} for each in detail.channels]
    return {"histograms": histograms, "channels": channels, "axis": detail.axis}


def _change(change: Change) -> State:
    shown = {k: _image(v) if isinstance(v, np.ndarray) else v for k, v in vars(change).items()}
    return {**shown, "drift": number(change.drift)}


def _image(picture: np.ndarray) -> State:
    from PIL import Image

    image = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(stream := io.BytesIO(), "png")
    return {"png": base64.b64encode(stream.getvalue()).decode()}
