"""If, Loop and Scan under plans, in reruns, in the memory figures and through an export."""

import json
import math

import numpy as np
import onnx
import onnxruntime
import pytest

import explorer
from explorer.castable.graph_json import graph_from_json, graph_to_json
from explorer.importers.onnx.reader import graph_from_model
from explorer.runtime import regions
from tests.support import body, constant, drift_of, f32, node, only, onnx_model

YES, NO = np.array(True), np.array(False)


def branches(factor=2):
    doubled = body([node("MatMul", "x w", "r", "scale")], "", "r", {"w": factor * f32(np.eye(2))})
    shifted = body([constant("one", 1), node("Add", "x one", "r", "shift")], "", "r")
    return [node("If", "flag", "y", then_branch=doubled, else_branch=shifted)]


def recurrence(weight):
    """h = tanh(h @ w + x), where x is captured and w is the body's own."""
    step = body(
        [
            node("MatMul", "h w", "p", "mix"),
            node("Add", "p x", "s", "add"),
            node("Tanh", "s", "next", "squash"),
            node("Identity", "go", "again"),
            node("Identity", "next", "each"),
        ],
        "i:int64 go:bool h",
        "again:bool next each",
        {"w": weight},
    )
    return [node("Neg", "x", "first", "start"), node("Loop", "n _ first", "y all", body=step)]


def assert_survives_export(ex, inputs, tmp_path):
    again = explorer.load(ex.export(tmp_path / "m.safetensors"), inputs=inputs, device=ex.device)
    for name, y in ex.run().outputs.items():
        np.testing.assert_array_equal(again.run().outputs[name], y, strict=True)
    assert again.run().memory == ex.run().memory


@pytest.mark.parametrize(
    ("flag", "want", "taken", "other"),
    [(YES, [2, 4], "scale", "shift"), (NO, [2, 3], "shift", "scale")],
)
def test_branch_that_never_ran_is_unmeasured(explore, tmp_path, flag, want, taken, other):
    inputs = {"x": f32([1, 2]), "flag": flag}
    ex = explore(branches(), inputs)
    ex.set("*", "float16")
    result = ex.run()
    assert only(result.outputs).tolist() == want
    assert (result.layers[taken].measured, result.layers[taken].drift) == (True, 0)
    assert not result.layers[other].measured
    assert math.isnan(result.layers[other].drift)
    assert (result.memory.parameters, result.reference_memory.parameters) == (8, 16)
    assert_survives_export(ex, inputs, tmp_path)


def test_captured_values_and_a_branchs_weights_are_both_rounded(explore):
    x = f32([1.0001, 2049])
    ex = explore(branches(1.0001), [{"x": x, "flag": YES}, {"x": x, "flag": NO}])
    ex.set("*", "float16")
    result = ex.run()
    assert only(result.outputs).tolist() == [1, 2048]
    assert result.layers["scale"].drift == pytest.approx(drift_of([1, 2048], x * f32(1.0001)), 1e-4)
    assert result.layers["shift"].drift == pytest.approx(drift_of([2, 2048], x + 1), 1e-4)


def test_branch_that_only_the_plan_takes_is_unmeasured_but_its_overflow_is_found(explore):
    nodes = [
        constant("limit", 1),
        node("ReduceMin", "x", "least", keepdims=0),
        node("LessOrEqual", "least limit", "flag"),
        *branches(),
    ]
    ex = explore(nodes, {"x": f32([1.0001, 40000])})
    ex.set("*", "float16")
    result = ex.run()
    assert not result.layers["scale"].measured
    assert not result.layers["shift"].measured
    assert [(f.kind, f.layer) for f in result.findings] == [("overflow", "scale")]


