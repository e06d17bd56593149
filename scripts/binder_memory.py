"""Run the notebooks that Binder offers in an environment built from binder/ alone.

    python scripts/binder_memory.py

It prints each kernel's peak memory with its child processes', and fails above 1.5 GB.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shutil import copytree

import psutil

ROOT = Path(__file__).resolve().parents[1]
OFFERED = ("quickstart", "search", "minilm", "int8", "casting")
LIMIT = 1.5e9


def peak_of(process: subprocess.Popen[bytes]) -> int:
    peak, parent = 0, psutil.Process(process.pid)
    while process.poll() is None:
        try:
            peak = max(
                peak, sum(each.memory_info().rss for each in parent.children(recursive=True))
            )
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    return peak


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        tools = Path(scratch, "venv", "bin")
        subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)
        subprocess.run(
            [tools / "pip", "install", "-qr", "binder/requirements.txt"], cwd=ROOT, check=True
        )
        notebooks = copytree(ROOT / "notebooks", Path(scratch, "notebooks"))
        variables = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        failed = False
        for name in OFFERED:
            command = [str(tools / "jupyter"), "execute", f"{name}.ipynb"]
            with subprocess.Popen(command, cwd=notebooks, env=variables) as process:
                peak = peak_of(process)
            print(f"{name}: {peak / 1e6:.0f} MB{', failed' * bool(process.returncode)}", flush=True)
            failed |= bool(process.returncode) or peak > LIMIT
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
