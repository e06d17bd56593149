"""Under the target "onnxruntime", a run predicts what ONNX Runtime does with default options."""

import os
import platform
import shutil
import subprocess
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import explorer
from explorer.targets.onnx import runtime
from tests.exports.judges import assert_reloads, in_runtime, operators, saved
from tests.exports.models import encoder, residual_network
from tests.support import drift_of, f32, node, only, onnx_model, require

W8A8 = {"weights": "int8", "inputs": "uint8"}
FLOAT_PRODUCTS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def kernels(path):
    """Count the operators that are left after ONNX Runtime's optimiser."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, f"{os.fspath(path)}.optimised"
    onnxruntime.InferenceSession(os.fspath(path), options)
    return Counter(
        each.op_type for each in onnx.load(options.optimized_model_filepath, "protobuf").graph.node
    )


def assert_predicted(ex, written, inputs, closeness=0.3):
    """Value by value, ONNX Runtime must be far nearer to the run than that is to the reference."""
    run, (y,) = ex.run(), in_runtime(written, inputs)
    shown, reference = only(run.outputs), only(run.reference)
    assert drift_of(y, reference) == pytest.approx(drift_of(shown, reference), rel=0.05)
    assert np.linalg.norm(y - shown) < closeness * np.linalg.norm(shown - reference)
    assert not [note for note in written.notes if "could not be run here" in note]
    assert_reloads(ex, written, inputs)


@pytest.mark.parametrize("activation", ["Relu", "Clip"])
@pytest.mark.parametrize(
    "formats", [W8A8, W8A8 | {"inputs": "int8"}, W8A8 | {"weights": "int5_channel"}]
)
def test_a_residual_network_stays_in_integers(explore, export, rng, activation, formats):
    model = residual_network(rng, activation=activation)
    ex = explore(*model, target="onnxruntime")
    ex.set("*", **formats)
    assert_predicted(ex, written := export(ex), model[1])
    found = kernels(written)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QuantizeLinear"]) == (5, 1, 2)
    assert FLOAT_PRODUCTS.isdisjoint(found)
    assert "BatchNormalization" not in found
    assert list(ex.run().layers) == ex.layers


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weights", ["int8", "uint8", "int4_channel", "uint3_channel"])
@pytest.mark.parametrize("inputs", ["uint8", "int8", "int8_dynamic"])
def test_every_product_of_an_encoder_gets_an_integer_kernel(
    explore, export, rng, weights, inputs, tied
):
    model = encoder(rng, tied=tied)
    ex = explore(*model, target="onnxruntime")
    ex.set("*", weights=weights, inputs=inputs)
    assert_predicted(ex, written := export(ex), model[1])
    found = kernels(written)
    assert found["MatMulIntegerToFloat"] == 6 + tied
    assert FLOAT_PRODUCTS.isdisjoint(found)


@pytest.mark.parametrize(("width", "tied"), [(64, False), (64, True), (72, False), (21, True)])
@pytest.mark.parametrize(
    "weights", ["int8", "uint8", "int8_g32", "int4", "uint4", "uint4_g48", "int6", "uint3", "int2"]
)
def test_narrow_weights_go_to_matmulnbits(explore, export, rng, weights, width, tied):
    model = encoder(rng, width=width, tied=tied)
    ex = explore(*model, target="onnxruntime")
    ex.set("*", weights)
    assert_predicted(ex, written := export(ex), model[1], closeness=0.1)
    assert kernels(written)["MatMulNBits"] == 4 + tied


@pytest.mark.parametrize("build", [residual_network, encoder])
@pytest.mark.parametrize("seed", range(12))
def test_any_mixed_plan_is_predicted(explore, export, build, seed):
    rng = np.random.default_rng(seed)
    model = build(rng, samples=24)
    ex = explore(*model, target="onnxruntime")
    for path in ex.layers:
        weights = rng.choice([None, "int8", "int8", "int8", "uint8", "int4", "uint6_channel"])
        inputs = rng.choice([None, "uint8", "uint8", "int8", "int8_dynamic"])
        ex.set(path, rng.choice(["float32", "float16"]), weights=weights, inputs=inputs)
    assert_predicted(ex, export(ex), model[1], closeness=0.5)


@pytest.mark.parametrize("build", [residual_network, encoder])
@pytest.mark.parametrize(
    "formats", [W8A8, W8A8 | {"inputs": "int8_dynamic"}, W8A8 | {"weights": "uint4"}]
)
def test_a_refined_plan_is_predicted(explore, export, rng, build, formats):
    nodes, inputs, weights = build(rng, samples=288)
    cut = lambda rows: {name: x[rows] for name, x in inputs.items()}  # noqa: E731
    unseen = cut(slice(32))
    ex = explore(nodes, unseen, weights, calibration=cut(slice(32, None)), target="onnxruntime")
    ex.set("*", **formats)
    before, plain = ex.run().drift, kernels(export(ex))
    assert ex.refine().drift < 0.95 * before
    assert_predicted(ex, written := export(ex), unseen, closeness=0.5)
    found = kernels(written)
    for op in ("QLinearConv", "QLinearAdd", "MatMulIntegerToFloat", "MatMulNBits", "ConvInteger"):
        assert found[op] == plain[op]


def test_float16_holds_the_parameters_alone(explore, export, rng):
    inputs, w = {"x": f32(rng.normal(size=(4, 16)) * 1e5)}, f32(rng.normal(size=(16, 16)))
    ex = explore([node("MatMul", "x w", "y")], inputs, {"w": w}, target="onnxruntime")
    ex.set("*", "float16")
    np.testing.assert_allclose(only(ex.run().outputs), inputs["x"] @ f32(w.astype("f2")), atol=0.5)
    assert ex.run().memory.parameters == 2 * w.size
    assert_predicted(ex, export(ex), inputs, closeness=0.01)
    ex.target = None
    assert ex.run().drift == np.inf


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("size", [1e-9, 0])
def test_the_bias_of_a_dead_filter_fits_int32(explore, export, rng, target, size):
    w, b = f32(rng.normal(size=(8, 4, 1, 1))), f32(rng.normal(size=8))
    w[1], b[1] = w[1] * size, 3.3
    nodes = [node("Conv", "x w b", "c"), node("Relu", "c", "r"), node("Conv", "r v", "y")]
    inputs = {"x": f32(rng.normal(size=(8, 4, 8, 8)) * 30)}
    ex = explore(nodes, inputs, {"w": w / 30, "b": b, "v": f32(rng.normal(size=(4, 8, 1, 1)))})
    ex.target = target
    ex.set("*", **W8A8)
    assert ex.run().drift < 0.02
    assert_predicted(ex, export(ex), inputs)


def test_a_batchnorm_without_gain_is_folded(explore, export, rng):
    nodes, inputs, weights = residual_network(rng)
    weights["first.gamma"][:3] = 0, 1e-9, -1e-20
    ex = explore(nodes, inputs, weights, target="onnxruntime")
    ex.set("*", **W8A8)
    assert_predicted(ex, export(ex), inputs)


def saturating(rng):
    """The largest codes meet each other, in a product and in a convolution."""
    weights = {"w": f32(rng.uniform(0.9, 1, (8, 5, 3, 3))), "v": f32(rng.uniform(0.9, 1, (32, 8)))}
    nodes = [node("Conv", "x w", "c"), node("Flatten", "c", "f"), node("MatMul", "f v", "y")]
    return nodes, {"x": f32(rng.uniform(0.8, 1, (4, 5, 4, 4)))}, weights


def test_nothing_saturates_on_a_processor_without_vnni(explore, export, rng, tmp_path):
    require(shutil.which("qemu-x86_64") and platform.machine() == "x86_64", "It needs qemu-user")
    model = saturating(rng)
    ex = explore(*model, target="onnxruntime")
    ex.set("*", **W8A8)
    ours = export(ex)
    ex.target = None
    ex.set("*", inputs="int8")
    np.save(tmp_path / "x.npy", model[1]["x"])
    script = (
        "import sys, numpy as np, onnxruntime as ort\n"
        "feeds = {'x': np.load('x.npy')}\n"
        "np.save('y.npy', [ort.InferenceSession(m).run(None, feeds)[0] for m in sys.argv[1:]])"
    )
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]
    subprocess.run(
        [*command, ours, export(ex, "plain.onnx")], cwd=tmp_path, check=True, capture_output=True
    )
    safe, plain = (drift_of(y, only(ex.run().reference)) for y in np.load(tmp_path / "y.npy"))
    assert safe < 0.01 < 0.1 < plain


def test_weights_fitted_for_another_target_do_not_saturate(explore, export, rng):
    model = saturating(rng)
    ex = explore(*model)
    ex.set("*", **W8A8)
    again = explorer.load(
        export(ex, "m.safetensors"), inputs=model[1], target="onnxruntime", device="cpu"
    )
    assert_predicted(again, written := export(again), model[1])
    assert onnx.TensorProto.INT8 not in {
        each.data_type for each in saved(written).graph.initializer
    }


def test_the_target_is_part_of_the_plan(explore, export, rng, tmp_path):
    ex = explore(*residual_network(rng))
    ex.set("*", **W8A8)
    plain = ex.run()
    ex.target = "onnxruntime"
    plan, fused = ex.plan, ex.run()
    assert fused.drift != plain.drift
    assert fused.memory.parameters == plain.memory.parameters
    assert 'ex.target = "onnxruntime"' in ex.code()
    plan.save(tmp_path / "plan.json")
    assert explorer.Plan.load(tmp_path / "plan.json") == plan
    ex.undo()
    assert (ex.target, ex.run().drift) == (None, plain.drift)
    assert {each.domain for each in saved(export(ex)).graph.node} == {""}
    ex.plan = plan
    assert (ex.target, ex.run().drift) == ("onnxruntime", fused.drift)
    ex.reset()
    ex.plan = {"*": "int8"}
    assert ex.target == "onnxruntime"
    ex.target = "onnx"
    assert "MatMulNBits" not in operators(export(ex))
    for name, cause in (("onnxrutime", "Did you mean"), ("mxnet", "cannot hold"), (3, "Unknown")):
        with pytest.raises(explorer.ExplorerError, match=cause):
            ex.target = name
    assert ex.target == "onnx"


def test_a_run_says_what_its_target_cannot_hold(explore, export, rng):
    ex = explore(*encoder(rng), target="onnxruntime")
    ex.set("query", "mxfp4")
    assert "The target 'onnxruntime' cannot run mxfp4 (query)" in " ".join(ex.run().notes)
    with pytest.raises(explorer.ExplorerError, match="ONNX Runtime cannot hold mxfp4"):
        export(ex)


@pytest.fixture
def with_times(monkeypatch):
    """Give each kernel a fixed time, so that no test depends on the machine's speed."""
    original = runtime._runtime

    def use(times):
        def fixed(machine, facts, draft):
            nodes = {name: (op, times.get(op, 0)) for name, (op, _) in facts["nodes"].items()}
            total = sum(time for _, time in nodes.values()) / 1e6
            return original(machine, {**facts, "nodes": nodes, "time": total}, draft)

        monkeypatch.setattr(runtime, "_runtime", fixed)

    return use


