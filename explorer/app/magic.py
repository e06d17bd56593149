"""``%explore``, a thin wrapper of ``explorer.load``."""

from functools import partial
from typing import Any

from IPython.core import magic_arguments
from IPython.core.magic import Magics, line_magic, magics_class

from explorer.app.demo import demo
from explorer.app.explorer import Explorer
from explorer.app.opening.loading import load
from explorer.app.picking import PickedExplorer
from explorer.errors import ExplorerError, InputError


@magics_class
class ExploreMagics(Magics):
    @magic_arguments.magic_arguments()
    @magic_arguments.argument(
        "model", nargs="?", help="a model file or a Block; else a picker opens"
    )
    @magic_arguments.argument("checkpoint", nargs="?", help="the weights of a symbol or a Block")
    @magic_arguments.argument("--inputs", help="arrays, texts, a file or a folder")
    @magic_arguments.argument("--labels", help="an array, or a .npy, text or CSV file")
    @magic_arguments.argument("--metric", help="a function (outputs, reference, labels)")
    @magic_arguments.argument("--reference", help="float32, float64 or the original model")
    @magic_arguments.argument("--device", default="auto", help="auto, cpu or gpu")
    @line_magic
    def explore(self, line: str) -> Explorer:
        """Load a model and show its widget. An argument is a variable's name, or else a path."""
        words = dict(vars(magic_arguments.parse_argstring(self.explore, line)))
        device = words.pop("device").strip("'\"")
        words = {name: word for name, word in words.items() if word is not None}
        opened = partial(self._load, device=device)
        try:
            if not words:
                return PickedExplorer(opened, self.shell.user_ns if self.shell else {})
            return opened(words)
        except ExplorerError as error:
            # The message says it all, and IPython shows these lines in place of the stack.
            lines = [f"{type(error).__name__}: {error}"]
            error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
            raise

    def _load(self, words: dict[str, str], device: str) -> Explorer:
        if not words:
            return demo(device=device)
        if "model" not in words:
            raise InputError("Name the model too: %explore MODEL [CHECKPOINT] [--inputs X].")
        return load(**{name: self._value(word) for name, word in words.items()}, device=device)

    def _value(self, word: str) -> Any:
        if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
            return word[1:-1]
        return self.shell.user_ns.get(word, word) if self.shell else word
