"""Which cell shows which Explorer, so that running a cell again lets go of what it showed."""

import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Run(NamedTuple):
    cell: str
    request: str


class _Showing(NamedTuple):
    run: Run
    shown: object
    hide: Callable[[], None]


_showings: list[_Showing] = []


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def kernel_shell() -> Any:
    """Return IPython's shell if this is a notebook's kernel, and else None."""
    return shell if hasattr(shell := _shell(), "kernel") else None


def shows_only_text() -> bool:
    """Whether this is IPython in a terminal, which asks for a widget too and throws it away."""
    shell = _shell()
    return shell is not None and shell.display_formatter.active_types == ["text/plain"]


def current_run() -> Run | None:
    """Return the cell and the request that are running. nbconvert and the like name no cell."""
    parent = getattr(kernel_shell(), "parent_header", None) or {}
    cell = parent.get("metadata", {}).get("cellId")
    return Run(cell, parent["header"]["msg_id"]) if cell else None


def hold(run: Run, shown: object, hide: Callable[[], None]) -> None:
    """Call ``hide`` once every cell that showed it has run again without showing it."""
    events = kernel_shell().events
    if _release not in events.callbacks["post_run_cell"]:
        events.register("post_run_cell", _release)
    _showings.append(_Showing(run, shown, hide))


def forget(shown: object) -> None:
    """Drop our references to it and IPython's, so that only the user's variables hold it."""
    _showings[:] = [each for each in _showings if each.shown is not shown]
    if shell := kernel_shell():
        _drop_from_history(shell, shown)


def _release(_outcome: object) -> None:
    if (run := current_run()) and _hide_earlier(run):
        gc.collect()  # The next full collection may be long in coming, and a model is large.


def _hide_earlier(run: Run) -> bool:
    def is_replaced(each: _Showing) -> bool:
        return each.run.cell == run.cell and each.run != run

    replaced = list(filter(is_replaced, _showings))
    _showings[:] = [each for each in _showings if not is_replaced(each)]
    gone = [old for old in replaced if all(each.shown is not old.shown for each in _showings)]
    for old in gone:
        old.hide()
        _drop_from_history(kernel_shell(), old.shown)
    return bool(gone)


def _drop_from_history(shell: Any, value: object) -> None:
    """Remove a cell's result from ``Out``, ``_7`` and ``_``, where IPython keeps it."""
    results, names, hidden = shell.history_manager.output_hist, shell.user_ns, shell.user_ns_hidden
    for number in [number for number, result in results.items() if result is value]:
        del results[number]
        for namespace in (names, hidden):
            if namespace.get(f"_{number}") is value:
                del namespace[f"_{number}"]
    for name in ("_", "__", "___"):
        if getattr(shell.displayhook, name) is value:
            setattr(shell.displayhook, name, "")
            for namespace in (names, hidden):
                if namespace.get(name) is value:
                    namespace[name] = ""