@pytest.mark.parametrize(
    ("quickest", "inputs"), [("MatMulNBits", None), ("MatMulIntegerToFloat", "uint8")]
)
def test_a_search_for_time_takes_the_quickest_kernels(explore, rng, with_times, quickest, inputs):
    times = dict.fromkeys(FLOAT_PRODUCTS, 100) | {"MatMulNBits": 150, "MatMulIntegerToFloat": 150}
    with_times(times | {quickest: 30})
    ex = explore(*encoder(rng, samples=64), target="onnxruntime")
    found = ex.search(["int8", "int8+uint8"], max_drift=0.5, minimize="time")
    assert found.met
    assert {str(found.plan[path].inputs) for path in ("query", "expand", "project")} == {
        str(inputs)
    }
    assert set(found.runtime.integer_kernels) == {quickest}
    assert found.runtime.time_ratio < 0.6
    strict = ex.search(["int8", "int8+uint8"], max_drift=found.result.drift / 2, minimize="time")
    assert strict.bounds["drift"] <= found.result.drift / 2
    assert found.runtime.time < strict.runtime.time <= strict.runtime.float32.time


def test_a_search_for_bytes_says_if_its_plan_is_slow(explore, rng, with_times):
    with_times(dict.fromkeys([*FLOAT_PRODUCTS, "QLinearConv", "DequantizeLinear"], 100))
    ex = explore(*residual_network(rng, samples=32))
    with pytest.warns(UserWarning, match="slower than float32"):
        found = ex.search(["int8"], max_drift=0.5, target="onnxruntime")
    assert (ex.target, found.plan.target) == (None, "onnxruntime")
    with_times(dict.fromkeys(FLOAT_PRODUCTS, 100))
    found = ex.search(max_drift=0.5, target="onnxruntime")
    assert found.runtime.integer_kernels["QLinearConv"] == 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_drift": 0.1, "minimize": "speed", "target": "onnxruntime"}, "'bytes' or 'time'"),
        ({"max_drift": 0.1, "minimize": "time"}, "needs the target"),
        ({"max_bytes": 1e4, "minimize": "time", "target": "onnxruntime"}, "budget of error"),
    ],
)
def test_a_search_for_time_needs_a_runtime_and_a_budget_of_error(explore, rng, options, cause):
    with pytest.raises(explorer.ExplorerError, match=cause):
        explore(*encoder(rng)).search(**options)


