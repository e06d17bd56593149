import importlib
import sys
import time

import numpy as np
import onnx
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import explorer
from explorer import progress
from explorer.app import magic
from explorer.app.demo import DATA
from explorer.app.picking import PickedExplorer
from tests.app.support import run_job, shown
from tests.support import f32, node, onnx_model


def test_magic_takes_quoted_paths_and_variables(ex, tmp_path):
    shell, path = InteractiveShell.instance(), tmp_path / "my model.safetensors"
    ex.export(path)
    shell.run_line_magic("load_ext", "explorer")
    shell.user_ns["batch"] = f32([[[[0] * 8] * 8]] * 3)
    loaded = shell.run_line_magic("explore", f'"{path}" --inputs batch --device cpu')
    assert loaded.run().outputs["output"].shape == (3, 10)
    with pytest.raises(explorer.ExplorerError, match=r"no file absent\.onnx"):
        shell.run_line_magic("explore", "absent.onnx")
    with pytest.raises(UsageError):
        shell.run_line_magic("explore", "m.onnx --imputs x")


def test_magic_takes_outputs_and_a_revision_as_names(monkeypatch, tmp_path):
    shell, path = InteractiveShell.instance(), tmp_path / "m.onnx"
    nodes = [node("Exp", "x", "a"), node("Abs", "x", "b"), node("Neg", "x", "c")]
    onnx.save(onnx_model(nodes, {"x": f32([1])}, outputs="a b c"), path)
    shell.run_line_magic("load_ext", "explorer")
    shell.user_ns.update(a=1, main=print)
    loaded = shell.run_line_magic("explore", f'{path} --outputs a "c" --device cpu')
    assert list(loaded.run().output_drifts) == ["a", "c"]
    monkeypatch.setattr(magic, "load", lambda **arguments: arguments)
    assert shell.run_line_magic("explore", "org/name --revision main")["revision"] == "main"


@pytest.fixture
def picked(ex, tmp_path, monkeypatch):
    """A bare magic's Explorer, beside a model file and a variable with inputs."""
    monkeypatch.chdir(tmp_path)
    ex.set("*", "float16")
    ex.export("half.safetensors")
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "explorer")
    shell.user_ns["batch"] = f32(np.random.default_rng(0).random((3, 1, 8, 8)))
    picked = shell.run_line_magic("explore", "--device cpu")
    picked._live()
    yield picked
    picked.close()


def test_bare_magic_shows_the_demo_and_becomes_what_is_picked(ex, picked):
    assert repr(picked) == "<Explorer of digits: 30 float32>"
    offers = shown(picked).picker["offers"]
    assert (offers["model"], "batch" in offers["inputs"]) == (["half.safetensors"], True)
    failure = run_job(picked, "load", words={"model": "absent.onnx"})["load"]
    assert ("absent.onnx" in failure["message"], picked.run().accuracy > 0.9) == (True, True)
    run_job(picked, "load", words={"model": "half.safetensors", "inputs": "batch"})
    assert (picked.plan, picked.run().outputs["output"].shape) == (ex.plan, (3, 10))
    assert picked._picker._box.children[0].structure["name"] == "half"


def test_other_inputs_keep_the_work_and_measure_it_anew(picked):
    picked.set("*", "float16", weights="int8", inputs="int8")
    picked.plan = first = picked.plan  # With the ranges of the first inputs.
    picked.keep("int8")
    picked.pin("head")
    picked.set("*", "bfloat16")
    plan = picked.plan
    run_job(picked, "load", words={"inputs": "batch"})

    fresh = explorer.load(
        DATA / "digits.safetensors", inputs=picked._variables["batch"], device="cpu"
    )
    fresh.plan = dict(first)
    assert picked.kept["int8"].drift == fresh.run().drift
    assert (dict(picked.plan), picked.pinned) == (dict(plan), ["head"])
    assert shown(picked).verdict["samples"] == 3
    picked.undo()
    picked.undo()
    assert picked.plan == fresh.plan != first  # Its ranges are of the new inputs.
    assert (picked.pinned, picked.run().drift) == ([], fresh.run().drift)


def test_another_model_replaces_the_work_only_after_a_yes(picked):
    picked.set("head", "int8")
    question = run_job(picked, "load", words={"model": "half.safetensors"})["load"]
    assert ("Replace digits with half" in question["message"], shown(picked).structure["name"]) == (
        True,
        "digits",
    )
    run_job(picked, "confirm", outcome=question["id"])
    assert repr(picked) == "<Explorer of half: 30 float16>"

    picked.set("head", "int8")
    explorer.demo(device="cpu").export("half.safetensors")
    question = run_job(picked, "load", words={"model": "half.safetensors"})["load"]
    assert "other layers or dtypes" in question["message"]


def test_picker_shows_the_steps_of_a_long_load_and_ends_on_an_interrupt(monkeypatch, capfd):
    def load(words):
        if words:
            with progress.progress("Reading"), progress.progress("Converting"):
                raise KeyboardInterrupt
        return explorer.demo(device="cpu")

    monkeypatch.setattr(progress, "_DELAY", 0)
    picked, steps = PickedExplorer(load, {}), []
    picked._live()
    shown(picked).observe(lambda change: steps.append(change.new.get("step", "")), "task")
    capfd.readouterr()
    outcome = run_job(picked, "load", words={"model": "m"})["load"]
    assert any("Converting" in each for each in steps)
    assert all(map(str.isprintable, steps))
    assert (outcome["message"], shown(picked).task, capfd.readouterr().err) == (
        "Cancelled.",
        {},
        "",
    )
    picked.close()


def test_interrupt_of_a_load_lets_an_import_end_first(monkeypatch, tmp_path):
    (tmp_path / "heavy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nx = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def load(words):
        if words:
            importlib.import_module("heavy")
            for _ in range(6000):
                time.sleep(0.01)
        return explorer.demo(device="cpu")

    picked = PickedExplorer(load, {})
    picked._live()
    assert run_job(picked, "load", words={"model": "m"})["load"]["message"] == "Cancelled."
    assert sys.modules.pop("heavy").x == 1
    picked.close()


def test_loading_a_pretrained_model_leaves_no_progress_bar(torch, tmp_path, capfd):
    import transformers

    from explorer.importers.huggingface.modules.loader import load_pretrained

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 4}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    capfd.readouterr()
    load_pretrained(tmp_path, "bert")
    assert capfd.readouterr() == ("", "")
    transformers.BertModel.from_pretrained(tmp_path)
    assert "Loading weights" in capfd.readouterr().err
