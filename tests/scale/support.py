"""A small model with enough layers, outputs and batches to tell how they are summed."""

import numpy as np

from tests.support import f32, node


def residual_network(rng, blocks=4, width=16, classes=5):
    nodes, weights, x = [], {}, "x"
    for i in range(blocks):
        weights[f"w{i}"] = f32(rng.normal(size=(width, width)) / np.sqrt(width))
        nodes += [
            node("MatMul", f"{x} w{i}", f"p{i}", f"/block{i}/dense/MatMul"),
            node("Tanh", f"p{i}", f"t{i}", f"/block{i}/act/Tanh"),
            node("Add", f"{x} t{i}", f"s{i}", f"/block{i}/Add"),
        ]
        x = f"s{i}"
    weights["head"] = f32(rng.normal(size=(width, classes)))
    return [*nodes, node("MatMul", f"{x} head", "y", "/head/MatMul")], weights


def batches_of(rng, count, samples=6, width=16):
    return [{"x": f32(rng.normal(size=(samples, width)))} for _ in range(count)]


def figures(result):
    """All of a Result that does not depend on where and when it was run."""
    found = {name: value for name, value in vars(result).items() if not name.startswith("_")}
    found["notes"] = result.notes
    for name in ("outputs", "reference"):
        found[name] = {
            key: (y.dtype, y.shape, y.tobytes()) for key, y in getattr(result, name).items()
        }
    return found | {"layers": dict(result.layers), "seconds": None, "recomputed": None}
