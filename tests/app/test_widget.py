"""The widget follows the plan, and clicks change it."""

import gc
import json
import threading
import weakref

import onnx
import pytest

import explorer
from explorer import Precision
from explorer.analysis.evaluator import Evaluator
from explorer.errors import DeviceError
from explorer.formats.floats import FORMATS
from explorer.formats.presets import PRESETS
from explorer.ui.appearance import look_of
from explorer.ui.wording import reworded
from tests.app.support import card, click, exported, shown
from tests.support import f32, node, onnx_model


def test_demo_is_small_trained_and_exact_as_loaded(device):
    result = explorer.demo(device=device).run()
    assert result.memory.parameters < 1e6
    assert result.accuracy > 0.97
    assert (result.drift, result.agreement, result.notes) == (0, 1, ())


def test_display_has_the_widget_a_picture_and_stable_text(ex):
    bundle = ex._repr_mimebundle_()
    assert set(bundle) == {"application/vnd.jupyter.widget-view+json", "image/png", "text/plain"}
    assert bundle["text/plain"] == "<Explorer of digits: 30 float32>"
    assert card(shown(ex), "time")["detail"] == "CPU (NumPy)"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("models--org--all-MiniLM/blobs/model.onnx", "all-MiniLM"),
        ("bert/onnx/model_fp16.onnx", "bert_fp16"),
        ("bert/model.onnx", "bert"),
        ("bert/modelled.onnx", "modelled"),
        ("downloads/model.onnx", "model"),
    ],
)
def test_model_with_a_file_of_no_name_is_called_after_its_repository(tmp_path, path, name):
    for folder in (tmp_path / "bert", (tmp_path / path).parent):
        folder.mkdir(parents=True, exist_ok=True)
    (tmp_path / "bert" / "config.json").write_text("{}")
    onnx.save(onnx_model([node("Exp", "x", "y")], {"x": f32([1])}), tmp_path / path)
    ex = explorer.load(tmp_path / path, device="cpu")
    assert shown(ex).structure["name"] == name
    assert repr(ex).startswith(f"<Explorer of {name}:")
    ex.close()


def test_click_changes_the_plan_and_a_call_changes_the_widget(ex):
    view = shown(ex)
    click(view, "set", layers=[0, 1], field="dtype", value="bfloat16")
    assert [str(each) for each in ex.plan.values()][:3] == ["bfloat16", "bfloat16", "float32"]
    ex.set("*", "float16")
    ex.wait()
    assert set(view.plan["dtype"]) == {"float16"}
    assert card(view, "parameters")["value"] == "160 kB"
    assert card(view, "parameters")["detail"] == "49% below 314 kB"
    click(view, "undo")
    assert str(ex.plan["stem.conv"].dtype) == "bfloat16"
    click(view, "reset")
    ex.wait()
    assert (view.plan["can_reset"], view.figures["drift"][-1]) == (False, 0)


def test_each_control_changes_its_own_field_and_the_figures_are_the_runs(ex):
    view = shown(ex)
    for field, value in [("weights", "int4_g8"), ("inputs", "int8"), ("dtype", "float_e5m6")]:
        click(view, "set", layers=[0, 1], field=field, value=value)
    assert ex.plan["stem.conv"] == Precision("float_e5m6", "int4_g8", "int8")
    click(view, "set", layers=[0], field="inputs", value=None)
    assert ex.plan["stem.conv"] == Precision("float_e5m6", "int4_g8")
    ex.wait()

    layers = ex.run().layers.values()
    for name in ("bytes", "drift", "inherited", "headroom", "clipped"):
        assert view.figures[name] == [getattr(layer, name) for layer in layers]
    assert view.own["own"] == [layer.own for layer in layers]
    # A BatchNorm has no use for narrow formats.
    assert [each["weights"] for each in view.structure["layers"][:2]] == [True, False]
    assert view.figures["format"][:3] == ["int4_g8", "float_e5m6", "float32"]


def test_every_element_has_its_own_colour_and_marker():
    custom = explorer.FloatFormat(exponent_bits=4, mantissa_bits=3)
    rescaled = [name for name in PRESETS if name.endswith(("_absmax", "_dynamic", "_ceil"))]
    for name in rescaled:
        assert look_of(PRESETS[name]) == look_of(PRESETS[name.rpartition("_")[0]])
    presets = [fmt for name, fmt in PRESETS.items() if name not in rescaled]
    looks = [look_of(fmt) for fmt in (*FORMATS, *presets, custom)]
    assert len({each.colour for each in looks}) == len(looks)
    assert len({frozenset(each.marker) for each in looks}) == len(looks)


def test_refused_click_says_why_and_changes_nothing(ex):
    view, before = shown(ex), ex.plan
    answer = click(view, "set", layers=[0], field="dtype", value="float_e1m3")
    assert "xponent bits must be" in answer["refusal"]
    assert (ex.plan, view.rerun) == (before, {})


def test_loop_of_calls_is_sent_as_a_few_plans(ex):
    view, plans = shown(ex), []
    view.observe(plans.append, "plan")
    with ex._display.open()._writing:  # As if the browser's messages were slow to go out.
        for path in ex.layers:
            ex.set(path, "float16")
    ex.wait()
    assert (len(plans), set(view.plan["dtype"])) == (1, {"float16"})


