"""The Explorer of a bare ``%explore``, which becomes that of whatever model is picked."""

import glob
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from explorer.app.explorer import Explorer
from explorer.app.session import Session
from explorer.errors import InputError
from explorer.progress import reporting_to

if TYPE_CHECKING:
    from explorer.ui.picker import Picker
    from explorer.ui.widget import ExplorerWidget

_ENDINGS = {
    "model": (".onnx", "-symbol.json", ".safetensors"),
    "checkpoint": (".params", ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".gguf"),
    "inputs": (".npy", ".npz", ".txt", ".csv", ".tsv"),
}
# By name, since PyTorch may not be imported.
_TYPES = {"model": {"Block", "Module"}, "inputs": {"ndarray", "Tensor", "DataLoader", "list"}}
_MOST_FILES = 200


class PickedExplorer(Explorer):
    """An Explorer whose widget has fields for loading another model or other inputs."""

    def __init__(
        self, load: Callable[[dict[str, str]], Explorer], variables: Mapping[str, object]
    ) -> None:
        """``load`` takes the magic's arguments as typed. With no model it gives the demo."""
        self._load, self._variables = load, variables
        self._picker: Picker | None = None
        self._words: dict[str, str] = {}  # Of the model that is shown.
        vars(self).update(vars(load({})))

    def _live(self) -> dict[str, Any]:
        from explorer.ui.picker import Picker

        if self._picker is None:
            offers = {field: self._offers(field) for field in _ENDINGS}
            offers["calibration"] = offers["inputs"]
            self._picker = Picker(offers, self._pick, self._display.open(), self._words)
        return self._picker.bundle()

    def _hide(self) -> None:
        picker, self._picker = self._picker, None
        if picker is not None:
            picker.close()
        super()._hide()

    def _pick(
        self, words: dict[str, str], report: Callable[[str], None], confirm: Callable[[str], None]
    ) -> "ExplorerWidget":
        """Load a choice. Other data alone keeps the work so far. A failure changes nothing."""
        earlier = self._session
        loss = (
            f"Replace {earlier.name} with {words.get('model', 'the demo')}? The plan, pins, undo "
            "history and kept plans will be lost."
        )
        is_same = all(words.get(each) == self._words.get(each) for each in ("model", "checkpoint"))
        if earlier.has_work and not is_same:
            confirm(loss)
        with reporting_to(report):
            chosen = self._load(words)
        if earlier.has_work and is_same:
            # A file may have been rewritten, and a module may take another path on other inputs.
            if (chosen.layers, chosen._model.graph.plan) == (self.layers, self._model.graph.plan):
                _resume(chosen._session, earlier)
            else:
                confirm(f"The model now has other layers or dtypes. {loss}")
        widget = self._display.switch(chosen._session)
        self._clusters.close()
        self._session, self._clusters, self._words = chosen._session, chosen._clusters, words
        earlier.free_caches()
        return widget

    def _offers(self, field: str) -> list[str]:
        """Return the variables and the nearby files that may suit a field."""
        variables = [
            name
            for name, value in self._variables.items()
            if not name.startswith("_")
            and name != "In"
            and any(kind.__name__ in _TYPES.get(field, ()) for kind in type(value).__mro__)
        ]
        files = (*glob.glob("*"), *glob.glob(os.path.join("*", "*")))
        return [*variables, *sorted(f for f in files if f.endswith(_ENDINGS[field]))[:_MOST_FILES]]


def _resume(session: Session, earlier: Session) -> None:
    """Carry the work over, and run the plan in force, which is refined anew if it is refined."""
    try:
        session.resume(earlier)
        session.run(session.editor.plan)
    except InputError as error:
        raise InputError(
            f"Nothing was loaded, since your plans cannot be carried over to this data. {error}"
        ) from error
