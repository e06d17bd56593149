"""Drift hides no damage: not behind large values, false padding, or an empty comparison."""

import math
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import explorer
from explorer import ExplorerError
from explorer.app.cli import main
from tests.support import (
    body,
    constant,
    drift_of,
    f32,
    node,
    onnx_model,
    score_drift_of,
    self_attention,
)

QUICK = settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def run(ex, fmt="int4", pattern="*", **narrow):
    ex.set(pattern, fmt, **narrow)
    return ex.run()


def pair(result, name="y"):
    return result.outputs[name], result.reference[name]


def normal(rng, *shape):
    return f32(rng.normal(size=shape))


def search(ex, **budget):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return ex.search(**budget)


# Scores


@pytest.fixture
def offset_scores(explore, rng):
    """Logits with a large common offset, as a classifier trained with a Sigmoid loss has."""
    weights = {"v": normal(rng, 16, 16), "w": normal(rng, 16, 4), "b": f32([-300] * 4)}
    nodes = [node("MatMul", "x v", "h", "first"), node("Gemm", "h w b", "y", "head")]
    return explore(nodes, {"x": normal(rng, 64, 16)}, weights)


def test_scores_count_less_their_mean(offset_scores):
    result = run(offset_scores)
    assert result.drift == pytest.approx(score_drift_of(*pair(result)), rel=1e-4)
    assert result.drift > 10 * drift_of(*pair(result))
    assert result.layers["head"].drift == result.drift == result.output_drifts["y"]


def test_scores_count_as_they_are_too(explore, rng):
    weights = {"w": f32(np.eye(3)), "b": f32([1000.3] * 3)}
    ex = explore([node("Gemm", "x w b", "y")], {"x": f32([[0, 8, 16]])}, weights)
    result = run(ex, "bfloat16")
    assert result.drift == pytest.approx(drift_of(*pair(result)), rel=1e-4)
    assert result.drift > 0


def test_sensitivity_and_search_see_centred_scores(offset_scores):
    exact = offset_scores.sensitivity(["int8"], exact=True)
    assert offset_scores.sensitivity(["int8"]) == pytest.approx(exact, rel=0.01)
    found = search(offset_scores, max_drift=0.02)
    assert found.met
    assert score_drift_of(*pair(found.result)) <= 0.02


BANS = {
    "added": [node("MatMul", "x w", "h", "fc"), node("Add", "h ban", "y")],
    "bias": [node("Gemm", "x w ban", "y", "fc")],
    "chosen": [node("MatMul", "x w", "h", "fc"), node("Where", "allowed h low", "y")],
    "scaled mask": [
        node("MatMul", "x w", "h", "fc"),
        node("Not", "allowed", "banned"),
        node("Cast", "banned", "flags", to=onnx.TensorProto.FLOAT),
        node("Mul", "flags low", "penalty"),
        node("Add", "h penalty", "y"),
    ],
    "taken away": [node("MatMul", "x w", "h", "fc"), node("Sub", "h high", "y")],
    "mask less one": [
        constant("one", 1),
        constant("huge", 1e9),
        node("MatMul", "x w", "h", "fc"),
        node("Cast", "allowed", "flags", to=onnx.TensorProto.FLOAT),
        node("Sub", "flags one", "minus"),
        node("Mul", "minus huge", "penalty"),
        node("Add", "h penalty", "y"),
    ],
    "padded": [
        constant("start", [0], np.int64),
        constant("stop", [6], np.int64),
        constant("last", [1], np.int64),
        constant("pads", [0, 0, 0, 2], np.int64),
        node("MatMul", "x w", "h", "fc"),
        node("Slice", "h start stop last", "s"),
        node("Pad", "s pads low", "y"),
    ],
    "before a LogSoftmax": [
        node("MatMul", "x w", "h", "fc"),
        node("Add", "h ban", "s"),
        node("LogSoftmax", "s", "y"),
    ],
}


