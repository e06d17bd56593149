"""The package as pip installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT

SCRIPT = """
import sys, explorer
assert explorer.__file__.startswith(sys.argv[1]), explorer.__file__
ex = explorer.demo(device="cpu")
ex.set("*", "float16")
assert 0 < ex.run().drift < 0.01
assert "application/vnd.jupyter.widget-view+json" in ex._repr_mimebundle_()
ex.wait()
ex.report("m.html")
"""


def run(*command, cwd, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_install_from_git_runs_the_demo_and_the_widget(tmp_path):
    """The browser's tests install a wheel."""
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
