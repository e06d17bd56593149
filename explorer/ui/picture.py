"""The picture that a saved notebook keeps of the widget, for readers without a kernel."""

import base64
import threading
import uuid
from collections.abc import Callable

from IPython.core.interactiveshell import InteractiveShell

from explorer.analysis.reruns.station import Cancel
from explorer.analysis.result import Result
from explorer.ui.worker import LatestOnly

_PAUSE = 1.0  # Seconds without a change before it is drawn again, so that no click waits for it.


def encoded_snapshot(name: str, result: Result) -> str:
    # matplotlib takes most of a second to import.
    from explorer.ui.plots.canvas import png_of
    from explorer.ui.plots.snapshot import snapshot

    return base64.b64encode(png_of(snapshot(name, result))).decode()


def bundle_of(png: str) -> dict[str, str]:
    """Only HTML can have a class. A PDF needs the plain image."""
    image = (
        '<img class="pe-saved" width="1140" style="max-width: 100%" '
        f'alt="Drift and memory by layer" src="data:image/png;base64,{png}">'
    )
    return {"text/html": image, "image/png": png}


class Picture:
    """An output of its own, since a front end would build the widget anew if theirs were updated.

    The widget's style sheet hides it for as long as the widget is live.
    """

    def __init__(self) -> None:
        self._id, self._worker = uuid.uuid4().hex, LatestOnly()
        self._subject: tuple[str, Result] | None = None
        self._drawn: tuple[str, Result] | None = None  # None until a cell shows it.
        self._drawing, self._hurry = threading.Lock(), threading.Event()
        self._publish: Callable[..., None] = lambda *_, **__: None

    def show(self) -> None:
        """Add it to the running cell."""
        # A later cell's %%capture swaps the shell's publisher, and would swallow an update.
        self._publish = InteractiveShell.instance().display_pub.publish
        self._draw(update=False)

    def follow(self, name: str, result: Result) -> None:
        if self._subject is None or self._subject[1] is not result:
            self._subject = name, result
        if self._drawn is not None:
            self._worker.submit(self._catch_up)

    def postpone(self) -> None:
        """A run is due, which should have the CPU."""
        if self._drawn is not None:
            self._worker.submit(lambda _: None)

    def wait(self) -> None:
        self._hurry.set()
        try:
            self._worker.wait()
        finally:
            self._hurry.clear()

    def close(self) -> None:
        """The notebook keeps the latest."""
        try:
            self.wait()
        finally:
            self._subject = self._drawn = None

    def _catch_up(self, outdated: Cancel) -> None:
        self._hurry.wait(_PAUSE)
        if not outdated():
            self._draw(update=True)

    def _draw(self, *, update: bool) -> None:
        with self._drawing:
            subject = self._subject
            if subject is None or (update and subject is self._drawn):
                return
            self._drawn = subject
            bundle = bundle_of(encoded_snapshot(*subject))
            self._publish(bundle, transient={"display_id": self._id}, update=update)