@pytest.mark.parametrize("low", [-1e4, -3e38])
@pytest.mark.parametrize("form", BANS)
def test_banned_scores_are_left_out(explore, rng, form, low):
    allowed = np.arange(8) < 6
    weights = {"w": normal(rng, 16, 8), "ban": f32(np.where(allowed, 0, low)), "low": f32(low)}
    weights["high"] = -weights["ban"]
    inputs = {"x": normal(rng, 32, 16), "allowed": np.tile(allowed, (32, 1))}
    ex = explore(BANS[form], inputs, weights)
    result = run(ex, pattern="fc")
    expected = score_drift_of(*(each[:, :6] for each in pair(result)))
    assert result.drift == pytest.approx(expected, rel=1e-4)
    assert ex.sensitivity("int4")["fc", "int4"] == pytest.approx(expected, rel=0.25)
    ex.reset()
    half = run(ex, "float16")
    assert half.drift < 0.002
    assert all(each.harmless for each in half.findings)


def test_bans_that_come_as_an_input_hide_nothing(explore, rng):
    nodes = [node("MatMul", "x w", "h", "fc"), node("Add", "h bans", "y")]
    inputs = {"x": normal(rng, 32, 16), "bans": f32(np.tile([0] * 6 + [-1e9] * 2, (32, 1)))}
    ex = explore(nodes, inputs, {"w": normal(rng, 16, 8)})
    result = run(ex, pattern="fc")
    expected = score_drift_of(*(each[:, :6] for each in pair(result)))
    assert result.drift == pytest.approx(expected, rel=1e-4)
    assert ex.sensitivity("int4")["fc", "int4"] == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    ("nodes", "shape", "axis"),
    [
        ([node("MatMul", "x w", "logits")], (3, 4, 5, 8), 3),
        (
            [node("MatMul", "x w", "h"), node("Transpose", "h", "logits", perm=[0, 2, 1])],
            (3, 5, 8),
            1,
        ),
        ([node("Conv", "x k", "h"), node("Add", "h h", "logits")], (3, 8, 5), 1),
        ([node("MatMul", "x w", "h"), node("Squeeze", "h", "logits")], (1, 8), 0),
    ],
    ids=["channels last", "transposed", "convolved", "squeezed"],
)
def test_scores_are_centred_along_their_classes(explore, rng, nodes, shape, axis):
    w = normal(rng, 8, 6) + 30 * normal(rng, 8, 1)
    weights = {"w": w, "k": w.T[:, :, None].copy()}
    result = run(explore(nodes, {"x": normal(rng, *shape)}, weights, "logits"), "int8")
    scores = (np.moveaxis(each, axis, -1) for each in pair(result, "logits"))
    assert result.drift == pytest.approx(score_drift_of(*scores), rel=1e-3)
    assert result.drift > 5 * drift_of(*pair(result, "logits"))


@pytest.mark.parametrize("name", ["forecast", "image", "sentence_vector"])
def test_output_that_is_named_otherwise_has_no_scores(explore, rng, name):
    weights = {"w": normal(rng, 8, 4), "b": f32([100] * 4)}
    result = run(explore([node("Gemm", "x w b", name)], {"x": normal(rng, 9, 8)}, weights, name))
    assert result.drift == pytest.approx(drift_of(*pair(result, name)), rel=1e-4)
    assert result.agreement is None


def test_joined_scores_are_centred_together(explore, rng):
    nodes = [node("Gemm", f"x w{i} b", f"h{i}", f"fc{i}") for i in range(3)]
    weights = {f"w{i}": normal(rng, 16, 1) for i in range(3)} | {"b": f32([50])}
    ex = explore(
        [*nodes, node("Concat", "h0 h1 h2", "y", axis=1)], {"x": normal(rng, 64, 16)}, weights
    )
    assert ex.sensitivity("int4") == pytest.approx(ex.sensitivity("int4", exact=True), rel=0.25)


@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_low_values_that_no_constant_bans_count(explore, rng, op):
    nodes = [node("MatMul", "x w", "h"), node(op, "h low", "y")]
    weights = {"w": f32([[1, 2]]), "low": f32(-4e4)}
    ex = explore(nodes, {"x": f32([[1]] if op == "Mul" else [[-2e4]])}, weights)
    assert run(ex, "float16").drift == math.inf


# Pieces

