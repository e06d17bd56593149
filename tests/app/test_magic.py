import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import explorer
from explorer.app import progress
from explorer.app.picking import PickedExplorer
from tests.support import f32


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


def test_bare_magic_shows_the_demo_and_becomes_what_is_picked(ex, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ex.set("*", "float16")
    ex.export("half.safetensors")
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "explorer")
    shell.user_ns["batch"] = f32([[[[0] * 8] * 8]] * 3)
    picked = shell.run_line_magic("explore", "--device cpu")
    assert picked._repr_mimebundle_()["text/plain"] == "<Explorer of digits: 30 float32>"
    picker = picked._picker
    assert picker.fields["model"].options == ("half.safetensors",)
    assert "batch" in picker.fields["inputs"].options

    picker.fields["model"].value = "<b>.onnx"
    picker.button.click()
    assert ("&lt;b&gt;.onnx" in picker.status.value, picked.run().accuracy > 0.9) == (True, True)
    picker.fields["model"].value, picker.fields["inputs"].value = "half.safetensors", "batch"
    picker.button.click()
    assert (picked.plan, picked.run().outputs["output"].shape) == (ex.plan, (3, 10))
    assert picker.root.children[-1].structure["name"] == "half"
    picked.close()


def test_picker_shows_the_steps_of_a_long_load_as_text(monkeypatch, capfd):
    def load(words):
        if words:
            with progress.progress("<b>Converting"):
                pass
        return explorer.demo(device="cpu")

    monkeypatch.setattr(progress, "_PATIENCE", 0)
    picked, said = PickedExplorer(load, {}), []
    picked._live()
    picked._picker.status.observe(lambda change: said.append(change.new), "value")
    picked._picker.fields["model"].value = "m"
    capfd.readouterr()
    picked._picker.button.click()
    assert any("&lt;b&gt;Converting" in each for each in said)
    assert (picked._picker.status.layout.display, capfd.readouterr().err) == ("none", "")
    picked.close()


def test_loading_a_pretrained_model_leaves_no_progress_bar(torch, tmp_path, capfd):
    import transformers

    from explorer.io.modules.huggingface import load_pretrained

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 4}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    capfd.readouterr()
    load_pretrained(str(tmp_path))
    assert capfd.readouterr() == ("", "")
    transformers.BertModel.from_pretrained(tmp_path)
    assert "Loading weights" in capfd.readouterr().err
