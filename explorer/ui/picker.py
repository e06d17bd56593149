"""The form for choosing a model, its checkpoint and its data, at the top of each widget."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets

from explorer.ui.interrupts import interrupts_after_imports
from explorer.ui.jobs import Job
from explorer.ui.view import live_bundle
from explorer.ui.widget import ExplorerWidget

Words = dict[str, str]  # The fields that are filled in.
# It is also given a way to report a step, and one to have a question confirmed.
Load = Callable[[Words, Callable[[str], None], Callable[[str], None]], ExplorerWidget]


class Picker:
    def __init__(
        self, offers: Mapping[str, Sequence[str]], load: Load, first: ExplorerWidget, words: Words
    ) -> None:
        self._offers, self._load = offers, load
        self._box = ipywidgets.VBox()  # So that another widget can take this one's place.
        self._show(first, words)

    def bundle(self) -> dict[str, Any]:
        return live_bundle(self._box)

    def close(self) -> None:
        self._box.layout.close()
        self._box.close()

    def _show(self, widget: ExplorerWidget, loaded: Words) -> None:
        def load(words: Words) -> None:
            def work(job: Job) -> None:
                with interrupts_after_imports():
                    successor = self._load(words, job.report, job.confirm)
                successor.jobs.adopt_exports(widget.jobs)
                self._show(successor, words)

            widget.jobs.start("load", work, here=True)

        widget.actions["load"] = load
        widget.view.picker = {"offers": self._offers, "words": loaded}
        self._box.children = [widget.view]
