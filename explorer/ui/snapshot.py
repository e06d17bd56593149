"""The snapshot that a saved notebook keeps of the widget, for readers without a kernel."""

import base64
import threading
import uuid
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from explorer.analysis.result import Result
from explorer.runtime.worker import Cancel
from explorer.ui.worker import LatestOnly

Bundle = dict[str, str]

_PAUSE = 1.0  # Seconds without a change before it is drawn again, so that no click waits for it.
_BLANK = "There is no picture of the latest plan. Run the notebook to see its figures."
_NO_FIGURES = {"text/html": f'<p class="pe-saved">{_BLANK}</p>', "text/plain": _BLANK}


def encoded_snapshot(name: str, result: Result) -> str:
    # matplotlib takes most of a second to import.
    from explorer.ui.plots.canvas import png_of
    from explorer.ui.plots.snapshot import snapshot_figure

    return base64.b64encode(png_of(snapshot_figure(name, result))).decode()


def _bundle_of(png: str) -> Bundle:
    """Return the image as HTML, which can have a class, and as PNG, which a PDF needs."""
    image = (
        '<img class="pe-saved" width="1140" style="max-width: 100%" '
        f'alt="Drift and memory by layer" src="data:image/png;base64,{png}">'
    )
    return {"text/html": image, "image/png": png}


class Snapshot:
    """An output that shows the plan in force, or no figures. A live widget's style sheet hides it.

    It is apart from the widget's output, which a front end would build anew at each update.
    """

    def __init__(self) -> None:
        # A reloaded page has forgotten the display ids, so the widget passes updates on as well.
        self.on_update: Callable[[dict[str, Any]], None] = lambda _: None
        self._following: set[str] = set()  # Display ids.
        self._static: set[str] = set()  # Those that follow once a browser shows the widget.
        self._id, self._worker, self._is_watched = uuid.uuid4().hex, LatestOnly(), False
        self._subject: tuple[str, Result] | None = None  # None while a run is due, or has failed.
        self._bundle = _NO_FIGURES  # Of the subject, once it is drawn.
        self._drawing, self._changing = threading.Lock(), threading.RLock()
        self._hurry = threading.Event()
        self._publish: Callable[..., None] = lambda *_, **__: None

    def show(self) -> None:
        """Add it to the running cell."""
        self._draw()
        with self._changing:
            self._add(self._bundle, self._id)
            self._following.add(self._id)
        self._worker.submit(self._catch_up)

    def show_static(self, png: str, text: str) -> None:
        """Add a snapshot that stays as it is where no one can click, as under nbconvert."""
        with self._changing:
            self._add({**_bundle_of(png), "text/plain": text}, name := uuid.uuid4().hex)
            (self._following if self._is_watched else self._static).add(name)

    def watch(self) -> None:
        """Note that a browser shows the widget."""
        with self._changing:
            static, self._static, self._is_watched = self._static, set(), True
            self._following |= static
            if static:
                self._update(self._bundle)
                self._worker.submit(self._catch_up)

    def follow(self, name: str, result: Result | None) -> None:
        """Take the result of the plan in force, or None while there is none."""
        with self._changing:
            if result is None or self._subject is None or self._subject[1] is not result:
                self._subject = None if result is None else (name, result)
                if self._bundle is not _NO_FIGURES:
                    self._update(_NO_FIGURES)
            if self._following:
                self._worker.submit(self._catch_up)

    def wait(self) -> None:
        self._hurry.set()
        try:
            self._worker.wait()
        finally:
            self._hurry.clear()

    def close(self) -> None:
        """Draw the latest result for the notebook to keep, and stop following."""
        try:
            self.wait()
        finally:
            self._subject, self.on_update = None, lambda _: None

    def _catch_up(self, outdated: Cancel) -> None:
        if self._subject is not None and self._bundle is _NO_FIGURES:
            self._hurry.wait(_PAUSE)
            if not outdated():
                self._draw()

    def _draw(self) -> None:
        with self._drawing:
            subject = self._subject
            if subject is None or self._bundle is not _NO_FIGURES:
                return
            bundle = _bundle_of(encoded_snapshot(*subject))
            with self._changing:
                if subject is self._subject:
                    self._update(bundle)

    def _add(self, bundle: Bundle, name: str) -> None:
        # A later cell's %%capture swaps the shell's publisher, and would swallow an update.
        self._publish = InteractiveShell.instance().display_pub.publish
        self._publish(bundle, {"explorer_snapshot": self._id}, transient={"display_id": name})

    def _update(self, bundle: Bundle) -> None:
        self._bundle, metadata = bundle, {"explorer_snapshot": self._id}
        for name in self._following:
            self._publish(bundle, metadata, transient={"display_id": name}, update=True)
        self.on_update({"data": bundle, "metadata": metadata})
