"""Each output gets the metrics that fit it, and they agree with SciPy's."""

import numpy as np
import pytest
from scipy.spatial.distance import cosine
from scipy.special import softmax
from scipy.stats import entropy

from explorer import ExplorerError
from explorer.ui.summary import cards_of
from tests.support import f32, node, only, self_attention

DENSE = [node("MatMul", "x w", "y")]


def cards(result):
    return {card.key for card in cards_of(result)} - {
        *("drift", "parameters", "activations", "time", "pool", "inference")
    }


def narrowed(ex, dtype="bfloat16"):
    ex.set("*", dtype)
    return ex.run()


def pair(result):
    return only(result.outputs).astype(float), only(result.reference).astype(float)


@pytest.fixture
def weights(rng):
    return {"w": rng.standard_normal((6, 5), np.float32)}


def test_kl_divergence_is_the_mean_over_samples_of_all_batches(explore, rng, weights):
    batches = [{"x": rng.standard_normal((size, 6), np.float32)} for size in (1, 7)]
    pairs = [pair(narrowed(explore(DENSE, batch, weights))) for batch in batches]
    want = np.concatenate([entropy(softmax(r, 1), softmax(y, 1), axis=1) for y, r in pairs])
    ex = explore(DENSE, batches, weights)
    assert ex.run().kl_divergence == 0
    assert narrowed(ex).kl_divergence == pytest.approx(want.mean(), rel=1e-6)
    assert cards(ex.run()) == {"agreement", "kl"}


def test_probabilities_are_not_taken_for_logits(explore, rng):
    x = rng.standard_normal((4, 5), np.float32)
    result = narrowed(explore([node("Softmax", "x", "y")], {"x": x}))
    y, reference = pair(result)
    assert result.kl_divergence == pytest.approx(entropy(reference, y, axis=1).mean(), rel=1e-6)


def test_only_a_real_failure_makes_the_divergence_infinite(explore):
    nodes = [node("Softmax", "x", "y")]
    unlikely = narrowed(explore(nodes, {"x": f32([[30, 0]])}), "float16")
    assert only(unlikely.outputs)[0, 1] == 0
    assert unlikely.kl_divergence < 1e-9
    assert narrowed(explore(nodes, {"x": f32([[1e5, 0]])}), "float16").kl_divergence == np.inf


def padded(rng):
    mask = np.array([[1, 1, 0], [1, 0, 0]])
    return {"x": rng.standard_normal((2, 3, 6), np.float32), "attention_mask": mask}, mask == 1


def test_language_models_logits_leave_padding_out(explore, rng, weights):
    inputs, real = padded(rng)
    nodes = [*self_attention("x", "h"), node("MatMul", "h w", "y")]
    result = narrowed(explore(nodes, inputs, weights))
    y, reference = (softmax(each[real], 1) for each in pair(result))
    assert result.kl_divergence == pytest.approx(entropy(reference, y, axis=1).mean(), rel=1e-6)
    assert cards(result) == {"agreement", "kl"}


@pytest.mark.parametrize(
    "nodes",
    [
        [*self_attention("x", "a"), node("LayerNormalization", "a gain", "y")],
        [*self_attention("x", "a"), node("MatMul", "a square", "h"), node("Add", "h a", "y")],
    ],
    ids=["normalised", "residual"],
)
def test_hidden_states_get_a_cosine_without_padding_and_no_agreement(explore, rng, nodes):
    inputs, real = padded(rng)
    stored = {"gain": np.ones(6, "f4"), "square": rng.standard_normal((6, 6), np.float32)}
    result = narrowed(explore(nodes, inputs, stored))
    distances = list(map(cosine, *(each[real] for each in pair(result))))
    assert 1 - result.cosine == pytest.approx(np.mean(distances), rel=1e-6)
    assert (result.agreement, result.kl_divergence, cards(result)) == (None, None, {"cosine"})


def test_classes_that_are_as_many_as_the_positions_are_not_padding(explore):
    inputs = {"x": f32([[[0, 1], [0, 0]]]), "attention_mask": np.array([[1, 0]])}
    nodes = [node("ReduceSum", "x one", "y", keepdims=0)]
    assert explore(nodes, inputs, {"one": [1]}, labels=[1]).run().accuracy == 1