BOXES = [
    node("MatMul", "x wb", "d", "boxes"),
    node("Add", "d grid", "b", "place"),
    node("MatMul", "x wc", "c", "classes"),
    node("Sigmoid", "c", "s", "squash"),
]
ENDINGS = {
    "plain": ([node("Concat", "b s", "y", axis=2)], lambda y: y),
    "transposed": (
        [node("Concat", "b s", "j", axis=2), node("Transpose", "j", "y", perm=[0, 2, 1])],
        lambda y: y.transpose(0, 2, 1),
    ),
    "nested": (
        [node("Concat", "b s", "j", axis=2), node("Concat", "j j", "y", axis=1)],
        lambda y: y,
    ),
    "padded and masked": (
        [
            constant("pads", [0, 0, 0, 0, 2, 0], np.int64),
            constant("zero", 0),
            node("Concat", "b s", "j", axis=2),
            node("Pad", "j pads", "p"),
            node("Greater", "p zero", "kept"),
            node("Where", "kept p zero", "y"),
        ],
        lambda y: y,
    ),
    "assigned to a slice": (
        [
            constant("columns", [[4], [5]], np.int64),
            constant("pads", [0, 0, 0, 0, 0, 2], np.int64),
            node("Pad", "b pads", "wide"),
            node("Transpose", "wide", "t", perm=[2, 0, 1]),
            node("Transpose", "s", "st", perm=[2, 0, 1]),
            node("ScatterND", "t columns st", "j"),
            node("Transpose", "j", "y", perm=[1, 2, 0]),
        ],
        lambda y: y,
    ),
    "scaled and picked": (
        [
            constant("rows", [3, 1, 4], np.int64),
            constant("sizes", [2, 2, 2, 2, 1, 1]),
            node("Concat", "b s", "j", axis=2),
            node("Mul", "j sizes", "m", "rescale"),
            node("Gather", "m rows", "y", axis=1),
        ],
        lambda y: y,
    ),
}


def detector(explore, rng, ending, **options):
    weights = {
        "wb": normal(rng, 16, 4),
        "wc": normal(rng, 16, 2),
        "grid": f32(rng.uniform(0, 640, (5, 4))),
    }
    return explore([*BOXES, *ending], {"x": normal(rng, 24, 5, 16)}, weights, **options)


@pytest.mark.parametrize("form", ENDINGS)
def test_boxes_do_not_hide_scores(explore, rng, form):
    ending, unmoved = ENDINGS[form]
    ex = detector(explore, rng, ending, cache_bytes=0 if form == "nested" else None)
    result = run(ex)
    scores = drift_of(*(unmoved(each)[..., 4:] for each in pair(result)))
    assert result.drift == pytest.approx(scores, rel=1e-4)
    assert scores > 10 * drift_of(*pair(result))
    exact = ex.sensitivity("int4", exact=True)
    assert exact["classes", "int4"] == pytest.approx(scores, rel=1e-4)
    assert ex.sensitivity("int4") == pytest.approx(exact, rel=0.25)


def test_search_keeps_the_scores_beside_boxes(explore, rng):
    found = search(detector(explore, rng, ENDINGS["plain"][0]), max_drift=0.01)
    assert found.met
    assert drift_of(*(each[..., 4:] for each in pair(found.result))) <= 0.01
    assert found.plan["boxes"].weights is not None


@QUICK
@given(st.lists(st.integers(-4, 4), min_size=2, max_size=7), st.integers(0, 2), st.integers(0, 99))
def test_drift_is_that_of_the_worst_piece_whatever_their_sizes(explore, powers, axis, seed):
    rng = np.random.default_rng(seed)
    inputs = {f"x{i}": normal(rng, 2, 3, 4) * f32(10.0**power) for i, power in enumerate(powers)}
    nodes = [node("Abs", name, f"a{name}") for name in inputs]
    joined = node("Concat", " ".join(f"a{name}" for name in inputs), "y", axis=axis)
    result = run(explore([*nodes, joined], inputs), "bfloat16")
    pieces = (np.split(each, len(powers), axis) for each in pair(result))
    assert result.drift == pytest.approx(max(map(drift_of, *pieces)), rel=1e-4)


# Padding


def sequences(rng, length=6, size=3):
    lengths = rng.integers(2, length, size)
    return normal(rng, size, length, 8), (np.arange(length) < lengths[:, None]).astype(np.int64)


@QUICK
@given(st.integers(3, 9), st.booleans(), st.integers(0, 99))
def test_padding_is_left_out_on_either_side_whatever_the_masks_name(explore, length, left, seed):
    x, mask = sequences(rng := np.random.default_rng(seed), length)
    mask = mask[:, ::-1].copy() if left else mask
    nodes = [*self_attention("x", "h", "k"), node("LayerNormalization", "h gain", "y", "norm")]
    result = run(explore(nodes, {"x": x, "k": mask}, {"gain": normal(rng, 8)}), "bfloat16")
    expected = drift_of(*(each[mask == 1] for each in pair(result)))
    assert result.drift == pytest.approx(expected, rel=1e-4)
    assert result.layers["norm"].drift == pytest.approx(expected, rel=1e-4)


