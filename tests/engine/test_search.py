"""Searches, against trying every plan."""

import itertools

import numpy as np
import pytest

from explorer import ExplorerError, Precision
from tests.engine.test_sensitivity import chain
from tests.support import constant, drift_of, f32, node, only, score_drift_of

FORMATS = ["float16", "int8", "int4"]


@pytest.fixture
def x(rng):
    return f32(rng.normal(size=(64, 32)))


@pytest.fixture
def model(explore, rng, x):
    nodes, weights = chain(rng, [32, 96, 64, 32, 8])
    return lambda inputs=x, **options: explore(nodes, {"h0": inputs}, weights, **options)


def test_it_is_near_the_best_of_all_plans_at_any_budget(model, device):
    ex, every = model(), []
    # Under emulation, a run is slow and the choice of plans no different.
    for formats in (
        itertools.product([None, "int8", "int4"], repeat=4) if device == "cpu" else [[None] * 4]
    ):
        ex.plan = {"*": "float16"} | {
            f"fc{i}": Precision("float16", w) for i, w in enumerate(formats)
        }
        every.append((ex.run().memory.parameters, ex.run().drift))
    before = ex.plan
    for budget in (0.005, 0.012, 0.06, 0.12)[: 4 if device == "cpu" else 1]:
        found = ex.search(FORMATS, max_drift=budget)
        assert found.met
        assert found.runs <= 12
        # The bound takes about a fifth of the budget.
        assert found.result.memory.parameters <= 1.03 * min(
            size for size, drift in every if drift <= 0.75 * budget
        )
        assert found.estimates["drift"] < found.bounds["drift"] <= budget
        assert ex.plan == before
        fresh = model()
        fresh.plan = found.plan
        assert fresh.run().drift == found.result.drift <= budget
        assert fresh.search(FORMATS, max_drift=budget).plan == found.plan
    for size in (9000, 14000) if device == "cpu" else ():
        found = ex.search(FORMATS, max_bytes=size)
        assert found.result.memory.parameters <= size
        assert found.result.drift <= 1.1 * min(drift for each, drift in every if each <= size)


def test_the_frontier_and_the_parts_are_measured(model):
    ex = model()
    found = ex.search(FORMATS, max_drift=0.012)
    assert [point.label for point in found.uniform] == FORMATS
    for point in (*found.frontier, *found.uniform):
        ex.plan = point.plan
        assert (ex.run().memory.parameters, ex.run().drift) == (point.bytes, point.drift)
    assert all(
        a.bytes < b.bytes and a.drift > b.drift for a, b in itertools.pairwise(found.frontier)
    )
    y, reference = only(found.result.outputs), only(found.result.reference)
    held = np.arange(64) % 4 > 0
    assert found.held_out == 48
    assert found.drifts["held out"] == pytest.approx(score_drift_of(y[held], reference[held]))
    assert f"at most {found.bounds['drift']:.2g} with 95% confidence" in repr(found)


def test_the_budget_holds_on_validation_data(model, x):
    ex = model()
    first = ex.search(FORMATS, max_drift=0.014)
    y, reference = only(first.result.outputs), only(first.result.reference)
    harder = x[np.argsort(list(map(drift_of, y, reference)))[-3:]]
    other = model(harder)
    other.plan = first.plan
    assert other.run().drift > 0.014
    found = ex.search(FORMATS, max_drift=0.014, validate=harder)
    other.plan = found.plan
    assert other.run().drift == found.drifts["validation"] <= 0.014


@pytest.mark.filterwarnings("ignore:With 64 samples|The metric is no mean")
def test_accuracy_and_a_metric_can_be_the_budget(model):
    labels = only(model().run().outputs).argmax(1)
    ex = model(labels=labels, metric=lambda y, reference, _: -abs(only(y) - only(reference)).max())
    assert ex.search(FORMATS, max_accuracy_drop=1 / 64).result.accuracy >= 63 / 64
    found = ex.search(FORMATS, max_metric_drop=0.05)
    assert found.result.metric >= -0.05
    assert found.result.memory.parameters < found.uniform[0].bytes


