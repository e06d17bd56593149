"""transformers loads a compressed-tensors export, and gives the logits that were shown."""

import json
import os
import shutil

import pytest

import explorer
from explorer import ExplorerError
from explorer.app.cli import main
from tests.app.support import run_job
from tests.llama_cpp import models
from tests.support import drift_of

TARGET = "compressed-tensors"


def loaded_logits(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.chat_template, model.generation_config.eos_token_id) == (
        models.TEMPLATE,
        [2, 4],
    )
    with torch.no_grad():
        return model(tokenizer(models.TEXT, return_tensors="pt").input_ids).logits.float().numpy()


@pytest.fixture
def ex(ex):
    ex.target = TARGET
    return ex


@pytest.mark.parametrize("refined", [False, True])
def test_mixed_weights_load_exactly(refined, ex, tmp_path):
    ex.set("*0.self_attn.*_proj", "int4")
    ex.set("*0.mlp.*_proj", "float8_e4m3fn")
    ex.set("*1.self_attn.?_proj", "int8")
    ex.set("*1.self_attn.o_proj", "int4_channel")
    ex.set("*1.mlp.down_proj", "int8", group_size=128)
    result = ex.refine() if refined else ex.run()
    assert any(layer.refined for layer in result.layers.values()) == refined
    summary = ex.export(tmp_path / "m-0.5B")
    assert drift_of(loaded_logits(os.fspath(summary)), result.outputs["logits"]) < 1e-5
    assert summary.bytes == pytest.approx(result.memory.parameters, abs=256)
    assert summary.dtypes["int4"] == 4
    assert "vLLM itself was not run" in str(summary)


@pytest.mark.parametrize("name", ["int8_dynamic", "float8_e4m3fn_dynamic"])
def test_narrow_inputs_give_the_error_that_was_shown(name, ex, tmp_path):
    ex.set("*_proj", name)
    result = ex.refine()
    wide = result.reference["logits"]
    error = drift_of(loaded_logits(ex.export(tmp_path / "m").paths[0].parent), wide)
    assert error == pytest.approx(drift_of(result.outputs["logits"], wide), rel=0.1)


