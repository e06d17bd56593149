"""A layer's detail and the samples that changed most."""

import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import explorer
from explorer.analysis.changes import changes_of
from explorer.importers.data.preprocessing import Vocabulary
from tests.app.support import click, shown
from tests.support import body, f32, node, only, score_drift_of, self_attention


def histogram(*arrays):
    powers = [math.floor(math.log2(abs(x))) for each in arrays for x in each.ravel().tolist() if x]
    return {power: powers.count(power) for power in sorted(set(powers))}


@pytest.mark.parametrize("cache_bytes", [0, None])
def test_detail_counts_magnitudes_and_ranks_channels_over_all_batches(explore, rng, cache_bytes):
    x, w = f32(rng.integers(-9, 9, (6, 4))), f32(rng.integers(1, 2**12, (4, 7)) / 64)
    batches = [{"x": x[:3]}, {"x": x[3:]}]
    ex = explore([node("MatMul", "x w", "y", "dense")], batches, {"w": w}, cache_bytes=cache_bytes)
    assert ex.detail("dense").channels == ()
    ex.set("dense", "float16")
    detail, exact = ex.detail("dense"), x @ w
    assert (detail.weights.counts, detail.weights.largest) == (histogram(w), w.max())
    assert detail.activations.counts == histogram(x, exact)
    assert detail.activations.zeros == (x == 0).sum() + (exact == 0).sum()

    errors = np.square((x @ f32(w.astype("f2"))).astype("f2") - exact.astype(float)).sum(0)
    assert [errors[each.index] for each in detail.channels] == sorted(errors)[::-1][:5]
    worst = detail.channels[0]
    assert worst.share == pytest.approx(errors.max() / errors.sum())
    assert worst.drift == pytest.approx(errors.max() ** 0.5 / np.linalg.norm(exact[:, worst.index]))
    with pytest.raises(explorer.ExplorerError, match="Did you mean 'dense'"):
        ex.detail("dens")


def test_worst_channel_of_a_convolved_sequence_is_the_one_that_overflows(explore):
    nodes = [node("Conv", "x w", "a", "conv"), node("Exp", "a", "y", "exp")]
    ex = explore(nodes, {"x": np.ones((2, 1, 5), "f4")}, {"w": f32([1, 20, 2]).reshape(3, 1, 1)})
    ex.set("exp", "float16")
    detail = ex.detail("exp")
    assert (detail.axis, detail.channels[0].index, detail.channels[0].drift) == (1, 1, math.inf)


def test_layer_in_a_branch_has_a_detail_without_activations(explore):
    branches = {
        "then_branch": body([node("Exp", "x", "a", "exp")], "", "a"),
        "else_branch": body([node("Neg", "x", "b", "neg")], "", "b"),
    }
    ex = explore([node("If", "flag", "y", **branches)], {"x": f32([1]), "flag": np.array(True)})
    ex.set("*", "float16")
    assert all(ex.detail(path).channels == () for path in ex.layers)


def test_changes_put_other_answers_first_with_pictures_and_labels(ex):
    assert ex.changes() == []
    ex.set("*", "int4")
    result, changes = ex.run(), ex.changes(20)
    y, reference = only(result.outputs), only(result.reference)
    flipped = np.flatnonzero(y.argmax(1) != reference.argmax(1))
    assert 0 < len(flipped) < 20
    assert {each.sample for each in changes[: len(flipped)]} == set(flipped)
    assert [each.differs for each in changes] == [k < len(flipped) for k in range(20)]
    drifts = list(map(score_drift_of, y, reference))
    others = np.sort(np.delete(drifts, flipped))[::-1][: 20 - len(flipped)]
    assert [each.drift for each in changes[len(flipped) :]] == pytest.approx(others, rel=1e-4)

    first, scores = changes[0], np.exp(y[changes[0].sample])
    assert first.after == (f"class {scores.argmax()}", f"{scores.max() / scores.sum():.1%}")
    assert first.before[0] == f"class {reference[first.sample].argmax()}"
    assert (first.input.shape, first.input.dtype, first.label[:5]) == ((8, 8, 1), np.uint8, "class")
    with pytest.raises(explorer.ExplorerError, match="count must be"):
        ex.changes(0)


def test_changes_of_a_language_model_are_tokens_without_padding(explore):
    table = np.zeros((3, 2000), "f4")
    table[0, 5] = table[1, 6] = table[2, 7] = 1
    table[2, 8] = 1.001  # In bfloat16 it ties with the token before it.
    batches = [
        {"input_ids": np.array([ids]), "attention_mask": np.array([[1, 1, 0]])}
        for ids in ([0, 1, 2], [1, 2, 0])
    ]
    nodes = [node("Gather", "w input_ids", "logits", "embed"), *self_attention("logits")]
    ex = explore(nodes, batches, {"w": table}, outputs="logits y")
    ex.set("*", "bfloat16")
    words = Vocabulary(text_of=lambda ids: " ".join(f"w{each}" for each in ids))
    (change,) = changes_of(ex._evaluator, ex.plan, words, 8, lambda: False)
    assert (change.sample, change.input) == (1, "w1 w2")
    assert (change.before, change.after) == (("w6", "w8"), ("w6", "w7"))
    assert ex.changes()[0].after == ("#6", "#7")


