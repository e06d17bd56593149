"""Choose the number format of each layer of a neural network, and see what that costs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from explorer import autograd, init, linalg, nn, zoo
    from explorer.app.demo import demo
    from explorer.app.explorer import Explorer
    from explorer.app.loading import load
    from explorer.errors import ExplorerError
    from explorer.formats.floats import FloatFormat
    from explorer.gluon.nd.namespace import F as nd
    from explorer.gluon.nd.tensor import array
    from explorer.gluon.tensors.context import cpu, gpu
    from explorer.plan.plan import Plan
    from explorer.plan.precision import Precision
    from explorer.targets.torch.apply import apply

__all__ = [
    "Explorer",
    "ExplorerError",
    "FloatFormat",
    "Plan",
    "Precision",
    "apply",
    "array",
    "autograd",
    "cpu",
    "demo",
    "gpu",
    "init",
    "linalg",
    "load",
    "load_ipython_extension",
    "nd",
    "nn",
    "zoo",
]

# Names are imported at their first use, since NumPy and ml_dtypes alone take most of a second.
_MODULES = ("autograd", "init", "linalg", "nn", "zoo")
_HOMES = {
    "Explorer": "app.explorer",
    "ExplorerError": "errors",
    "FloatFormat": "formats.floats",
    "Plan": "plan.plan",
    "Precision": "plan.precision",
    "apply": "targets.torch.apply",
    "array": "gluon.nd.tensor",
    "cpu": "gluon.tensors.context",
    "demo": "app.demo",
    "gpu": "gluon.tensors.context",
    "load": "app.loading",
    "nd": "gluon.nd.namespace",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"explorer.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'explorer' has no attribute {name!r}")
    home = importlib.import_module(f"explorer.{_HOMES[name]}")
    return globals().setdefault(name, getattr(home, "F" if name == "nd" else name))


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(ipython: Any) -> None:
    """Register ``%explore``. IPython calls this for ``%load_ext explorer``."""
    from explorer.app.magic import ExploreMagics

    ipython.register_magics(ExploreMagics)
