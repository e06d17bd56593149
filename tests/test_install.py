"""The package as pip installs it, and the commands that start JupyterLab."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests.app.lab import FOLDERS
from tests.support import ROOT, require

BIN = Path(sys.executable).parent
SCRIPT = """
import sys, explorer
assert explorer.__file__.startswith(sys.argv[1]), explorer.__file__
"""


def run(*command, cwd, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_install_from_git_has_every_file(tmp_path):
    """The browser's tests install a wheel, and run it."""
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip")
    for folder in ("explorer", "notebooks"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=source)
    package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-compile", "--target", site, package, cwd=tmp_path)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert files(source / "explorer") < files(site / "explorer")
    assert (site / "explorer/app/data/quickstart.ipynb").exists()
    run(sys.executable, "-c", SCRIPT, site, cwd=tmp_path, PYTHONPATH=str(site))


def test_installing_leaves_what_hosted_notebooks_pin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    pins = {"ipykernel": "6.17.1", "ipywidgets": "7.7.1", "jupyter_server": "2.12.5"}
    assert all(version in needs[name] for name, version in (pins | {"notebook": "6.5.4"}).items())
    assert "jupyterlab" not in needs  # pip would take the newest, and a newer server with it.


@contextlib.contextmanager
def serving(command, cwd, private):
    """Yield what the server says of itself. It gets no option that a user would not type."""
    variables = {name: str(private / name) for name in FOLDERS} | {"BROWSER": "true"}
    with (
        (private / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=cwd, env=os.environ | variables, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            for _ in range(1200):
                assert process.poll() is None, (private / "log").read_text()
                if "Use Control-C" in (private / "log").read_text():
                    break
                time.sleep(0.1)
            yield json.loads(next(private.glob("*/jpserver-*.json")).read_text())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def assert_serves_the_quick_start_privately(server, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    listening = psutil.Process(server["pid"]).net_connections()
    assert {each.laddr.ip for each in listening if each.status == "LISTEN"} <= {"127.0.0.1", "::1"}
    with direct.open(f"{server['url']}?token={server['token']}") as page:
        assert f"/lab/tree/{path}" in page.url
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{server['url']}api/contents/{path}")
    with direct.open(f"{server['url']}api/contents/{path}?token={server['token']}") as answer:
        return json.load(answer)["content"]


def test_make_lab_starts_for_any_user(tmp_path):
    """CI runs as root, whom Jupyter refuses unless it is told otherwise."""
    require(shutil.which("make"), "make is not on PATH")
    command = ["make", "lab", "--assume-old=.venv/.installed", f"BIN={BIN}"]
    with serving(command, ROOT, tmp_path) as server:
        assert assert_serves_the_quick_start_privately(server, "notebooks/quickstart.ipynb")[
            "cells"
        ]


def test_explorer_lab_starts_for_any_user_and_keeps_their_notebook(tmp_path):
    (folder := tmp_path / "work").mkdir()
    mine = {"cells": [], "metadata": {"mine": True}, "nbformat": 4, "nbformat_minor": 5}
    (folder / "quickstart.ipynb").write_text(json.dumps(mine))
    with serving([BIN / "explorer", "lab"], folder, tmp_path) as server:
        assert assert_serves_the_quick_start_privately(server, "quickstart.ipynb") == mine