def test_ranges_pins_and_ties_are_respected(explore, rng):
    nodes = [
        node("Gather", "table ids", "e", "embed"),
        node("MatMul", "e big", "h", "loud"),
        node("Tanh", "h", "t", "act"),
        node("Relu", "t", "r", "between"),
        node("MatMul", "r w", "u", "kept"),
        node("Gemm", "u table", "y", "head", transB=1),
    ]
    table, big, w = f32(rng.normal(size=(3, 64, 64)))
    big *= 4e4 / abs(table @ big).max()
    ex = explore(nodes, {"ids": np.arange(64)}, {"table": table, "big": big, "w": w})
    plan = ex.search(["float16", "int8"], max_drift=1, pinned="kept").plan
    assert plan["embed"] == plan["head"]
    assert plan["head"].weights == Precision("int8").weights
    assert plan["loud"] == Precision("float32", weights="int8")
    # It has no parameters, and float32 on both sides.
    assert plan["act"] == plan["between"] == plan["kept"] == Precision("float32")


def test_a_target_limits_the_formats(model):
    plan = model().search(["int8", "mxfp4"], max_drift=1, target="onnxruntime").plan
    assert {plan[f"fc{i}"] for i in range(4)} == {Precision("float32", weights="int8")}


def test_a_budget_that_cannot_be_met_gives_the_nearest(model, x):
    ex = model()
    with pytest.warns(UserWarning, match="No plan of these formats meets the max_bytes of 10 B"):
        found = ex.search(FORMATS, max_bytes=10)
    assert not found.met
    assert found.result.memory.parameters == found.uniform[-1].bytes
    ex.set("fc0", "int4")
    with pytest.warns(UserWarning, match="meets the max_drift"):
        found = ex.search(FORMATS, max_drift=1e-3, pinned=["fc0"])
    assert found.plan["fc0"] == ex.plan["fc0"]
    assert found.result.drift <= ex.run().drift
    with pytest.warns(UserWarning, match="With 3 samples, there are too few for a bound"):
        assert model(x[:3]).search(FORMATS, max_drift=0.02).met


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give either max_bytes"),
        ({"max_drift": 0.1, "max_bytes": 5}, "Give either max_bytes"),
        ({"max_drift": "1%"}, "max_drift must be a number"),
        ({"max_accuracy_drop": 0.01}, "needs labels"),
        ({"max_metric_drop": 0.01}, "needs a metric"),
        ({"max_drift": 0.1, "pinned": ["fc00"]}, "Did you mean 'fc0'"),
        ({"max_drift": 0.1, "target": "onxx"}, "Did you mean 'onnx'"),
        ({"max_drift": 0.1, "target": "mxnet"}, "Choose another target"),
        ({"max_drift": 0.1, "validate": np.ones(3)}, "validation data: .*has shape"),
        ({"max_drift": 0.1, "formats": ["int9"]}, "Unknown dtype"),
        ({"max_drift": 0.1, "refine": "yes"}, "True or False"),
        ({"max_kl": 0.1, "max_bytes": 5}, "Give either max_bytes"),
    ],
)
def test_bad_requests_are_named(model, options, message):
    with pytest.raises(ExplorerError, match=message):
        model().search(**options)


def test_ranges_on_the_validation_data_are_limits_too(explore, rng, x):
    nodes = [node("MatMul", "x a", "h", "loud"), node("Tanh", "h", "t", "act")]
    nodes += [node("MatMul", "t b", "y", "quiet")]
    a, b = f32(rng.normal(size=(2, 32, 32)))
    ex = explore(nodes, {"x": x}, {"a": a, "b": b})
    other = f32(x * 4e4 / abs(x @ a).max())  # It fits, but without headroom.
    plan = ex.search(["float16"], max_drift=0.1, validate=other).plan
    assert [str(plan[path]) for path in ("loud", "quiet")] == ["float32", "float16"]


