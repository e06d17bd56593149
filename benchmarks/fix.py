"""What `fix` makes of models that break in float16, and whether its plans hold on other prompts.

    python benchmarks/fix.py [MODEL ...]

It needs the torch extra. The first load of each model converts it, which takes up to minutes.
"""

import re
import sys
import time

import explorer

MODELS = [
    "google/flan-t5-small",
    "google-t5/t5-small",
    "google/flan-t5-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
SEEN = [
    "translate English to German: The house is wonderful.",
    "summarize: A storm closed the harbour for three days, and no ferry left until Monday.",
    "Answer the question: What is the capital of Italy?",
    "Is this review positive or negative? The food was cold and late.",
]
UNSEEN = [
    "translate English to French: Thank you for the flowers.",
    "translate English to Romanian: We are leaving tomorrow.",
    "translate English to German: She bought a red bicycle in 2019.",
    "summarize: The cat sat on the mat, and then it went outside to look for birds.",
    "What is 12 plus 30?",
    "Who wrote Hamlet?",
    "Write a sentence about the sea.",
    "Q: Why is the sky blue? A:",
    "cola sentence: The books is on the table.",
    "Name three fruits, separated by commas.",
    "def add(a, b): return",
    "Premise: It rains. Hypothesis: The street is wet. Does the premise entail the hypothesis?",
]


def measure(model: str, prompts: list[str], unseen: explorer.Explorer) -> str:
    ex = explorer.load(model, inputs=prompts, device="cpu")
    ex.set("*", "float16")
    broken = ex.run()
    started = time.perf_counter()
    result = ex.fix()
    ratio = (time.perf_counter() - started) / broken.seconds
    (runs,) = re.findall(r"After (\d+) run", result.notes[0])
    wide = [layer for layer in result.layers.values() if str(layer.dtype) == "float32"]
    share = sum(layer.bytes for layer in wide) / result.reference_memory.parameters
    unseen.plan = ex.plan
    return (
        f"| {model.partition('/')[2]} | {len(prompts)} | {broken.drift:.2g} | {runs} | {ratio:.1f} "
        f"| {len(wide)} of {len(result.layers)} | {share:.2%} | {result.drift:.2g} "
        f"| {unseen.run().drift:.2g} |"
    )


def main() -> None:
    print("| Model | Prompts | Drift before | Runs | Time | Widened | Weights | Drift | Unseen |")
    print("|" + " --- |" * 9)
    for model in sys.argv[1:] or MODELS:
        unseen = explorer.load(model, inputs=UNSEEN, device="cpu", cache_bytes=0)
        for prompts in (SEEN, SEEN[:1]):
            print(measure(model, prompts, unseen), flush=True)


if __name__ == "__main__":
    main()
