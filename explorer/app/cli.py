"""The ``explorer`` command."""

import argparse
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence

from explorer.app.demo import DATA
from explorer.app.terminal.commands import add_commands
from explorer.app.terminal.selfcheck import add_selfcheck
from explorer.app.terminal.wording import reworded
from explorer.errors import ExplorerError
from explorer.storage.destinations import Destination, Kind
from explorer.storage.files import read_bytes

_NOTEBOOK = "quickstart.ipynb"
_QUICK_START = Kind("a copy of the quick start", lambda _: False)  # A copy may hold a user's work.
_MISMATCH = (
    "This JupyterLab cannot show the widgets of ipywidgets 7. Run pip install 'ipywidgets>=8.1', "
    "or keep them with pip install 'jupyterlab_widgets<2'."
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="explorer", description="Precision Explorer")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "lab",
        help="open JupyterLab on the quick start",
        description=f"Copy {_NOTEBOOK} into this folder, unless it is there, and open it in "
        "JupyterLab. Other options go to JupyterLab.",
    )
    add_commands(commands)
    add_selfcheck(commands)
    given, for_jupyter = parser.parse_known_args(arguments)
    try:
        if given.command != "lab":
            return int(given.run(parser.parse_args(arguments)))
        _lab(for_jupyter)
    except ExplorerError as error:
        print(f"explorer: {reworded(str(error))}", file=sys.stderr)
        return 2
    return 0


def _lab(options: list[str]) -> None:
    if not os.path.lexists(_NOTEBOOK):
        # A wheel has the notebook beside the demo, and a checkout in its own folder.
        folder = DATA if (DATA / _NOTEBOOK).exists() else DATA.parents[2] / "notebooks"
        Destination(_NOTEBOOK, _QUICK_START).write(read_bytes(folder / _NOTEBOOK))
    # Root is the usual user in a container. The server still takes only localhost, and a token.
    options = ["--allow-root", *options]
    if importlib.util.find_spec("jupyterlab"):
        if _major("ipywidgets") < 8 and _major("jupyterlab_widgets") > 1:
            print(f"explorer: {_MISMATCH}", file=sys.stderr)
        from jupyterlab.labapp import LabApp

        LabApp.launch_instance([f"--LabApp.default_url=/lab/tree/{_NOTEBOOK}", *options])
    else:  # Jupyter Notebook 6 was installed already, so pip brought no JupyterLab.
        from notebook.notebookapp import NotebookApp

        NotebookApp.launch_instance([f"--NotebookApp.default_url=/notebooks/{_NOTEBOOK}", *options])


def _major(package: str) -> int:
    try:
        return int(importlib.metadata.version(package).partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return 0
