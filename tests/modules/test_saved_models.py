"""A Hugging Face folder's weights are neither rounded, dropped nor made up."""

import json

import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from tests.support import error_of

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
IDS = np.array([[1, 5, 7, 3], [2, 2, 9, 4]])


@pytest.fixture
def save(torch, tmp_path):
    """Save a tiny model of a class, and then change its config.json."""
    import transformers

    def saved(name, change=lambda model: None, layers=1, options={}, **entries):  # noqa: B006
        torch.manual_seed(0)
        kind = getattr(transformers, name)
        model = kind(kind.config_class(num_hidden_layers=layers, **TINY)).eval()
        change(model)
        model.save_pretrained(tmp_path, **options)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | entries))
        return model

    return saved


def opened(folder):
    from explorer.importers.huggingface.modules.loader import load_pretrained

    return load_pretrained(folder, "m")


def mixed(model):
    model.half()
    for part in (model.classifier, model.bert.embeddings.LayerNorm):
        part.float()
    model.classifier.weight.data += 1e-5
    model.bert.pooler.bfloat16()


@pytest.mark.parametrize("layout", ["one file", "shards", "bin"])
@pytest.mark.parametrize("change", [mixed, lambda m: m.half(), lambda m: m.double(), lambda m: m])
def test_weights_are_as_saved_whatever_the_config_says(save, torch, tmp_path, layout, change):
    from explorer.importers.huggingface.modules.mapped_weights import take_weights
    from explorer.importers.torch.tensors import to_array

    options = {"max_shard_size": 2000} if layout == "shards" else {}
    model = save("BertForSequenceClassification", change, options=options, dtype="bfloat16")
    if layout == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = opened(tmp_path)
    weights = take_weights(loaded.module, loaded.saved)
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(weights[name], to_array(tensor), name, strict=True)


def test_mixed_checkpoint_is_the_loaded_plan_and_its_files_are_kept(save, torch, tmp_path):
    model = save("BertForSequenceClassification", mixed, options={"max_shard_size": 2000})
    ex = explorer.load(tmp_path, inputs=IDS, device="cpu")
    paths = "classifier bert.embeddings.LayerNorm bert.encoder.layer.0.output.LayerNorm".split()
    dtypes = [str(ex.plan[path].dtype) for path in (*paths, "bert.pooler.dense")]
    assert dtypes == ["float32", "float32", "float16", "bfloat16"]
    expected = model.float()(torch.tensor(IDS)).logits.detach()
    assert error_of(ex.run().reference["logits"], expected) < 1e-5
    for file in tmp_path.iterdir():
        with pytest.raises(ExplorerError, match="overwrite"):
            ex.plan.save(file) if file.suffix == ".json" else ex.export(file)


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("BertForSequenceClassification", ["MyClassifier"]),
        ("BertForSequenceClassification", ["BertModel"]),
        ("BertForSequenceClassification", ["BertForMaskedLM"]),
        ("BertForTokenClassification", None),
        ("BertForMaskedLM", None),
        ("BertModel", ["MyEncoder"]),
        ("BertModel", ["BertForMaskedLM"]),
        ("GPT2LMHeadModel", ["MyLanguageModel"]),  # Its head is tied, so it is in no file.
    ],
)
def test_the_class_is_the_one_that_the_weights_fit(save, tmp_path, name, stated):
    save(name, architectures=stated)
    loaded = opened(tmp_path)
    assert type(loaded.module).__name__ == name
    assert f"loaded as {name}" in loaded.notes[0]


def test_parts_for_pretraining_are_left_out_with_a_note(save, tmp_path):
    save("BertForPreTraining", architectures=["BertForMaskedLM"])
    loaded = opened(tmp_path)
    assert type(loaded.module).__name__ == "BertForMaskedLM"
    assert "cls.seq_relationship.weight" in loaded.notes[0]


def test_pooler_that_was_not_saved_is_no_output(save, torch, tmp_path):
    save("BertModel", lambda model: setattr(model, "pooler", None))
    assert list(opened(tmp_path).module(torch.tensor(IDS))) == ["last_hidden_state"]


def second_head(model):
    model.other_head = type(model.classifier)(8, 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"change": second_head}, r"has other_head\.bias.* dropped"),
        ({"layers": 2, "num_hidden_layers": 1}, r"has bert\.encoder\.layer\.1.* dropped"),
        ({"num_hidden_layers": 2}, r"lacks bert\.encoder\.layer\.1.* random"),
        ({"id2label": dict(enumerate("abc"))}, r"classifier\.bias of shape \(3,\) \(it has \(2,"),
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "m.Mine"}}, "never run"),
    ],
)
def test_checkpoint_that_no_class_fits_is_refused(save, tmp_path, options, cause):
    save("BertForSequenceClassification", **options)
    with pytest.raises(ExplorerError, match=cause):
        explorer.load(tmp_path, inputs=IDS)


def test_narrow_matrix_with_a_wide_bias_keeps_both_dtypes(torch, tmp_path, rng):
    import safetensors.numpy

    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Conv1d(3, 2, 1))
    saved = {name: x.numpy() for name, x in module.state_dict().items()}
    saved = {name: x.astype("f2") if x.ndim > 1 else x for name, x in saved.items()}
    safetensors.numpy.save_file(saved, path := tmp_path / "w.safetensors")
    ex = explorer.load(module, path, inputs=rng.normal(size=(2, 3, 4)).astype("f4"), device="cpu")
    # A convolution adds its bias itself, so its weight must be as wide.
    assert ex.run().notes[0].endswith("a wider one: 1.weight.")
    saved["1.weight"] = saved["1.weight"].astype("f4")
    assert ex.run().memory.parameters == sum(x.nbytes for x in saved.values())
    exported = safetensors.numpy.load_file(ex.export(tmp_path / "e.safetensors"))
    for name, array in saved.items():
        np.testing.assert_array_equal(exported[name], array, strict=True)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta", "Camembert", "MPNet"])
def test_long_text_is_cut_to_the_most_tokens_that_the_model_takes(torch, tmp_path, family):
    import transformers

    from explorer.importers.huggingface.modules.source import source_of

    kind = getattr(transformers, f"{family}Model")
    config = kind.config_class(num_hidden_layers=1, max_position_embeddings=12, **TINY)
    kind(config).save_pretrained(tmp_path)
    words = "[UNK] [PAD] [CLS] [SEP] [MASK] a".split()
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(tmp_path)
    model = kind.from_pretrained(tmp_path)
    ids = torch.tensor(source_of(model).preprocessing().texts(["a " * 30])["input_ids"])
    model(ids)
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.cat([ids, ids[:, -1:]], 1))
