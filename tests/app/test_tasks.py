"""The widget's Fix, sensitivities, Search and Export."""

import math
import os
import threading

import pytest

from explorer.analysis.evaluator import Evaluator
from explorer.ui import downloads
from tests.app.support import card, click, exported, run_job, shown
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
    ex.wait()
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
    ex.pin("head")
    click(view, "search", formats=["float16", "int8"], budget={"max_drift": 0.008})
    ex.wait()
    result = ex.run()
    assert (str(ex.plan["head"]), result.drift <= 0.008) == ("bfloat16", True)
    assert card(view, "parameters")["value"] in view.outcomes["search"]["message"]
    assert [point["label"] for point in view.frontier["uniform"]] == ["float16", "int8"]
    (current,) = (point for point in view.frontier["frontier"] if point["current"])
    assert (current["bytes"], current["error"]) == (result.memory.parameters, result.drift)

    points = [point for points in view.frontier.values() for point in points]
    click(
        view, "apply", key=next(p["key"] for p in points if p["plan"] == "29 float32, 1 bfloat16")
    )
    assert ex.plan == tried


def test_search_that_is_cancelled_or_refused_leaves_the_plan(ex, monkeypatch):
    view, before = shown(ex), ex.plan
    request = {"formats": ["int8"]}
    click(view, "search", budget={"max_drift": -1}, **request)
    ex.wait()
    assert view.outcomes["search"]["message"].startswith("Drift budget must be")
    assert view.outcomes["search"]["tone"] == "bad"

    release, run = threading.Event(), Evaluator.run
    monkeypatch.setattr(Evaluator, "run", lambda *arguments: release.wait() and run(*arguments))
    click(view, "search", budget={"max_drift": 1e-3}, **request)
    assert view.task["running"]
    click(view, "cancel")
    release.set()
    ex.wait()
    outcome = view.outcomes["search"]
    assert (outcome["message"], outcome["tone"]) == ("Cancelled.", "calm")
    assert (ex.plan, view.frontier["frontier"]) == (before, [])


@pytest.mark.parametrize("formats", [["float16"], ["int8"], ["float16", "int8", "int4"]])
def test_suggested_size_can_be_met_with_the_formats_and_pins(ex, formats):
    ex.target = "onnx"
    view, search = shown(ex), {"formats": formats}
    click(view, "suggest_size", search=search)
    for pins in ([], ["stage3"]):
        ex.pinned = pins
        ex.wait()
        size = view.size["bytes"]
        assert ex.search(max_bytes=size, **search).met
        assert size < ex.run().memory.parameters


def test_search_says_in_the_widgets_words_that_a_size_is_out_of_reach(ex):
    outcomes = run_job(ex, "search", formats=["float16"], budget={"max_bytes": 1e3})
    assert "meets the size budget of 1 kB" in outcomes["search"]["message"]
    assert (outcomes["search"]["tone"], ex.run().drift) == ("bad", 0)


def downloaded(view, outcome, file=0):
    """Return the file's bytes, or why they were refused."""
    pieces = []
    while not pieces or pieces[-1]:
        answer = click(view, "download", outcome=outcome["id"], file=file, piece=len(pieces))
        if "refusal" in answer:
            return answer["refusal"]
        pieces += answer["buffers"]
    return b"".join(pieces)


@pytest.mark.parametrize("ending", [".safetensors", ".ONNX", "-symbol.json", ".json"])
def test_export_says_what_it_wrote_and_sends_each_file(ex, tmp_path, monkeypatch, ending):
    monkeypatch.setattr(downloads, "_PIECE", 50_000)
    ex.set("stage3", "float16")
    outcome = exported(ex, tmp_path / f"m{ending}")
    assert (outcome["tone"], f"m{ending}" in outcome["message"]) == ("good", True)
    assert sorted(outcome["files"]) == sorted(file.name for file in tmp_path.iterdir())
    run_job(ex, "keep", name="another job")
    exported(ex, tmp_path / "other.safetensors")
    run_job(ex, "export", path=str(tmp_path / "absent" / "m.onnx"))
    for place, name in enumerate(outcome["files"]):
        assert downloaded(shown(ex), outcome, place) == (tmp_path / name).read_bytes()


@pytest.mark.parametrize("change", ["same size and time", "longer", "shorter", "removed"])
def test_download_refuses_a_file_that_is_not_as_it_was_exported(ex, tmp_path, change):
    path = tmp_path / "m.safetensors"
    outcome = exported(ex, path)
    content, before = path.read_bytes(), path.stat()
    contents = {"longer": content + b" ", "shorter": content[:-1]}
    path.write_bytes(contents.get(change, content[::-1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    if change == "removed":
        path.unlink()
    assert downloaded(shown(ex), outcome).endswith("Export it again.")


@pytest.mark.parametrize(
    ("name", "present"),
    [
        ("m.onnx", "m.onnx"),
        ("m.json", "m.json"),
        ("m.html", "m.html"),
        ("m-symbol.json", "m-0000.params"),
    ],
)
def test_export_replaces_a_file_only_after_a_yes(ex, tmp_path, name, present):
    (tmp_path / present).write_bytes(b"mine")
    refused = run_job(ex, "export", path=str(tmp_path / name))["export"]
    assert (refused["yes"], present in refused["message"]) == ("Replace", True)
    assert run_job(ex, "dismiss", outcome=refused["id"]) == {}
    asked = run_job(ex, "export", path=str(tmp_path / name))["export"]
    run_job(ex, "confirm", outcome=refused["id"])  # A late answer to the earlier question.
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"mine"]
    (written,) = run_job(ex, "confirm", outcome=asked["id"]).values()
    assert (present in written["files"], (tmp_path / present).stat().st_size > 100) == (True, True)


def test_export_of_a_harmed_model_is_bad_and_counts_the_findings(explore, tmp_path):
    ex = explore([node("Exp", "x", "y", "exp")], {"x": f32([20])})
    ex.set("*", "float16")
    outcome = exported(ex, tmp_path / "m.safetensors")
    assert (outcome["tone"], "1 harmful finding" in outcome["message"]) == ("bad", True)
    ex.close()


def test_export_that_onnx_runtime_will_not_load_is_bad(ex, tmp_path):
    ex.set("*", "bfloat16")  # Its CPU provider has no such convolution.
    outcome = exported(ex, tmp_path / "m.onnx")
    assert ex.export(tmp_path / "m.onnx").loads_in_onnxruntime is False
    assert (outcome["tone"], card(shown(ex), "drift")["bad"]) == ("bad", False)


def test_export_and_search_are_marked_while_another_plan_is_in_force(ex, tmp_path):
    view = shown(ex)
    search = {"formats": ["float16"], "budget": {"max_drift": 0.01}}
    export = {"path": str(tmp_path / "m.onnx")}
    for action, line, details in (("export", export["path"], export), ("search", "search", search)):
        assert not run_job(ex, action, **details)[line]["earlier"]
        ex.set("head", "int4")
        ex.wait()
        assert view.outcomes[line]["earlier"]
        click(view, "undo")
        assert not view.outcomes[line]["earlier"]


def test_failed_export_says_why_and_leaves_nothing_for_a_later_cell_to_raise(ex, tmp_path):
    outcome = run_job(ex, "export", path=str(tmp_path / "absent" / "m.safetensors"))["export"]
    assert ("no folder" in outcome["message"], outcome["tone"], shown(ex).task) == (True, "bad", {})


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
