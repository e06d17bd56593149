"""A searched plan keeps its budget on inputs that the search never saw."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import explorer
from explorer import ExplorerError, Precision
from explorer.analysis.diagnostics.diagnose import Diagnostics
from explorer.analysis.search import ladder
from explorer.analysis.search.knapsack import Knapsack
from explorer.objectives.bounds import lower_bound, upper_bound
from tests.engine.test_any_format import quick
from tests.engine.test_sensitivity import chain
from tests.exports.models import residual_network
from tests.support import constant, f32, node, only, score_drift_of

FORMATS = ["float16", "int8", "int6", "int4"]


@pytest.fixture
def classifier(explore, rng):
    """Load one small model. Its samples vary in size, so that a few make most of the error."""
    nodes, weights = chain(rng, [24, 48, 48, 48, 4], as_scores=True)
    mixing = rng.normal(size=(24, 24)) * 0.8 ** np.arange(24)[:, None]

    def samples(count, seed):
        own = np.random.default_rng(seed)
        return f32(own.normal(size=(count, 24)) @ mixing * own.lognormal(0, 0.5, (count, 1)))

    def load(count, seed=0, **options):
        return explore(nodes, {"h0": samples(count, seed)}, weights, **options)

    load.samples = samples
    return load


def with_room(x):
    """The range that a search takes from some of its own samples."""
    return (pytest.approx(np.array([x.min(), x.max()]) * (1 + 1.5 / len(x) ** 0.5)),)


@pytest.mark.parametrize(("wrong", "count"), [(0, 30), (3, 100), (40, 2000)])
def test_the_bound_on_a_share_is_clopper_and_pearsons(wrong, count):
    losses = (np.arange(count) < wrong).astype(float)
    upper = upper_bound(losses, np.ones(count), 0.05, worst=1)
    assert upper == pytest.approx(stats.beta.ppf(0.95, wrong + 1, count - wrong), rel=0.05)
    lower = stats.beta.ppf(0.05, wrong, count - wrong + 1) if wrong else 0
    assert lower_bound(losses, np.ones(count), 0.05) == pytest.approx(lower, rel=0.08)


@pytest.mark.parametrize("count", [12, 24, 96])
def test_the_bound_covers_heavy_tails_where_students_does_not(rng, count):
    draws, mean = rng.lognormal(0, 1.6, (100, count)), np.exp(1.6**2 / 2)
    ours = np.array([upper_bound(each, np.ones(count), 0.05) for each in draws])
    students = draws.mean(1) + stats.t.ppf(0.95, count - 1) * stats.sem(draws, 1)
    assert (ours < mean).mean() <= 0.06 < 0.15 < (students < mean).mean()


def test_the_shares_of_risk_sum_to_one_and_a_chain_stops_at_its_first_failure():
    for chains in (ladder.AROUND_A_LIMIT, ladder.OVER_ALL_ERRORS, ladder.under_several_limits(3)):
        assert ladder.SMALLEST_SHARE + sum(each.share for each in chains) == pytest.approx(1)
    chains = ladder.Chain(0.5, (4, 5, 6)), ladder.Chain(0.25, (1, 2, 3))
    assert ladder.passing(chains, lambda error, _: error in (1, 3, 5, 6)) == [(1, 0.25)]


@pytest.mark.parametrize("budget", [{"max_drift": 0.02}, {"max_kl": 2e-4}], ids=str)
def test_the_budget_holds_on_new_inputs(classifier, budget, device):
    unseen, ((name, limit),) = classifier(3000, 99), budget.items()
    for seed in range(6 if device == "cpu" else 1):
        found = classifier(32, seed).search(FORMATS, **budget)
        unseen.plan = found.plan
        result = unseen.run()
        assert (result.drift if name == "max_drift" else result.kl_divergence) <= limit
        assert found.bounds[name.removeprefix("max_")] <= limit
        assert result.memory.parameters < 0.55 * result.reference_memory.parameters


def test_held_out_samples_have_no_part_in_the_ranking(explore, rng):
    nodes, weights = chain(rng, [24, 48, 48, 4])
    x, errors = f32(rng.normal(size=(40, 24))), []
    for _ in range(2):
        ex = explore(nodes, {"h0": x}, weights)
        with mock.patch.object(
            Knapsack, "__init__", autospec=True, side_effect=Knapsack.__init__
        ) as made:
            ex.search(FORMATS, max_drift=0.02)
        found = np.concatenate(made.call_args_list[-1].args[2])
        errors.append(found / found.sum())
        x = np.where(np.arange(40)[:, None] % 4 > 0, f32(rng.normal(size=x.shape)), x)
    np.testing.assert_allclose(*errors, rtol=1e-4)


def test_repeated_samples_do_not_count_towards_a_bound(explore, rng):
    nodes, weights = chain(rng, [24, 48, 4])
    x = np.tile(f32(rng.normal(size=(5, 24))), (20, 1))
    with pytest.warns(UserWarning, match="With 5 samples, there are too few for a bound.*From 16"):
        found = explore(nodes, {"h0": x}, weights).search(FORMATS, max_drift=0.05)
    assert (found.met, dict(found.bounds), found.held_out) == (True, {}, 0)
    assert 0 < found.result.drift < 0.05 / 4


def test_validation_data_certifies_and_all_inputs_rank(classifier):
    found = classifier(6).search(FORMATS, max_drift=0.02, validate=classifier.samples(50, 1))
    assert found.held_out == 50
    assert found.drifts["validation"] == pytest.approx(found.estimates["drift"])


def test_a_drop_in_accuracy_gets_a_bound_or_a_margin(classifier):
    unseen = classifier(4000, 99)
    truth = only(unseen.run().outputs).argmax(1)

    def searched(count):
        labels = only(classifier(count).run().outputs).argmax(1)
        found = classifier(count, labels=labels).search(FORMATS, max_accuracy_drop=0.02)
        unseen.plan = found.plan
        assert (only(unseen.run().outputs).argmax(1) != truth).mean() <= 0.02
        assert found.result.memory.parameters < 0.55 * found.result.reference_memory.parameters
        return found

    assert 0 <= searched(1500).bounds["accuracy_drop"] <= 0.02
    with pytest.warns(UserWarning, match="a bound on the drop in accuracy.*takes about 533"):
        assert not searched(40).bounds


def test_a_metric_that_is_a_mean_over_samples_gets_a_bound(classifier):
    def closeness(outputs, reference, _labels):
        return -abs(only(outputs) - only(reference)).mean()

    found = classifier(80, metric=closeness).search(FORMATS, max_metric_drop=0.02)
    unseen = classifier(3000, 99, metric=closeness)
    unseen.plan = found.plan
    assert 0.004 < -unseen.run().metric <= found.bounds["metric_drop"] <= 0.02


def test_a_metric_in_steps_is_not_certified_by_a_few_flawless_samples(classifier):
    def same_class(outputs, reference, _labels):
        return (only(outputs).argmax(1) == only(reference).argmax(1)).mean()

    with pytest.warns(UserWarning, match="a bound on the drop in the metric"):
        assert not classifier(40, metric=same_class).search(FORMATS, max_metric_drop=0.01).bounds


def test_scores_are_ranked_by_kl_unless_the_budget_is_a_drift(explore, rng):
    """One branch gives the likely classes, and the other the far larger scores of unlikely ones."""
    nodes = [
        node("MatMul", "x a", "likely", "/a/MatMul"),
        node("MatMul", "x b", "rare", "/b/MatMul"),
    ]
    nodes += [node("Add", "likely rare", "sum"), node("Add", "sum offset", "logits")]
    a, b = f32(rng.normal(size=(2, 32, 8)) / 4)
    a[:, 4:], b[:, :4] = 0, 0
    weights = {"a": a, "b": 5 * b, "offset": f32([0] * 4 + [-60] * 4)}
    ex = explore(nodes, {"x": f32(rng.normal(size=(64, 32)))}, weights, "logits")
    by_size = ex.search(["int8", "int4"], max_bytes=470).plan
    assert [str(by_size[each].weights) for each in "ab"] == ["int8", "int4"]
    ex.set("a", "int4")
    ex.set("b", "int8")
    by_drift = ex.search(["int8", "int4"], max_drift=1.6 * ex.run().drift).plan
    assert [str(by_drift[each].weights) for each in "ab"] == ["int4", "int8"]


def test_max_kl_needs_scores(explore, rng):
    ex = explore([node("Tanh", "x", "y")], {"x": f32(rng.normal(size=(20, 4)))})
    with pytest.raises(ExplorerError, match="max_kl needs"):
        ex.search(max_kl=0.1)
    with pytest.raises(ExplorerError, match="needs an output of class or token scores"):
        ex.sensitivity(objective="kl")


def test_a_size_out_of_reach_names_the_formats_that_reach_it(classifier):
    ex = classifier(20)
    with pytest.warns(UserWarning, match="could: int3, int2, int2_g128"):
        assert not ex.search(["int8"], max_bytes=3100).met
    assert ex.search(["float16", "int3"], max_bytes=3100).met
    with pytest.warns(UserWarning, match="Nor does any other: even with int2_g128"):
        ex.search(["int8"], max_bytes=100)


@pytest.mark.filterwarnings("ignore:The plan is slower")
def test_formats_default_to_the_targets(classifier):
    ex = classifier(40)
    used = {
        target: {
            str(each.weights) for each in ex.search(max_bytes=5000, target=target).plan.values()
        }
        for target in (None, "onnxruntime")
    }
    assert used[None] & {"int5_g64", "int6"}
    assert used["onnxruntime"] <= {"None", "int8", "int4", "uint4"}


@pytest.mark.parametrize("formats", [["int8+uint8"], ["int8", Precision(inputs="uint8")]], ids=str)
def test_formats_for_inputs_get_their_ranges_from_the_ranking_samples(classifier, formats):
    ex, x = classifier(64), classifier.samples(64, 0)
    found = ex.search(formats, max_drift=1)
    assert found.plan["fc0"] == Precision("float32", "int8", "uint8")
    assert found.plan.calibration.ranges["fc0"] == with_room(x[::2])
    ex.plan = found.plan
    assert ex.run() is found.result


@pytest.mark.parametrize("has_calibration", [True, False])
def test_a_refined_search_is_smaller_and_keeps_its_budget(classifier, tmp_path, has_calibration):
    options = {"calibration": classifier.samples(200, 5)} if has_calibration else {}
    ex, budget = classifier(200, **options), 0.03
    plain, found = (ex.search(FORMATS, max_drift=budget, refine=each) for each in (False, True))
    assert found.result.memory.parameters < 0.93 * plain.result.memory.parameters
    assert found.held_out == (150 if has_calibration else 75)
    ex.plan = found.plan
    assert ex.run() is found.result
    assert "gptq" in found.result.layers["fc1"].refined
    written, x = ex.export(tmp_path / "m.safetensors"), classifier.samples(3000, 99)
    unseen = explorer.load(written, inputs=x, reference=tmp_path / "model.onnx", device=ex.device)
    assert unseen.run().drift <= budget
    sized = ex.search(FORMATS, max_bytes=found.result.memory.parameters, refine=True)
    assert sized.result.memory.parameters <= found.result.memory.parameters
    assert sized.result.drift <= 1.2 * found.result.drift


def test_trials_run_no_diagnostics(classifier):
    ex = classifier(40)
    with mock.patch.object(
        Diagnostics, "diagnose", autospec=True, side_effect=Diagnostics.diagnose
    ) as run:
        found = ex.search(FORMATS, max_drift=0.02)
    assert (
        run.call_count == 2 < found.runs
    )  # Of float16 throughout, and of the plan that was found.


@quick(10)
@given(st.integers(0, 99), st.sampled_from([8, 40, 400]))
def test_a_runs_ranges_hold_its_figures_and_shrink_with_more_samples(classifier, seed, count):
    ex = classifier(count, seed, labels=np.arange(count) % 4)
    assert ex.run().drift_range is None
    ex.set("*", "int4")
    result = ex.run()
    (low, high), (least, most) = result.drift_range, result.accuracy_range
    assert low < score_drift_of(only(result.outputs), only(result.reference)) < high
    wilson = stats.binomtest(round(result.accuracy * count), count).proportion_ci(0.9, "wilson")
    assert (least, most) == pytest.approx(tuple(wilson), abs=1e-9)
    assert ("likely" in repr(result)) == (high > 1.5 * low)
    assert high < 1.5 * low if count == 400 else count == 40 or high > 1.5 * low


def test_refining_on_half_of_the_inputs_leaves_the_memory_as_it_is():
    ex = explorer.demo(device="cpu")
    ex.set("*", "int4")
    before, after = ex.run(), ex.refine()
    assert (before.samples, after.samples) == (360, 180)
    assert after.memory == before.memory
    assert after.layers["head"].shape == before.layers["head"].shape


def test_the_steps_of_a_sequence_are_not_taken_for_samples(explore, rng):
    weights = {"w": f32(rng.normal(size=(1, 8, 6))), "r": f32(rng.normal(size=(1, 8, 8)) / 3)}
    x = {"x": f32(rng.normal(size=(40, 3, 6)))}
    ex = explore([node("RNN", "x w r", "y", hidden_size=8)], x, weights)
    with pytest.warns(UserWarning, match="With 1 batch, there are too few"):
        assert not ex.search(FORMATS, max_drift=0.05).bounds


def test_a_loose_limit_does_not_hide_the_plans_within_a_strict_one(classifier):
    ex = classifier(64)
    alone, both = (ex.search(FORMATS, max_kl=2e-4, **more) for more in ({}, {"max_drift": 50}))
    assert both.bounds["kl"] <= 2e-4
    assert both.result.memory.parameters < 1.3 * alone.result.memory.parameters


@pytest.mark.parametrize("source", ["calibration", "an earlier plan", "validation"])
def test_no_range_comes_from_a_sample_that_certifies(classifier, source):
    x = classifier.samples(200, 0)
    ex = classifier(200, **({"calibration": x} if source == "calibration" else {}))
    if source == "an earlier plan":
        ex.set("*", weights="int8", inputs="uint8")
        ex.plan = ex.run().plan
    found = ex.search(["int8+uint8"], max_drift=1, validate=x if source == "validation" else None)
    assert found.held_out == 150
    assert found.plan.calibration.ranges["fc0"] == with_room(x[::4])


def test_a_few_inputs_among_the_calibration_data_do_not_certify(classifier):
    x = np.vstack([classifier.samples(64, 0)[1:4], classifier.samples(30, 1)])
    found = classifier(64, calibration=x).search(["int8+uint8"], max_drift=1)
    assert (found.held_out, found.plan.calibration.ranges["fc0"]) == (45, ((x.min(), x.max()),))


@pytest.mark.parametrize("count", [16, 20])
def test_sixteen_samples_give_a_bound_with_ranges_too(classifier, count):
    assert classifier(count).search(["int8+uint8"], max_drift=10).bounds


def test_a_batch_of_fixed_size_keeps_its_held_out_samples_apart(explore, rng):
    nodes = [constant("shape", [40, 24], np.int64), node("Reshape", "x shape", "rows")]
    nodes.append(node("MatMul", "rows w", "y", "product"))
    x = f32(rng.normal(size=(40, 24)))
    x[1, :2] = -9, 9
    ex = explore(nodes, {"x": x}, {"w": f32(rng.normal(size=(24, 24)))})
    found = ex.search(["int8+uint8"], max_drift=1)
    assert (found.held_out, found.plan.calibration.ranges["product"]) == (20, with_room(x[::2]))


@pytest.mark.filterwarnings("ignore:With 8 samples")
def test_ranges_from_a_few_samples_leave_room_for_new_ones(explore, rng):
    nodes, inputs, weights = residual_network(rng, samples=232)
    unseen = explore(nodes, {"x": inputs["x"][32:]}, weights)
    for x in inputs["x"][:32].reshape(4, 8, 3, 8, 8):
        unseen.plan = explore(nodes, {"x": x}, weights).search("int8+uint8", max_drift=0.045).plan
        assert unseen.plan["stem"].inputs
        assert unseen.run().drift <= 0.045
