"""A small model with what makes real ones hard to show."""

import numpy as np
import onnx

from tests.support import body, f32, node, onnx_model

BLOCKS = 12
PARTS = ("attention/self/query", "intermediate/dense", "output/dense")
INPUTS = {"ids": np.arange(6), "flag": np.array(False)}


def save_encoder(path):
    """It has a huge embedding, repeated blocks, a branch that never runs, and an overflow."""
    rng = np.random.default_rng(0)
    weights = {"table": f32(rng.normal(size=(4000, 8))), "gain": f32([1e3])}
    nodes, latest = [node("Gather", "table ids", "h", "/embeddings/Gather")], "h"
    for block in range(BLOCKS):
        for part in PARTS:
            name = f"/encoder/layer.{block}/{part}/MatMul"
            weights[f"{name}.w"] = f32(np.linalg.qr(rng.normal(size=(8, 8)))[0])
            nodes.append(node("MatMul", f"{latest} {name}.w", f"{name}.y", name))
            latest = f"{name}.y"
    rare = body(
        [node("MatMul", f"{latest} w", "r", "/head/rare/MatMul")], "", "r", {"w": f32(np.eye(8))}
    )
    usual = body([node("Abs", latest, "u", "/head/usual/Abs")], "", "u")
    nodes += [
        node("If", "flag", "sum", "/head/If", then_branch=rare, else_branch=usual),
        node("Mul", "sum gain", "large", "/head/gain/Mul"),
        node("Mul", "large large", "huge", "/head/square/Mul"),
        node("Log", "huge", "y", "/head/log/Log"),
    ]
    onnx.save(onnx_model(nodes, INPUTS, weights), path)
    return path
