"""llama.cpp's own programs, with their default options."""

import json
import os
import shutil
import subprocess

import gguf

from tests.support import ROOT, require


def run(program, *arguments):
    folders = os.pathsep.join([str(ROOT / ".venv-llama" / "bin"), os.environ["PATH"]])
    found = shutil.which(program, path=folders)
    require(found, "llama.cpp is not installed: run `make .venv-llama`, or put it on PATH")
    done = subprocess.run([found, *arguments], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def tokens_of(path, text):
    (prompt := path.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape"))


def results_of(path, text, *options):
    """The tokens of a text, and the logits after each."""
    saved = path.with_suffix(".results")
    run("llama-results", "-m", path, "-p", text, "-o", saved, "-t", "1", *options)
    found = {each.name: each.data.copy() for each in gguf.GGUFReader(saved).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(found["tokens"].size, -1)