@pytest.mark.parametrize("count", [0, 1, 5])
def test_loop_rounds_in_every_iteration(explore, rng, tmp_path, count):
    w, x = f32(rng.normal(size=(3, 3))), f32(rng.normal(size=(2, 3)))
    inputs = {"x": x, "n": np.array(count)}
    ex = explore(recurrence(w), inputs, outputs="y all")
    ex.set("*", "float16")

    def states(cast):
        found = [cast(-x)]
        for _ in range(count):
            found.append(cast(np.tanh(cast(cast(found[-1] @ cast(w)) + cast(x)))))
        return found

    half, full = states(lambda a: f32(a.astype("f2"))), states(f32)
    result = ex.run()
    np.testing.assert_allclose(result.reference["y"], full[-1], atol=1e-5)
    np.testing.assert_array_equal(result.outputs["y"], half[-1])
    assert len(result.outputs["all"]) == count
    assert result.layers["squash"].measured == bool(count)
    if count:
        np.testing.assert_array_equal(result.outputs["all"], half[1:])
        assert result.layers["squash"].drift == pytest.approx(drift_of(half[1:], full[1:]), 1e-2)
    assert_survives_export(ex, inputs, tmp_path)


def test_state_is_as_wide_as_what_the_body_feeds_back(explore, rng, tmp_path):
    inputs = {"x": f32([[0.5, 0.25]]), "n": np.array(4)}
    ex = explore(recurrence(f32(rng.normal(size=(2, 2)))), inputs, outputs="y all")
    ex.set("start", "float16")  # These inputs lose nothing in it.
    assert ex.run().drift == 0
    assert_survives_export(ex, inputs, tmp_path)


@pytest.mark.parametrize("cache_bytes", [0, None])
def test_rerun_gives_what_a_fresh_run_gives(explore, rng, cache_bytes):
    nodes = [*recurrence(f32(rng.normal(size=(3, 3)))), node("Exp", "y", "z", "end")]
    batches = [{"x": f32(rng.normal(size=(2, 3))), "n": np.array(n)} for n in (3, 0, 6)]
    ex = explore(nodes, batches, outputs="z", cache_bytes=cache_bytes)
    for path in ("mix", "start", "squash", "end"):
        ex.set(path, "bfloat16")
        fresh = explore(nodes, batches, outputs="z")
        fresh.plan = ex.plan
        assert dict(ex.run().layers) == dict(fresh.run().layers)
        assert ex.run().drift == fresh.run().drift > 0
    assert ex.run().recomputed == (5 if cache_bytes == 0 else 1)


def test_memory_counts_what_a_loop_holds(explore):
    def peak(count, dtype):
        inputs = {"x": np.ones((10, 100), "f4"), "n": np.array(count)}
        ex = explore(recurrence(np.eye(100, dtype="f4")), inputs, outputs="y all")
        ex.set("*", dtype)
        return ex.run().memory.activations

    assert peak(9, "float32") - peak(4, "float32") == 5 * 4000
    # The captured input, the state, the stack, and a node's input and output.
    assert peak(4, "float32") == pytest.approx((1 + 1 + 4 + 2) * 4000, abs=20)
    assert peak(4, "float16") == pytest.approx((1 + 1 + 4 + 2) * 2000, abs=20)


def counting_to(limit):
    step = body(
        [constant("one", 1), node("Add", "h one", "next"), node("Less", "next limit", "again")],
        "i:int64 go:bool h",
        "again:bool next",
    )
    return [
        constant("limit", limit),
        constant("yes", 1, bool),
        node("Loop", "_ yes x", "y", body=step),
    ]


def test_loop_that_a_plan_makes_endless_is_stopped(explore, monkeypatch):
    monkeypatch.setattr(regions, "OPEN_LOOP_LIMIT", 50)
    ex = explore(counting_to(2060), {"x": f32(2040)})
    assert only(ex.run().outputs) == 2060
    ex.set("*", "float16")  # 2048 + 1 is 2048.
    with pytest.raises(explorer.ExplorerError, match="has not ended after 50 iterations"):
        ex.run()


def test_overflow_in_a_loop_is_blamed_on_its_cause_alone(explore):
    step = body(
        [node("Sub", "h h", "zero"), node("Add", "h zero", "same"), node("Mul", "same x", "next")],
        "i:int64 go:bool h",
        "go:bool next",
    )
    ex = explore([node("Loop", "n _ x", "y", body=step)], {"x": f32([100]), "n": np.array(4)})
    ex.set("*", "float16")
    assert [(f.kind, f.layer) for f in ex.run().findings] == [("overflow", "Mul")]


