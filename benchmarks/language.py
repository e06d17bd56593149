"""How long SmolLM2-135M takes to load and to run, as multiples of transformers' own times.

    python benchmarks/language.py

Loading is compared with `from_pretrained` and one forward pass, both at their first call, which
imports the model's code, and at a later one. Conversions go to an empty, temporary cache.
"""

import os
import statistics
import tempfile
import time

import numpy as np
import torch
import transformers
from speed import Stopwatch, forward_pass, machine, print_table, whole_pass

import explorer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def main() -> None:
    transformers.logging.disable_progress_bar()
    ids = np.random.default_rng(0).integers(1000, 20000, (4, 256))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def peer():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        (forward := forward_pass(model, inputs, "cpu", torch.float32))()
        return forward

    def load():
        return explorer.load(MODEL, inputs=inputs, device="cpu")

    first, later = timed(peer)[1], statistics.median(timed(peer)[1] for _ in range(ROUNDS))
    with tempfile.TemporaryDirectory() as os.environ["EXPLORER_CACHE"]:
        loads = {"The first load": timed(load)[1]}
        loads["Loading again"] = statistics.median(timed(load)[1] for _ in range(ROUNDS))
        ex = load()
    columns = {
        f"{title} ({unit:.1f} s)": {row: f"{x / unit:.1f}" for row, x in loads.items()}
        for title, unit in (("Its first call", first), ("A later call", later))
    }
    print_table(machine(), columns)

    whole_pass(ex, "float32", weights="uint8")()  # It compiles the kernels.
    watch = Stopwatch(peer(), time.perf_counter)
    for name in ("int8", "int4"):
        watch.time(
            f"Whole pass with {name} weights, finding scales",
            whole_pass(ex, "float32", weights=name),
        )
        for _ in range(ROUNDS):
            watch.time(f"Whole pass with {name} weights", whole_pass(ex, "float32", weights=name))
    unit = f"The forward pass ({statistics.median(watch.baselines):.1f} s)"
    print_table("", {unit: {row: f"{statistics.median(x):.2f}" for row, x in watch.ratios.items()}})


if __name__ == "__main__":
    main()
