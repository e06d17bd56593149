"""A form for choosing a model, its checkpoint and its inputs, above the widget of the choice."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets

from explorer.ui.appearance import ALARM
from explorer.ui.worker import explain

_HINTS = {
    "model": "file, variable or Hugging Face id",
    "checkpoint": "if it needs one",
    "inputs": "file, folder or variable",
}


class Picker:
    def __init__(
        self,
        offers: Mapping[str, Sequence[str]],
        load: Callable[[dict[str, str], Callable[[str], None]], Any],
        shown: Any,
    ) -> None:
        """``load`` takes the fields that are filled in and a way to report. It gives a widget."""
        self._load = load
        self.fields = {
            name: widgets.Combobox(
                description=name.capitalize(),
                placeholder=hint,
                options=list(offers[name]),
                style={"description_width": "initial"},
                layout={
                    "flex": f"{len(hint) + 12} 1 auto",
                    "width": f"{7 * (len(name) + len(hint)) + 20}px",
                },
            )
            for name, hint in _HINTS.items()
        }
        self.button = widgets.Button(description="Load", layout={"width": "70px"})
        self.button.on_click(self._on_click)
        self.status = widgets.HTML(layout={"display": "none"})
        row = {"flex_flow": "row wrap", "grid_gap": "0 8px", "padding": "0 6px"}
        *others, last = self.fields.values()
        # Together, so that the button never wraps onto a line of its own.
        self._end = widgets.HBox([last, self.button], layout={"flex": "40 1 290px"})
        self._form = widgets.HBox([*others, self._end], layout=row)
        self.root = widgets.VBox([self._form, self.status, shown])

    def close(self) -> None:
        boxes = self._end, self._form, self.root
        for widget in (*self.fields.values(), self.button, self.status, *boxes):
            for part in filter(None, (widget.layout, getattr(widget, "style", None), widget)):
                part.close()

    def _on_click(self, _button: widgets.Button) -> None:
        words = {name: word for name, f in self.fields.items() if (word := f.value.strip())}
        self.button.disabled = True
        self._say("Loading…")
        try:
            loaded = self._load(words, lambda step: self._say(escape(step)))
            self.root.children = [self._form, self.status, loaded]
            self._say("")
        except Exception as error:  # A click has no cell in which to raise it.
            self._say(f'<span style="color: {ALARM}">{escape(explain(error))}</span>')
        finally:
            self.button.disabled = False

    def _say(self, html: str) -> None:
        # Within `code`, Jupyter does not typeset what stands between dollar signs.
        style = "font: inherit; line-height: 1.4; background: none; white-space: normal"
        self.status.value = f'<code style="{style}">{html}</code>'
        self.status.layout.display = None if html else "none"
