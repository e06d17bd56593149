"""Work that is slow in plain NumPy, as a multiple of PyTorch's pass over dense convolutions.

python benchmarks/cliffs.py
"""

import statistics
import time
from typing import Any

import numpy as np
import torch
from speed import Stopwatch, Work, forward_pass, print_table, processor, whole_pass
from torch import nn

import explorer

ROUNDS = 7
SCALES = {"Whole float16 pass": 1.0, "The same on subnormal values, near 1e-5": 1e-5}


def convolutions(*, groups: int) -> Any:
    """Without biases, so that every activation scales with the input."""
    layers = []
    for _ in range(6):
        layers += [nn.Conv2d(96, 96, 3, padding=1, groups=groups, bias=False), nn.ReLU()]
        nn.init.kaiming_normal_(layers[-2].weight)
    return nn.Sequential(*layers).eval()


def measure(model: Any, images: np.ndarray, unit: Work) -> dict[str, str]:
    explorers = {
        row: explorer.load(model, inputs=images * scale, device="cpu")
        for row, scale in SCALES.items()
    }
    forward = forward_pass(model, {"input": images}, "cpu", torch.float32)
    for ex in explorers.values():
        whole_pass(ex, "float16")()
    watch = Stopwatch(unit, time.perf_counter)
    for _ in range(ROUNDS):
        watch.time("PyTorch's float32 forward pass", forward)
        for row, ex in explorers.items():
            watch.time(row, whole_pass(ex, "float16"))
    return {row: f"{statistics.median(ratios):.2f}" for row, ratios in watch.ratios.items()}


def main() -> None:
    torch.manual_seed(0)
    images = np.random.default_rng(0).standard_normal((8, 96, 56, 56), np.float32)
    models = {"Dense": convolutions(groups=1), "Depthwise": convolutions(groups=96)}
    # PyTorch's depthwise pass is too unsteady to divide by: page faults can be most of it.
    unit = forward_pass(models["Dense"], {"input": images}, "cpu", torch.float32)
    columns = {name: measure(model, images, unit) for name, model in models.items()}
    print_table(f"{processor()}, {torch.get_num_threads()} threads", columns)


if __name__ == "__main__":
    main()
