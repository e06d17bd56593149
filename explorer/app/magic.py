"""``%explore``, a thin wrapper of ``explorer.load``."""

from functools import partial
from typing import Any

from IPython.core import magic_arguments
from IPython.core.magic import Magics, line_magic, magics_class

from explorer.app.demo import DATA
from explorer.app.explorer import Explorer
from explorer.app.loading import load
from explorer.app.picking import PickedExplorer
from explorer.errors import ExplorerError, InputError
from explorer.storage.numpy_files import read_npz
from explorer.targets.registry import TARGETS


@magics_class
class ExploreMagics(Magics):
    @magic_arguments.magic_arguments()
    @magic_arguments.argument(
        "model", nargs="?", help="a model file or a Block; else a picker opens"
    )
    @magic_arguments.argument("checkpoint", nargs="?", help="the weights of a symbol or a Block")
    @magic_arguments.argument("--inputs", help="arrays, texts, a file or a folder")
    @magic_arguments.argument("--labels", help="an array, or a .npy, text or CSV file")
    @magic_arguments.argument("--calibration", help="other data like the inputs, to fit plans to")
    @magic_arguments.argument("--metric", help="a function (outputs, reference, labels)")
    @magic_arguments.argument("--reference", help="float32, float64 or the original model")
    @magic_arguments.argument("--outputs", nargs="+", metavar="NAME", help="those that matter")
    @magic_arguments.argument("--revision", help="a Hugging Face model's branch, tag or commit")
    @magic_arguments.argument("--target", help=f"what it is for: {', '.join(TARGETS)}")
    @magic_arguments.argument("--device", default="auto", help="auto, cpu or gpu")
    @line_magic
    def explore(self, line: str) -> Explorer:
        """Load a model and show its widget. An argument is a variable's name, or else a path."""
        words = dict(vars(magic_arguments.parse_argstring(self.explore, line)))
        words = {name: word for name, word in words.items() if word is not None}
        # These also hold for whatever the picker loads.
        common = {
            name: _unquoted(words.pop(name)) for name in ("device", "target") if name in words
        }
        try:
            if not words:
                variables = self.shell.user_ns if self.shell else {}
                return PickedExplorer(partial(self._pick, common=common), variables)
            if "model" not in words:
                raise InputError("Name the model too: %explore MODEL [CHECKPOINT] [--inputs X].")
            return self._load(words, common)
        except ExplorerError as error:
            # The message says it all, and IPython shows these lines in place of the stack.
            lines = [f"{type(error).__name__}: {error}"]
            error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
            raise

    def _pick(self, words: dict[str, str], common: dict[str, Any]) -> Explorer:
        """Load what the picker's fields name. With no model, it is the demo's."""
        if "checkpoint" in words and "model" not in words:
            raise InputError("Name the model that this checkpoint is for.")
        if words.keys() <= {"calibration"}:
            digits = read_npz(DATA / "digits.npz")
            common = {"inputs": digits["images"], "labels": digits["labels"], **common}
        return self._load({"model": str(DATA / "digits.safetensors"), **words}, common)

    def _load(self, words: dict[str, Any], common: dict[str, Any]) -> Explorer:
        arguments = {name: self._value(name, word) for name, word in words.items()}
        return load(**arguments, **common)

    def _value(self, name: str, word: Any) -> Any:
        # These are always names, though a notebook may well have a `logits` or a `main`.
        if name == "outputs":
            return list(map(_unquoted, word))
        if name == "revision" or not self.shell:
            return _unquoted(word)
        return self.shell.user_ns.get(word, _unquoted(word))


def _unquoted(word: str) -> str:
    is_quoted = len(word) > 1 and word[0] == word[-1] and word[0] in "'\""
    return word[1:-1] if is_quoted else word
