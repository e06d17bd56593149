"""Refined exports beside those of ONNX Runtime's quantisers, in ONNX Runtime with default options.

    python benchmarks/runtime.py [minilm] [distilbert] [resnet] [vit] [whisper] [--keep FOLDER]

Both sides get the same calibration data, and are scored on other data. Times are on one thread. It
needs the torch extra, and the peers and the data of ../shared. Whisper also needs espeak-ng.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SHARED, photos, reviews

import explorer

sys.path.insert(0, str(SHARED / "peers"))
import ort_quantisers as peer

W8A8 = {"weights": "int8", "inputs": "uint8"}
INT8 = "int8", W8A8, ["dynamic"]


def texts(_folder):
    found = reviews()[0]
    return found[:64], found[64:320]


def pictures(count):
    return lambda _folder: (photos()[0][:count], photos()[0][count : 3 * count])


def speech(folder):
    """Synthetic speech, since the shared data has no sound."""
    files = [folder / f"{number}.wav" for number in range(16)]
    for file, text in zip(files, reviews()[0], strict=False):
        subprocess.run(["espeak-ng", "-w", file, "--stdin"], input=text.encode(), check=True)
    return files[:8], files[8:]


# Each has its model, its data, its output, and cases of a title, formats and the peer's recipes.
MODELS = {
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        texts,
        "last_hidden_state",
        [
            INT8,
            ("int8, dynamic", W8A8 | {"inputs": "int8_dynamic"}, ["dynamic"]),
            ("4 bits", {"weights": "uint4"}, ["int4_gather"]),
        ],
    ),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        texts,
        "logits",
        [INT8],
    ),
    "resnet": ("microsoft/resnet-50", pictures(32), "logits", [("int8", W8A8, ["minmax"])]),
    "vit": ("google/vit-base-patch16-224", pictures(16), "logits", [INT8]),
    "whisper": ("openai/whisper-tiny", speech, "logits", [INT8]),
}


def batches_of(ex):
    return list(map(dict, ex._session.evaluator.batches))


def timing_batches(batch):
    """One sample without its padding, and eight."""
    length = int(batch["attention_mask"][0].sum()) if "attention_mask" in batch else None
    eight = {name: np.resize(x, (8, *x.shape[1:])) for name, x in batch.items()}
    return {name: x[:1, :length] for name, x in batch.items()}, eight


def both_sessions(file):
    """The peer's products can saturate without VNNI. Its error with the remedy counts, if lower."""
    options = peer.ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    return peer.session(file), peer.ort.InferenceSession(file, options)


def compare(name, folder):
    model, read, output, cases = MODELS[name]
    seen, unseen = read(folder)
    options = {"outputs": output, "device": "cpu", "target": "onnxruntime"}
    ex = explorer.load(model, inputs=unseen, calibration=seen, **options)
    batches, plain = batches_of(ex), folder / f"{name}.onnx"
    calibration = list(map(dict, ex._session.evaluator.engine.calibrator.batches))
    ex.export(plain, overwrite=True)
    peer.prepare(plain, prepared := folder / "prepared.onnx")
    float32 = peer.session(plain)

    def error(session):
        """By the same rule as a run's drift."""
        outputs = lambda number: {output: session.run([output], batches[number])[0]}  # noqa: E731
        return ex._session.evaluator.drift_of(outputs)

    for title, formats, recipes in cases:
        files = [folder / f"{name}-{recipe}.onnx" for recipe in recipes]
        for recipe, file in zip(recipes, files, strict=True):
            peer.RECIPES[recipe](prepared, file, calibration)
        their_error, theirs = min((error(each), x) for x in files for each in both_sessions(x))
        ex.reset()
        ex.set("*", **formats)
        shown = ex.refine().drift
        (ours,) = ex.export(folder / f"{name}-{title}.onnx", overwrite=True).paths
        sessions = [float32, peer.session(theirs), peer.session(ours)]
        real, size = error(sessions[2]), ours.stat().st_size / theirs.stat().st_size
        times = [peer.latencies(sessions, each) for each in timing_batches(batches[0])]
        ratios = (" / ".join(f"{t[2] / t[other]:.2f}" for t in times) for other in (1, 0))
        print(
            f"| {name}, {title} | {shown:.3g} | {real:.3g} | {their_error:.3g} "
            f"| {real / their_error:.2f} | {' | '.join(ratios)} | {size:.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--keep", type=Path, help="a folder for the files")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| | Shown | Measured | Peer | Error | Time | Time of float32 | Size |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.models:
            compare(name, given.keep or Path(scratch))


if __name__ == "__main__":
    main()
