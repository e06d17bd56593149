"""Searched and refined GGUF files beside llama.cpp's own, as llama-perplexity scores them.

    python benchmarks/llama_cpp.py [IQ4_NL] [Q4_K_M] [Q5_K_M] [--keep FOLDER]

Both sides get the same 8,192 tokens of WikiText, from which llama.cpp makes its importance matrix.
It needs the torch extra, `make .venv-llama`, and the peers and the data of ../shared.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SHARED, WINDOW, batches, paragraphs, reviews

import explorer
from explorer.analysis.search.preparing import Preparer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = "IQ4_NL", "Q4_K_M", "Q5_K_M"
SEEN, RANKING, UNSEEN = 32, 6, 16  # Windows. Those that rank the layers are among the seen.


def run(program, *arguments):
    folders = [str(Path(__file__).parents[1] / ".venv-llama/bin"), os.environ["PATH"]]
    command = [shutil.which(program, path=os.pathsep.join(folders)), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


class Peer:
    """llama.cpp with the float16 file, and texts in its windows."""

    def __init__(self, folder):
        self.folder, self.float16, lines = folder, folder / "f16.gguf", paragraphs()
        subprocess.run(
            [sys.executable, SHARED / "peers/smollm_to_gguf.py", self.float16], check=True
        )
        half = len(lines) // 2
        texts = {"seen": lines[:half], "unseen": lines[half:], "reviews": reviews()[0][:300]}
        for name, each in texts.items():
            (folder / f"{name}.txt").write_text("\n\n".join(each), encoding="utf-8")
        self._matrix = folder / "imatrix.gguf"
        self._on("llama-imatrix", self.float16, "seen", "--no-ppl", "-o", self._matrix)
        for text in ("unseen", "reviews"):
            self._on("llama-perplexity", self.float16, text, *self._base(text))

    def windows(self, text):
        said = run("llama-tokenize", "-m", self.float16, "-f", self.folder / f"{text}.txt", "--ids")
        count = SEEN if text == "seen" else UNSEEN
        return np.reshape(json.loads(said)[: count * WINDOW], (count, WINDOW))

    def quantised(self, recipe):
        file = self.folder / f"{recipe}.gguf"
        run("llama-quantize", "--imatrix", self._matrix, self.float16, file, recipe)
        return file

    def kl(self, file, text):
        said = self._on("llama-perplexity", file, text, *self._base(text), "--kl-divergence")
        return float(re.search(r"Mean +KLD: +(\S+)", said)[1])

    def _base(self, text):
        return "--kl-divergence-base", self.folder / f"{text}.kld"

    def _on(self, program, file, text, *options):
        sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", SEEN if text == "seen" else UNSEEN
        return run(program, "-m", file, "-f", self.folder / f"{text}.txt", *sizes, *options)


def tokens_a_second(file):
    said = run("llama-bench", "-m", file, "-p", 0, "-n", 64, "-t", 2, "-r", 5, "-o", "json")
    return max(json.loads(said)[0]["samples_ts"])


def keep_fits():
    """Let later searches reuse what the first has fitted. That changes only their time."""
    kept, prepare = [], Preparer.all_at_once
    Preparer.all_at_once = lambda self, plans: kept.append(self) or prepare(self, plans)


def compare(recipes, folder):
    peer, ex = Peer(folder), None
    seen, files = peer.windows("seen"), [peer.quantised(each) for each in recipes]
    print("| Peer | MB | Shown | KL | Peer's | Ratio | On reviews | Tokens a second |", flush=True)
    for recipe, theirs in zip(recipes, files, strict=True):
        started, is_first, size = time.perf_counter(), ex is None, theirs.stat().st_size
        data = {"inputs": batches(seen[:RANKING]), "calibration": batches(seen[RANKING:])}
        ex = ex or explorer.load(MODEL, target="llama.cpp", device="cpu", **data)
        ex.plan = ex.search(max_bytes=size, refine=True).plan
        (ours,) = ex.export(folder / f"for-{recipe}.gguf").paths
        assert ours.stat().st_size <= size
        if is_first:
            print(f"From the id to the file: {(time.perf_counter() - started) / 60:.1f} minutes")
            # Another Explorer would fit the plan again.
            unseen = ex._session._more_data(batches(peer.windows("unseen")), None)
        kl, other = ([peer.kl(x, text) for x in (ours, theirs)] for text in ("unseen", "reviews"))
        speeds = " / ".join(f"{tokens_a_second(each):.0f}" for each in (ours, theirs))
        print(
            f"| {recipe} | {size / 1e6:.1f} | {unseen.run(ex.plan).kl_divergence:.3g} "
            f"| {kl[0]:.3g} | {kl[1]:.3g} | {kl[0] / kl[1]:.2f} | {other[0] / other[1]:.2f} "
            f"| {speeds} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--keep", type=Path, help="a folder for the files")
    given = parser.parse_args()
    keep_fits()
    with tempfile.TemporaryDirectory() as scratch:
        compare(given.recipes, given.keep or Path(scratch))


if __name__ == "__main__":
    main()
