"""Whether searched plans keep their budgets on unseen data, and what that costs in bytes.

    python benchmarks/budgets.py {holds,bytes,refine} [distilbert] [minilm] [resnet] [--splits 10]

It needs the torch extra, and the data of ../shared. The budget is a multiple of the drift of
uniform int8 on the evaluation data.
"""

import argparse
import time

import numpy as np
from common import photos, reviews

import explorer
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.search import certifying

MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", reviews, 384),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", reviews, 256),
    "resnet": ("microsoft/resnet-50", photos, 64),
}
BUDGET = 2


class Data:
    """One evaluation set, and random draws from the other samples."""

    def __init__(self, name):
        self.model, read, count = MODELS[name]
        samples = read()[0]
        self._rest = samples[count:]
        self.unseen = self.load(samples[:count])
        self.unseen.set("*", "int8")
        self.int8 = self.unseen.run()
        self.budget = BUDGET * self.int8.drift

    def load(self, inputs, **options):
        return explorer.load(self.model, inputs=inputs, device="cpu", cache_bytes=2**31, **options)

    def draw(self, split, *counts):
        order = iter(np.random.default_rng(split).permutation(len(self._rest)))
        return [[self._rest[next(order)] for _ in range(count)] for count in counts]

    def drift(self, plan):
        self.unseen.plan = plan
        return self.unseen.run().drift


def searched(ex, **options):
    started = time.perf_counter()
    found = ex.search(**options)
    seconds = time.perf_counter() - started
    ex.close()
    return found, seconds


def holds(data, splits):
    """With 32 samples: the unseen drift over the budget, and the size over uniform int8's."""
    for split in range(splits):
        found, seconds = searched(data.load(*data.draw(split, 32)), max_drift=data.budget)
        size = found.result.memory.parameters / data.int8.memory.parameters
        yield data.drift(found.plan) / data.budget, size, seconds


def bytes_(data, splits):
    """With 128: the same, but the size over that of a search which sees the evaluation data."""
    passes = certifying.Certifier.passes
    certifying.Certifier.passes = lambda self, trial, _share: self.holds_here(trial)
    data.unseen.reset()
    least = data.unseen.search(max_drift=data.budget).result.memory.parameters
    certifying.Certifier.passes = passes
    for split in range(splits):
        found, seconds = searched(data.load(*data.draw(split, 128)), max_drift=data.budget)
        yield data.drift(found.plan) / data.budget, found.result.memory.parameters / least, seconds


def refine(data, splits):
    """Refined, within the drift of uniform int8: the unseen drift and size, over that plan's."""
    for split in range(splits):
        inputs, calibration = data.draw(
            split, *((128, 64) if data.unseen.run().samples > 64 else (64, 32))
        )
        ex = data.load(inputs, calibration=calibration)
        found, seconds = searched(ex, max_drift=data.int8.drift, refine=True)
        # Another Explorer would fit the plan again, to data of its own.
        unseen = Evaluator(
            ex._session.evaluator.engine,
            data.unseen._session.evaluator.data,
            ex._session.evaluator.settings,
        )
        size = found.result.memory.parameters / data.int8.memory.parameters
        yield unseen.run(found.plan).drift / data.int8.drift, size, seconds


def main():
    parts = {"holds": holds, "bytes": bytes_, "refine": refine}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--splits", type=int, default=10)
    given = parser.parse_args()
    print("| Model | Within the budget | Worst | Mean size | Largest |")
    for name in given.models:
        rows = []
        for row in parts[given.part](Data(name), given.splits):
            print(f"{name}: drift {row[0]:.2f}, size {row[1]:.2f}, {row[2]:.0f} s", flush=True)
            rows.append(row)
        drifts, sizes, _ = np.transpose(rows)
        print(
            f"| {name} | {(drifts <= 1).sum()} of {len(rows)} | {drifts.max():.2f} "
            f"| {sizes.mean():.2f} | {sizes.max():.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