def test_changes_of_an_embedding_are_its_nearest_sample_and_leave_out_padding(explore):
    # In bfloat16 the first moves to 1.0, which is nearer to the third than to the second.
    table = f32([[1, 1.003], [1, 1.03125], [1, 0.97265625], [-90, 3]])
    batch = {
        "input_ids": np.array([[0, 3], [1, 3], [2, 3]]),
        "attention_mask": np.array([[1, 0]] * 3),
    }
    nodes = [node("Gather", "w input_ids", "hidden", "embed"), *self_attention("hidden")]
    exact = {**batch, "input_ids": np.array([[1, 3], [2, 3], [1, 3]])}
    ex = explore(nodes, [exact, batch], {"w": table}, outputs="hidden y")
    ex.set("*", "bfloat16")

    def cosine(a, b):
        return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)

    (change,) = ex.changes()
    assert (change.sample, change.differs) == (3, True)
    assert change.before == ("nearest to “1”", f"similarity {cosine(table[0], table[1]):.3f}")
    assert change.after == ("nearest to “2”", f"similarity {cosine([1, 1], table[2]):.3f}")


def test_nearest_samples_are_numbered_through_large_batches_and_a_broken_one_has_none(explore, rng):
    x = f32(rng.normal(size=(2, 300, 6)))
    x[1, 299, 0] = 12  # Its exponential overflows.
    nodes = [node("Exp", "x", "embedding", "exp")]
    ex = explore(nodes, [{"x": each} for each in x], outputs="embedding")
    ex.set("*", "float16")
    changes = {each.sample: each for each in ex.changes(600)}
    distances = cdist(np.exp(x[1]), np.exp(x[1]), "cosine") + 9 * np.eye(300)
    assert [changes[300 + row].before for row in range(300)] == [
        (f"nearest to sample {300 + row.argmin()}", f"similarity {1 - row.min():.3f}")
        for row in distances
    ]
    assert changes[599].after == ("NaN",)


def test_values_that_moved_most_have_their_indices_in_the_padded_output(explore):
    batch = {"input_ids": np.array([[0, 1]]), "attention_mask": np.array([[0, 1]])}
    nodes = [node("Gather", "w input_ids", "hidden", "embed"), *self_attention("hidden")]
    ex = explore(nodes, batch, {"w": f32([[0.777, 1, 1], [1, 1, 1.003]])})
    ex.set("*", "bfloat16")
    (change,) = ex.changes()
    # The one real position attends to itself, which doubles it.
    assert (change.before[0], change.after[0]) == ("[1, 2] = 2.006", "[1, 2] = 2")


def test_class_names_come_from_the_config_beside_the_model(explore, tmp_path):
    (tmp_path / "config.json").write_text('{"id2label": {"0": "cat", "1": "dog"}}')
    nodes = [node("MatMul", "x w", "y", "dense")]
    ex = explore(nodes, {"x": f32([[1]])}, {"w": f32([[1, 1.001]])})
    ex.set("*", "bfloat16")
    (change,) = ex.changes()
    assert (change.before[0], change.after[0]) == ("dog", "cat")


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 5), (2, 3, 6, 6), (2, 5, 6, 6), (2, 0)])
def test_changes_and_detail_take_an_output_of_any_shape(explore, rng, shape):
    ex = explore([node("Exp", "x", "y", "exp")], {"x": np.asarray(f32(rng.normal(size=shape)))})
    ex.set("*", "bfloat16")
    drifts = [each.drift for each in ex.changes()] or [0]
    drift = ex.run().drift
    assert math.isnan(drift) if 0 in shape else min(drifts) * 0.999 <= drift <= max(drifts) * 1.001
    counts = ex.detail("exp").activations.counts
    assert sum(counts.values()) == 2 * math.prod(shape)


def test_widget_works_out_only_the_panel_in_sight_and_keeps_it_current(ex):
    view = shown(ex)
    click(view, "watch", panel="Layer", layer=0)
    ex.set("*", "float16", weights="int8")
    ex.wait()
    assert (view.detail["layer"], view.detail["run"], view.changes) == (0, view.figures["run"], {})
    weights = view.detail["histograms"][0]
    assert [span["format"] for span in weights["spans"]] == ["int8", "float16", "bfloat16"]
    assert weights["spans"][0]["smallest"] == pytest.approx(weights["largest"] / 127)
    assert (weights["spans"][1]["smallest"], weights["spans"][1]["largest"]) == (2**-24, 65504)
    click(view, "watch", panel="Outputs", layer=0)
    ex.wait()
    assert view.changes["samples"][0]["sample"] == ex.changes()[0].sample