@pytest.mark.parametrize("budget", [{"max_drift": 0.002}, {"max_bytes": 4224}])
def test_a_nan_that_no_range_foretells_costs_only_its_layers(explore, rng, x, budget):
    nodes = [
        constant("mask", [-65504] * 32),
        node("MatMul", "x a", "s", "scores"),
        node("Add", "s mask", "m", "masking"),
        node("Softmax", "m", "p", "softmax"),
        node("MatMul", "x b", "v", "values"),
        node("Add", "p v", "y", "sum"),
    ]
    a, b = f32(rng.normal(size=(2, 32, 32)))
    found = explore(nodes, {"x": x / 10 - 1}, {"a": abs(a), "b": b}).search(["float16"], **budget)
    assert (found.met, found.result.memory.parameters) == (True, 2 * 2048 + 128)
    assert found.plan["masking"] == found.plan["softmax"] == Precision("float32")


@pytest.mark.parametrize("name", ["float16", "int4"])
def test_a_layer_follows_the_pinned_one_whose_weight_it_shares(explore, rng, name):
    nodes = [
        node("Gather", "table ids", "e", "embed"),
        node("Gemm", "e table", "y", "head", transB=1),
    ]
    ex = explore(nodes, {"ids": np.arange(64)}, {"table": f32(rng.normal(size=(64, 64)))})
    ex.set("head", name)
    plan = ex.search(["bfloat16", "int8"], max_drift=1, pinned=np.array(["head"])).plan
    assert plan["embed"] == plan["head"] == ex.plan["head"]


def test_with_all_layers_pinned_there_is_one_plan(model):
    ex = model()
    with pytest.warns(UserWarning, match="No plan"):
        assert ex.search(max_bytes=10, pinned="*").plan == ex.plan


def test_spare_budget_goes_to_fewer_conversions(model):
    ex = model()
    ex.set("*", "float16")
    assert ex.search(FORMATS, max_drift=2 * ex.run().drift).plan == ex.plan


def test_it_is_no_larger_than_a_dtype_with_a_narrow_format_throughout(model):
    ex = model()
    ex.set("*", "float16", weights="int8")
    found = ex.search(FORMATS, max_drift=1.4 * ex.run().drift)
    assert found.result.memory.parameters <= ex.run().memory.parameters


def test_a_float64_reference_does_not_force_float64(model):
    plan = model(reference="float64").search(["float16"], max_drift=1e-5).plan
    assert set(plan.values()) == {Precision("float32")}


def test_float64_layers_that_the_target_lacks_become_float32(explore, rng):
    x, w = rng.normal(size=(32, 2, 4, 4)), rng.normal(size=(2, 2, 3, 3))
    ex = explore([node("Conv", "x w", "y", "conv")], {"x": x}, {"w": w})
    plan = ex.search(["float16"], max_drift=1e-5, target="onnxruntime").plan
    assert plan["conv"] == Precision("float32")


def test_it_says_when_the_loaded_model_is_smaller(explore, rng, x):
    w = rng.normal(size=(32, 32)).astype(np.float16)
    ex = explore([node("MatMul", "x w", "y")], {"x": x.astype(np.float16)}, {"w": w})
    with pytest.warns(UserWarning, match="as loaded is smaller, at 2.05 kB"):
        ex.search(["int4"], max_drift=0.01)


def test_outputs_without_an_axis_of_samples_claim_no_held_out_drift(explore, rng, x):
    nodes = [node("MatMul", "x w", "h"), node("ReduceMax", "h", "y", axes=[0])]
    ex = explore(nodes, {"x": x}, {"w": f32(rng.normal(size=(32, 32)))}, opset=17)
    with pytest.warns(UserWarning, match="a batch counts as one"):
        assert not ex.search(max_drift=0.01).drifts