def test_sources_mask_hides_nothing_of_a_target_as_long(explore, rng):
    source, mask = sequences(rng)
    inputs = {"x": normal(rng, *source.shape), "source": source, "attention_mask": mask}
    result = run(explore(self_attention(keys="source"), inputs), "bfloat16")
    assert result.drift == pytest.approx(drift_of(*pair(result)), rel=1e-4)
    assert result.layers["y_residual"].drift == pytest.approx(result.drift)


def test_encoder_and_decoder_each_have_their_own_padding(explore, rng):
    (source, theirs), (target, ours) = sequences(rng), sequences(rng)
    nodes = [
        *self_attention("source", "memory", "theirs"),
        *self_attention("target", "h", "ours"),
        *self_attention("h", "y", "theirs", keys="memory"),
    ]
    inputs = {"target": target, "ours": ours, "source": source, "theirs": theirs}
    result = run(explore(nodes, inputs, outputs="y memory"), "bfloat16")
    for name, mask in (("y", ours), ("memory", theirs)):
        expected = drift_of(*(each[mask == 1] for each in pair(result, name)))
        assert result.output_drifts[name] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["mask", "attention_mask"])
def test_mask_that_hides_nothing_from_attention_is_no_padding(explore, rng, name):
    x, mask = sequences(rng)
    nodes = [
        constant("last", [2], np.int64),
        node("Unsqueeze", f"{name} last", "flags"),
        node("Cast", "flags", "known", to=onnx.TensorProto.BOOL),
        node("MatMul", "x w", "guess", "fc"),
        node("Where", "known x guess", "y"),
    ]
    result = run(explore(nodes, {"x": x, name: mask}, {"w": normal(rng, 8, 8)}), pattern="fc")
    assert result.drift == pytest.approx(drift_of(*pair(result)), rel=1e-4)


def test_padding_that_the_model_zeroes_is_left_out(explore, rng):
    x, mask = sequences(rng)
    nodes = [
        constant("last", [2], np.int64),
        node("Unsqueeze", "attention_mask last", "flags"),
        node("Cast", "flags", "keep", to=onnx.TensorProto.FLOAT),
        node("Mul", "x keep", "kept"),
        *self_attention("kept"),
    ]
    result = run(explore(nodes, {"x": x, "attention_mask": mask}), "bfloat16")
    expected = drift_of(*(each[mask == 1] for each in pair(result)))
    assert result.drift == pytest.approx(expected, rel=1e-4)


def test_features_as_many_as_the_positions_are_no_padding(explore, rng):
    x, mask = sequences(rng, length=8)
    nodes = [*self_attention("x", "h"), node("Transpose", "h", "y", perm=[0, 2, 1])]
    result = run(explore(nodes, {"x": x, "attention_mask": mask}), "bfloat16")
    assert result.drift == pytest.approx(drift_of(*pair(result)), rel=1e-4)


# Nothing to compare


def checked(tmp_path, nodes, inputs, weights, plan, *budget):
    onnx.save(onnx_model(nodes, inputs, weights), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **inputs)
    explorer.Plan(plan).save(tmp_path / "p.json")
    files = [str(tmp_path / name) for name in ("m.onnx", "x.npz", "p.json")]
    return main(["check", files[0], "--inputs", files[1], "--plan", files[2], *budget])


@pytest.mark.parametrize("value", [np.nan, -1])
def test_reference_of_nans_or_zeros_is_unmeasured(explore, rng, tmp_path, capsys, value):
    nodes = [node("MatMul", "x w", "h", "fc"), node("Relu", "h", "y")]
    model = nodes, {"x": abs(normal(rng, 8, 4))}, {"w": np.full((4, 4), value, "f4")}
    ex = explore(*model)
    result = run(ex, "float16")
    assert math.isnan(result.drift)
    assert math.isnan(result.layers["Relu"].drift)
    assert "unmeasured" in repr(result)
    assert any("nothing to compare" in note for note in result.notes)
    assert math.isnan(ex.sensitivity("int8")["fc", "int8"])
    assert "more precision" not in ex.fix().notes[0]
    for budget in ({"max_drift": 1}, {"max_bytes": 1e9}):
        with pytest.raises(ExplorerError, match="nothing to compare"):
            ex.search(**budget)
    assert checked(tmp_path, *model, {"*": "float16"}, "--max-drift", "1") == 1
    assert "PASS" not in capsys.readouterr().out


