"""The one widget that the browser draws, since stock widgets take 20 times as long for a table."""

import re
import threading
import uuid
from pathlib import Path
from typing import Any

import anywidget
import traitlets

_WEB = Path(__file__).with_name("web")


def _joined(pattern: str) -> str:
    """Join our files into the one module that anywidget takes, without their imports."""
    text = "\n".join(file.read_text(encoding="utf-8") for file in sorted(_WEB.glob(pattern)))
    return re.sub(r'(?m)^import \{[^}]*\} from "\./\w+\.js";$', "", text)


def _state() -> Any:
    return traitlets.Dict().tag(sync=True)


def _positions() -> Any:
    return traitlets.List().tag(sync=True)


def live_bundle(widget: Any) -> dict[str, Any]:
    """Return the output that shows a widget, for which ipywidgets 7 has no method."""
    reference = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": reference}


class View(anywidget.AnyWidget):
    """State flows to the browser in traits, which state.py fills. Clicks come back as messages.

    Each has an ``action``, and an ``id`` that its answer repeats.
    """

    _esm = _joined("*.js")
    _css = _joined("*.css")

    structure = _state()
    plan = _state()
    verdict = _state()
    figures = _state()
    sensitivity = _state()
    frontier = _state()
    kept = _state()
    # These follow the figures, from detail_panels.py.
    own, detail, changes, code = _state(), _state(), _state(), _state()
    rerun = _state()  # Empty once the figures are the plan's. Else an estimate, a part or an error.
    task = _state()  # The long job that is at work, if one is.
    outcomes = _state()  # How the latest job of each kind ended, or what it asks.
    pinned, changed = _positions(), _positions()  # `changed` by the latest Fix or search.
    size = _state()  # A size budget that a search can meet.
    picker = _state()  # Its offers and what was loaded. Empty where there is no picker.
    snapshot = _state()  # The output that a saved notebook keeps.
    own_id = traitlets.Unicode().tag(sync=True)  # anywidget does not tell our module.

    def __init__(self, **state: object) -> None:
        name = uuid.uuid4().hex
        self._sending = threading.RLock()
        super().__init__(model_id=name, own_id=name, **state)

    def send_state(self, key: object = None) -> None:
        """Send from one thread at a time, so that an older value never arrives last."""
        with self._sending:
            super().send_state(key)

    def send_all(self) -> None:
        """Send the state again, to a browser that may have missed some of it."""
        self.send_state([name for name in View.class_own_traits(sync=True) if name != "structure"])
