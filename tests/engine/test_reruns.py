"""A rerun does less work than a fresh run, and gives the same bits."""

import functools

import numpy as np
import onnx
import pytest
import threadpoolctl

import explorer
from explorer.devices.cpu import buffers, gemm
from explorer.devices.cpu import scaling as cpu_scaling
from explorer.devices.cpu import windows as cpu_windows
from explorer.devices.cpu.thread_pool import ThreadPool
from explorer.runtime import recompute_costs
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.program import Program
from tests.support import constant, f32, node, onnx_model

DTYPES = ["float64", "float32", "float16", "bfloat16"]


def random_model(rng, count=14):
    nodes, weights, names = [constant("shape", [0, -1], np.int64)], {}, ["x"]
    for index in range(count):
        op = rng.choice(["MatMul", "Add", "Mul", "Tanh", "Softmax", "Transpose", "Reshape"])
        a, b = rng.choice(names[-4:], 2)
        if op == "MatMul":
            b, weights[f"w{index % 3}"] = f"w{index % 3}", f32(rng.normal(size=(6, 6)))
        inputs = (
            f"{a} {b}" if op in ("MatMul", "Add", "Mul") else f"{a} shape" if op == "Reshape" else a
        )
        names.append(f"t{index}")
        nodes.append(node(op, inputs, names[-1], f"/part{rng.integers(9)}/{op}{index}"))
    nodes.append(node("Sum", " ".join(names[-3:]), "y"))
    return nodes, [{"x": f32(rng.normal(size=(6, 6)))} for _ in range(2)], weights


@pytest.mark.parametrize("cache_bytes", [0, 1000, None])
@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_changes_equals_a_fresh_run(explore, seed, cache_bytes):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    ex = explore(*model, cache_bytes=cache_bytes)
    for _ in range(8):
        ex.undo() if rng.random() < 0.3 else ex.set(rng.choice(ex.layers), rng.choice(DTYPES))
        fresh = explore(*model, cache_bytes=0)
        fresh.plan = ex.plan
        got, want = ex.run(), fresh.run()
        np.testing.assert_array_equal(got.outputs["y"], want.outputs["y"], strict=True)
        assert (got.drift, got.memory, got.findings) == (want.drift, want.memory, want.findings)
        assert dict(got.layers) == dict(want.layers)
        latest = ex._evaluator.engine.worker.recent[0]
        assert latest.keys == Program(latest.executor, latest.compiled).keys
        assert cache_bytes is None or ex._evaluator.engine.worker.cache.bytes <= cache_bytes


def random_network(rng, count=16):
    """Of the operators that have kernels, and the moves that change what those read."""
    stored = {"k": (5, 5, 3, 3), "d": (5, 1, 3, 3), "w": (5, 5), "v": (5,), "u": (5,)}
    weights = {name: f32(rng.uniform(-0.5, 0.5, shape)) for name, shape in stored.items()}
    weights["u"] += 1
    choices = [
        ("Conv", "{a} k v", {"pads": [1] * 4}),
        ("Conv", "{a} d", {"pads": [1] * 4, "group": 5}),
        ("MaxPool", "{a}", {"pads": [1] * 4, "kernel_shape": [3, 3]}),
        ("BatchNormalization", "{a} u v v u", {}),
        ("LayerNormalization", "{a} u v", {}),
        ("MatMul", "{a} w", {}),
        ("Transpose", "{a}", {"perm": [0, 3, 1, 2]}),
        ("Reshape", "{a} {b}_shape", {}),
        *[(op, "{a} {b}", {}) for op in ("MatMul", "Add", "Mul")],
        *[(op, "{a}", {}) for op in ("Relu", "Erf", "Softmax", "Tanh")],
    ]
    nodes, names = [], ["x"]
    for index in range(count):
        nodes.append(node("Shape", names[-1], f"{names[-1]}_shape"))
        op, inputs, attributes = choices[rng.integers(len(choices))]
        inputs = inputs.format(a=names[-1], b=rng.choice(names[-4:]))
        names.append(f"t{index}")
        nodes.append(node(op, inputs, names[-1], f"/part{index // 2}/{op}{index}", **attributes))
    return nodes, [{"x": f32(rng.normal(size=(n, 5, 5, 5)))} for n in (9, 2)], weights, names[-1]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("fusing")