def test_float_index_carried_by_a_loop_is_never_rounded(explore):
    step = body(
        [
            node("Cast", "at", "index", to=onnx.TensorProto.INT64),
            node("Gather", "x index", "picked"),
            node("Neg", "picked", "each"),
            constant("one", 1),
            node("Add", "at one", "next"),
        ],
        "i:int64 go:bool at",
        "go:bool next each",
    )
    nodes = [constant("first", 2048), node("Loop", "n _ first", "last y", body=step)]
    ex = explore(nodes, {"x": f32(np.arange(2100) % 8), "n": np.array(4)})
    ex.set("*", "float16")
    assert (ex.layers, only(ex.run().outputs).tolist()) == (["Neg"], [0, -1, -2, -3])


def nested():
    """A Scan backwards along axis 1, with states that swap, around an If around a Loop."""
    inner = body([node("Mul", "v row", "u")], "i:int64 go:bool v", "go:bool u")
    repeat = body([constant("n", 2, np.int64), node("Loop", "n _ a", "r", body=inner)], "", "r")
    keep = body([node("Identity", "row", "r")], "", "r")
    step = body(
        [
            constant("zero", 0),
            node("ReduceSum", "row", "total", keepdims=0),
            node("Greater", "total zero", "positive"),
            node("If", "positive", "chosen", then_branch=repeat, else_branch=keep),
            node("Add", "chosen b", "sum"),
            node("Identity", "a", "old"),
        ],
        "a b row",
        "sum old chosen",
    )
    for output in step.output:
        output.type.tensor_type.shape.dim.add(dim_value=3)
    options = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_input_directions": [1]}
    options |= {"scan_output_axes": [-1], "scan_output_directions": [1]}
    return [node("Scan", "h h x", "y unused all", body=step, **options)]


def test_nested_regions_match_onnx_runtime(explore, rng, tmp_path):
    inputs = {"x": f32(rng.normal(size=(3, 8))), "h": f32(rng.normal(size=3))}
    model = onnx_model(nested(), inputs, outputs="y all")
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    ex = explore(nested(), inputs, outputs="y all")
    for got, want in zip(ex.run().outputs.values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)
    ex.set("Mul", "bfloat16")
    assert 1e-4 < ex.run().layers["Mul"].drift < 3e-2
    assert all(layer.measured for layer in ex.run().layers.values())
    assert_survives_export(ex, inputs, tmp_path)


def test_loop_fills_a_sequence(explore, tmp_path):
    step = body(
        [node("Neg", "x", "item"), node("SequenceInsert", "s item", "more")],
        "i:int64 go:bool s",
        "go:bool more",
    )
    nodes = [
        node("SequenceEmpty", "", "none"),
        node("Loop", "n _ none", "items", body=step),
        node("ConcatFromSequence", "items", "y", axis=0),
    ]
    inputs = {"x": f32([2049]), "n": np.array(3)}
    ex = explore(nodes, inputs)
    ex.set("*", "float16")
    assert only(ex.run().outputs).tolist() == [-2048] * 3
    assert_survives_export(ex, inputs, tmp_path)


def test_branch_can_return_a_weight_and_loop_can_stack_one(explore):
    first, second = (body([], "", "w", {"w": f32([value] * 9)}) for value in (1, 2))
    step = body(
        [node("If", "flag", "r", then_branch=first, else_branch=second)],
        "i:int64 go:bool",
        "go:bool r x",
    )
    nodes = [node("Loop", "n _", "a b", body=step), node("Add", "a b", "y")]
    ex = explore(nodes, {"flag": NO, "n": np.array(2)}, {"x": f32([10] * 9)})
    ex.set("*", "float16")
    assert only(ex.run().outputs).tolist() == [[12] * 9] * 2


def test_saved_graph_whose_regions_are_inconsistent_is_refused(tmp_path):
    model = onnx_model(branches(), {"x": f32([1, 2]), "flag": YES})
    graph = graph_from_model(model, tmp_path / "m.onnx")
    for position in range(1, len(graph.nodes)):
        document = json.loads(json.dumps(graph_to_json(graph)))
        del document["nodes"][position]["within"]
        with pytest.raises(ValueError, match=r"out of place|no results"):
            graph_from_json(document, graph.weights, graph.plan)
