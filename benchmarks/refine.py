"""Refined plans beside the field's quantisers, on data that neither was fitted to.

    python benchmarks/refine.py [smollm2] [minilm] [resnet] [others]

It needs the torch extra, and the peers and the data of ../shared. Against ONNX Runtime's
quantisers, both sides' files run in ONNX Runtime with its default options.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

from common import SHARED, batches, photos, reviews, windows

import explorer

sys.path.insert(0, str(SHARED / "peers"))

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
W8A8 = {"weights": "int8", "inputs": "uint8"}


def row(name, nearest, refined, peer=None):
    beside = "| |" if peer is None else f"{peer:.3g} | {refined / peer:.2f} |"
    nearest = "" if nearest is None else f"{nearest:.3g}"
    print(f"| {name} | {nearest} | {refined:.3g} | {beside}", flush=True)


def smollm2():
    import llm_rounding as peer
    import torch
    from transformers import AutoModelForCausalLM

    seen, unseen = windows(SMOLLM2, 16, 8)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.from_numpy(unseen)
        expected = [model(each[None]).logits[0] for each in ids]
        started = time.perf_counter()
        peer.quantise(model, peer.SCHEMES["gptq_q4_0"], "float", torch.from_numpy(seen))
        their_time = time.perf_counter() - started
        theirs = peer.score(model, ids, expected)["kl"]
    del model, expected

    ex = explorer.load(SMOLLM2, inputs=batches(unseen), calibration=batches(seen), device="cpu")
    ex.set("*", "float32")
    ex.set("*_proj", "int4")
    nearest, started = ex.run(), time.perf_counter()
    refined = ex.refine()
    our_time = time.perf_counter() - started - refined.seconds
    row("SmolLM2, int4 linears: KL", nearest.kl_divergence, refined.kl_divergence, theirs)
    row("SmolLM2: seconds to fit and check", None, our_time, their_time)


def in_runtime(ex, calibration, cases, output=0):
    """Compare exports with ONNX Runtime's own recipes, of which the best counts."""
    import ort_quantisers as peer

    unseen = ex._session.evaluator.batches
    with tempfile.TemporaryDirectory() as folder:
        plain, prepared, file = (Path(folder, f"{n}.onnx") for n in ("plain", "prepared", "file"))

        def outputs(path):
            session = peer.session(path)
            return [session.run(None, dict(batch))[output] for batch in unseen]

        def error(path):
            return peer.quality(outputs(path), expected, unseen)["drift"]

        def ours():
            return error(ex.export(file, overwrite=True).paths[0])

        expected = outputs(ex.export(plain).paths[0])
        peer.prepare(plain, prepared)
        for name, (pattern, formats, recipes) in cases.items():
            theirs = []
            for recipe in recipes:
                peer.RECIPES[recipe](prepared, file, calibration)
                theirs.append(error(file))
            ex.reset()
            ex.set(pattern, **formats)
            nearest = ours()
            ex.refine()
            row(name, nearest, ours(), min(theirs))


def prepared_batches(model, data, **options):
    return list(map(dict, explorer.load(model, inputs=data, **options)._session.evaluator.batches))


def minilm():
    texts, _ = reviews()
    options = {"outputs": "last_hidden_state", "device": "cpu"}
    ex = explorer.load(MINILM, inputs=texts[64:320], calibration=texts[:64], **options)
    cases = {
        "MiniLM, int8 weights and uint8 inputs": ("*", W8A8, ["dynamic"]),
        "MiniLM, int8 weights and inputs": ("*", W8A8 | {"inputs": "int8"}, ["dynamic"]),
        "MiniLM, uint4 linears": ("encoder", {"weights": "uint4"}, ["int4"]),
        "MiniLM, uint4 throughout": ("*", {"weights": "uint4"}, ["int4_gather"]),
    }
    names = [port.name for port in ex._session.model.graph.outputs]
    in_runtime(ex, None, cases, names.index("last_hidden_state"))


def resnet():
    model, (files, _) = "microsoft/resnet-50", photos()
    ex = explorer.load(model, inputs=files[32:96], calibration=files[:32], device="cpu")
    cases = {"ResNet-50, int8 weights and uint8 inputs": ("*", W8A8, ["minmax"])}
    in_runtime(ex, prepared_batches(model, files[:32], device="cpu"), cases)


def others():
    def gain(name, ex, figure, **formats):
        ex.reset()
        ex.set("*", **formats)
        row(name, getattr(ex.run(), figure), getattr(ex.refine(), figure))

    seen, unseen = windows("openai-community/gpt2", 8, 4)
    ex = explorer.load("openai-community/gpt2", inputs=batches(unseen), calibration=batches(seen))
    gain("GPT-2, int4 throughout: KL", ex, "kl_divergence", weights="int4")
    files, _ = photos()
    ex = explorer.load("google/vit-base-patch16-224", inputs=files[16:32], calibration=files[:16])
    gain("ViT, int8 weights and uint8 inputs: drift", ex, "drift", **W8A8)
    gain("The demo, int4: drift", explorer.demo(), "drift", weights="int4")


def main():
    logging.disable(logging.WARNING)
    parts = {each.__name__: each for each in (smollm2, minilm, resnet, others)}
    print("| | Nearest | Refined | Peer | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