@pytest.mark.parametrize("build", [residual_network, encoder])
@pytest.mark.parametrize("formats", [W8A8, {"weights": "uint4"}])
def test_either_device_predicts_it(export, rng, tmp_path, device, build, formats):
    model = build(rng, samples=16)
    onnx.save(onnx_model(*model), tmp_path / "m.onnx")
    ex = explorer.load(tmp_path / "m.onnx", inputs=model[1], device=device, target="onnxruntime")
    ex.set("*", "float16", **formats)
    assert_predicted(ex, export(ex), model[1], closeness=0.5)


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("weights", [None, "uint8", "int4", "float8_e4m3fn"])
def test_convolutions_without_a_kernel_still_run(explore, export, rng, target, weights):
    """With a DequantizeLinear on each side, the optimiser takes them for integer kernels."""
    nodes = [node("Conv", "x w b", "c"), node("Relu", "c", "r"), node("Conv", "r w", "y")]
    inputs, stored = {"x": f32(rng.normal(size=(4, 8, 6, 6)))}, f32(rng.normal(size=(9, 8, 1, 1)))
    ex = explore(nodes, inputs, {"w": stored[1:], "b": stored[0].ravel()}, target=target)
    ex.set("*", weights=weights, inputs="uint8")
    assert_predicted(ex, export(ex), inputs)


