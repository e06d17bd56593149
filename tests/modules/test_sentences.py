"""sentence-transformers models, against that library's ``encode``."""

import gc
import importlib.util
import json
import sys
import weakref

import numpy as np
import onnx
import pytest

import explorer
from tests.support import drift_of, error_of, node, onnx_model, require

TEXTS = ["a b", "c a b c c a b a b c", "b"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="module")
def library(torch):
    require(importlib.util.find_spec("sentence_transformers"), "sentence-transformers is absent")
    return importlib.import_module("sentence_transformers")


@pytest.fixture(scope="module")
def folder(library, torch, tmp_path_factory):
    """A saved model with every pooling mode and module, a prompt, and a short limit."""
    import transformers
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    base, path = tmp_path_factory.mktemp("bert"), tmp_path_factory.mktemp("sentences")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c".split()
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(base)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(base)
    parts = [
        modules.Transformer(str(base), max_seq_length=8),
        modules.Pooling(8, MODES, include_prompt=False),
        modules.Dense(48, 12),
        modules.Dropout(),
        modules.LayerNorm(12),
        modules.Dense(12, 10, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    options = {"prompts": {"ask": "c "}, "default_prompt_name": "ask", "truncate_dim": 9}
    library.SentenceTransformer(modules=parts, device="cpu", **options).save(str(path))
    return path


@pytest.fixture
def model(library, folder):
    return library.SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def ex(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "sentence_transformers", None)
        return explorer.load(folder, inputs=TEXTS, device="cpu")


def test_folder_gives_what_encode_does_without_the_library(ex, model):
    reference = ex.run().reference
    assert error_of(reference["sentence_embedding"], model.encode(TEXTS)) < 1e-5
    assert {"last_hidden_state", "pooler_output"} < reference.keys()
    assert {"encoder.layer.0.output.dense", "sentence_embedding.dense.linear"} < set(ex.layers)


def test_object_gives_the_same_layers_and_is_left_as_it_was(ex, model):
    model.max_seq_length, before = 6, repr(model)
    own = explorer.load(model, inputs=TEXTS, device="cpu")
    assert error_of(own.run().reference["sentence_embedding"], model.encode(TEXTS)) < 1e-5
    assert (own.layers, repr(model)) == (ex.layers, before)


@pytest.mark.filterwarnings("ignore:Eager PyTorch cannot follow")
def test_plan_and_export_go_back_to_the_object_or_to_its_encoder(ex, model, folder, tmp_path):
    import torch
    import transformers

    before = model.encode(TEXTS)
    ex.set("*", "bfloat16")
    ex.set("*.linear", "int8")
    saved, run = ex.export(tmp_path / "m.safetensors"), ex.run()
    for export in (saved, ex.export(tmp_path / "m.onnx")):
        tokens = {n: x for n, x in model.preprocess(TEXTS, prompt="c ").items() if "_" in n[-5:]}
        again = explorer.load(export, inputs=tokens).run().outputs["sentence_embedding"]
        np.testing.assert_array_equal(again, run.outputs["sentence_embedding"])
    report = explorer.apply(ex.plan, model, saved, inputs=TEXTS)
    assert model[2].linear.weight.dtype == torch.bfloat16
    assert report.drift == pytest.approx(drift_of(model.encode(TEXTS), before), rel=0.1)

    encoder = transformers.AutoModel.from_pretrained(folder)
    assert "only the encoder" in explorer.apply(ex.plan, encoder, saved).notes[0]
    assert encoder.pooler.dense.weight.dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["folder", "object"])
def test_validating_on_texts_neither_loads_the_model_again_nor_needs_it_kept(
    library, folder, monkeypatch, kind
):
    import transformers

    loaded, initialise = [], transformers.BertModel.__init__

    def watched(self, config, add_pooling_layer=True):
        loaded.append(weakref.ref(self))
        initialise(self, config, add_pooling_layer)

    monkeypatch.setattr(transformers.BertModel, "__init__", watched)
    given = folder if kind == "folder" else library.SentenceTransformer(str(folder), device="cpu")
    if kind == "object":
        given.max_seq_length = 6  # As in an earlier test, whose conversion is cached.
    ex = explorer.load(given, inputs=TEXTS, device="cpu")
    del given
    gc.collect()
    assert [each() for each in loaded] == [None]
    found = ex.search(["float16"], max_drift=0.5, validate=["a c", "c c b"])
    assert len(loaded) == 1
    assert len(found.drifts) > 1
    assert all(0 < drift < 0.5 for drift in found.drifts.values())


def test_export_of_the_encoder_alone_takes_the_whole_model_as_reference(folder, model, tmp_path):
    tokens = dict(model.tokenizer(TEXTS, padding=True, return_tensors="np"))
    encoder = explorer.load(model[0].auto_model, inputs=tokens, device="cpu")
    encoder.set("*", "bfloat16")
    path, drift = encoder.export(tmp_path / "m.safetensors"), encoder.run().drift
    for reference in (folder, model):
        again = explorer.load(path, inputs=tokens, reference=reference, device="cpu")
        assert again.run().drift == pytest.approx(drift, rel=1e-4)


@pytest.mark.parametrize(("name", "opset"), [("/embeddings/Gather", 11), ("lookup", 18)])
def test_onnx_file_beside_the_modules_gains_the_embedding(library, folder, tmp_path, name, opset):
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(folder), max_seq_length=8)
    table = encoder.auto_model.embeddings.word_embeddings
    parts = [modules.Pooling(8, MODES), modules.Dense(48, 12), modules.Dropout()]
    parts += [modules.LayerNorm(12), modules.Dense(12, 10, False, None), modules.Normalize()]
    options = {"prompts": {"ask": "c "}, "default_prompt_name": "ask", "truncate_dim": 9}
    model = library.SentenceTransformer(modules=[encoder, *parts], device="cpu", **options)
    model.save(str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "onnx").mkdir()
    # The file's encoder is just the table of tokens.
    features = dict(model.preprocess(TEXTS, prompt="c "))
    features["token_embeddings"] = table(features["input_ids"])
    for part in parts:
        features = part.eval()(features)
    ports = dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 1), int))
    nodes = [node("Gather", "table input_ids", "last_hidden_state", name)]
    weights = {"table": table.weight.detach().numpy()}
    file = onnx_model(nodes, ports, weights, "last_hidden_state", opset)
    onnx.save(file, tmp_path / "onnx/model.onnx")

    ex = explorer.load(tmp_path, inputs=TEXTS, device="cpu")
    expected = features["sentence_embedding"].detach()[:, :9]
    assert error_of(ex.run().outputs["sentence_embedding"], expected) < 1e-5
    assert ex.run().measured == {"cosine": "sentence_embedding"}
    ex.set("*", "float16")
    again = explorer.load(ex.export(tmp_path / "e.onnx"), inputs=TEXTS, device="cpu")
    np.testing.assert_equal(again.run().outputs, ex.run().outputs)
    with pytest.raises(explorer.ExplorerError, match="loaded from"):
        ex.export(tmp_path / "2_Dense/model.safetensors")

    config = tmp_path / "2_Dense/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_residual": True}))
    with pytest.raises(explorer.ExplorerError, match="Dense module has a residual"):
        explorer.load(tmp_path / "onnx/model.onnx", inputs=TEXTS)


