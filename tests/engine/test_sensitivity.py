"""Estimates from gradients, against one run for each layer."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
from scipy.stats import spearmanr

import explorer
from explorer import ExplorerError, Precision
from explorer.analysis.evaluator import Probing
from tests.support import body, constant, f32, node

FORMATS = ["bfloat16", "int8", "int4"]


def chain(rng, widths, as_scores=False):
    """Dense layers whose weights have tails of different heaviness."""
    nodes, weights = [], {}
    for i, shape in enumerate(itertools.pairwise(widths)):
        weights[f"w{i}"] = f32(rng.standard_t(2.5 + 2 * i, shape) / np.sqrt(shape[0]))
        nodes += [
            node("MatMul", f"h{i} w{i}", f"p{i}", f"fc{i}"),
            node("Tanh", f"p{i}", f"h{i + 1}", f"act{i}"),
        ]
    if as_scores:
        return [*nodes[:-1], node("Identity", f"p{len(widths) - 2}", "y")], weights
    return [*nodes, node("Identity", f"h{len(widths) - 1}", "y")], weights


def assert_close(ex, formats, tolerance):
    estimated, exact = ex.sensitivity(formats), ex.sensitivity(formats, exact=True)
    assert list(estimated) == list(exact)
    assert estimated == pytest.approx(exact, rel=tolerance, abs=1e-9, nan_ok=True)
    return exact


def test_exact_is_a_run_with_that_layer_alone(explore, rng):
    nodes, weights = chain(rng, [8, 8, 3])
    ex = explore(nodes, {"h0": f32(rng.normal(size=(4, 8)))}, weights)
    ex.set("*", "float16")
    both = Precision(weights="int8", inputs="int8")
    found = ex.sensitivity(["BF16", np.int8, both], exact=True)
    assert ex.plan["fc0"] == Precision("float16")
    for (path, name), drift in found.items():
        ex.plan = {path: both if name == "int8 weights + int8 inputs" else name}
        assert drift == ex.run().drift
    assert len(found) == 3 * len(ex.layers)


def test_with_few_outputs_only_the_first_order_is_an_approximation(explore, rng):
    nodes, weights = chain(rng, [16, 40, 40, 2])
    batches = [{"h0": f32(rng.normal(size=(size, 16)))} for size in (5, 3)]
    assert_close(explore(nodes, batches, weights), ["bfloat16", "int8", "tf32"], 0.02)


def test_a_convolutional_network_is_ranked_as_by_the_sweep():
    ex = explorer.demo(device="cpu")
    estimated, exact = ex.sensitivity(FORMATS), ex.sensitivity(FORMATS, exact=True)
    for name in FORMATS:
        keys = [key for key, drift in exact.items() if key[1] == name and drift]
        assert spearmanr([estimated[k] for k in keys], [exact[k] for k in keys]).statistic > 0.95
    assert estimated == pytest.approx(exact, rel=0.1)


def test_layers_of_several_operators_masks_and_sequences(explore, rng):
    nodes = [
        node("Transpose", "w", "t", "/qk/Transpose"),
        node("MatMul", "x t", "both", "/qk/MatMul"),
        constant("size", 8, np.int64),
        constant("first", 0, np.int64),
        constant("last", -1, np.int64),
        node("SplitToSequence", "both size", "parts", axis=2),
        node("SequenceAt", "parts first", "q"),
        node("SequenceAt", "parts last", "k"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "scores", "/scores/MatMul"),
        node("Add", "scores mask", "masked", "/masked/Add"),
        node("Softmax", "masked", "p", "/softmax/Softmax"),
        node("Mul", "p p", "square", "/norm/Mul"),
        node("Add", "square p", "y", "/norm/Add"),
    ]
    weights = {
        "w": f32(rng.normal(size=(16, 8)) / 4),
        "mask": f32(np.triu(np.full((4, 4), -np.inf), 1)),
    }
    ex = explore(nodes, {"x": f32(rng.normal(size=(96, 4, 8)))}, weights)
    with mock.patch.object(Probing, "errors", autospec=True, return_value=[0]) as runs:
        ex.sensitivity(["float16", "int8"])
    assert [call.args[1] for call in runs.call_args_list] == [[ex._evaluator.reference_plan]]
    assert_close(ex, ["float16", "int8"], 0.2)


def test_what_has_no_gradient_is_run(explore, rng):
    branch = body([node("MatMul", "h w", "inner", "inner")], "", "inner")
    other = body([node("Neg", "h", "other", "other")], "", "other")
    nodes = [
        node("MatMul", "x w", "h", "before"),
        node("If", "c", "r", then_branch=branch, else_branch=other),
        node("Add", "r h", "y", "after"),
    ]
    inputs = {"c": np.array(True), "x": f32(rng.normal(size=(6, 2)))}
    exact = assert_close(explore(nodes, inputs, {"w": f32(rng.normal(size=(2, 2)))}), FORMATS, 1e-3)
    assert exact["before", "int4"] > 0
    assert [key for key, drift in exact.items() if math.isnan(drift)] == [("other", "bfloat16")]


def test_a_model_of_decisions_alone_is_run(explore, rng):
    nodes = [node("MatMul", "x w", "h", "fc"), node("ArgMax", "h", "y", "top", axis=1)]
    ex = explore(nodes, {"x": f32(rng.normal(size=(200, 6)))}, {"w": f32(rng.normal(size=(6, 6)))})
    assert assert_close(ex, ["int4"], 0)["fc", "int4"] > 0


def test_a_weight_behind_a_transpose_counts_for_both_layers(explore, rng):
    nodes = [node("Transpose", "w", "t", "turn"), node("MatMul", "x t", "y", "fc")]
    ex = explore(nodes, {"x": f32(rng.normal(size=(1, 9)))}, {"w": f32(rng.normal(size=(3, 9)))})
    assert assert_close(ex, ["int8"], 1e-3)["fc", "int8"] > 0


def test_an_overflow_is_marked_from_the_ranges(explore):
    ex = explore(
        [node("Mul", "x x", "s", "square"), node("Log", "s", "y", "log")], {"x": f32([[300.5]])}
    )
    found = ex.sensitivity(["float16", "bfloat16"])
    assert found["square", "float16"] == found["log", "float16"] == math.inf
    assert 0 < found["square", "bfloat16"] < 0.01
    with pytest.raises(ExplorerError, match="at least one format"):
        ex.sensitivity([])


def test_a_table_that_all_samples_share_is_told_for_each(explore, rng):
    nodes = [
        constant("places", [[0, 1, 2]], np.int64),
        node("Gather", "table places", "p", "positions"),
        node("Add", "x p", "h", "add"),
        node("Tanh", "h", "t", "act"),
        constant("axes", [1, 2], np.int64),
        node("ReduceSum", "t axes", "y", "sum"),
    ]
    x, table = f32(rng.normal(size=(5, 3, 8))), f32(rng.normal(size=(3, 8)))
    assert assert_close(explore(nodes, {"x": x}, {"table": table}), ["int8"], 0.02)[
        "positions", "int8"
    ]


@pytest.mark.parametrize(
    "steps",
    [
        [node("Floor", "h", "s")],
        [node("Cast", "h", "i", to=7), node("Cast", "i", "s", to=1)],
        [
            constant("scale", 0.5),
            node("QuantizeLinear", "h scale", "i"),
            node("DequantizeLinear", "i scale", "s"),
        ],
        [constant("k", [8], np.int64), node("TopK", "h k", "s places")],
    ],
)
def test_a_step_beside_a_smooth_path_is_not_taken_to_hide_errors(explore, rng, steps):
    nodes = [node("MatMul", "x w", "h", "fc"), *steps, node("Add", "s h", "y", "sum")]
    x, w = f32(rng.normal(size=(2, 64, 8)))
    ex = explore(nodes, {"x": 9 * x}, {"w": w[:8]})
    estimated, exact = (ex.sensitivity("int8", exact=exact) for exact in (False, True))
    assert estimated["fc", "int8"] == pytest.approx(exact["fc", "int8"], rel=0.1)


def test_a_comparison_that_chooses_between_floats_takes_no_gradient(explore, rng):
    nodes = [
        node("MatMul", "x w", "h", "fc"),
        node("Greater", "h x", "larger", "compare"),
        node("Where", "larger h x", "y", "choose"),
    ]
    x, w = f32(rng.normal(size=(2, 64, 8)))
    assert_close(explore(nodes, {"x": x}, {"w": w[:8]}), ["bfloat16", "int8"], 0.2)


def test_one_sample_gets_more_probes(explore, rng):
    nodes, weights = chain(rng, [16, 40, 10])
    assert_close(explore(nodes, {"h0": f32(rng.normal(size=(1, 16)))}, weights), ["int8"], 0.05)


@pytest.mark.parametrize(
    ("dtype", "reference"), [("f2", None), ("f2", "float64"), ("f4", "float64")]
)
def test_weights_may_be_narrower_than_the_reference(explore, rng, dtype, reference):
    nodes, weights = chain(rng, [16, 16, 2])
    weights = {name: w.astype(dtype) for name, w in weights.items()}
    x = rng.normal(size=(4, 16)).astype(dtype)
    assert_close(explore(nodes, {"h0": x}, weights, reference=reference), ["int8"], 0.05)


def test_layer_that_is_run_counts_an_exports_earlier_loss_once(explore, tmp_path, rng, device):
    nodes = [node("MatMul", "x w", "h", "dense"), node("Floor", "h", "y", "floor")]
    x = {"x": f32(rng.normal(size=(8, 64)) * 100)}
    ex = explore(nodes, x, {"w": f32(rng.normal(size=(64, 64)))})
    ex.set("dense", "int4")
    narrow = ex.export(tmp_path / "narrow.safetensors")
    ex = explorer.load(narrow, inputs=x, reference=tmp_path / "model.onnx", device=device)
    assert ex.sensitivity("float16") == pytest.approx(ex.sensitivity("float16", exact=True), 0.01)


@pytest.mark.parametrize("ending", [[], [node("Softmax", "y", "p", "end")]])
def test_estimated_kl_divergences_are_those_of_real_runs(explore, rng, ending):
    nodes, weights = chain(rng, [16, 40, 40, 10], as_scores=True)
    x = {"h0": f32(rng.normal(size=(600, 16)) * 2)}
    ex = explore(nodes + ending, x, weights, "p" if ending else "y")
    estimated = ex.sensitivity(["int8", "int6"], objective="kl")
    assert estimated == pytest.approx(
        ex.sensitivity(["int8", "int6"], exact=True, objective="kl"), rel=0.15
    )
    ex.set("fc1", "int6")
    assert estimated["fc1", "int6"] == pytest.approx(ex.run().kl_divergence, rel=0.15)