def between_convolutions(rng, *nodes, **weights):
    """A model in which some nodes lead from a convolution's "c" to the next one's "a"."""
    weights |= {"w": f32(rng.normal(size=(8, 4, 1, 1))), "v": f32(rng.normal(size=(4, 8, 1, 1)))}
    nodes = [node("Conv", "x w", "c"), *nodes, node("Conv", "a v", "y")]
    return nodes, {"x": f32(rng.normal(size=(32, 4, 8, 8)))}, weights


@pytest.mark.parametrize(
    ("op", "given"),
    [
        ("AveragePool", {"ceil_mode": 1, "count_include_pad": 1, "pads": [1] * 4}),
        ("AveragePool", {"dilations": [2, 2]}),
        ("AveragePool", {"pads": [1] * 4}),
        ("Softmax", None),
    ],
)
def test_the_optimiser_fuses_nothing_that_would_compute_otherwise(explore, export, rng, op, given):
    window = given and {"kernel_shape": [3, 3], "strides": [2, 2], **given}
    model = between_convolutions(rng, node(op, "c", "a", **window or {}))
    ex = explore(*model, opset=19, target="onnxruntime")
    ex.set("*", **W8A8)
    assert_predicted(ex, export(ex), model[1], closeness=0.2)


@pytest.mark.parametrize(("operands", "shape"), [("c b", (8, 1, 1)), ("b c", (1, 8, 1, 1))])
@pytest.mark.parametrize("refined", [False, True])
def test_a_bias_in_an_add_joins_the_kernel(explore, export, rng, operands, shape, refined):
    nodes = node("Add", operands, "biased"), node("Relu", "biased", "a")
    model = between_convolutions(rng, *nodes, b=f32(rng.normal(size=shape)))
    ex = explore(*model, target="onnxruntime")
    ex.set("*", **W8A8)
    ex.plan = ex.refine().plan if refined else ex.plan
    assert_predicted(ex, written := export(ex), model[1])
    assert {"Add", "Relu", "DequantizeLinear"}.isdisjoint(kernels(written))


@pytest.mark.parametrize("formats", [{"dtype": "bfloat16"}, W8A8, {"weights": "uint4"}])
def test_a_model_in_bfloat16_runs_there_on_float32_arrays(explore, export, rng, formats):
    x, w = rng.normal(size=(2, 32, 32)).astype(ml_dtypes.bfloat16)
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h x", "y")]
    ex = explore(nodes, {"x": x}, {"w": w}, target="onnxruntime")
    ex.set("*", **formats)
    (y,) = in_runtime(written := export(ex), {"x": f32(x)})
    assert drift_of(y, only(ex.run().outputs)) < 1e-5
    assert FLOAT_PRODUCTS.isdisjoint(kernels(written)) == ("weights" in formats)
    assert_reloads(ex, written, {"x": x})


def test_a_kernels_rounding_counts_towards_its_convolutions_sensitivity(explore, rng):
    ex = explore(*residual_network(rng, samples=32), target="onnxruntime")
    estimated, exact = (ex.sensitivity("int8+uint8", exact=each) for each in (False, True))
    assert estimated == pytest.approx(exact, rel=0.3)


@pytest.mark.parametrize(
    "product",
    [node("Einsum", "x w", "y", equation="bi,io->bo"), node("MatMul", "w x", "y")],
    ids=["Einsum", "weight first"],
)
def test_a_default_search_leaves_products_without_a_kernel_in_float(explore, rng, product):
    x, w = f32(rng.normal(size=(2, 32, 32)))
    ex = explore([product], {"x": x}, {"w": w}, target="onnxruntime")
    with pytest.warns(UserWarning, match="No plan|slower"):
        assert not any(each.weights for each in ex.search(max_bytes=1500).plan.values())