def test_rows_that_are_as_many_as_the_positions_are_not_padding(explore):
    inputs = {"x": f32([[[1, 1e5], [1, 0]]]), "attention_mask": np.array([[1, 0]])}
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("Abs", "t", "y")]
    assert narrowed(explore(nodes, inputs), "float16").drift == np.inf


def test_scores_and_embedding_are_each_found_among_several_outputs(explore, rng, weights):
    nodes = [node("Tanh", "x", "pooled"), node("MatMul", "pooled w", "y")]
    inputs = {"x": rng.standard_normal((4, 6), np.float32)}
    result = narrowed(explore(nodes, inputs, weights, "pooled y"))
    assert result.measured == {"agreement": "y", "kl_divergence": "y", "cosine": "pooled"}
    assert cards(result) == {"agreement", "kl", "cosine"}
    alone = explore(nodes[:1], inputs, outputs="pooled").run()
    assert (alone.agreement, alone.cosine, cards(alone)) == (None, 1, {"cosine"})


def test_labels_are_scored_on_the_head_and_not_on_features_before_it(explore, rng):
    x, w = f32(rng.normal(size=(200, 16))), f32(rng.normal(size=(16, 16)))
    head = f32(1 + 0.002 * rng.normal(size=(16, 10)))
    nodes = [node("Shape", "x", "size"), node("MatMul", "x w", "a"), node("MatMul", "a head", "b")]
    labels = (x.astype(float) @ w @ head).argmax(1)
    result = narrowed(explore(nodes, {"x": x}, {"w": w, "head": head}, "size a b", labels=labels))
    assert result.reference_accuracy == 1
    assert (
        result.agreement
        == result.accuracy
        == np.mean(result.outputs["b"].argmax(1) == labels)
        < 0.9
    )


def test_classes_lie_on_the_axis_of_the_softmax(explore, rng):
    x = f32(rng.normal(size=(4, 3, 50)))
    ex = explore([node("Softmax", "x", "y", axis=1)], {"x": x}, labels=x.argmax(1))
    assert ex.run().accuracy == 1


@pytest.mark.parametrize("op", ["Sigmoid", "Tanh"])
def test_one_logit_or_probability_is_scored_as_yes_or_no(explore, op):
    ex = explore([node(op, "x", "y")], {"x": f32([[-1], [0.2], [2], [3]])}, labels=[0, 1, 1, 0])
    assert ex.run().accuracy == 0.75


def test_embedding_as_long_as_the_sequence_loses_no_features_to_padding(explore):
    inputs = {"x": f32([[1, 1e5]]), "attention_mask": np.array([[1, 0]])}
    assert narrowed(explore([node("Abs", "x", "y")], inputs), "float16").drift == np.inf


def test_mask_in_an_output_is_left_out_of_its_drift(explore):
    nodes = [node("Add", "x mask", "scores"), node("Softmax", "scores", "y")]
    ex = explore(nodes, {"x": f32([[1, 1, 1]])}, {"mask": f32([0, 0, -1e9])}, "y scores")
    assert narrowed(ex, "float16").drift == 0


def test_own_metric_is_averaged_over_samples(explore):
    def absolute_error(outputs, reference, labels):
        assert reference["y"].shape == outputs["y"].shape
        return abs(outputs["y"][:, 0] - labels).mean()

    batches = [{"x": f32([[2049]])}, {"x": f32([[1], [2], [3]])}]
    labels = [2049.5, 1, 2, 3]
    ex = explore([node("Relu", "x", "y")], batches, labels=labels, metric=absolute_error)
    result = narrowed(ex, "float16")
    assert (result.metric, result.reference_metric, result.accuracy) == (1.5 / 4, 0.5 / 4, None)
    assert cards(result) == {"metric"}


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("f1", "must be a function"),
        (lambda outputs: 0, r"metric\(outputs, reference, labels\)"),
        (lambda outputs, reference, labels: outputs["y"], "one number, not ndarray"),
        (lambda outputs, reference, labels: None, "one number, not NoneType"),
    ],
)
def test_metric_that_does_not_fit_is_explained(explore, metric, cause):
    with pytest.raises(ExplorerError, match=cause):
        explore([node("Relu", "x", "y")], {"x": f32([[1, 2]])}, metric=metric)
