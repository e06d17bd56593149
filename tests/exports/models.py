"""Small models with the patterns that a runtime fuses, as the arguments of `explore`."""

import numpy as np

from tests.support import constant, f32, node


def residual_network(rng, samples=8, activation="Relu"):
    """A stem with a pool, a residual block, a depthwise convolution and a classifier."""
    nodes, weights = [constant("zero", 0), constant("six", 6)], {}

    def conv(x, name, inputs, outputs, size, *, limited=True, group=1):
        spread = np.exp(rng.normal(size=(outputs, 1, 1, 1)) / 2)
        shape = outputs, inputs // group, size, size
        weights[f"{name}.w"] = f32(rng.normal(size=shape) * spread / np.sqrt(np.prod(shape[1:])))
        weights[f"{name}.gamma"] = f32(rng.choice([-1, 1, 1], outputs) * spread.ravel() ** 0.5)
        for key in ("beta", "mean"):
            weights[f"{name}.{key}"] = f32(rng.normal(size=outputs) / 3)
        weights[f"{name}.var"] = f32(rng.uniform(0.5, 2, outputs))
        stats = " ".join(f"{name}.{key}" for key in ("gamma", "beta", "mean", "var"))
        pads = [size // 2] * 4
        nodes.append(node("Conv", f"{x} {name}.w", f"{name}.c", name, pads=pads, group=group))
        nodes.append(node("BatchNormalization", f"{name}.c {stats}", f"{name}.n", f"{name}_norm"))
        return limit(f"{name}.n", name) if limited else f"{name}.n"

    def limit(x, name):
        bounds = " zero six" if activation == "Clip" else ""
        nodes.append(node(activation, x + bounds, f"{name}.r", f"{name}_act"))
        return f"{name}.r"

    x = conv("x", "stem", 3, 16, 3)
    nodes.append(node("MaxPool", x, "pooled", "pool", kernel_shape=[2, 2], strides=[2, 2]))
    x = conv(conv("pooled", "first", 16, 24, 1), "second", 24, 16, 3, limited=False)
    nodes.append(node("Add", f"{x} pooled", "sum", "residual"))
    x = conv(conv(limit("sum", "sum"), "depthwise", 16, 16, 3, group=16), "last", 16, 32, 1)
    weights |= {"w": f32(rng.normal(size=(24, 32))), "b": f32(rng.normal(size=24))}
    nodes += [node("GlobalMaxPool", x, "top", "top"), node("Flatten", "top", "flat")]
    nodes.append(node("Gemm", "flat w b", "y", "head", transB=1))
    return nodes, {"x": f32(rng.normal(size=(samples, 3, 8, 8)))}, weights


def encoder(rng, samples=8, width=64, tied=False):
    """An embedding, attention, and a feed-forward block with weights stored either way round."""

    def matrix(*shape):
        return f32(rng.normal(size=shape) / np.sqrt(width))

    gains = np.where(rng.random(width) < 0.06, 8, 1)
    weights = {"table": matrix(50, width) * 8, "gain": f32(gains), "shift": matrix(width)}
    weights |= {"q": matrix(width, width) / 4, "v": matrix(width, width), "up": matrix(96, width)}
    weights |= {"bias": matrix(96), "down": matrix(96, width)}
    nodes = [
        node("Gather", "table ids", "e", "embed"),
        node("LayerNormalization", "e gain shift", "n", "norm"),
        node("MatMul", "n q", "queries", "query"),
        node("MatMul", "n v", "values", "value"),
        node("Transpose", "e", "keys", perm=[0, 2, 1]),
        node("MatMul", "queries keys", "scores", "scores"),
        node("Softmax", "scores", "shares", "softmax"),
        node("MatMul", "shares values", "mixed", "mix"),
        node("Transpose", "up", "up.t", perm=[1, 0]),
        node("MatMul", "mixed up.t", "wide", "expand"),
        node("Add", "wide bias", "biased", "add"),
        node("Relu", "biased", "active", "relu"),
        node("MatMul", "active down", "h" if tied else "y", "project"),
    ]
    if tied:
        nodes += [node("Transpose", "table", "t", perm=[1, 0]), node("MatMul", "h t", "y", "head")]
    return nodes, {"ids": rng.integers(0, 50, (samples, 12))}, weights