def test_kernels_threads_and_a_sparse_cache_change_no_bit(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(recompute_costs, "SMALL", 0)
    monkeypatch.setattr(buffers, "SMALLEST", 64)
    # Such small tensors would else make one task each, and never reach a second thread.
    monkeypatch.setattr(cpu_scaling, "_SHARED_PART", 64)
    monkeypatch.setattr(cpu_windows, "_SLIDING_TASK", 64)
    monkeypatch.setattr(gemm, "_TASK", 64)
    shared = []
    for name in ("run", "start"):
        call = getattr(ThreadPool, name)
        monkeypatch.setattr(ThreadPool, name, lambda *given, f=call: shared.append(f(*given)))
    rng = np.random.default_rng(seed)
    nodes, batches, weights, output = random_network(rng)
    onnx.save(onnx_model(nodes, batches[0], weights, output), path := tmp_path / "model.onnx")
    load = functools.partial(explorer.load, path, inputs=batches, device="cpu")
    ex = load(cache_bytes=(None, 40_000)[seed % 2])
    for _ in range(8):
        narrow = {
            field: rng.choice([None, None, "int8", "mxfp4"]) for field in ("weights", "inputs")
        }
        layer = rng.choice(["*", *ex.layers])
        ex.undo() if rng.random() < 0.3 else ex.set(layer, rng.choice(DTYPES), **narrow)
        with threadpoolctl.threadpool_limits(3):
            got = ex.run()
        fresh = load(cache_bytes=0)
        fresh.plan = ex.plan
        want = fresh.run()
        np.testing.assert_array_equal(got.outputs[output], want.outputs[output], strict=True)
        assert (got.drift, got.findings) == (want.drift, want.findings)
        assert dict(got.layers) == dict(want.layers)
    assert shared


def test_cheap_activations_are_recomputed_and_dear_ones_kept(explore, rng, monkeypatch):
    monkeypatch.setattr(recompute_costs, "SMALL", 0)
    nodes = [
        node("MatMul", "x w", "a", "a"),
        node("Relu", "a", "b", "b"),
        node("Neg", "b", "y", "c"),
    ]
    ex = explore(
        nodes, {"x": f32(rng.normal(size=(2, 400)))}, {"w": f32(rng.normal(size=(400, 3)))}
    )
    ex.set("*", "float16")
    ex.run()
    ex.set("c", "bfloat16")
    assert ex.run().recomputed == 2


@pytest.fixture
def forked(explore, rng):
    """a, then b and c side by side, then their sum."""
    nodes = [
        node("Tanh", "x", "a", "a"),
        node("Exp", "a", "b", "b"),
        node("Sin", "a", "c", "c"),
        node("Add", "b c", "y", "sum"),
    ]
    return explore(nodes, {"x": f32(rng.normal(size=(4, 8)))})


def test_only_what_a_change_reaches_is_recomputed(forked):
    recomputed = []
    for path in ("sum", "b", "a", "c"):
        forked.set(path, "float16")
        recomputed.append(forked.run().recomputed)
    assert recomputed == [1, 2, 4, 2]


def test_returning_to_a_plan_returns_its_result_without_loss(forked):
    first = forked.run()
    forked.set("*", "bfloat16")
    assert forked.run().drift > 0
    forked.set("*", "float32")
    assert forked.run() is first
    assert first.drift == 0


def test_cancelled_run_leaves_nothing_half_counted(forked):
    forked.set("*", "float16")
    calls = iter([False, False, True])
    with pytest.raises(Cancelled):
        forked._evaluator.run(forked.plan, lambda: next(calls))
    result = forked.run()
    assert result.layers["sum"].drift == pytest.approx(result.drift)
    assert result.layers["a"].drift > 0


def test_users_arrays_and_results_cannot_change_later_runs(explore):
    x = f32([1, 2])
    ex = explore([node("Neg", "x", "y")], {"x": x}, cache_bytes=0)
    x[:] = 0
    with pytest.raises(ValueError, match="read-only"):
        ex.run().reference["y"][:] = 0
    ex.set("*", "float16")
    assert (ex.run().outputs["y"].tolist(), ex.run().drift) == ([-1, -2], 0)


@pytest.mark.usefixtures("fusing")
def test_only_what_nothing_else_reads_is_overwritten(explore, rng, monkeypatch):
    """a has a view, b a second reader, and c is an output. d alone may give way to its reader."""
    monkeypatch.setattr(recompute_costs, "SMALL", 0)
    nodes = [
        constant("shape", [4, 8], np.int64),
        node("Add", "x x", "a"),
        node("Reshape", "a shape", "view"),
        node("Mul", "a k", "b"),
        node("Relu", "b", "c"),
        node("Sub", "c b", "d"),
        node("Mul", "d d", "e"),
        node("Add", "e view", "y"),
    ]
    x = f32(rng.integers(-4, 5, (4, 8)))
    ex = explore(nodes, {"x": x}, {"k": f32([3])}, outputs="y c")
    for dtype in ("float16", "float32"):
        ex.set("*", dtype)
        c = np.maximum(6 * x, 0)
        outputs = ex.run().outputs
        np.testing.assert_array_equal(outputs["c"], c)
        np.testing.assert_array_equal(outputs["y"], (c - 6 * x) ** 2 + 2 * x)
