"""Tensors that are too large, growth, memory that runs out, and advice on installing CuPy."""

import cProfile
import pstats
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import explorer
from explorer.castable.file import castable_content
from explorer.devices import CPU
from explorer.devices.cuda import installation
from explorer.graph.recast import recast
from explorer.importers.onnx.reader import read_onnx
from explorer.runtime import executor
from explorer.targets.onnx.model import draft
from tests.support import constant, f32, node, onnx_model

X = {"x": np.ones((1, 1), np.float32)}
VAST = [constant("vast", [10**6, 10**6], np.int64), constant("n", 10**12, np.int64)]
VAST += [constant("one", 1, np.int64), constant("pads", [0, 0, 10**6, 10**6], np.int64)]


@pytest.mark.parametrize(
    "maker",
    [
        node("ConstantOfShape", "vast", "t"),
        node("Expand", "x vast", "t"),
        node("Tile", "x vast", "t"),
        node("Range", "one n one", "t"),
        node("Pad", "x pads", "t"),
        node("Resize", "x _ _ vast", "t"),
        node("OneHot", "one n pads", "t"),
        node("RandomNormal", "", "t", shape=[2**40, 2**40]),
    ],
    ids=lambda maker: maker.op_type,
)
def test_vast_tensor_is_refused_at_the_limit(explore, maker):
    with pytest.raises(explorer.ExplorerError, match="limit is 2,147,483,648 values"):
        explore([*VAST, maker, node("Cast", "t", "u", to=1), node("Add", "x u", "y")], X)


def test_vast_result_of_small_tensors_is_no_bare_memory_error(tmp_path):
    nodes = [
        constant("column", [2**22, 1, 1], np.int64),
        constant("sheet", [2**15, 2**15], np.int64),
        node("Expand", "x column", "a"),
        node("Expand", "x sheet", "b"),
        node("Add", "a b", "y"),
    ]
    onnx.save(onnx_model(nodes, {"x": np.ones((), np.int64)}), tmp_path / "m.onnx")
    for inputs in (None, np.ones((), np.int64)):
        with pytest.raises(explorer.ExplorerError, match="ran out of memory"):
            explorer.load(tmp_path / "m.onnx", inputs=inputs, device="cpu")


def cupy_errors():
    import cupy
    from cupy_backends.cuda.libs import cublas, nvrtc

    def driver(status):
        # Its constructor asks the driver for the wording, and emulation has none.
        error = cupy.cuda.driver.CUDADriverError.__new__(cupy.cuda.driver.CUDADriverError)
        error.status = status
        return error

    runtime = cupy.cuda.runtime.CUDARuntimeError
    wrapped = cupy.cuda.compiler.CompileException("", "", "kernel.cu", (), "nvrtc")
    wrapped.__context__ = nvrtc.NVRTCError(1)
    shortages = [runtime(2), driver(2), cublas.CUBLASError(3), nvrtc.NVRTCError(1), wrapped]
    return shortages, [runtime(700), driver(700), nvrtc.NVRTCError(6)]


def test_cupys_own_shortages_shed_the_cache(explore, backend, monkeypatch):
    if backend is CPU:
        pytest.skip("it needs --device gpu")
    compute, pending = executor.compute, []

    def failing(*arguments, **options):
        if pending:
            raise pending.pop()
        return compute(*arguments, **options)

    monkeypatch.setattr(executor, "compute", failing)
    shortages, others = cupy_errors()
    for error in (*shortages, *others):
        ex = explore([node("Tanh", "x", "y")], {"x": f32([[0.5]])})
        ex.set("*", "float16")
        pending.append(error)
        if error in others:
            with pytest.raises(type(error)):
                ex.run()
        else:
            assert ex.run().outputs["y"] == np.float16(np.tanh(0.5))
        assert not pending


@pytest.mark.parametrize(
    ("gpus", "installed", "advice"),
    [
        ("7.0, 580.65.06", [], r"^Install it with `pip install '.\[cuda12\]'`"),
        ("9.0, 580.65.06\n7.0, 580.65.06", [], r"'.\[cuda12\]'"),
        ("8.0, 550.54.15", [], r"'.\[cuda12\]'"),
        ("7.5, 580.65.06", [], r"'.\[cuda13\]'"),
        ("[N/A], 580.65.06", [], r"'.\[cuda12\]'.*does not run on a V100"),
        ("3.7, 470.82.01", [], "needs compute capability 5.0"),
        ("9.0, 580.65.06", ["cupy-cuda12x"], r"^Keep cupy-cuda12x.*'cupy-cuda12x\[ctk\]>=14'`$"),
        ("9.0, 580.65.06", ["cupy"], "^Keep cupy, "),
        ("7.0, 580.65.06", ["cupy-cuda13x"], r"uninstall cupy-cuda13x`, and then .*cuda12"),
        ("9.0, 580.65.06", ["cupy", "cupy_cuda13x"], "uninstall cupy cupy-cuda13x`"),
    ],
)
def test_advice_follows_the_gpu_and_never_adds_a_second_cupy(monkeypatch, gpus, installed, advice):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=gpus))
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: {"cupy": installed})
    assert re.search(advice, installation.advice())


def test_reading_and_drafting_make_as_many_calls_for_each_layer(tmp_path):
    def calls(count):
        nodes = [node("Neg", f"w{n}", f"v{n}") for n in range(count)]
        nodes += [node("Add", f"x v{n}", f"t{n}") for n in range(count)]
        parts = " ".join(f"t{n}" for n in range(count))
        nodes += [node("Concat", parts, "y", axis=0)]
        weights = {f"w{n}": f32([n]) for n in range(count)}
        onnx.save(onnx_model(nodes, X, weights, f"y {parts}"), tmp_path / "m.onnx")
        with cProfile.Profile() as profile:
            graph = read_onnx(tmp_path / "m.onnx").graph
            graph = recast(graph, graph.plan.set("*", "float16"))
            draft(graph, {}, castable_content(graph, 0.0))
        return pstats.Stats(profile).total_calls

    calls(2)  # It fills the caches.
    assert calls(160) < 4.2 * calls(40)
