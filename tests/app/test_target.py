"""The target in the widget, the report and the magic."""

import pytest
from IPython.core.interactiveshell import InteractiveShell

import explorer
from explorer.app.demo import DATA
from explorer.targets.onnx.target import Onnx
from explorer.targets.registry import TARGETS
from explorer.ui.appearance import format_drift
from explorer.ui.limits import with_field
from tests.app.encoder import INPUTS, save_encoder
from tests.app.support import click, exported, run_job, shown
from tests.support import f32, node


def limits(ex, paths, field, *formats):
    layers = [ex.layers.index(path) for path in paths]
    return click(shown(ex), "limits", layers=layers, field=field, formats=formats)["limits"]


def figures(outcome):
    return {card["key"]: card for card in outcome["runtime"]["cards"]}


def test_menu_sets_the_target_and_follows_cells_undo_and_restored_plans(ex):
    view = shown(ex)
    click(view, "retarget", target="onnxruntime")
    assert (ex.target, view.plan["target"]) == ("onnxruntime",) * 2
    ex.keep("quick")
    ex.target = "onnx"
    ex.wait()
    assert view.plan["target"] == "onnx"
    click(view, "retarget", target=None)
    assert (ex.target, view.kept["quick"]["target"]) == (None, "ONNX Runtime")
    click(view, "undo")
    assert view.plan["target"] == "onnx"
    click(view, "restore", name="quick")
    assert view.plan["target"] == "onnxruntime"
    assert [each["name"] for each in view.structure["targets"] if each["can_time"]] == [ex.target]


def test_sensitivities_are_shown_only_under_the_target_that_they_are_of(ex):
    view = shown(ex)
    ex.sensitivity("float16")
    ex.wait()
    plain = view.sensitivity
    click(view, "retarget", target="onnxruntime")
    assert view.sensitivity == {}
    ex.sensitivity("float16")
    ex.wait()
    assert view.sensitivity.keys() == plain.keys()
    assert view.sensitivity != plain
    click(view, "undo")
    assert view.sensitivity == plain


def test_frontier_leaves_out_the_tries_for_other_targets(ex):
    view = shown(ex)
    ex.set("*", "float16")
    ex.wait()
    click(view, "retarget", target="onnxruntime")
    ex.wait()
    assert [point["plan"] for point in view.frontier["tried"]] == ["30 float16; for ONNX Runtime"]


def test_menus_learn_what_the_target_refuses_and_what_is_slow(ex):
    assert limits(ex, ["head"], "weights", "nvfp4") == [{"refused": 0, "reason": None, "slow": 0}]
    ex.target = "onnxruntime"
    both = ["stem.conv", "head"]
    none, nvfp4, int8 = limits(ex, both, "weights", None, "nvfp4", "int8")
    assert nvfp4 == {"refused": 2, "reason": "ONNX Runtime cannot hold nvfp4.", "slow": 0}
    assert (none["refused"], int8["refused"], int8["slow"]) == (0, 0, 1)  # The convolution.
    ex.set("*", weights="int8")
    assert [each["slow"] for each in limits(ex, both, "inputs", None, "uint8")] == [1, 0]


def test_a_refused_format_in_one_field_does_not_block_the_others(ex):
    ex.set("stem.conv", "bfloat16", weights="nvfp4")
    ex.target = "onnxruntime"
    for field, fmt in (("dtype", "float32"), ("weights", "int8")):
        assert limits(ex, ["stem.conv"], field, fmt)[0]["refused"] == 0


def test_a_click_changes_only_the_layers_that_the_target_can_hold(ex):
    ex.target = "onnxruntime"
    view, everything, before = shown(ex), list(range(len(ex.layers))), ex.plan
    answer = click(view, "set", layers=everything, field="weights", value="nvfp4")
    assert (answer["refusal"], ex.plan) == ("ONNX Runtime cannot hold nvfp4.", before)
    answer = click(view, "set", layers=everything, field="dtype", value="float64")
    assert answer["remark"].startswith("Left out stem.conv")
    assert (str(ex.plan["stem.conv"]), str(ex.plan["head"])) == ("float32", "float64")


