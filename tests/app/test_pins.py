"""Pinned layers keep their formats, and the history of plans and pins."""

import cProfile
import itertools
import pstats
import tracemalloc

import pytest

import explorer
from explorer import Plan
from explorer.plan.editor import PlanEditor
from tests.app.support import click, run_job, shown
from tests.support import f32, node


def test_pins_hold_through_every_change_of_plan(ex):
    view, head = shown(ex), ex.layers.index("head")
    ex.keep("loaded")
    ex.set("head", "bfloat16")
    click(view, "pin", layers=[head], pinned=True)
    assert (ex.pinned, view.pinned) == (["head"], [head])

    def compile():
        with pytest.warns(UserWarning, match="Pinned layers kept their formats: head"):
            ex.plan = {"*": "float64"}

    for change, others in [
        (lambda: ex.set("*", "float16"), "float16"),
        (ex.reset, "float32"),
        (lambda: click(view, "set", layers=[0, head], field="dtype", value="float16"), "float16"),
        (lambda: click(view, "reset"), "float32"),
        (compile, "float64"),
        (lambda: click(view, "restore", name="loaded"), "float32"),
    ]:
        change()
        assert (str(ex.plan["head"]), str(ex.plan["stem.conv"])) == ("bfloat16", others)
    assert not view.plan["can_reset"]
    assert "head" in click(view, "restore", name="loaded")["remark"]


def test_change_to_pinned_layers_alone_is_refused(ex):
    ex.pin("stem")
    with pytest.raises(explorer.ExplorerError, match=r"stem\.conv, stem\.norm are pinned"):
        ex.set("stem", "float16")
    answer = click(shown(ex), "set", layers=[0], field="weights", value="int8")
    assert (answer["refusal"], ex.run().drift) == ("stem.conv is pinned. Unpin it first.", 0)
    with pytest.raises(explorer.ExplorerError, match="matches none"):
        ex.pinned = ["head", "haed"]
    assert ex.pinned == ["stem.conv", "stem.norm"]


def test_pinned_layer_keeps_its_upcast():
    loaded = Plan({"a": "float16", "b": "float16"}, upcasts=["a", "b"])
    editor = PlanEditor(loaded, calibrated=lambda plan: plan, target=None)
    editor.pin(["a"], True)
    editor.change(lambda plan: plan.set("*", "float32"))
    assert editor.plan == Plan({"a": "float16", "b": "float32"}, upcasts=["a"])


def test_undo_takes_back_pins_and_plans_in_their_order(ex):
    states = []
    for step in (
        lambda: ex.pin(["stem", "head"]),
        lambda: ex.set("*", "float16"),
        lambda: ex.unpin("stem.*"),
        lambda: setattr(ex, "pinned", "stage1"),
        ex.reset,
    ):
        states.append((ex.plan, ex.pinned))
        step()
    ex.pin("stage1")  # It changes nothing, so it is no step.
    for state in reversed(states):
        ex.undo()
        assert (ex.plan, ex.pinned) == state


def test_copied_code_has_the_pins_and_runs_over_other_pins(ex):
    view = shown(ex)
    ex.set("*", "float16")
    click(view, "watch", panel="Plans", layer=None)
    ex.wait()
    ex.pin("stage*.first.conv")
    ex.wait()
    code, state = view.code["text"], (ex.plan, ex.pinned)
    assert code == ex.code()
    assert code.splitlines()[-1] == 'ex.pin("stage*.first.conv")'
    ex.pinned = "head"
    ex.set("*", "int8")
    exec(code, {"ex": ex})
    assert (ex.plan, ex.pinned) == state


def test_fix_leaves_a_pinned_layer_and_says_so(explore):
    nodes = [node("Exp", "x", "a", "first"), node("Exp", "x", "b", "second")]
    ex = explore(nodes, {"x": f32([20])}, outputs="a b")
    ex.set("*", "float16")
    ex.pin("second")
    run_job(ex, "fix")
    assert (str(ex.plan["first"]) != "float16", str(ex.plan["second"])) == (True, "float16")
    view = shown(ex)
    assert ("pinned" in view.verdict["repair"]["message"], view.changed) == (True, [0])
    click(view, "undo")
    assert view.changed == []
    ex.close()


def test_search_holds_the_pins_and_its_own_and_marks_what_it_changed(ex):
    ex.pin("head")
    ex.plan = ex.search(["float16"], max_drift=0.01, pinned="stem").plan
    changed = [path for path, each in ex.plan.items() if str(each) != "float32"]
    assert changed
    assert not {"head", "stem.conv", "stem.norm"}.intersection(changed)
    assert ([ex.layers[place] for place in shown(ex).changed], ex.pinned) == (changed, ["head"])


def test_setting_and_pinning_each_layer_costs_in_proportion_to_the_layers(explore):
    def cost(count):
        names = ["x", *map(str, range(count - 1)), "y"]
        nodes = [node("Neg", a, b, f"b{a}.n") for a, b in itertools.pairwise(names)]
        ex = explore(nodes, {"x": f32([1])})
        layers = ex.layers
        tracemalloc.start()
        with cProfile.Profile() as profile:
            for path in layers:
                ex.set(path.partition(".")[0], "float16")
                ex.pin(path)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size, pstats.Stats(profile).total_calls

    assert all(large < 12 * small for small, large in zip(cost(100), cost(800), strict=True))
