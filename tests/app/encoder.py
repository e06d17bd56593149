"""A small model with what makes real ones hard to show."""

import numpy as np
import onnx

from tests.support import f32, node, onnx_model

BLOCKS = 12
PARTS = ("attention/self/query", "intermediate/dense", "output/dense")
IDS = np.arange(6)


def save_encoder(path):
    """It has a huge embedding and repeated blocks. One layer is all zero, and one is too large
    for float16."""
    rng = np.random.default_rng(0)
    weights = {"table": f32(rng.normal(size=(4000, 8))), "zero": f32([0]), "gain": f32([1e3])}
    nodes, latest = [node("Gather", "table ids", "h", "/embeddings/Gather")], "h"
    for block in range(BLOCKS):
        for part in PARTS:
            name = f"/encoder/layer.{block}/{part}/MatMul"
            weights[f"{name}.w"] = f32(np.linalg.qr(rng.normal(size=(8, 8)))[0])
            nodes.append(node("MatMul", f"{latest} {name}.w", f"{name}.y", name))
            latest = f"{name}.y"
    nodes += [
        node("Mul", f"{latest} zero", "nothing", "/head/silent/Mul"),
        node("Add", f"{latest} nothing", "sum", "/head/join/Add"),
        node("Mul", "sum gain", "large", "/head/gain/Mul"),
        node("Mul", "large large", "huge", "/head/square/Mul"),
        node("Log", "huge", "y", "/head/log/Log"),
    ]
    onnx.save(onnx_model(nodes, {"ids": IDS}, weights), path)
    return path
