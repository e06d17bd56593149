"""What a run says about values that leave a format's range, and each layer's own figures."""

import math

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import body, constant, drift_of, f32, node, only, rms_norm, self_attention


def run(ex, dtype="float16", **narrow):
    ex.set("*", dtype, **narrow)
    return ex.run()


def verdicts(result):
    return [(finding.kind, finding.layer, finding.harmless) for finding in result.findings]


def sigmoid(x, y):
    steps = [("Exp", x, f"{y}.e"), ("Add", f"{y}.e {y}.1", f"{y}.s"), ("Reciprocal", f"{y}.s", y)]
    return [constant(f"{y}.1", 1), *(node(op, i, o, f"/{y}/{op}") for op, i, o in steps)]


def test_finding_is_one_sentence_with_layer_operator_value_limit_and_remedy(explore):
    (finding,) = run(explore(rms_norm(), {"x": f32([[300, -300, 100, -100]])})).findings
    assert (finding.kind, finding.layer, finding.count) == ("overflow", "norm", 2)
    assert not finding.harmless
    assert finding.message == (
        "The Pow in norm gives a magnitude of 90000, which becomes infinite since the largest "
        "float16 is 65504: set the layer to float32, or use Fix."
    )


def test_one_zeroed_sample_is_harmful_however_many_healthy_ones_hide_it(explore):
    x = np.tile(f32([3, -3, 1, -1]), (200_000, 1))
    x[7] *= 100
    result = run(explore(rms_norm(), {"x": x}))
    assert result.drift < 0.003
    assert not only(result.outputs)[7].any()
    assert verdicts(result) == [("overflow", "norm", False)]


@pytest.mark.parametrize(
    ("ending", "harmless"),
    [
        ([node("Tanh", "h", "y")], True),
        ([node("Neg", "h", "n"), node("Relu", "n", "y")], True),
        ([constant("at", [1], np.int64), node("Gather", "h at", "y")], True),
        ([constant("at", [0], np.int64), node("Gather", "h at", "y")], False),
        ([node("Log", "h", "l"), node("Reciprocal", "l", "y")], False),
    ],
    ids=["tanh", "relu", "dropped", "picked", "finite and wrong"],
)
def test_overflow_is_harmless_only_if_it_reaches_no_output(explore, ending, harmless):
    result = run(explore([node("Mul", "x x", "h"), *ending], {"x": f32([300, 2])}))
    assert verdicts(result) == [("overflow", "Mul", harmless)]
    assert ("reaches no output" in result.findings[0].message) == harmless


def test_harmful_finding_comes_before_an_earlier_harmless_one(explore):
    nodes = [*sigmoid("x", "gate"), node("Add", "gate big", "h"), *rms_norm("h")]
    result = run(explore(nodes, {"x": f32([[20, 0]])}, {"big": f32([300, 1])}))
    assert verdicts(result) == [("overflow", "norm", False), ("overflow", "gate", True)]


def test_many_harmless_overflows_are_all_cleared(explore):
    names = [f"gate{number}" for number in range(6)]
    nodes = [each for name in names for each in sigmoid("x", name)]
    result = run(explore([*nodes, node("Sum", " ".join(names), "y")], {"x": f32([20, 0])}))
    assert verdicts(result) == [("overflow", name, True) for name in names]


def test_overflow_at_a_padded_position_alone_is_harmless(explore):
    inputs = {"x": f32([[[1, 2], [300, 1]]]), "attention_mask": np.array([[1, 0]])}
    ex = explore([*self_attention("x", "h"), node("Mul", "h h", "y")], inputs)
    ex.set("Mul", "float16")
    result = ex.run()
    assert (result.drift, verdicts(result)) == (0, [("overflow", "Mul", True)])


def test_nan_that_follows_from_a_zeroed_norm_is_no_cause(explore):
    nodes = [*rms_norm(y="h"), node("Div", "h h", "y")]
    result = run(explore(nodes, {"x": f32([[300, 1]])}))
    assert np.isnan(only(result.outputs)).all()
    assert verdicts(result) == [("overflow", "norm", False)]


@pytest.mark.parametrize(("op", "harmless"), [("Min", True), ("Mul", False)])
def test_saturated_constant_is_judged_by_its_effect(explore, op, harmless):
    result = run(explore([constant("huge", 1e9), node(op, "x huge", "y")], {"x": f32([1e-3])}))
    assert verdicts(result) == [("saturated", op, harmless)]


def test_idle_epsilon_of_many_layers_is_one_harmless_finding(explore):
    nodes = [*rms_norm(y="h", epsilon=1e-12, scope="/a/"), *rms_norm("h", "y", 1e-12, "/b/")]
    (finding,) = run(explore(nodes, {"x": f32([[1, 2]])})).findings
    assert (finding.kind, finding.layer, finding.others) == ("underflow", "a", ("b",))
    assert finding.harmless
    assert "1e-12" in finding.message


