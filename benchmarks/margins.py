"""How far the error on a few samples understates that on many, and how often the bound holds.

    python benchmarks/margins.py [distilbert] [minilm] [resnet]

A search's margins, in explorer/analysis/search/certifying.py, come from the first columns: the
error on all samples over that on so many, 19 times in 20. The last have how often the bound is too
low, and its median over the truth. For KL, all are of its root. It needs the torch extra, and the
data of ../shared.
"""

import sys

import numpy as np
from budgets import MODELS

import explorer
from explorer.analysis.search.certifying import RISK, drift_bound
from explorer.analysis.search.ladder import AROUND_A_LIMIT
from explorer.runtime.worker import never

FEW, ENOUGH, DRAWS = (1, 2, 4, 8, 15), (24, 96), 200


def measure(name, rng):
    model, read, _ = MODELS[name]
    ex = explorer.load(model, inputs=read()[0], device="cpu")
    ex.plan = {path: str(rng.choice(["int8", "int6", "int5"])) for path in ex.layers}
    kl = ["kl"] if ex._session.evaluator.answers_with_a_distribution else []
    _, measures = ex._session.evaluator.losses(ex.plan, kl, never)
    values = ex._session.evaluator.values_per_sample
    risk = RISK * max(chain.share for chain in AROUND_A_LIMIT)
    for title, losses in measures.items():
        root = 0.5 / losses.power

        def drawn(count, losses=losses):
            return losses.of(rng.permutation(losses.count) < count)

        def bound(own, title=title):
            return drift_bound(own, risk, values) if title == "drift" else own.upper(risk)

        margins = (
            np.quantile([losses.value / drawn(n).value for _ in range(10 * DRAWS)], 0.95) ** root
            for n in FEW
        )
        bounds = (
            np.array([bound(drawn(n)) / losses.value for _ in range(DRAWS)]) ** root for n in ENOUGH
        )
        cells = [f"{each:,.1f}" for each in margins]
        cells += [f"{(each < 1).mean():.0%}, {np.median(each):.2f}" for each in bounds]
        print(f"| {name} | {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print(f"| Model | Measure | {' | '.join(map(str, FEW + ENOUGH))} |")
    for each in sys.argv[1:] or MODELS:
        measure(each, np.random.default_rng(0))
