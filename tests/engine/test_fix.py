"""`fix` widens what does not fit, and nothing else."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import explorer
from explorer.analysis.fix import misfits
from explorer.formats.floats import BFLOAT16, FLOAT16
from tests.support import constant, f32, node, only, rms_norm


def fixed(ex, dtype="float16", **options):
    ex.set("*", dtype)
    return ex.fix(**options)


def others(ex, dtype="float16"):
    return {path: str(each.dtype) for path, each in ex.plan.items() if str(each.dtype) != dtype}


def test_whole_chain_that_holds_a_large_square_is_widened_in_one_run(explore):
    ex = explore(rms_norm(scope=""), {"x": f32([[300, -300, 100, -100]])})
    result = fixed(ex)
    assert others(ex) == dict.fromkeys(["Pow", "ReduceMean", "Add", "Sqrt"], "float32")
    np.testing.assert_allclose(only(result.outputs), [[1.3416, -1.3416, 0.4472, -0.4472]], 1e-3)
    assert (result.plan, result.findings, result.drift) == (ex.plan, (), ex.run().drift)
    assert result.notes[0].startswith("Fix widened 4 layers from float16 to float32: Pow, ")
    assert "After 1 run," in result.notes[0]
    ex.undo()
    assert others(ex) == {}


@pytest.mark.parametrize(("headroom", "count"), [(1, 0), (2, 2), (1000, 3)])
def test_headroom_decides_what_fits(explore, headroom, count):
    nodes = [node("Mul", "x x", "h"), node("Sqrt", "h", "r"), node("Neg", "r", "y")]
    ex = explore(nodes, [{"x": f32([1])}, {"x": f32([200])}])
    result = fixed(ex, headroom=headroom)
    assert list(others(ex)) == ex.layers[:count]
    assert misfits(ex._evaluator, FLOAT16, headroom) == set(ex.layers[:count])
    assert misfits(ex._evaluator, BFLOAT16, headroom) == set()
    assert ("no layer to widen" in result.notes[0]) == (count == 0)
    assert min(layer.headroom for layer in result.layers.values()) >= headroom


@pytest.mark.parametrize(
    ("blocks", "headroom", "whole"), [(6, 2, True), (6, 1, False), (5, 2, False)]
)
def test_long_residual_stream_is_widened_as_a_whole(explore, blocks, headroom, whole):
    nodes, weights = [], {}
    for block in range(blocks):
        # Only the last block adds much.
        weights[f"w{block}"] = f32(np.eye(2) * (64000 if block == blocks - 1 else 1))
        nodes += [
            node("Tanh", f"x{block}", f"t{block}", f"/b{block}/act/Tanh"),
            node("MatMul", f"t{block} w{block}", f"h{block}", f"/b{block}/dense/MatMul"),
            node("Add", f"x{block} h{block}", f"x{block + 1}", f"/b{block}/Add"),
        ]
    ex = explore(nodes, {"x0": f32([[3000, 1]])}, weights, outputs=f"x{blocks}")
    note = fixed(ex, headroom=headroom).notes[0]
    last = f"b{blocks - 1}"
    sums = {f"b{block}.Add" for block in range(blocks)} if whole else {f"{last}.Add"}
    assert set(others(ex)) == sums | ({f"{last}.dense"} if headroom > 1 else set())
    assert misfits(ex._evaluator, FLOAT16, headroom) == set(others(ex))
    assert ("5 fit but share a residual stream" in note) == whole


@pytest.mark.parametrize(
    ("headroom", "step", "last", "runs", "whole"),
    [
        (2, 0.9, "float16", 2, True),
        (1, 0.9, "float16", 1, False),
        (2, 0, "float16", 1, False),
        (2, 0, "float_e5m3", 2, False),
    ],
)
def test_sums_that_fit_are_widened_only_if_their_rounding_shows(
    explore, headroom, step, last, runs, whole
):
    """Near 3000, float16 has steps of 2, so it loses each 0.9 that is added."""
    nodes = [constant("step", step)]
    for block in range(12):
        nodes += rms_norm(f"x{block}", f"n{block}", scope=f"/b{block}/norm/")
        nodes += [
            node("Mul", f"n{block} step", f"h{block}", f"/b{block}/scale/Mul"),
            node("Add", f"x{block} h{block}", f"x{block + 1}", f"/b{block}/Add"),
        ]
    ex = explore([*nodes, node("Neg", "x12", "y", "/last/Neg")], {"x0": f32([[3000, 3000]])})
    ex.set("*", "float16")
    ex.set("last", last)
    result = ex.fix(headroom=headroom)
    norms, sums = ({f"b{block}.{name}" for block in range(12)} for name in ("norm", "Add"))
    assert set(others(ex)) - {"last"} == (norms | sums if whole else norms)
    assert f"After {runs} run" in result.notes[0]
    assert (result.drift > 0.003) == ((bool(step) and not whole) or last != "float16")
    assert misfits(ex._evaluator, FLOAT16, headroom) == norms


@pytest.mark.parametrize("headroom", [0.5, 0, math.nan, math.inf, "2", None, True])
def test_bad_headroom_is_refused_and_changes_nothing(explore, headroom):
    ex = explore([node("Mul", "x x", "y")], {"x": f32([300])})
    with pytest.raises(explorer.ExplorerError, match="at least 1"):
        fixed(ex, headroom=headroom)
    assert others(ex) == {}


def test_stored_value_needs_no_headroom_and_batch_norm_keeps_its_own(explore):
    weights = {"gamma": f32([1]), "beta": f32([0]), "mean": f32([0]), "var": f32([90000])}
    nodes = [
        constant("fits", 60000),
        constant("huge", 1e6),
        node("BatchNormalization", "x gamma beta mean var", "h"),
        node("Min", "h fits", "m"),
        node("Div", "m huge", "y"),
    ]
    ex = explore(nodes, {"x": f32([[600]])}, weights)
    fixed(ex)
    assert others(ex) == {"Div": "float32"}


def test_widened_layer_keeps_its_narrow_formats(explore):
    ex = explore(
        [node("MatMul", "x w", "y")],
        {"x": np.full((1, 8), 100, "f4")},
        {"w": np.full((8, 1), 90, "f4")},
    )
    ex.set("*", "float16", weights="int4", inputs="int8", group_size=4)
    assert only(ex.fix().outputs).item() == pytest.approx(72000, 1e-3)
    assert ex.plan["MatMul"] == explorer.Precision("float32", "int4", "int8", group_size=4)


@pytest.mark.parametrize(("x", "dtype"), [(20, "float16"), (300, "bfloat16")])
def test_custom_dtype_becomes_the_narrowest_native_one_that_fits(explore, x, dtype):
    ex = explore([node("Mul", "x x", "y")], {"x": f32([x])})
    fixed(ex, "float_e4m3")
    assert str(ex.plan["Mul"].dtype) == dtype


def test_lost_epsilon_is_restored_with_the_reader_that_would_lose_it_again(explore):
    nodes = [
        constant("eps", 1e-12),
        node("Max", "x eps", "floor"),
        node("Div", "x floor", "h"),
        node("Neg", "h", "y"),
    ]
    ex = explore(nodes, {"x": f32([0, 2])})
    assert only(fixed(ex).outputs).tolist() == [0, -1]
    assert others(ex) == {"Max": "float32", "Div": "float32"}
    idle = explore(nodes, {"x": f32([1, 2])})
    fixed(idle)
    assert others(idle) == {}


def test_small_values_are_carried_to_where_they_are_large_again(explore):
    nodes = [*rms_norm(y="h", epsilon=0, scope=""), node("Neg", "h", "y")]
    ex = explore(nodes, {"x": f32([[1, 2], [1e-4, -1e-4]])})
    result = fixed(ex)
    assert list(others(ex)) == ["Pow", "ReduceMean", "Add", "Sqrt"]
    assert (result.drift < 1e-3, "After 2 runs," in result.notes[0]) == (True, True)


@pytest.mark.parametrize("x", [1e-30, 1e30])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_float64_reference_widens_to_float64(explore, x, dtype):
    nodes = [node("Mul", "x x", "h"), node("Sqrt", "h", "r"), node("Neg", "r", "y")]
    ex = explore(nodes, {"x": f32([x])}, reference="float64")
    assert fixed(ex, dtype).drift < 0.004
    assert others(ex, dtype) == {"Mul": "float64", "Sqrt": "float64"}


def test_no_layer_gets_wider_than_the_reference(explore):
    ex = explore([node("Neg", "x", "y")], {"x": f32([3e38])})
    assert fixed(ex).drift == 0
    assert others(ex) == {"Neg": "float32"}


@pytest.mark.parametrize(
    ("flags", "widened"), [([1, 1, 0], []), ([0, 0, 0], ["Where", "Add", "Softmax"])]
)
def test_mask_is_widened_only_where_it_makes_a_nan(explore, flags, widened):
    nodes = [
        constant("lowest", np.finfo("f4").min),
        node("Cast", "flags", "shown", to=TensorProto.BOOL),
        node("Where", "shown zero lowest", "bias"),
        node("Add", "x bias", "scores"),
        node("Softmax", "scores", "p"),
        node("Neg", "p", "y"),
    ]
    ex = explore(nodes, {"x": f32([-20, -21, -22]), "flags": np.array(flags)}, {"zero": f32([0])})
    assert fixed(ex).drift < 1e-3
    assert list(others(ex)) == widened


def test_overflow_that_only_the_run_shows_is_widened_too(explore):
    nodes = [node("Sub", "x w", "gap"), node("Exp", "gap", "e"), node("Log", "e", "y")]
    # In float16 the gap of 10 becomes 16.
    ex = explore(nodes, {"x": f32([20010])}, {"w": f32([20000])})
    assert math.isfinite(fixed(ex).drift)
    assert others(ex) == {"Exp": "float32", "Log": "float32"}


def test_nan_from_rounding_outside_a_domain_widens_its_source(explore):
    nodes = [node("Sub", "x w", "gap"), node("Div", "gap gap", "h"), node("Neg", "h", "y")]
    ex = explore(nodes, {"x": f32([2049])}, {"w": f32([2048])})
    assert fixed(ex).drift == 0
    assert list(others(ex)) == ["Sub", "Div"]


def test_upcasts_of_a_file_that_fit_are_left_alone(explore):
    nodes = [
        node("Cast", "x", "wide", "/norm/Cast", to=TensorProto.FLOAT),
        node("Mul", "wide wide", "square", "/norm/Mul"),
        node("Sqrt", "square", "root", "/norm/Sqrt"),
        node("Cast", "root", "half", "/norm/Cast_1", to=TensorProto.FLOAT16),
        node("Mul", "half w", "y", "/norm/Mul_1"),
    ]
    ex = explore(nodes, {"x": np.float16([300])}, {"w": np.float16([1])})
    loaded = ex.plan
    assert (ex.fix().layers["norm"].headroom, ex.plan) == (65504 / 300, loaded)


def test_result_that_lacks_precision_is_said_to_be_still_broken(explore):
    nodes = [node("Abs", "x", "phase"), node("Cos", "phase", "y")]
    ex = explore(nodes, {"x": f32([397.1])})
    note = fixed(ex, "bfloat16").notes[0]
    assert others(ex, "bfloat16") == {}
    assert "still broken" in note
    assert "Cos adds the largest error" in note


def test_a_neuron_that_the_inputs_leave_quiet_is_given_room(explore, rng):
    nodes, weights, width = [], {}, 16
    for i in range(80):
        nodes += [
            node("LayerNormalization", f"h{i} g{i}", f"n{i}", f"/{i}/norm/LayerNormalization"),
            node("MatMul", f"n{i} up{i}", f"u{i}", f"/{i}/up/MatMul"),
            node("Relu", f"u{i}", f"r{i}", f"/{i}/act/Relu"),
            node("MatMul", f"r{i} down{i}", f"d{i}", f"/{i}/down/MatMul"),
            node("Add", f"h{i} d{i}", f"h{i + 1}", f"/{i}/sum/Add"),
        ]
        up, down = f32(rng.normal(size=(2, width, width)) / 1e3)
        weights |= {f"g{i}": np.ones(width, "f4"), f"up{i}": up, f"down{i}": down}
    # The last block overflows on any input, and the third only if channel 0 stands out.
    weights["up79"][1, 0], weights["down79"][0, 5] = 300, 300
    weights["up2"][0, 0], weights["down2"][0, 5] = 200, 200
    usual = f32(rng.normal(size=(4, 3, width)))
    usual[..., :2] = -3, 9
    rare = usual.copy()
    rare[..., 0] = 30
    plans = {}
    for headroom in (1, 2):
        ex = explore(nodes, {"h0": usual}, weights, "h80")
        ex.set("*", "float16")
        plans[headroom] = ex.fix(headroom).plan
    wide = [i for i in range(80) if plans[2][f"{i}.down"].dtype.bits == 32]
    assert wide == [2, 79]
    other = explore(nodes, {"h0": rare}, weights, "h80")
    other.plan = plans[1]
    assert other.run().drift == np.inf
    other.plan = plans[2]
    assert other.run().drift < 0.01