def test_layers_of_one_kind_are_judged_once_and_as_each_would_be(tmp_path, monkeypatch):
    path, target = save_encoder(tmp_path / "m.onnx"), TARGETS["onnxruntime"]
    ex = explorer.load(path, inputs=INPUTS, target=target.name, device="cpu")
    shown(ex)
    asked, objection = [], Onnx.objection
    monkeypatch.setattr(Onnx, "objection", lambda *given: asked.append(given) or objection(*given))
    (found,) = limits(ex, ex.layers, "weights", "int4_g4")
    assert len(asked) == 3  # The embedding, 36 products, and the one in a branch.
    quick = [
        target.is_quick(ex._model.graph, path, with_field(each, "weights", "int4_g4"))
        for path, each in ex.plan.items()
    ]
    assert found["slow"] == quick.count(False) > 0
    ex.close()


def test_measure_and_export_show_the_runtimes_figures_until_the_plan_changes(ex, tmp_path):
    ex.target = "onnxruntime"
    ex.set("stage3", weights="int8", inputs="uint8")
    measured = run_job(ex, "measure")["measure"]
    for outcome in (measured, exported(ex, tmp_path / "m.onnx")):
        cards, drift = figures(outcome), ex.run().drift
        assert float(cards["drift"]["value"]) == pytest.approx(drift, rel=0.2)
        assert cards["drift"]["detail"] == f"{format_drift(drift)} in the run"
        assert all("float32" in cards[key]["detail"] for key in ("time", "memory"))
        assert "3 QLinearConv" in cards["kernels"]["detail"]
        assert cards["float"]["detail"].startswith("stem.conv")
        assert outcome["runtime"]["machine"].startswith("ONNX Runtime")
        assert ("QLinearConv" in outcome["message"], outcome["earlier"]) == (False, False)
    click(shown(ex), "retarget", target="onnx")
    assert shown(ex).outcomes["measure"]["earlier"]


def test_measure_says_why_the_runtime_does_not_load_a_plan(ex):
    ex.set("*", "float64")
    ex.target = "onnxruntime"
    outcome = run_job(ex, "measure")["measure"]
    assert (outcome["tone"], outcome["runtime"]) == ("bad", None)
    assert "does not load" in outcome["message"]


def test_search_for_the_least_time_follows_the_target_and_shows_the_time(explore, rng):
    x, w = f32(rng.normal(size=(2, 64, 64)))
    ex = explore([node("MatMul", "x w", "y", "product")], {"x": x}, {"w": w})
    request = {"formats": ["int8+uint8"], "budget": {"max_drift": 0.1}, "minimize": "time"}
    refusal = run_job(ex, "search", **request)["search"]["message"]
    assert "needs the target ONNX Runtime" in refusal
    ex.target = "onnxruntime"
    outcome = run_job(ex, "search", **request)["search"]
    assert (outcome["applied"], ex.target) == (True, "onnxruntime")
    assert figures(outcome)["time"]["value"].endswith(" ms")
    ex.close()


def test_report_names_the_target(ex, tmp_path):
    ex.target = "onnxruntime"
    ex.report(tmp_path / "r.html")
    assert "30 float32; for ONNX Runtime." in (tmp_path / "r.html").read_text()


def test_magic_gives_its_target_to_a_model_and_to_what_the_picker_loads(rng):
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "explorer")
    shell.user_ns.update(onnx=pytest, batch=f32(rng.random((3, 1, 8, 8))))
    line = f'"{DATA / "digits.safetensors"}" --inputs batch --target onnx --device cpu'
    assert shell.run_line_magic("explore", line).target == "onnx"

    picked = shell.run_line_magic("explore", "--target onnxruntime --device cpu")
    picked._live()
    picked.set("head", "int8")
    run_job(picked, "load", words={"inputs": "batch"})
    assert (picked.target, picked.run().samples) == ("onnxruntime", 3)
    picked.target = "onnx"
    run_job(picked, "load", words={})
    assert (picked.target, picked.run().samples) == ("onnx", 360)
    picked.close()


def test_a_resumed_session_keeps_the_target_that_it_was_loaded_with(ex, rng):
    ex.set("head", "int8")
    inputs = f32(rng.random((3, 1, 8, 8)))
    again = explorer.load(DATA / "digits.safetensors", inputs=inputs, target="onnx", device="cpu")
    again._session.resume(ex._session)
    assert (again.target, again.plan["head"]) == ("onnx", ex.plan["head"])
