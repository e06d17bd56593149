"""A format is one entry of data: whatever it holds, runs, exports and caches agree about it."""

import contextlib
import dataclasses
import gc
import pickle
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import explorer
from explorer import ExplorerError, Precision
from explorer.formats.elements import floats, integers
from explorer.formats.packing import pack_elements, unpack_elements
from explorer.formats.presets import PRESETS, in_groups_of
from explorer.formats.quantized import (
    FLOAT_SCALE,
    POWER_SCALE,
    POWER_UP_SCALE,
    TWO_LEVEL_SCALE,
    QuantFormat,
)
from explorer.runtime import weights as copies
from explorer.runtime.executor import Executor
from explorer.targets.registry import TARGETS
from tests.support import drift_of, f32, node, only

FLOATS = "float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e4m3fn float8_e5m2".split()
ELEMENTS = st.sampled_from([*map(integers, range(2, 9)), *map(floats, FLOATS)])
SCALES = st.sampled_from([FLOAT_SCALE, POWER_SCALE, POWER_UP_SCALE, TWO_LEVEL_SCALE])
FORMATS = st.one_of(
    st.builds(QuantFormat, st.just("any"), ELEMENTS, st.sampled_from(["tensor", "channel"])),
    st.builds(QuantFormat, st.just("any"), ELEMENTS, st.just("block"), st.integers(2, 40), SCALES),
    st.builds(
        lambda name, size: dataclasses.replace(in_groups_of(PRESETS[name], size), name="any"),
        st.sampled_from([f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]),
        st.integers(2, 40) | st.just("channel"),
    ),
)


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture],
    )


def named(fmt):
    return mock.patch.dict(PRESETS, {fmt.name: fmt})


def model(seed=0, width=37):
    """A convolution and two products, of sizes that fill no block or byte."""
    rng = np.random.default_rng(seed)
    nodes = [
        node("Conv", "x k", "c", "conv"),
        node("Flatten", "c", "f"),
        node("MatMul", "f u", "h", "first"),
        node("Gemm", "h v", "y", "second", transB=1),
    ]
    shapes = {"k": (5, 3, 3), "u": (15, width), "v": (7, width)}
    weights = {name: f32(rng.normal(size=shape)) for name, shape in shapes.items()}
    return nodes, {"x": f32(rng.normal(size=(4, 3, 5)))}, weights


@quick(45)
@given(FORMATS, st.sampled_from(["float32", "float16"]), st.integers(1, 70))
def test_run_export_and_reload_agree_to_the_bit(explore, tmp_path, device, fmt, dtype, width):
    nodes, inputs, weights = model(width=width)
    with named(fmt):
        ex = explore(nodes, inputs, weights)
        ex.set("*", dtype, weights="any")
        result, written = ex.run(), ex.export(tmp_path / "first.safetensors")
        again = explorer.load(written, inputs=inputs, device=device)
        assert only(again.run().outputs).tobytes() == only(result.outputs).tobytes()
        rewritten = again.export(tmp_path / "second.safetensors")
    first, second = (tensor_bytes(each) for each in (written, rewritten))
    assert first == second
    assert len(first) == written.bytes == result.memory.parameters


def tensor_bytes(export):
    content = export.paths[0].read_bytes()
    return content[8 + int.from_bytes(content[:8], "little") :]


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_of_any_width_round_and_pack_as_by_hand(explore, tmp_path, bits):
    w, largest = f32(np.random.default_rng(bits).normal(size=(9, 5))), 2 ** (bits - 1) - 1
    scales = abs(w).max(0) / np.float32(largest)
    codes = np.rint(w / scales).astype(int)
    with named(QuantFormat("any", integers(bits), "channel")):
        ex = explore([node("MatMul", "x w", "y")], {"x": f32(np.eye(9))}, {"w": w})
        ex.set("*", "any")
        np.testing.assert_array_equal(only(ex.run().outputs), f32(codes) * scales)
        with safe_open(ex.export(tmp_path / "m.safetensors"), "np") as file:
            stream = int.from_bytes(file.get_tensor("w").tobytes(), "little")
    assert stream == sum((int(c) % 2**bits) << bits * i for i, c in enumerate(codes.flat))


@quick(30)
@given(ELEMENTS, st.integers(0, 70))
def test_every_code_survives_packing(element, count):
    if element.is_integer:
        values = np.arange(element.lowest, element.max + 1).astype(element.dtype)
    else:
        values = np.arange(2 ** ml_dtypes.finfo(element.dtype).bits, dtype="u1").view(element.dtype)
    codes = np.resize(values, len(values) + count)
    unpacked = unpack_elements(pack_elements(codes, element), codes.size, element)
    np.testing.assert_array_equal(unpacked.astype("f4"), codes.astype("f4"))


