"""Sensitivities against the exact sweep, and searches against uniform plans and a greedy search.

    python benchmarks/search.py [distilbert] [minilm] [resnet] [t5]

It needs the torch extra. The exact sweeps take most of its time, about ten minutes on one core.
Times are the process's CPU time.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import cbook
from PIL import Image
from scipy.stats import spearmanr

import explorer
from explorer import Explorer, Precision

RANKED = ["bfloat16", "int8", "int4"]
SEARCHED = ["float16", "int8", "int4"]
BUDGETS = [0.5, 1.5, 4]  # As multiples of uniform int8's drift.
TEXTS = [
    "A warm, funny film that earns its happy ending.",
    "The plot wanders and the jokes fall flat.",
    "I could not tell whether it was meant to be serious.",
    "Two hours that I will never get back.",
    "The cast does what it can with a thin script.",
    "Beautifully shot, if a little slow.",
    "The train to the coast leaves at seven.",
    "It is neither as good nor as bad as people say.",
]
UNSEEN = [
    "Nothing about this sequel feels necessary.",
    "Her performance alone is worth the ticket.",
    "The soup was cold, but the bread was fine.",
    "A clever idea, stretched far too thin.",
    "We left before the end.",
    "The museum is closed on Mondays.",
    "Loud, long and oddly moving.",
    "I expected less, and got more.",
]


def crops(seed: int) -> np.ndarray:
    """Parts of the photograph that comes with matplotlib, as ImageNet models take them."""
    photo, rng = Image.open(cbook.get_sample_data("grace_hopper.jpg")), np.random.default_rng(seed)
    boxes = [
        (x, y, x + size, y + size)
        for x, y, size in rng.integers([0, 0, 150], [200, 280, 310], (8, 3))
    ]
    pixels = np.stack([photo.resize((224, 224), box=box) for box in boxes]) / 255
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)


MODELS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        [TEXTS, UNSEEN].__getitem__,
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", [TEXTS, UNSEEN].__getitem__),
    "resnet": ("microsoft/resnet-50", crops),
}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def greedy(ex: Explorer, exact: dict[tuple[str, str], float], budget: float) -> float:
    """Narrow weights in order of error for each byte saved, and bisect the steps by real runs."""
    sizes = {}
    for weights in (None, "int8", "int4"):
        ex.plan = {"*": Precision("float16", weights)}
        sizes[weights] = {path: layer.bytes for path, layer in ex.run().layers.items()}
    steps = []
    for path in ex.layers:
        if sizes["int4"][path] < sizes["int8"][path] < sizes[None][path]:
            int8, int4 = exact[path, "int8"] ** 2, exact[path, "int4"] ** 2
            first = int8 / (sizes[None][path] - sizes["int8"][path])
            second = (int4 - int8) / (sizes["int8"][path] - sizes["int4"][path])
            steps += [(first, "int8", path), (max(second, first * 1.001), "int4", path)]
    steps.sort()
    low, high, best = -1, len(steps) + 1, np.inf
    while high - low > 1:
        count = (low + high) // 2
        ex.plan = {"*": "float16"} | {
            path: Precision("float16", fmt) for _, fmt, path in steps[:count]
        }
        if ex.run().drift <= budget:
            low, best = count, ex.run().memory.parameters
        else:
            high = count
    return best


def compare(name: str) -> None:
    model, inputs = MODELS[name]
    ex = explorer.load(model, inputs=inputs(0), device="cpu")
    estimated, quick = timed(lambda: ex.sensitivity(RANKED))
    exact, slow = timed(lambda: ex.sensitivity(RANKED, exact=True))
    ranks = []
    for fmt in RANKED:
        keys = [key for key, drift in exact.items() if key[1] == fmt and drift]
        ranks.append(spearmanr([estimated[k] for k in keys], [exact[k] for k in keys]).statistic)
    print(f"| {name} | {' | '.join(f'{rank:.2f}' for rank in ranks)} | {quick / slow:.2f} |\n")

    unseen = explorer.load(model, inputs=inputs(1), device="cpu")
    ex.plan = {"*": "int8"}
    for share, budget in [(share, share * ex.run().drift) for share in BUDGETS]:
        found = ex.search(SEARCHED, max_drift=budget)
        size, unseen.plan = found.result.memory.parameters, found.plan
        uniform = min(p.bytes for p in (*found.uniform, found.frontier[-1]) if p.drift <= budget)
        print(
            f"| {name} | {share} | {found.runs} | {size / 1e6:.1f} | {size / uniform:.2f} "
            f"| {size / greedy(ex, exact, budget):.3f} | {unseen.run().drift / budget:.2f} |",
            flush=True,
        )


def t5() -> None:
    for budget in (0.003, 0.0005):
        ex = explorer.load(
            "google/flan-t5-small",
            inputs=[f"translate English to German: {t}" for t in TEXTS[:4]],
            device="cpu",
        )
        plain = np.inf  # The quickest of several whole passes, which the search cannot reuse.
        for dtype in ("bfloat16", "float_e8m9", "float_e8m10", "float_e8m11"):
            ex.set("*", dtype)
            plain = min(plain, timed(ex.run)[1])
        found, seconds = timed(lambda: ex.search(["float32", "float16"], max_drift=budget))  # noqa: B023
        print(f"t5, max_drift={budget}: the time of {seconds / plain:.1f} runs. {found!r}")


def main() -> None:
    warnings.filterwarnings("ignore", "With .* held out")
    print(f"| Model | {' | '.join(RANKED)} | Time against the sweep |")
    print("| Model | Budget | Runs | MB | Against uniform | Against greedy | Unseen drift |\n")
    for name in sys.argv[1:] or [*MODELS, "t5"]:
        t5() if name == "t5" else compare(name)


if __name__ == "__main__":
    main()
