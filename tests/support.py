"""What several test modules share."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests" / "data"
FIXTURES = ROOT.parent / "shared" / "fixtures"


def require(condition, reason):
    """Skip on a user's machine, and fail in CI, which must have everything."""
    if not condition:
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)


def fixture(name):
    """The path of a file that real MXNet or MindSpore wrote."""
    require(FIXTURES.is_dir(), "../shared/fixtures is not beside this checkout")
    return FIXTURES / name


def mxnet_export(name):
    """An export's symbol, parameters, inputs, and the rest of its reference arrays."""
    stem = fixture(f"mxnet/{name}")
    params = next(p for s in ("-0000", "-0001", "") if (p := Path(f"{stem}{s}.params")).exists())
    arrays = dict(np.load(f"{stem}.npz"))
    inputs = tuple(arrays[f"input{i}"] for i in range(3) if f"input{i}" in arrays)
    return Path(f"{stem}-symbol.json"), params, inputs, arrays


def error_of(got, want):
    """The largest difference, as a share of the largest expected magnitude."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    return np.abs(got - want).max(initial=0) / (np.abs(want).max(initial=0) or 1)


def drift_of(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def score_drift_of(got, want):
    """The drift of scores on the last axis: the worse of as they are and less their mean."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    centred = (x - x.mean(-1, keepdims=True) for x in (got, want))
    return max(drift_of(got, want), drift_of(*centred))


def node(op, inputs, outputs, name=None, **attributes):
    """An ONNX node whose inputs and outputs are names with spaces between. `_` is none."""
    inputs = [name.strip("_") for name in inputs.split()]
    return helper.make_node(op, inputs, outputs.split(), name, **attributes)


def constant(name, value, dtype=np.float32):
    return node("Constant", "", name, value=numpy_helper.from_array(np.array(value, dtype)))


def body(nodes, inputs, outputs, weights=None):
    """A subgraph. Its inputs and outputs are float32, unless written like `i:int64`."""

    def declared(names):
        pairs = [name.partition(":")[::2] for name in names.split()]
        codes = [helper.np_dtype_to_tensor_dtype(np.dtype(dtype or "f4")) for _, dtype in pairs]
        return [
            helper.make_tensor_value_info(name, code, [] if dtype else None)
            for (name, dtype), code in zip(pairs, codes, strict=True)
        ]

    stored = [numpy_helper.from_array(w, name) for name, w in (weights or {}).items()]
    return helper.make_graph(nodes, "body", declared(inputs), declared(outputs), stored)


def onnx_model(nodes, inputs, weights=None, outputs="y", opset=18):
    """A model that declares the dtypes and ranks of the example `inputs`."""
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for n, x in inputs.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    stored = [numpy_helper.from_array(np.asarray(w), name) for name, w in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", declared, results, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def f32(values):
    return np.array(values, np.float32)


def only(outputs):
    (value,) = outputs.values()
    return value


def self_attention(x="x", y="y", mask="attention_mask", keys=None):
    """Attention over `(batch, positions, features)` with a residual. The mask's zeros hide keys."""
    keys = keys or x
    return [
        constant(f"{y}.axis", [1], np.int64),
        constant(f"{y}.lowest", -1e9),
        node("Unsqueeze", f"{mask} {y}.axis", f"{y}.flags"),
        node("Cast", f"{y}.flags", f"{y}.shown", to=onnx.TensorProto.BOOL),
        node("Transpose", keys, f"{y}.keys", perm=[0, 2, 1]),
        node("MatMul", f"{x} {y}.keys", f"{y}.scores", f"{y}_scores"),
        node("Where", f"{y}.shown {y}.scores {y}.lowest", f"{y}.masked", f"{y}_mask"),
        node("Softmax", f"{y}.masked", f"{y}.shares", f"{y}_softmax"),
        node("MatMul", f"{y}.shares {keys}", f"{y}.mixed", f"{y}_mix"),
        node("Add", f"{x} {y}.mixed", y, f"{y}_residual"),
    ]


def rms_norm(x="x", y="y", epsilon=1e-5, scope="/norm/"):
    """With an empty scope, each operator is a layer."""

    def step(op, inputs, output, **attributes):
        return node(op, inputs, output, scope and scope + op, **attributes)

    return [
        constant(f"{y}.two", 2),
        constant(f"{y}.eps", epsilon),
        constant(f"{y}.last", [-1], np.int64),
        step("Pow", f"{x} {y}.two", f"{y}.square"),
        step("ReduceMean", f"{y}.square {y}.last", f"{y}.mean"),
        step("Add", f"{y}.mean {y}.eps", f"{y}.guarded"),
        step("Sqrt", f"{y}.guarded", f"{y}.root"),
        step("Div", f"{x} {y}.root", y),
    ]
