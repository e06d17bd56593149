"""The ``explorer`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from explorer.app.demo import DATA
from explorer.app.terminal.commands import add_commands
from explorer.app.terminal.selfcheck import add_selfcheck
from explorer.errors import ExplorerError
from explorer.files import read_bytes, write_atomically

_NOTEBOOK = "quickstart.ipynb"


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
        print(f"explorer: {error}", file=sys.stderr)
        return 2
    return 0


def _lab(options: list[str]) -> None:
    if not Path(_NOTEBOOK).exists():
        # A wheel has the notebook beside the demo, and a checkout in its own folder.
        folder = DATA if (DATA / _NOTEBOOK).exists() else DATA.parents[2] / "notebooks"
        write_atomically(_NOTEBOOK, read_bytes(folder / _NOTEBOOK))
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance([f"--LabApp.default_url=/lab/tree/{_NOTEBOOK}", *options])