def test_blank_output_beside_a_measured_one_protects_its_own_layers(explore, rng):
    nodes = [
        node("MatMul", "x w", "y", "live"),
        node("MatMul", "x v", "h", "dead"),
        node("Relu", "h", "z", "cut"),
    ]
    weights = {"w": normal(rng, 32, 32), "v": -abs(normal(rng, 32, 32))}
    ex = explore(nodes, {"x": abs(normal(rng, 8, 32))}, weights, "y z")
    assert 0 < run(ex, "int8", "live").drift < 0.1
    assert math.isnan(run(ex, "int8", "dead").drift)
    found = search(ex, formats=["float16", "int8", "int4"], max_drift=0.5)
    assert found.met
    assert (str(found.plan["live"].weights), str(found.plan["dead"])) == ("int4", "float32")


EXPERTS = {
    "no rows": [
        node("Less", "first zero", "chosen"),
        node("Compress", "x chosen", "rows", axis=0),
        node("MatMul", "rows v", "e", "expert"),
        node("NonZero", "chosen", "found"),
        node("Transpose", "found", "places"),
        node("ScatterND", "h places e", "y"),
    ],
    "only zeros": [
        node("Min", "x zero", "rows"),
        node("Gemm", "rows v bias", "e", "expert"),
        node("Add", "h e", "y"),
    ],
    "closed gate": [
        node("Min", "x zero", "gate"),
        node("MatMul", "x v", "e", "expert"),
        node("Mul", "e gate", "share"),
        node("Add", "h share", "y"),
    ],
    "not chosen": [
        node("Less", "x zero", "chosen"),
        node("MatMul", "x v", "e", "expert"),
        node("Where", "chosen e h", "y"),
    ],
    "other branch": [
        node("ReduceMin", "x", "least", keepdims=0),
        node("Less", "least zero", "chosen"),
        node(
            "If",
            "chosen",
            "y",
            then_branch=body([node("MatMul", "x v", "e", "expert")], "", "e"),
            else_branch=body([node("Neg", "h", "n")], "", "n"),
        ),
    ],
}


def experts(rng, form):
    """A model whose second expert is for negative inputs, and positive inputs for it."""
    nodes = [
        constant("zero", 0),
        constant("start", 0, np.int64),
        node("Gather", "x start", "first", axis=1),
        node("MatMul", "x w", "h", "shared"),
        *EXPERTS[form],
    ]
    weights = {"w": normal(rng, 32, 32), "v": normal(rng, 32, 32), "bias": normal(rng, 32)}
    return nodes, {"x": abs(normal(rng, 8, 32)) / 20}, weights


@pytest.mark.parametrize("form", EXPERTS)
def test_layer_that_no_sample_uses_is_unmeasured_and_not_searched(explore, rng, tmp_path, form):
    ex = explore(*(model := experts(rng, form)))
    assert math.isnan(ex.sensitivity("int4")["expert", "int4"])
    for budget in ({"max_drift": 0.5}, {"max_bytes": 6000}):
        found = search(ex, **budget)
        assert found.met
        assert found.plan["shared"].weights is not None
        assert str(found.plan["expert"]) == "float32"
        assert any("expert" in note for note in found.notes)
    assert run(ex, "int8", "expert").unmeasured == ("expert",)
    assert checked(tmp_path, *model, {"expert": "int8"}, "--max-drift", "1") == 1
    assert checked(tmp_path, *model, {"shared": "int8"}, "--max-drift", "1") == 0
    assert [checked(tmp_path, *model, {each: "int8"}) for each in ("expert", "shared")] == [1, 0]


@pytest.mark.parametrize("form", ["no rows", "only zeros", "other branch"])
def test_operand_that_saw_nothing_gets_no_range(explore, rng, tmp_path, device, form):
    nodes, inputs, weights = experts(rng, form)
    ex = explore(nodes, inputs, weights)
    ex.set("expert", "float32", inputs="int8")
    assert ex.plan.calibration.ranges["expert"] == (None,)
    assert not ex.run().layers["expert"].measured
    other = {"x": -inputs["x"]}
    exported = explorer.load(ex.export(tmp_path / "e.safetensors"), inputs=other, device=device)
    assert drift_of(*pair(exported.run())) == 0


