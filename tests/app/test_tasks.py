"""The widget's Fix, sensitivities, Search and Export."""

import math
import threading

import pytest

from explorer.analysis.study import Study
from tests.app.support import card, click, messages_of, shown
from tests.support import f32, node


def estimates_of(view):
    seen = []
    view.observe(lambda change: change.new and seen.append(change.new["estimate"]), "rerun")
    return seen


def test_fix_widens_the_layer_and_says_so_until_the_plan_changes(explore):
    ex = explore([node("Abs", "x", "a", "abs"), node("Exp", "a", "y", "exp")], {"x": f32([20])})
    ex.set("*", "float16")
    view = shown(ex)
    (finding,) = view.verdict["findings"]
    assert (finding["layer"], finding["harmless"], view.verdict["can_fix"]) == (1, False, True)
    click(view, "fix")
    ex.wait()
    assert ex.run().drift < 1e-2
    assert (view.verdict["can_fix"], view.verdict["repair"]["broken"]) == (False, False)
    assert "exp" in view.verdict["repair"]["message"]
    ex.undo()
    ex.wait()
    assert view.verdict["repair"] is None
    message = ex.fix().notes[0]
    ex.wait()
    assert view.verdict["repair"]["message"] == message
    ex.close()


def test_toggle_is_estimated_from_sensitivities_until_it_is_measured(ex):
    view = shown(ex)
    seen = estimates_of(view)
    drifts = ex.sensitivity(["int8", "int4"])
    assert view.sensitivity["int4"] == [drifts[path, "int4"] for path in ex.layers]
    ex.set("head", "int4")
    ex.wait()
    assert seen == [pytest.approx(drifts["head", "int4"])]
    measured = ex.run().drift
    ex.set("stem", "int8")
    ex.wait()
    assert seen[1] == pytest.approx(math.hypot(measured, drifts["stem.conv", "int8"]))
    assert seen[1] == pytest.approx(ex.run().drift, rel=0.2)
    ex.set("head", inputs="mxfp8")
    ex.wait()
    assert (seen[2], view.rerun) == (None, {})

    click(view, "sensitivity")
    ex.wait()
    assert set(view.sensitivity) == {"int8", "int4", "float16", "bfloat16", "mxfp8 inputs"}


def test_search_keeps_pins_applies_its_plan_and_a_point_restores_a_try(ex):
    view = shown(ex)
    ex.set("head", "bfloat16")
    ex.wait()
    tried = ex.plan
    view.pinned = [ex.layers.index("head")]
    click(view, "search", formats=["float16", "int8"], budget={"max_drift": 0.008}, target=None)
    ex.wait()
    result = ex.run()
    assert (str(ex.plan["head"]), result.drift <= 0.008) == ("bfloat16", True)
    assert card(view, "parameters")["value"] in view.task["message"]
    assert [point["label"] for point in view.frontier["uniform"]] == ["float16", "int8"]
    (current,) = (point for point in view.frontier["frontier"] if point["current"])
    assert (current["bytes"], current["drift"]) == (result.memory.parameters, result.drift)

    points = [point for points in view.frontier.values() for point in points]
    click(
        view, "apply", key=next(p["key"] for p in points if p["plan"] == "29 float32, 1 bfloat16")
    )
    assert ex.plan == tried


def test_search_that_is_cancelled_or_refused_leaves_the_plan(ex, monkeypatch):
    view, before = shown(ex), ex.plan
    request = {"formats": ["int8"], "target": None}
    click(view, "search", budget={"max_drift": -1}, **request)
    ex.wait()
    assert (view.task["bad"], "max_drift must be" in view.task["message"]) == (True, True)

    release, run = threading.Event(), Study.run
    monkeypatch.setattr(Study, "run", lambda *arguments: release.wait() and run(*arguments))
    click(view, "search", budget={"max_drift": 1e-3}, **request)
    assert view.task["running"]
    click(view, "cancel")
    release.set()
    ex.wait()
    assert (view.task["message"], ex.plan, view.frontier["frontier"]) == ("Cancelled.", before, [])


@pytest.mark.parametrize("ending", [".safetensors", ".onnx", "-symbol.json"])
def test_export_says_what_it_wrote_and_sends_each_file(ex, tmp_path, ending):
    view, path = shown(ex), tmp_path / f"m{ending}"
    sent = messages_of(view)
    ex.set("stage3", "float16")
    click(view, "export", path=str(path))
    ex.wait()
    assert view.task["message"].startswith(f"Wrote {path}")
    assert sorted(view.task["files"]) == sorted(file.name for file in tmp_path.iterdir())
    for place, name in enumerate(view.task["files"]):
        click(view, "download", file=place, offset=3, token="t")
        assert sent[-1] == ({"token": "t"}, [(tmp_path / name).read_bytes()[3:]])


def test_export_and_search_are_marked_while_another_plan_is_in_force(ex, tmp_path):
    view = shown(ex)
    search = {"formats": ["float16"], "budget": {"max_drift": 0.01}, "target": None}
    for action, details in (("export", {"path": str(tmp_path / "m.onnx")}), ("search", search)):
        click(view, action, **details)
        ex.wait()
        assert not view.task["earlier"]
        ex.set("head", "int4")
        assert view.task["earlier"]
        click(view, "undo")
        assert not view.task["earlier"]


def test_failed_export_says_why_and_leaves_nothing_for_a_later_cell_to_raise(ex, tmp_path):
    view = shown(ex)
    click(view, "export", path=str(tmp_path / "absent" / "m.safetensors"))
    ex.wait()
    assert ("no folder" in view.task["message"], "running" in view.task) == (True, False)


def test_fix_is_offered_where_only_rounding_keeps_a_value_in_range(explore, tmp_path):
    # 4.0009 rounds to 4 in float16, which turns a product of 65,519 into 65,504.
    ex = explore([node("Mul", "x w", "y", "mul")], {"x": f32([4.0009])}, {"w": f32([16376])})
    ex.set("*", "float16")
    view = shown(ex)
    assert (ex.run().findings, ex.run().outputs["y"].item()) == ((), 65504)
    (note,) = view.verdict["notes"]
    assert ("dtype of mul" in note, view.verdict["can_fix"]) == (True, True)
    ex.report(tmp_path / "r.html")
    assert "dtype of mul" in (tmp_path / "r.html").read_text()
    click(view, "fix")
    ex.wait()
    assert (str(ex.plan["mul"]), view.verdict["notes"]) == ("float32", [])


def test_changed_answers_are_marked_even_if_the_drift_is_small(explore):
    scores = {"x": f32([[100, 100.1, 90]] * 2)}
    ex = explore([node("Abs", "x", "logits")], scores, outputs="logits")
    ex.set("*", "bfloat16")
    drift, agreement = (card(shown(ex), key) for key in ("drift", "agreement"))
    assert (drift["bad"], agreement["value"], agreement["bad"]) == (False, "0.0%", True)
