"""The one widget that the browser draws, since stock widgets take 20 times as long for a table."""

import re
from pathlib import Path
from typing import Any

import anywidget
import traitlets

_WEB = Path(__file__).with_name("web")


def _joined(pattern: str) -> str:
    """anywidget takes one module, so ours share a scope and their imports are left out."""
    text = "\n".join(file.read_text(encoding="utf-8") for file in sorted(_WEB.glob(pattern)))
    return re.sub(r'(?m)^import \{[^}]*\} from "\./\w+\.js";$', "", text)


def _state() -> Any:
    return traitlets.Dict().tag(sync=True)


class View(anywidget.AnyWidget):
    """State flows to the browser in traits, which state.py fills. Clicks come back as messages."""

    _esm = _joined("*.js")
    _css = _joined("*.css")

    structure = _state()
    plan = _state()
    verdict = _state()
    figures = _state()
    sensitivity = _state()
    frontier = _state()
    kept = _state()
    # These follow the figures, from closeups.py.
    own, detail, changes, code = _state(), _state(), _state(), _state()
    rerun = _state()  # Empty when the figures are the plan's. Else an estimate, or an error.
    task = _state()  # The long job that is at work, or how the latest one ended.
    pinned: Any = traitlets.List().tag(sync=True)  # Positions of layers. The browser sets it.
    clicks = traitlets.Int().tag(sync=True)  # How many that edit the plan have been handled.