def test_underflow_in_one_row_is_traced_to_its_operator(explore):
    x = {"x": f32([[1, 2], [1e-4, -1e-4]])}
    first = run(explore(rms_norm(epsilon=0, scope=""), x)).findings[0]
    assert (first.kind, first.layer, first.harmless, first.count) == ("underflow", "Pow", False, 2)
    assert "1e-08" in first.message
    # An epsilon that outweighs the squares makes their loss immaterial.
    assert run(explore(rms_norm(epsilon=1e-4), x)).findings == ()


def test_tail_of_a_softmax_is_a_finding_only_where_a_log_needs_it(explore):
    x = {"x": f32([[0, -20, -1]])}
    assert run(explore([node("Softmax", "x", "y")], x)).findings == ()
    result = run(explore([node("Softmax", "x", "p"), node("Log", "p", "y")], x))
    assert verdicts(result)[0] == ("underflow", "Softmax", False)


def test_lost_precision_is_not_blamed_on_an_underflow_beside_it(explore):
    result = run(explore([node("Softmax", "x", "y")], {"x": f32([[2049, 2048, 2020]])}))
    assert (result.drift > 0.1, only(result.outputs)[0, 2], result.findings) == (True, 0, ())


def test_remedy_is_no_wider_than_the_reference(explore):
    ex = explore(
        [node("Sub", "x w", "gap"), node("Div", "gap gap", "y")],
        {"x": f32([2049])},
        {"w": f32([2048])},
    )
    ex.set("Sub", "float16")
    (finding,) = ex.run().findings
    assert (finding.kind, finding.layer) == ("nan", "Div")
    assert "the layer and what it reads to float32" in finding.message


def test_tiny_weights_that_matter_are_an_underflow(explore):
    weights = {"w": f32([[1e-9, 1], [2e-9, 1]]), "gain": f32([6e4, 1e-4])}
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h gain", "y")]
    result = run(explore(nodes, {"x": f32([[3e4, 3e4]])}, weights))
    assert verdicts(result) == [("underflow", "MatMul", False)]
    assert "reads w" in result.findings[0].message


@pytest.mark.parametrize(
    ("x", "kind", "value"), [(1e-30, "underflow", "1e-60"), (1e30, "overflow", "1e+60")]
)
def test_float64_reference_finds_what_float32_cannot_hold(explore, x, kind, value):
    nodes = [node("Mul", "x x", "h"), node("Sqrt", "h", "y")]
    result = explore(nodes, {"x": f32([x])}, reference="float64").run()
    assert verdicts(result) == [(kind, "Mul", False)]
    assert result.findings[0].count == 1
    assert value in result.findings[0].message
    assert "to float64" in result.findings[0].message


def test_tensor_that_vanishes_to_no_effect_is_harmless(explore):
    nodes = [node("Mul", "x x", "h"), node("Cos", "h", "y")]
    assert verdicts(run(explore(nodes, {"x": f32([1e-4])}))) == [("underflow", "Mul", True)]


def test_overflow_in_a_loop_is_judged_too(explore):
    step = body(
        [node("Mul", "h x", "big"), node("Tanh", "big", "next")],
        "i:int64 go:bool h",
        "go:bool next",
    )
    ex = explore([node("Loop", "n _ x", "y", body=step)], {"x": f32([300]), "n": np.array(3)})
    assert verdicts(run(ex)) == [("overflow", "Mul", True)]


def test_clipping_is_a_finding_only_when_heavy(explore, rng):
    x, w = f32(rng.normal(size=(100, 64))), f32(rng.uniform(-1, 1, (64, 8)))
    ex = explore([node("MatMul", "x w", "y")], {"x": x}, {"w": w})
    usual = run(ex, "float32", weights="mxfp4", inputs="mxfp4")
    assert (usual.findings, usual.layers["MatMul"].clipped > 0) == ((), True)
    ex.calibrate(99.9)
    assert run(ex, "float32", inputs="int8").findings == ()
    ex.calibrate(80)
    result = ex.run()
    assert verdicts(result) == [("clipped", "MatMul", False)]
    assert result.findings[0].count == result.layers["MatMul"].clipped
    assert result.findings[0].count == pytest.approx(0.2 * x.size, rel=0.05)


def test_headroom_counts_what_a_layer_reads_and_what_it_gives(explore):
    nodes = [
        constant("at", [1], np.int64),
        node("Mul", "x x", "h"),
        node("Tanh", "h", "a"),
        node("Gather", "h at", "small"),
        node("Neg", "small", "b"),
        node("Cast", "n", "floats", to=TensorProto.FLOAT),
        node("Cos", "floats", "c"),
    ]
    ex = explore(nodes, {"x": f32([300, 2]), "n": np.array([1000])}, outputs="a b c")
    rooms = {path: layer.headroom for path, layer in run(ex).layers.items()}
    largest = {"Mul": 90000, "Tanh": 90000, "Neg": 4, "Cos": 1000}
    assert rooms == {path: 65504 / value for path, value in largest.items()}


