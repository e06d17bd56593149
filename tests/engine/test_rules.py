"""The rules of precision, each on the smallest model that shows it."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tests.support import constant, f32, node, only, onnx_model

HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
LOWEST = float(np.finfo(np.float32).min)


def cast_to(ex, dtype, pattern="*"):
    ex.set(pattern, dtype)
    return ex.run()


def kinds(result):
    return [(finding.kind, finding.layer) for finding in result.findings]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_each_operator_rounds_its_inputs_and_its_output_once(explore, dtype, rng):
    x, w, b = (f32(rng.normal(size=shape)) for shape in ((4, 64), (64, 8), (8,)))
    nodes = [node("Gemm", "x w b", "h"), node("Mul", "h h", "y")]
    result = cast_to(explore(nodes, {"x": x}, {"w": w, "b": b}), dtype)

    def rounded(values):
        return values.astype(dtype).astype(np.float64)

    hidden = rounded(rounded(x) @ rounded(w) + rounded(b))
    np.testing.assert_array_equal(only(result.outputs), rounded(hidden * hidden))
    reference = (x.astype(float) @ w + b) ** 2
    expected = np.linalg.norm(rounded(hidden * hidden) - reference) / np.linalg.norm(reference)
    assert result.drift == pytest.approx(expected, rel=1e-2)
    assert result.layers["Mul"].drift == pytest.approx(result.drift)


def test_a_float16_file_runs_as_onnxs_reference_does(explore, rng):
    x = {"x": rng.normal(size=(3, 7)).astype(np.float16) * np.float16(150)}
    nodes = [node("Mul", "x x", "square"), node("Sqrt", "square", "y")]
    with np.errstate(over="ignore"):
        (want,) = ReferenceEvaluator(onnx_model(nodes, x)).run(None, x)
    result = explore(nodes, x).run()
    assert np.isinf(want).any()
    np.testing.assert_array_equal(only(result.outputs), want)


def test_float64_layer_computes_in_float64(explore):
    nodes = [node("Add", "x w", "h", "/sum/Add"), node("Sub", "h x", "y", "/sum/Sub")]
    ex = explore(nodes, {"x": f32([1e8])}, {"w": f32([1])})
    assert only(ex.run().outputs) == 0
    np.testing.assert_array_equal(only(cast_to(ex, "float64").outputs), [1.0], strict=True)


def test_computed_overflow_is_infinite_and_blames_its_layer_alone(explore):
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "y")]
    ex = explore(nodes, {"x": np.full((1, 8), 100, "f4")}, {"w": np.full((8, 1), 90, "f4")})
    result = cast_to(ex, "float16")
    assert (result.drift, only(result.outputs).item()) == (math.inf, math.inf)
    assert kinds(result) == [("overflow", "MatMul")]
    assert [layer.overflows for layer in result.layers.values()] == [1, 0]
    assert result.layers["MatMul"].absmax == 72000
    assert only(cast_to(ex, "bfloat16").outputs).item() == 72192


def test_overflow_on_the_way_into_a_layer_is_that_layers(explore):
    ex = explore([node("Abs", "x", "h"), node("Tanh", "h", "y")], {"x": f32([1e5, 1])})
    result = cast_to(ex, "float16", "Tanh")
    assert kinds(result) == [("overflow", "Tanh")]
    assert result.layers["Tanh"].overflows == 1


def test_overflow_inside_a_layer_is_found_although_its_output_is_finite(explore):
    nodes = [
        constant("two", 2),
        node("Pow", "x two", "square", "/norm/Pow"),
        node("ReduceMean", "square", "mean", "/norm/ReduceMean"),
        node("Sqrt", "mean", "root", "/norm/Sqrt"),
        node("Div", "x root", "y", "/norm/Div"),
    ]
    result = cast_to(explore(nodes, {"x": f32([300, -300, 100, -100])}), "float16")
    assert (result.drift, only(result.outputs).any()) == (1, False)
    assert kinds(result) == [("overflow", "norm")]
    assert "Pow" in result.findings[0].message
    assert result.layers["norm"].absmax == 90000


def test_stored_value_saturates_and_is_reported(explore):
    result = cast_to(
        explore([node("Mul", "x w", "y")], {"x": f32([0.5, 0])}, {"w": f32([1e6, -1e9])}), "half"
    )
    np.testing.assert_array_equal(only(result.outputs), [32752, 0])
    assert kinds(result) == [("saturated", "Mul")]


def test_epsilon_that_rounds_to_zero_is_reported(explore):
    nodes = [constant("eps", 1e-12), node("Max", "x eps", "floor"), node("Div", "x floor", "y")]
    assert kinds(cast_to(explore(nodes, {"x": f32([1])}), "float16")) == [("underflow", "Max")]
    broken = cast_to(explore(nodes, {"x": f32([0])}), "float16")
    assert (broken.drift, kinds(broken)) == (math.inf, [("underflow", "Max"), ("nan", "Div")])


def attention(hidden_value):
    """Scores that a mask hides where it equals `hidden_value`, and then a mix of the tokens."""
    return [
        constant("hidden", hidden_value, np.int64),
        constant("one", [1], np.int64),
        constant("lowest", LOWEST),
        node("Equal", "flags hidden", "is_hidden"),
        node("Cast", "is_hidden", "weight", to=SINGLE),
        node("Mul", "weight lowest", "bias"),
        node("Unsqueeze", "bias one", "biases"),
        node("Add", "x biases", "scores"),
        node("Softmax", "scores", "y"),
    ]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mask_constant_saturates_and_is_left_out_of_the_figures(explore, dtype):
    x = f32([[[1, 2, -20]] * 3])
    result = cast_to(explore(attention(0), {"x": x, "flags": np.array([[1, 1, 0]])}), dtype)
    np.testing.assert_allclose(only(result.outputs)[0, 0], [0.269, 0.731, 0], atol=2e-3)
    assert kinds(result) == [("saturated", "Mul")]
    scores = result.layers["Add"]
    assert (scores.drift, scores.absmax, scores.overflows) == (0, 2, 0)


def test_mask_that_makes_a_nan_is_a_finding(explore):
    inputs = {"x": np.full((1, 3, 3), -20, "f4"), "flags": np.array([[0, 0, 0]])}
    assert ("nan", "Softmax") in kinds(cast_to(explore(attention(0), inputs), "float16"))


@pytest.mark.parametrize("hidden", [0, 1])
def test_padding_is_left_out_of_drift_whichever_value_marks_it(explore, hidden):
    # Only the padded third position has scores that float16 cannot tell apart.
    x = f32([[[1, 1, 0], [2, 2, 0], [2049, 2048, 0]]])
    flags = np.array([[1 - hidden, 1 - hidden, hidden]])
    result = cast_to(explore(attention(hidden), {"x": x, "flags": flags}), "float16")
    assert abs(only(result.outputs) - only(result.reference))[0, 2, 0] > 0.2
    assert (result.drift, result.agreement) == (0, 1)


def test_batch_norm_keeps_float32_statistics(explore):
    weights = {"gamma": f32([1]), "beta": f32([0]), "mean": f32([0]), "var": f32([90000])}
    ex = explore(
        [node("BatchNormalization", "x gamma beta mean var", "y")], {"x": f32([[600]])}, weights
    )
    result = cast_to(ex, "float16")
    assert (only(result.outputs).item(), result.memory.parameters) == (2, 16)
    assert cast_to(ex, "float64").memory.parameters == 32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_long_sums_accumulate_in_float32(explore, dtype):
    ex = explore([node("ReduceMean", "x", "y")], {"x": np.full((32768, 2), 2, "f4")})
    assert only(cast_to(ex, dtype).outputs).item() == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_float16_sum_does_not_depend_on_its_axis(explore, axis):
    x = np.moveaxis(np.ones((4096, 2), "f4"), 0, axis)
    nodes = [constant("axis", [axis], np.int64), node("ReduceSum", "x axis", "y", keepdims=0)]
    assert only(cast_to(explore(nodes, {"x": x}), "float16").outputs).tolist() == [4096, 4096]


def test_rotary_phase_drifts_at_the_layer_that_computes_it(explore):
    nodes = [
        node("Cast", "x", "position", "/rotary/Cast", to=SINGLE),
        node("Mul", "position frequency", "phase", "/rotary/Mul"),
        node("Cos", "phase", "y", "/rotary/Cos"),
    ]
    result = cast_to(explore(nodes, {"x": np.array([3968])}, {"frequency": f32([0.1])}), "bfloat16")
    # The frequency is 0.10009766, and the phase of 397.19 rounds to 398.
    assert only(result.outputs).item() == pytest.approx(math.cos(398), abs=2**-8)
    expected = abs(math.cos(398) / math.cos(396.8) - 1)
    assert result.layers["rotary"].drift == pytest.approx(expected, rel=0.01)


def test_float_token_ids_are_never_rounded(explore):
    nodes = [
        constant("one", 1),
        node("Add", "x one", "next"),
        node("Cast", "next", "ids", to=TensorProto.INT64),
        node("Gather", "table ids", "y"),
    ]
    ex = explore(
        nodes, {"x": f32([2048, 2050, 4998])}, {"table": f32(np.arange(5000)[:, None] % 7)}
    )
    assert ex.layers == ["Gather"]
    assert only(cast_to(ex, "bfloat16").outputs).ravel().tolist() == [2049 % 7, 2051 % 7, 4999 % 7]


def test_protection_of_an_index_stops_at_a_choice(explore):
    nodes = [node("Abs", "x", "h"), node("ArgMax", "h", "best"), node("Gather", "table best", "y")]
    ex = explore(nodes, {"x": f32([2048, 2049])}, {"table": f32([[1], [2]])})
    result = cast_to(ex, "float16")
    assert ex.layers == ["Abs", "ArgMax", "Gather"]
    assert (only(result.outputs).item(), result.layers["ArgMax"].drift) == (1, 1)


def test_model_without_float_outputs_drifts_by_its_share_of_changed_values(explore):
    ex = explore([node("ArgMax", "x", "y", axis=1, keepdims=0)], {"x": f32([[2048, 2049], [0, 1]])})
    result = cast_to(ex, "float16")
    assert (result.drift, result.agreement, only(result.outputs).dtype) == (0.5, 0.5, np.int64)


def test_resize_scales_are_never_rounded(explore):
    ex = explore(
        [node("Resize", "x _ scales", "y")],
        {"x": np.ones((1, 10), "f4")},
        {"scales": f32([1, 1.1])},
    )
    result = cast_to(ex, "float16")
    assert (only(result.outputs).shape, result.memory.parameters) == ((1, 11), 8)


def test_node_that_only_moves_data_keeps_the_widest_format(explore):
    nodes = [node("Abs", "x", "a"), node("Neg", "x", "b"), node("Concat", "a b", "y", axis=0)]
    ex = explore(nodes, {"x": f32([257, 1e-10])})
    ex.plan = {"Abs": "float16", "Neg": "bfloat16"}
    assert ex.layers == ["Abs", "Neg"]
    tiny = float(ml_dtypes.bfloat16(1e-10))
    np.testing.assert_array_equal(only(ex.run().outputs), f32([257, 0, -256, -tiny]))


def test_shared_weight_is_stored_once_for_each_format(explore):
    nodes = [node("MatMul", "x w", "a"), node("MatMul", "x w", "b")]
    ex = explore(nodes, {"x": f32([[1, 1]])}, {"w": f32(np.eye(2) * 1.0001)}, "a b")
    assert ex.run().memory.parameters == 16
    ex.plan = {"MatMul": "float32", "MatMul_1": "float16"}
    result = ex.run()
    assert [y[0, 0] for y in result.outputs.values()] == [np.float32(1.0001), 1]
    assert [layer.bytes for layer in result.layers.values()] == [16, 8]
    assert result.memory.parameters == 24


def test_casts_between_layers_become_the_plan(explore):
    nodes = [
        node("Cast", "x", "half", to=HALF),
        node("Abs", "half", "h"),
        node("Cast", "h", "wide", to=SINGLE),
        node("Neg", "wide", "y"),
    ]
    ex = explore(nodes, {"x": f32([2049])})
    assert {path: str(p.dtype) for path, p in ex.plan.items()} == {
        "Abs": "float16",
        "Neg": "float32",
    }
    assert (only(ex.run().outputs), only(ex.run().reference)) == (-2048, -2049)
    assert cast_to(ex, "float32").drift == 0


def test_narrowing_that_no_layer_implies_is_a_layer_of_its_own(explore):
    nodes = [
        node("Cast", "x", "half", to=HALF),
        node("Cast", "half", "wide", to=SINGLE),
        node("Abs", "wide", "y"),
    ]
    ex = explore(nodes, {"x": f32([2049, 100000])})
    np.testing.assert_array_equal(only(ex.run().outputs), [2048, np.inf])
    assert cast_to(ex, "float32", "Cast").drift == 0


def test_upcast_inside_a_layer_holds_until_the_layer_is_set(explore):
    nodes = [
        node("Cast", "x", "wide", "/norm/Cast", to=SINGLE),
        node("Mul", "wide wide", "square", "/norm/Mul"),
        node("Sqrt", "square", "root", "/norm/Sqrt"),
        node("Cast", "root", "half", "/norm/Cast_1", to=HALF),
        node("Mul", "half w", "y", "/norm/Mul_1"),
    ]
    ex = explore(nodes, {"x": np.float16([300])}, {"w": np.float16([1])})
    assert (str(ex.plan["norm"].dtype), only(ex.run().outputs)) == ("float16", 300)
    assert only(cast_to(ex, "float16").outputs) == np.inf
    ex.reset()
    assert only(ex.run().outputs) == 300


def test_cast_from_integers_stays_and_ours_follows_it(explore):
    nodes = [node("Cast", "x", "floats", to=SINGLE), node("Mul", "floats w", "y")]
    ex = explore(nodes, {"x": np.array([1, 0, 1])}, {"w": f32([0.5, 1.5, 2.5])})
    np.testing.assert_array_equal(only(cast_to(ex, "float16").outputs), [0.5, 0, 2.5])


def test_drift_is_over_all_batches_and_of_the_worst_output(explore):
    batches = [{"x": f32([2049])}, {"x": f32([2, 4])}]
    ex = explore([node("Abs", "x", "a"), node("Sign", "x", "b")], batches, outputs="b a")
    result = cast_to(ex, "float16")
    assert result.drift == pytest.approx(1 / math.hypot(2049, 2, 4))
    assert result.layers["Abs"].drift == pytest.approx(result.drift)
    assert (list(result.outputs), result.outputs["a"].shape) == (["b", "a"], (1,))


def test_values_that_the_reference_lacks_too_are_noted_and_no_finding(explore):
    result = cast_to(explore([node("Log", "x", "y")], {"x": f32([0, -1, 2])}), "float16")
    assert result.drift == pytest.approx(
        abs(float(np.float16(math.log(2))) / math.log(2) - 1), 1e-3
    )
    assert not result.findings
    assert "2 values that are NaN or infinite" in result.notes[0]


def test_float64_reference_sees_what_float32_loses(explore):
    ex = explore([node("Mul", "x x", "y")], {"x": f32([1e-30])}, reference="float64")
    assert (ex.run().drift, only(ex.run().reference).dtype) == (1, np.float64)


def test_peak_activations_count_live_tensors_and_conversions(explore):
    nodes = [
        node("Relu", "x", "a"),
        node("Flatten", "a", "b"),
        node("Neg", "b", "c"),
        node("Add", "b c", "y"),
    ]
    ex = explore(nodes, [{"x": np.ones((1, 10), "f4")}, {"x": np.ones((10, 10), "f4")}])
    assert ex.run().memory.activations == 3 * 400
    result = cast_to(ex, "float16")
    assert (result.memory.activations, result.reference_memory.activations) == (3 * 200, 3 * 400)
    # b is still to be read in float16, beside Neg's float32 copy of it and its result.
    assert cast_to(ex, "float32", "Neg").memory.activations == 200 + 400 + 400


def test_input_is_moved_about_in_the_format_of_its_first_layer(explore):
    nodes = [
        constant("pads", [0, 5, 0, 5], np.int64),
        node("Pad", "x pads", "a"),
        node("Abs", "a", "y"),
    ]
    result = cast_to(explore(nodes, {"x": np.ones((1, 10), "f4")}), "float16")
    assert (result.memory.activations, result.reference_memory.activations) == (80, 160)


@pytest.mark.parametrize("shape", [(), (1, 1), (2,)])
def test_epsilon_among_the_weights_is_reported_and_a_tiny_weight_is_not(explore, shape):
    nodes = [node("Mul", "x w", "h"), node("Add", "h eps", "y")]
    weights = {"w": f32([1, 1e-12]), "eps": np.full(shape, 1e-12, "f4")}
    assert kinds(cast_to(explore(nodes, {"x": f32([1, 1])}, weights), "half")) == [
        ("underflow", "Add")
    ]


def test_mask_with_a_bias_of_positions_is_still_a_mask(explore):
    nodes = [node("Add", "x bias", "scores"), node("Softmax", "scores", "y")]
    result = cast_to(
        explore(nodes, {"x": f32([[1, 1, 1]])}, {"bias": f32([0.5, -2, -1e9])}), "half"
    )
    assert (result.layers["Add"].drift, result.layers["Add"].absmax) == (0, 1.5)


def test_agreement_and_accuracy_count_a_nan_as_wrong(explore):
    x = f32([[2048, 2049], [0, 1], [1e5, 0], [1, 0]])
    nodes = [node("Softmax", "x", "y")]
    result = cast_to(explore(nodes, {"x": x}, labels=[1, 1, 0, 1]), "float16")
    assert (result.agreement, result.accuracy, result.reference_accuracy) == (0.5, 0.25, 0.75)


def test_fused_attention_rounds_once_and_its_mask_saturates(explore, rng):
    q = f32(rng.normal(size=(1, 2, 3, 4)).astype("f2"))
    hidden = np.finfo("f4").min * f32([[0, 1, 1], [0, 0, 1], [0, 0, 0]])
    ex = explore(
        [constant("mask", hidden), node("Attention", "q q q mask", "y")], {"q": q}, opset=23
    )
    ex.set("*", "float16")
    result = ex.run()
    np.testing.assert_array_equal(only(result.outputs), only(result.reference).astype("f2"))
    assert [(f.kind, "attention mask" in f.message) for f in result.findings] == [
        ("saturated", True)
    ]


@pytest.mark.usefixtures("fusing")
def test_an_embeddings_whole_table_saturates_though_few_rows_are_read(explore, rng):
    table = f32(rng.normal(size=(3000, 8)))
    table[5, 1], table[2999, 7] = -1e6, 2e6
    ids, before = np.array([[5, 0, 77]]), table.copy()
    ex = explore([node("Gather", "table ids", "y", "embed")], {"ids": ids}, {"table": table})
    ex.set("*", "float16")
    result = ex.run()
    want = f32(before.clip(-65504, 65504).astype(np.float16))[ids]
    np.testing.assert_array_equal(result.outputs["y"], want)
    (finding,) = result.findings
    assert (finding.kind, finding.layer) == ("saturated", "embed")
    assert "2e+06" in finding.message
    ex.set("*", "float64")
    np.testing.assert_array_equal(ex.run().outputs["y"], before[ids])