BASE = QuantFormat("any", integers(4), "block", 8)
CHANGES = {
    "name": st.just("other"),
    "element": ELEMENTS,
    "granularity": st.sampled_from(["tensor", "channel"]),
    "block": st.integers(2, 40),
    "scale": SCALES,
    "resizable": st.just(True),
    "per_token": st.just(False),
    "super_block": st.just(0),  # Only GGUF's own types have one.
}


def test_changes_cover_every_field():
    assert list(CHANGES) == [field.name for field in dataclasses.fields(QuantFormat)]


@quick(25)
@given(st.one_of(*(st.fixed_dictionaries({name: x}) for name, x in CHANGES.items())))
@example({"block": 4})
def test_changing_any_field_changes_the_cache_key(explore, change):
    if "granularity" in change:
        change = change | {"block": 0}
    other = dataclasses.replace(BASE, **change)
    warm, fresh = explore(*model()), explore(*model())
    keys = []
    for fmt in (BASE, other):
        warm.set("*", "float32", weights=fmt)
        drift = warm.run().drift
        keys.append(warm._evaluator.engine.program(warm.plan).keys["y"])
    assert (keys[0] == keys[1]) == (other == BASE)
    fresh.set("*", "float32", weights=other)
    assert drift == fresh.run().drift


@quick(25)
@given(
    FORMATS | st.sampled_from(list(PRESETS.values())),
    st.sampled_from(["weights", "inputs"]),
    st.sampled_from(["float32", "float16", "float_e5m6"]),
)
@example(QuantFormat("any", integers(4), "channel"), "inputs", "float32")
@example(QuantFormat("any", integers(4), "tensor"), "weights", "float32")
@example(QuantFormat("any", integers(8), "block", 8, POWER_SCALE), "weights", "float32")
@example(QuantFormat("any", integers(8), "block", 8, TWO_LEVEL_SCALE), "weights", "float32")
@example(QuantFormat("any", floats("float4_e2m1fn"), "tensor"), "inputs", "float32")
@example(QuantFormat("any", floats("float8_e5m2"), "block", 8), "weights", "float16")
def test_whatever_a_target_accepts_it_writes(tmp_path, fmt, field, dtype):
    field = "inputs" if fmt.per_token else field
    net = explorer.nn.HybridSequential()
    net.add(explorer.nn.Conv1D(5, 3), explorer.nn.Dense(37), explorer.nn.Dense(7))
    net.initialize()
    x = model()[1]["x"]
    with named(fmt):
        ex = explorer.load(net, inputs=x, device="cpu")
        ex.set("*", Precision(dtype, **{field: fmt}))
        graph, written = ex._model.graph, {}
        for target in TARGETS.values():
            accepts = not any(target.objection(graph, p, ex.plan[p]) for p in ex.layers)
            if target.suffix not in written:
                written[target.suffix] = None
                with contextlib.nullcontext() if accepts else pytest.raises(ExplorerError):
                    written[target.suffix] = ex.export(tmp_path / f"m{target.suffix}")
            elif accepts:
                session = onnxruntime.InferenceSession(written[target.suffix].paths[0])
                (y,) = session.run(None, {"data": x})
                assert drift_of(y, only(ex.run().outputs)) < 0.02 + ex.run().drift


def test_export_holds_the_weights_that_the_run_fitted(explore, tmp_path):
    ex = explore(*model())
    ex.set("*", "int4")
    with mock.patch.object(copies, "nearest", side_effect=copies.nearest) as fit:
        ex.run()
        ex.export(tmp_path / "m.safetensors")
        ex.export(tmp_path / "m.onnx")
    assert sorted(call.args[0] for call in fit.call_args_list) == ["k", "u", "v"]


def test_plans_with_other_ranges_are_not_equal(explore):
    nodes, inputs, weights = model()
    small, large = (explore(nodes, {"x": inputs["x"] * size}, weights) for size in (1, 50))
    for ex in (small, large):
        ex.set("*", "float32", inputs="int8")
    own, foreign = large.plan, small.plan
    assert own != foreign
    assert own == large.run().plan == pickle.loads(pickle.dumps(own))
    drift = large.run().drift
    large.plan = foreign
    assert large.plan == foreign
    assert large.run().drift > 10 * drift


def test_reading_the_plan_runs_nothing_until_its_ranges_are_needed(explore):
    ex = explore(*model())
    ex.set("*", "float32", inputs="int8")
    with mock.patch.object(Executor, "run_node", side_effect=AssertionError):
        plan = ex.plan
        assert str(plan.set("conv", "float16")["first"].inputs) == "int8"
        assert "int8" in repr(plan)
    assert plan.calibration.ranges["conv"] == (abs(model()[1]["x"]).max(),)
    graph = weakref.ref(ex._model.graph)
    ex.close()
    del ex
    gc.collect()
    assert graph() is None
