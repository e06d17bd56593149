"""Estimated sensitivities against the exact sweep.

    python benchmarks/sensitivity.py [distilbert] [minilm] [resnet]

It needs the torch extra. The exact sweeps take most of its time, about ten minutes on one core.
Times are the process's CPU time.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import cbook
from PIL import Image
from scipy.stats import spearmanr

import explorer

RANKED = ["bfloat16", "int8", "int4"]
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


def crops() -> np.ndarray:
    """Parts of the photograph that comes with matplotlib, as ImageNet models take them."""
    photo, rng = Image.open(cbook.get_sample_data("grace_hopper.jpg")), np.random.default_rng(0)
    boxes = [
        (x, y, x + size, y + size)
        for x, y, size in rng.integers([0, 0, 150], [200, 280, 310], (8, 3))
    ]
    pixels = np.stack([photo.resize((224, 224), box=box) for box in boxes]) / 255
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)


MODELS: dict[str, tuple[str, Any]] = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        TEXTS,
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", TEXTS),
    "resnet": ("microsoft/resnet-50", crops()),
}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def compare(name: str) -> None:
    model, inputs = MODELS[name]
    ex = explorer.load(model, inputs=inputs, device="cpu")
    estimated, quick = timed(lambda: ex.sensitivity(RANKED))
    exact, slow = timed(lambda: ex.sensitivity(RANKED, exact=True))
    ranks = []
    for fmt in RANKED:
        keys = [key for key, drift in exact.items() if key[1] == fmt and drift]
        ranks.append(spearmanr([estimated[k] for k in keys], [exact[k] for k in keys]).statistic)
    print(f"| {name} | {' | '.join(f'{rank:.2f}' for rank in ranks)} | {quick / slow:.2f} |")


def main() -> None:
    print(f"| Model | {' | '.join(RANKED)} | Time against the sweep |")
    for name in sys.argv[1:] or MODELS:
        compare(name)


if __name__ == "__main__":
    main()