def test_a_search_keeps_the_dtype_and_the_fused_layers_together(torch, tmp_path, capsys):
    model = models.random_model("qwen2", tie_word_embeddings=True).to(torch.bfloat16)
    source, folder = models.saved(tmp_path / "source", model, "qwen"), tmp_path / "small"
    (texts := tmp_path / "texts.txt").write_text(models.TEXT.replace("\n", " "))
    given = f"search {source} --inputs {texts} --target {TARGET} --max-bytes 8e5 -o {folder} --json"
    assert main(given.split()) == 0
    assert json.loads(capsys.readouterr().out)["memory"]["parameters"] <= 8e5
    config = json.loads((folder / "config.json").read_text())
    groups = [each["targets"] for each in config["quantization_config"]["config_groups"].values()]
    assert (len(groups) > 1, config["dtype"]) == (True, "bfloat16")
    assert "lm_head" in config["quantization_config"]["ignore"]
    assert sum(map(len, groups)) == 7
    for targets in groups:
        names = {path.rpartition(".")[2] for path in targets}
        assert len(names & {"q_proj", "k_proj", "v_proj"}) in (0, 3)
        assert len(names & {"gate_proj", "up_proj"}) in (0, 2)
    ex = models.load(source, target=TARGET)
    ex.set("*", "int4")
    assert ex.search(max_bytes=8e5).met
    ex.plan = {"*_proj": "int4"}
    result = ex.run()
    assert (
        main(
            f"export {source} --inputs {texts} --target {TARGET} --weights int4 -o {folder}".split()
        )
        == 0
    )
    assert drift_of(loaded_logits(folder), result.outputs["logits"]) < result.drift / 5


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"*": "int4"}, "outside a model's inner Linear layers .*embed_tokens"),
        ({"*0.self_attn.q_proj": "int4"}, "layers that vLLM fuses .*q_proj"),
        ({"*_proj": "uint4"}, "uint4"),
        ({"*_proj": "int4_g16"}, "groups of 16"),
        ({"*_proj": {"weights": "int4", "inputs": "int8_dynamic"}}, "inputs with int4 weights"),
        ({"*_proj": "float16"}, "other dtypes beside float32"),
    ],
)
def test_what_it_cannot_hold_is_noted_and_refused(layers, message, ex, tmp_path):
    ex.plan = layers
    assert any("cannot run" in note for note in ex.run().notes)
    with pytest.raises(ExplorerError, match=message):
        ex.export(tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced(ex, llama_folder, tmp_path):
    def contents(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    ex.set("*_proj", "int4")
    ex.export(folder := tmp_path / "m")
    (folder / "README.md").write_text("Mine")
    ex.set("*_proj", "int8")
    ex.export(folder)
    (folder / "config.json").write_text("{}")
    copy = shutil.copytree(llama_folder, tmp_path / "copy")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/model-1.safetensors").write_text("Theirs")
    (tmp_path / "file").write_text("Theirs")
    for place, message in [
        (folder, "config.json exists"),
        (copy, "exists"),
        (llama_folder, "loaded from"),
        (tmp_path / "shards", "other weights"),
    ]:
        before = contents(place)
        with pytest.raises(ExplorerError, match=message):
            ex.export(place)
        assert contents(place) == before
    with pytest.raises(ExplorerError, match="it is a file"):
        ex.export(tmp_path / "file", overwrite=True)
    (folder / "special_tokens_map.json").write_text("{}")
    ex.export(folder, overwrite=True)
    assert contents(folder)["README.md"] == b"Mine"
    assert "special_tokens_map.json" not in contents(folder)
    assert drift_of(loaded_logits(folder), ex.run().outputs["logits"]) < 1e-5


def test_weights_that_were_edited_are_not_replaced(ex, tmp_path):
    ex.target = "compressed-tensors"
    ex.export(tmp_path / "folder")
    edited = bytearray((weights := tmp_path / "folder/model.safetensors").read_bytes())
    edited[-2] ^= 1
    weights.write_bytes(edited)
    with pytest.raises(explorer.ExplorerError, match="overwrite"):
        ex.export(tmp_path / "folder")
    assert weights.read_bytes() == edited


def test_a_class_that_cannot_load_packed_weights_is_refused_them(torch, tmp_path):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = transformers.FalconForCausalLM(transformers.FalconConfig(**sizes)), [[3, 9, 4, 7]]
    ex = explorer.load(model, inputs=torch.tensor(ids), device="cpu", target=TARGET)
    ex.set("*dense*", "int8")
    with pytest.raises(ExplorerError, match="cannot load a FalconForCausalLM"):
        ex.export(tmp_path / "folder")
    ex.set("*dense*", weights="int8", inputs="int8_dynamic")
    ex.export(tmp_path / "folder")
    loaded = transformers.FalconForCausalLM.from_pretrained(tmp_path / "folder")
    assert drift_of(loaded(torch.tensor(ids)).logits.detach(), ex.run().outputs["logits"]) < 0.01


def test_the_widget_writes_a_folder(ex, tmp_path):
    ex.set("*_proj", "int8")
    (outcome,) = run_job(ex, "export", path=str(tmp_path / "m")).values()
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= set(outcome["files"])
    ex.close()


def test_a_folder_is_not_taken_for_the_original(ex, tmp_path):
    ex.set("*_proj", "int4")
    with pytest.raises(ExplorerError, match="quantised"):
        models.load(ex.export(tmp_path / "m").paths[0].parent)


def test_other_models_are_refused_at_once():
    with pytest.raises(ExplorerError, match="language model of transformers"):
        explorer.demo(device="cpu").target = TARGET