# Length and order


def detections(explore, last_logit):
    nodes = [
        constant("most", [20], np.int64),
        constant("half", [0.5]),
        constant("column", 2, np.int64),
        node("Sigmoid", "logits", "s", "score"),
        node("NonMaxSuppression", "boxes s most half half", "kept", "nms"),
        node("Gather", "kept column", "places", axis=1),
        node("Gather", "boxes places", "y", axis=1),
    ]
    logits = f32([[[3, 2.5, 2, 1.5, last_logit]]])
    boxes = f32(np.arange(5)[None, :, None] * 30 + np.array([0, 0, 20, 20]))
    return explore(nodes, {"boxes": boxes, "logits": logits})


@pytest.mark.parametrize(
    ("logit", "kind", "words"),
    [
        (1e-4, "shape", "shape (1, 4, 4) and the reference's (1, 5, 4)"),
        (2.0005, "order", "2 rows in another order, with shape (1, 5, 4) and the reference's"),
    ],
)
def test_changed_length_or_order_is_a_finding(explore, logit, kind, words):
    ex = detections(explore, logit)
    (finding,) = run(ex, "float16").findings
    assert (finding.kind, finding.layer, finding.harmless) == (kind, "nms", False)
    assert words in finding.message
    answer = ex.fix().notes[0]
    assert finding.message in answer
    assert "more precision" not in answer


def test_rounding_of_ranked_rows_is_no_change_of_order(explore):
    assert not run(detections(explore, 1), "bfloat16").findings


def test_top_classes_that_swap_are_a_change_of_order(explore):
    nodes = [constant("k", [3], np.int64), node("TopK", "x k", "values y", "top")]
    ex = explore(nodes, {"x": f32([[1, 1.001, 5, 0], [4, 3, 2, 1]])}, outputs="values y")
    result = run(ex, "bfloat16")
    assert [each.kind for each in result.findings] == ["order"]
    assert result.measured["agreement"] == "y"


# Choosing outputs


@pytest.fixture
def two_heads(tmp_path, rng, device):
    nodes = [node("MatMul", "x w", "main", "head"), node("MatMul", "x v", "aux", "side")]
    inputs, path = {"x": normal(rng, 16, 32)}, tmp_path / "heads.onnx"
    weights = {"w": normal(rng, 32, 4), "v": normal(rng, 32, 4)}
    onnx.save(onnx_model(nodes, inputs, weights, "aux main"), path)
    return lambda outputs: explorer.load(path, inputs=inputs, outputs=outputs, device=device)


@pytest.mark.parametrize("names", ["main", ["main"]])
def test_only_the_chosen_outputs_are_judged(two_heads, names):
    ex = two_heads(names)
    assert run(ex, pattern="side").drift == 0
    result = run(ex, "int8", "head")
    assert result.drift == pytest.approx(score_drift_of(*pair(result, "main")), rel=1e-4)
    assert set(result.measured.values()) == set(result.output_drifts) == {"main"}
    assert ex.sensitivity("int4")["side", "int4"] == 0
    assert ex.changes()[0].output == "main"


@pytest.mark.parametrize(
    ("names", "cause"),
    [("mian", "Did you mean 'main'"), ([], "at least one"), ([0], "outputs are aux, main")],
)
def test_unknown_outputs_are_refused(two_heads, names, cause):
    with pytest.raises(ExplorerError, match=cause):
        two_heads(names)


def test_sentence_embedding_is_judged_alone_and_has_no_agreement(explore, rng):
    nodes = [
        node("MatMul", "x w", "sentence_embedding", "encoder"),
        node("MatMul", "x v", "pooler_output", "pooler"),
    ]
    weights = {"w": normal(rng, 8, 8), "v": normal(rng, 8, 8)}
    ex = explore(nodes, {"x": normal(rng, 4, 8)}, weights, "pooler_output sentence_embedding")
    result = run(ex)
    assert result.drift == pytest.approx(drift_of(*pair(result, "sentence_embedding")), rel=1e-4)
    assert (result.measured, result.agreement) == ({"cosine": "sentence_embedding"}, None)
