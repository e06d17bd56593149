"""Random operators: what they draw, and that every run of a model shares it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import special, stats

import explorer
from tests.support import body, constant, drift_of, f32, node, only

X = {"x": np.zeros((200, 50), np.float32)}


@pytest.mark.parametrize(
    ("op", "attributes", "law"),
    [
        ("RandomNormal", {"mean": 3.0, "scale": 2.0, "shape": [200, 50]}, stats.norm(3, 2)),
        ("RandomNormalLike", {}, stats.norm()),
        ("RandomUniform", {"low": -1.0, "high": 4.0, "shape": [200, 50]}, stats.uniform(-1, 5)),
        ("RandomUniformLike", {"seed": 2.5}, stats.uniform()),
    ],
)
def test_draws_follow_their_law(explore, op, attributes, law):
    drawn = node(op, "x" * op.endswith("Like"), "r", **attributes)
    y = only(explore([drawn, node("Add", "x r", "y")], X).run().outputs)
    assert stats.kstest(y.ravel(), law.cdf).pvalue > 0.001


def test_choices_have_their_chances(explore):
    hits = only(explore([node("Bernoulli", "x", "y")], {"x": X["x"] + 0.8}).run().outputs)
    assert (set(hits.ravel()), hits.mean()) == ({0, 1}, pytest.approx(0.8, abs=0.02))
    scores = f32([[0, 1, 2, -np.inf], [5, 0, 5, 4]])
    ex = explore([node("Multinomial", "x", "y", sample_size=5000)], {"x": scores})
    shares = [np.bincount(row, minlength=4) / 5000 for row in only(ex.run().outputs)]
    np.testing.assert_allclose(shares, special.softmax(scores, 1), atol=0.025)


def test_dropout_in_training_drops_the_same_values_under_every_plan(explore, rng):
    nodes = [constant("ratio", 0.3), constant("on", 1, bool), node("Dropout", "x ratio on", "y")]
    x = f32(rng.uniform(1, 2, (200, 50)))
    ex = explore(nodes, {"x": x})
    ex.set("*", "bfloat16")
    y, reference = only(ex.run().outputs), only(ex.run().reference)
    np.testing.assert_allclose(reference, np.where(y == 0, 0, x / 0.7), rtol=1e-6)
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.02)


def test_nodes_and_iterations_draw_differently_unless_they_state_one_seed(explore):
    seeds = {"a": {}, "b": {}, "c": {"seed": 1.0}, "d": {"seed": 1.0}}
    nodes = [node("RandomNormalLike", "x", name, **seed) for name, seed in seeds.items()]
    steps = [node("Identity", "go", "on"), node("RandomNormalLike", "x", "r")]
    nodes += [constant("n", 2, np.int64)]
    nodes += [node("Loop", "n _", "e", body=body(steps, "i:int64 go:bool", "on:bool r"))]
    ex = explore(nodes, X, outputs="a b c d e")
    a, b, c, d, (first, second) = ex.run().outputs.values()
    np.testing.assert_array_equal(c, d)
    correlations = np.corrcoef([each.ravel() for each in (a, b, c, first, second)])
    assert abs(correlations - np.eye(5)).max() < 0.05


def noisy(explore, rng, **options):
    nodes = [
        node("MatMul", "x u", "h", "first"),
        node("RandomNormal", "", "r", shape=[16]),
        constant("half", 0.5),
        node("Mul", "r half", "s", "scale"),
        node("RandomUniformLike", "h", "t"),
        node("Sum", "h s t", "n", "noise"),
        constant("on", 1, bool),
        node("Dropout", "n half on", "d", "drop"),
        node("MatMul", "d v", "y", "last"),
    ]
    u, v, x = f32(rng.normal(size=(3, 16, 16)))
    return explore(nodes, {"x": x}, {"u": u, "v": v}, **({"outputs": "y"} | options))


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 0}, {"reference": "float64"}])
def test_drift_is_that_of_rounding_alone(explore, rng, tmp_path, options):
    ex = noisy(explore, rng, **options)
    assert ex.layers == ["first", "scale", "noise", "drop", "last"]
    ex.set("*", "float16")
    result = ex.run()
    assert 1e-4 < result.drift < 2e-3
    x = f32(np.random.default_rng(0).normal(size=(3, 16, 16)))[2]
    on_cpu = explorer.load(tmp_path / "model.onnx", inputs=x, device="cpu").run()
    assert drift_of(only(result.reference), only(on_cpu.outputs)) < 1e-6


def test_sensitivity_passes_through_noise(explore, rng):
    ex = noisy(explore, rng)
    estimated = ex.sensitivity("bfloat16")["first", "bfloat16"]
    ex.set("first", "bfloat16")
    assert estimated == pytest.approx(ex.run().drift, rel=0.5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_export_still_draws_and_is_compared_where_it_does_not(explore, rng, tmp_path, dtype):
    ex = noisy(explore, rng, outputs="y h")
    ex.set("*", dtype)
    export = ex.export(tmp_path / "out.onnx")
    operators = {each.op_type for each in onnx.load(export).graph.node}
    assert operators >= {"RandomNormal", "RandomUniformLike", "Dropout"}
    assert "1 of its outputs could not be compared" in repr(export)
    assert "optimiser changes" not in repr(export)
    session, x = onnxruntime.InferenceSession(str(tmp_path / "out.onnx")), np.ones((4, 16), "f4")
    assert not np.array_equal(*(session.run(["y"], {"x": x})[0] for _ in range(2)))
    saved = ex.export(tmp_path / "out.safetensors")
    outputs = [explorer.load(each, inputs=x).run().outputs for each in (export, saved)]
    np.testing.assert_equal(*outputs)