def test_reruns_leave_the_main_thread_and_the_newest_wins(ex, monkeypatch):
    started, release, finished, run = threading.Event(), threading.Event(), [], Evaluator.run

    def slow(evaluator, plan, *cancelled):
        started.set()
        release.wait()
        result = run(evaluator, plan, *cancelled)
        finished.append(plan)
        return result

    view = shown(ex)
    monkeypatch.setattr(Evaluator, "run", slow)
    ex.set("*", "bfloat16")
    assert started.wait(60)
    for place in range(20):
        click(view, "set", layers=[place], field="dtype", value="float16")
    assert view.rerun
    release.set()
    ex.wait()
    assert finished == [ex.plan]
    assert (view.figures["drift"][-1], view.rerun) == (ex.run().layers["head"].drift, {})


def test_failed_run_shows_in_the_widget_and_clears(ex, monkeypatch):
    view = shown(ex)

    def fail(*_, **_options):
        raise DeviceError("It ran out of memory.")

    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "_measure", fail)
        ex.set("*", "float16")
        with pytest.raises(DeviceError):
            ex.wait()
    assert "ran out of memory" in view.rerun["error"]
    ex.undo()
    ex.wait()
    assert view.rerun == {}


def test_state_of_a_broken_run_is_strict_json(explore):
    nodes = [node("Exp", "x", "a", "exp"), node("Sub", "a a", "y", "sub")]
    ex = explore(nodes, {"x": f32([20, 1])})
    view = shown(ex)
    ex.set("*", "float16")
    ex.sensitivity()
    ex.wait()
    assert json.loads(json.dumps(view.get_state(), allow_nan=False))["figures"]["drift"] == [
        "Infinity",
        "Infinity",
    ]
    ex.close()


def test_run_with_nothing_to_compare_reads_as_unmeasured_and_is_never_good(explore, tmp_path):
    ex = explore([node("Relu", "x", "y", "relu")], {"x": f32([-1, -2])})
    view = shown(ex)
    ex.set("*", "float16")
    ex.sensitivity()
    outcome = exported(ex, tmp_path / "m.safetensors")
    drift = card(view, "drift")
    assert (drift["value"], drift["bad"], view.verdict["can_fix"]) == ("unmeasured", True, False)
    assert (outcome["tone"], "zero or NaN" in view.verdict["unmeasured"]) == ("bad", True)
    json.dumps(view.get_state(), allow_nan=False)
    ex.close()


def test_formats_are_counted_where_they_have_an_effect(ex):
    ex.set("stage3", "float16", weights="int4")
    ex.keep("small")
    # Its three convolutions have weights to narrow, and its other six layers have none.
    assert shown(ex).kept["small"]["plan"] == "21 float32, 6 float16, 3 float16 + int4 weights"


@pytest.mark.parametrize(
    ("python", "widget"),
    [
        ("No plan meets the max_bytes of 1 kB.", "No plan meets the size budget of 1 kB."),
        ("max_drift must be a number.", "Drift budget must be a number."),
        ('For that, set ex.target = "onnxruntime".', "For that, choose the target ONNX Runtime."),
        ('Choose a target first, as in ex.target = "onnxruntime".', "Choose a target first."),
        ('For speed, search with minimize="time".', "For speed, search for the least time."),
        (
            "minimize='time' needs the target 'onnxruntime'.",
            "A search for the least time needs the target ONNX Runtime.",
        ),
        ("It lacks an axis: pass x[None].", "It lacks an axis: add a first axis of length 1."),
        ("Give 32 inputs or more, or validate=.", "Give 32 inputs or more."),
        ("Use fewer, or pass device='cpu'. It is full.", "Use fewer. It is full."),
        ("None is held out. To tell, give validate=. Sorry.", "None is held out. Sorry."),
        ("No layer 'a.b'. See .layers for the paths.", "No layer 'a.b'."),
        ("There is no file runs/lr=0.1/m.onnx.", "There is no file runs/lr=0.1/m.onnx."),
    ],
)
def test_messages_lose_pythons_words_and_keep_the_users(python, widget):
    assert reworded(python) == widget


def test_two_explorers_do_not_interfere(ex):
    other = explorer.demo(device="cpu")
    ours, theirs = shown(ex), shown(other)
    click(ours, "set", layers=[0], field="dtype", value="float16")
    other.close()
    ex.wait()
    assert (ours.figures["dtype"][0], theirs.plan["dtype"][0]) == ("float16", "float32")
    assert str(other.plan["stem.conv"]) == "float32"


def test_closed_explorer_frees_its_memory_and_its_threads():
    before = set(threading.enumerate())
    ex = explorer.demo(device="cpu")
    view = shown(ex)
    ex.set("*", "float16")
    click(view, "sensitivity")
    graph = weakref.ref(ex._model.graph)
    ex.close()
    for thread in set(threading.enumerate()) - before:
        if thread.name == "explorer":
            thread.join(60)
            assert not thread.is_alive()
    del ex
    gc.collect()
    assert graph() is None


def test_closed_explorer_that_is_still_held_frees_its_caches_and_can_run_again(ex):
    shown(ex)
    ex.set("*", "float16")
    ex.wait()
    drift, cache = ex.run().drift, ex._evaluator.engine.worker.cache
    before = cache.bytes
    ex.close()
    assert cache.bytes < before / 100
    assert ex.run().drift == drift


def test_model_without_layers_is_shown(explore):
    ex = explore([node("Identity", "x", "y")], {"x": f32([1])})
    assert "image/png" in ex._repr_mimebundle_()
    click(shown(ex), "watch", panel="Plans", layer=None)
    ex.wait()
    assert (shown(ex).structure["rows"], shown(ex).code["text"]) == ([], "ex.reset()")
    ex.close()