@pytest.mark.parametrize("cache_bytes", [0, None])
def test_own_error_is_the_drift_of_a_layer_that_alone_leaves_the_reference(
    explore, rng, cache_bytes
):
    nodes = [
        node("MatMul", "x w", "h", "/first/MatMul"),
        node("Transpose", "h", "t", "/first/Transpose"),
        node("Exp", "t", "e", "/first/Exp"),
        node("Transpose", "e", "back"),
        *rms_norm("back", "normed"),
        node("MatMul", "normed w", "g", "/second/MatMul"),
        node("Add", "g x", "y", "/sum/Add"),
    ]
    batches = [{"x": f32(rng.normal(size=(5, 8)))} for _ in range(2)]
    ex = explore(nodes, batches, {"w": f32(rng.normal(0, 0.3, (8, 8)))}, cache_bytes=cache_bytes)
    plan = {
        "first": "bfloat16",
        "norm": "float16",
        "second": {"dtype": "float16", "weights": "int8", "inputs": "int8"},
    }
    ex.plan = plan
    layers = ex.run().layers
    for path, precision in plan.items():
        ex.plan = {"*": "float32", path: precision}
        assert layers[path].own == pytest.approx(ex.run().layers[path].drift, rel=1e-9)
    assert (layers["sum"].own, layers["first"].inherited) == (0, 0)
    assert 0 < layers["norm"].own < layers["norm"].inherited == layers["first"].drift
    assert layers["sum"].inherited == layers["second"].drift


def test_own_error_shows_behind_an_overflow_and_outlives_the_explorer(explore):
    x = f32([300, 1.001])
    layers = run(
        explore([node("Mul", "x x", "h"), node("Log", "x", "l"), node("Mul", "h l", "y")], {"x": x})
    ).layers
    assert (layers["Mul"].own, layers["Mul_1"].inherited) == (math.inf, math.inf)
    expected = drift_of(np.log(x.astype("f2").astype("f4")).astype("f2"), np.log(x))
    assert layers["Log"].own == pytest.approx(expected, rel=1e-3)


def test_own_error_in_a_loop_covers_its_iterations(explore):
    step = body(
        [node("Mul", "h x", "big"), node("Sin", "big", "next")], "i:int64 go:bool h", "go:bool next"
    )
    ex = explore([node("Loop", "n _ x", "y", body=step)], {"x": f32([1.1, 2.3]), "n": np.array(3)})
    own = run(ex, "bfloat16").layers["Sin"].own
    ex.plan = {"Sin": "bfloat16"}
    assert own == ex.run().layers["Sin"].drift > 0


def test_lost_constant_that_moves_an_output_is_harmful_below_any_symptom(explore):
    nodes = [constant("c", 2e-8), node("Mul", "x c", "s", "scale"), node("Add", "s z", "y", "sum")]
    result = run(explore(nodes, {"x": f32([[1e4, 2e4]]), "z": f32([[0.03, 0.06]])}))
    assert verdicts(result) == [("underflow", "scale", False)]


@pytest.mark.parametrize("scope", ["/norm/", ""])
def test_epsilon_that_counts_beside_a_lost_square_is_harmful(explore, scope):
    result = run(explore(rms_norm(epsilon=1e-8, scope=scope), {"x": f32([[1e-4, 2e-4, 3e-4]])}))
    (finding,) = (each for each in result.findings if "constant of 1e-08" in each.message)
    assert not finding.harmless


@pytest.mark.parametrize(
    ("mask", "scores", "expected"),
    [
        (-1e9, [1, 2, 3], [("saturated", "add", True)]),
        (-1e9, [1, 2, 20], [("saturated", "add", False)]),
        (-65504, [-20, -21, -22], [("overflow", "add", False), ("nan", "softmax", False)]),
    ],
)
def test_wholly_masked_row_is_blamed_on_its_mask(explore, mask, scores, expected):
    nodes = [constant("m", [mask] * 3), node("Add", "x m", "s", "add")]
    ex = explore([*nodes, node("Softmax", "s", "y", "softmax")], {"x": f32([scores])})
    assert verdicts(run(ex)) == expected
    assert ex.fix().drift < 1e-3


def test_operator_with_several_outputs_overflows_once(explore):
    nodes = [node("RNN", "x w r", "y last", "rnn", hidden_size=1, activations=["Relu"])]
    weights = {"w": f32([[[1]]]), "r": f32([[[2]]])}
    ex = explore(nodes, {"x": f32(np.ones((20, 1, 1)))}, weights, outputs="y last")
    assert verdicts(run(ex)) == [("overflow", "rnn", False)]


def test_an_underflow_is_found_behind_worse_ones_that_do_no_harm(explore):
    nodes = [node("Mul", "x tiny", f"t{at}", f"/lost{at}/Mul") for at in range(3)]
    nodes += [
        node("Mul", "x small", "s", "/coarse/Mul"),
        node("Sum", "t0 t1 t2 s", "y", "/sum/Sum"),
    ]
    ex = explore(
        nodes, {"x": f32([1, 1])}, {"tiny": f32([1e-12, 2e-12]), "small": f32([8e-8, 9e-8])}
    )
    ex.set("*", "float16")
    ex.set("sum", "float32")
    assert [(f.kind, f.layer) for f in ex.run().findings if not f.harmless] == [
        ("underflow", "coarse")
    ]
    assert ex.fix().drift < 0.001
