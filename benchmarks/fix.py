"""What `fix` makes of models that break in float16, and whether its plans hold on other prompts.

    python benchmarks/fix.py [MODEL ...]

It needs the torch extra, and the data of ../shared. The first load of each model converts it,
which takes up to minutes.
"""

import re
import sys
import time

import numpy as np
from common import paragraphs, reviews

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


TASKS = [
    "translate English to German: {}",
    "summarize: {}",
    "Is this review positive or negative? {}",
    "{}",
    "Answer the question: what is this about? {}",
    "cola sentence: {}",
    "translate English to French: {}",
    "Q: {} A:",
]


def varied(model: str) -> list[dict[str, np.ndarray]]:
    """Return 300 other prompts as batches, for a T5 with the start of its own answers."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    texts = reviews()[0][:200] + [each[:200] for each in paragraphs()[:88]]
    prompts = UNSEEN + [TASKS[i % len(TASKS)].format(text) for i, text in enumerate(texts)]
    tokenizer, batches = AutoTokenizer.from_pretrained(model), []
    t5 = AutoModelForSeq2SeqLM.from_pretrained(model) if "t5" in model else None
    prompts.sort(key=len)
    for start in range(0, len(prompts), 20):
        batch = dict(tokenizer(prompts[start : start + 20], padding=True, return_tensors="pt"))
        if t5:
            answers = t5.generate(**batch, max_new_tokens=12)
            mask = (answers != 0).long()
            mask[:, 0] = 1
            batch |= {"decoder_input_ids": answers, "decoder_attention_mask": mask}
        batches.append({name: x.numpy() for name, x in batch.items()})
    return batches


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
    other = unseen.run()
    return (
        f"| {model.partition('/')[2]} | {len(prompts)} | {broken.drift:.2g} | {runs} | {ratio:.1f} "
        f"| {len(wide)} of {len(result.layers)} | {share:.2%} | {result.drift:.2g} "
        f"| {other.drift:.2g} | {min(layer.headroom for layer in other.layers.values()):.1f} |"
    )


def main() -> None:
    print(
        "| Model | Prompts | Drift before | Runs | Time | Widened | Weights | Drift | Unseen "
        "| Headroom |"
    )
    print("|" + " --- |" * 10)
    for model in sys.argv[1:] or MODELS:
        unseen = explorer.load(model, inputs=varied(model), device="cpu", cache_bytes=0)
        for prompts in (SEEN, SEEN[:1]):
            print(measure(model, prompts, unseen), flush=True)


if __name__ == "__main__":
    main()