@pytest.mark.parametrize("side", ["left", "right"])
def test_older_pooling_settings_mean_what_they_do_to_the_library(library, torch, tmp_path, side):
    from sentence_transformers.sentence_transformer import modules

    from explorer.importers.huggingface.modules.pooling import module_from

    switches = "lasttoken max_tokens cls_token weightedmean_tokens mean_tokens".split()
    config = {f"pooling_mode_{name}": True for name in switches} | {"word_embedding_dimension": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    mask = torch.ones(3, 3).tril().long()
    features = {"token_embeddings": torch.randn(3, 3, 4)}
    features["attention_mask"] = mask.flip(1) if side == "left" else mask
    ours, theirs = module_from("Pooling", tmp_path), modules.Pooling.load(str(tmp_path))
    assert error_of(*(each(features)["sentence_embedding"] for each in (ours, theirs))) < 1e-6


@pytest.mark.parametrize(
    ("kinds", "path", "cause"),
    [
        (["Transformer", "CNN"], "1", r"module CNN is not supported"),
        (["StaticEmbedding"], "", "first module is a StaticEmbedding"),
        (["Transformer", "Normalize"], "", "no Pooling"),
        (["Transformer", "Pooling"], "../x", "outside its folder"),
    ],
)
def test_modules_that_cannot_be_followed_are_refused(torch, tmp_path, kinds, path, cause):
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind in kinds]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(explorer.ExplorerError, match=cause):
        explorer.load(tmp_path, inputs=TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_hub_model_gives_what_encode_does(library, name):
    name, texts = f"sentence-transformers/{name}", ["A short one.", "A long one. " * 200]
    ours = explorer.load(name, inputs=texts, device="cpu").run().outputs["sentence_embedding"]
    assert error_of(ours, library.SentenceTransformer(name, device="cpu").encode(texts)) < 1e-4
