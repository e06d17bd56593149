"""The Explorer of a bare ``%explore``, which becomes that of whatever model is picked."""

import glob
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from explorer.app.explorer import Explorer
from explorer.app.progress import reporting_to

if TYPE_CHECKING:
    from explorer.ui.picker import Picker

_ENDINGS = {
    "model": (".onnx", "-symbol.json", ".safetensors"),
    "checkpoint": (".params", ".safetensors", ".pt", ".pth", ".bin", ".ckpt"),
    "inputs": (".npy", ".npz", ".txt", ".csv", ".tsv"),
}
# By name, since PyTorch may not be imported.
_TYPES = {"model": {"Block", "Module"}, "inputs": {"ndarray", "Tensor", "DataLoader", "list"}}
_MOST_FILES = 200


class PickedExplorer(Explorer):
    def __init__(
        self, load: Callable[[dict[str, str]], Explorer], variables: Mapping[str, object]
    ) -> None:
        """``load`` takes the magic's arguments as they are typed, and gives the demo for none."""
        self._load, self._variables = load, variables
        self._picker: Picker | None = None
        vars(self).update(vars(load({})))

    def _live(self) -> dict[str, Any]:
        from explorer.ui.picker import Picker

        if self._picker is None:
            offers = {field: self._offers(field) for field in _ENDINGS}
            self._picker = Picker(offers, self._pick, self._display.open().view)
        return dict(self._picker.root._repr_mimebundle_())

    def _hide(self) -> None:
        picker, self._picker = self._picker, None
        if picker is not None:
            picker.close()
        super()._hide()

    def _pick(self, words: dict[str, str], report: Callable[[str], None]) -> object:
        """If it cannot be loaded, the model before stays."""
        with reporting_to(report):
            chosen = self._load(words)
        view = self._display.switch(chosen._session).view
        self._clusters.close()
        self._session.free_caches()
        self._session, self._clusters = chosen._session, chosen._clusters
        return view

    def _offers(self, field: str) -> list[str]:
        variables = [
            name
            for name, value in self._variables.items()
            if not name.startswith("_")
            and name != "In"
            and any(kind.__name__ in _TYPES.get(field, ()) for kind in type(value).__mro__)
        ]
        files = (path for path in (*glob.glob("*"), *glob.glob(os.path.join("*", "*"))))
        return [*variables, *sorted(f for f in files if f.endswith(_ENDINGS[field]))[:_MOST_FILES]]
