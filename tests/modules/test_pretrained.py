"""Hugging Face models, against transformers itself."""

import re

import numpy as np
import pytest
from PIL import Image

import explorer
from explorer.storage import mapping
from tests.support import ROOT, error_of

TEXTS = [
    "translate English to German: The house is wonderful.",
    "translate English to German: Thank you.",
]


@pytest.fixture(scope="session")
def transformers(torch):
    import transformers

    return transformers


def pretrained(transformers, name):
    kind = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return getattr(transformers, kind).from_pretrained(name, dtype="float32")


def tokenized(transformers, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)


def check(ex, model, expected, real=...):
    """The names are the model's, float32 matches it, and both 16-bit plans run."""
    modules = dict(model.named_modules())
    assert all(path in modules or path.rpartition(".")[0] in modules for path in ex.layers)
    ex.set("*", "float32")
    assert error_of(ex.run().outputs["logits"][real], expected.detach().numpy()[real]) < 1e-4
    drifts = {}
    for dtype in ("float16", "bfloat16"):
        ex.set("*", dtype)
        drifts[dtype] = ex.run().drift
    assert 0 < drifts["bfloat16"] < 0.1
    return drifts["float16"]


@pytest.mark.usefixtures("notebooks_cache")
def test_t5_is_fed_its_own_answer_breaks_in_float16_and_is_fixed(transformers):
    name = "google/flan-t5-small"
    ex, model = explorer.load(name, inputs=TEXTS, device="cpu"), pretrained(transformers, name)
    assert "'Das Haus ist schön.'" in ex.run().notes[0]
    inputs = tokenized(transformers, name)
    answer = model.generate(**inputs, do_sample=False, max_new_tokens=32)
    logits = model(**inputs, decoder_input_ids=answer[:, :-1]).logits
    assert check(ex, model, logits, answer[:, 1:].numpy() != 0) >= 1
    ex.set("*", "float16")
    first = ex.run().findings[0]
    assert (first.kind, first.layer) == ("overflow", "encoder.block.1.layer.0.layer_norm")
    assert first.message.startswith("The Pow in ")
    assert "eager PyTorch may upcast" in first.message

    fixed = ex.fix()
    wide = sum(layer.bytes for layer in fixed.layers.values() if str(layer.dtype) == "float32")
    assert (fixed.drift < 0.003, "After 1 run," in fixed.notes[0]) == (True, True)
    assert wide < 0.03 * fixed.reference_memory.parameters
    assert all(finding.harmless for finding in fixed.findings)
    # The lone space before "a" is a token that makes the residual stream fifty times larger.
    unseen = explorer.load(
        name, inputs=["translate English to German: I have a dog."], device="cpu"
    )
    unseen.plan = ex.plan
    assert unseen.run().drift < 0.003


@pytest.mark.parametrize(
    "name",
    ["microsoft/resnet-50", pytest.param("google/vit-base-patch16-224", marks=pytest.mark.slow)],
)
def test_image_model_takes_a_folder_of_classes(transformers, name, tmp_path, rng):
    model = pretrained(transformers, name)
    image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="u1")).resize((300, 260))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    logits = model(**processor(images=[image], return_tensors="pt")).logits
    folder = tmp_path / model.config.id2label[int(logits.argmax())]
    folder.mkdir()
    image.save(folder / "photo.PNG")
    ex = explorer.load(name, inputs=tmp_path, device="cpu")
    assert ex.run().accuracy == 1
    assert 0 < check(ex, model, logits) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "survives_float16"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", True),
        ("distilbert/distilgpt2", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", False),
    ],
)
def test_text_model_takes_texts(transformers, name, survives_float16):
    model, inputs = pretrained(transformers, name), tokenized(transformers, name)
    logits = model(**inputs).logits
    real = inputs["attention_mask"].numpy() == 1 if logits.ndim > 2 else ...
    drift = check(explorer.load(name, inputs=TEXTS, device="cpu"), model, logits, real)
    assert (drift < 0.02) == survives_float16


@pytest.mark.slow
def test_speech_model_takes_features(transformers, torch):
    name = "openai/whisper-tiny"
    tone = np.sin(np.arange(16000) / 8) * np.hanning(16000)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(tone, sampling_rate=16000, return_tensors="pt")["input_features"]
    ex, model = explorer.load(name, inputs=features, device="cpu"), pretrained(transformers, name)
    chosen = torch.tensor(ex.run().outputs["logits"].argmax(-1))
    fed = torch.cat([torch.tensor([[model.config.decoder_start_token_id]]), chosen[:, :-1]], 1)
    assert 0 < check(ex, model, model(features, decoder_input_ids=fed).logits) < 0.02


def test_local_folder_loads_in_its_saved_dtype_and_must_be_whole(transformers, torch, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.bfloat16().save_pretrained(tmp_path)
    ids = np.array([[1, 5, 7, 3]])
    ex = explorer.load(tmp_path, inputs=ids, device="cpu")
    assert str(ex.plan["model.layers.0.mlp.up_proj"].dtype) == "bfloat16"
    expected = pretrained(transformers, tmp_path)(torch.tensor(ids)).logits.detach()
    assert error_of(ex.run().reference["logits"], expected) < 1e-5
    with pytest.raises(explorer.ExplorerError, match="overwrite=True"):
        ex.export(tmp_path / "model.safetensors")
    with pytest.raises(explorer.ExplorerError, match="has no usable tokenizer"):
        explorer.load(tmp_path, inputs=TEXTS)

    model.config.num_hidden_layers = 2
    model.config.save_pretrained(tmp_path)
    with pytest.raises(explorer.ExplorerError, match=r"lacks model\.layers\.1"):
        explorer.load(tmp_path, inputs=ids)


TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY_PAIR = {"d_model": 8} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
}
TOKENS = {"input_ids": np.array([[0, 5, 7, 2]]), "attention_mask": np.ones((1, 4), int)}


def check_folder(torch, model, folder, inputs):
    model.eval().save_pretrained(folder)
    ex = explorer.load(folder, inputs=inputs, device="cpu")
    expected = model(**{name: torch.tensor(x) for name, x in inputs.items()}).logits
    assert error_of(ex.run().outputs["logits"], expected.detach()) < 1e-4


def test_tokenizer_that_is_saved_again_is_read_again(transformers, tmp_path):
    from explorer.importers.huggingface.modules.source import source_of

    transformers.BertModel(transformers.BertConfig(vocab_size=8, **TINY)).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    for words in ("a b", "b a"):
        tokens = f"[PAD] [UNK] [CLS] [SEP] [MASK] {words}".split()
        vocabulary = {token: number for number, token in enumerate(tokens)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
        assert source_of(model).preprocessing().texts(["a"])["input_ids"].tolist() == [
            [2, vocabulary["a"], 3]
        ]


@pytest.mark.slow
def test_encoder_decoders_export_takes_the_original_inputs(transformers, tmp_path):
    config = transformers.BartConfig(vocab_size=9, **TINY_PAIR)
    ex = explorer.load(transformers.BartForConditionalGeneration(config), inputs=TOKENS)
    for name, inputs in (("m.onnx", TOKENS), ("m.safetensors", tuple(TOKENS.values()))):
        path = ex.export(tmp_path / name)
        np.testing.assert_equal(explorer.load(path, inputs=inputs).run().outputs, ex.run().outputs)
    fed = explorer.load(path, inputs=TOKENS | {"decoder_input_ids": np.array([[2, 4]])})
    assert fed.run().outputs["logits"].shape == (1, 2, 9)


@pytest.mark.slow
def test_classifier_and_detector_with_decoders_get_no_answer(transformers, torch, tmp_path, rng):
    config = transformers.BartConfig(vocab_size=9, **TINY_PAIR)
    check_folder(torch, transformers.BartForSequenceClassification(config), tmp_path, TOKENS)
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=3, **TINY_PAIR)
    images = {"pixel_values": rng.normal(size=(2, 3, 16, 16)).astype("f4")}
    check_folder(torch, transformers.DetrForObjectDetection(config), tmp_path / "detr", images)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Eager PyTorch cannot follow")
def test_t5s_repaired_plan_goes_back_to_transformers(transformers, tmp_path):
    name = "google/flan-t5-small"
    ex, model = explorer.load(name, inputs=TEXTS, device="cpu"), pretrained(transformers, name)
    inputs = tokenized(transformers, name)
    answer = model.generate(**inputs, max_new_tokens=32)
    ex.set("*", "float16")
    ex.fix()
    ex.set("*.wi_0", "int8")
    report = explorer.apply(ex.plan, model, ex.export(tmp_path / "m.safetensors"), inputs=TEXTS)
    assert report.drift == pytest.approx(ex.run().drift, rel=0.2)
    assert model.generate(**inputs, max_new_tokens=32).tolist() == answer.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_folders_weights_stay_in_its_checkpoint(
    transformers, torch, tmp_path, monkeypatch, dtype
):
    from explorer.importers.huggingface.modules.loader import load_pretrained
    from explorer.importers.huggingface.modules.mapped_weights import take_weights
    from explorer.importers.torch import widening

    monkeypatch.setattr(mapping, "SMALLEST_FILE", 1)
    monkeypatch.setattr(mapping, "SMALLEST_ARRAY", 256)
    monkeypatch.setattr(widening, "SMALLEST_DEFERRED", 256)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    saved = transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))
    attention = saved.model.layers[0].self_attn
    attention.k_proj.weight.data[:8] = attention.q_proj.weight.data[:8]  # Alike at first sight.
    saved.save_pretrained(tmp_path, max_shard_size=4000)

    loaded = load_pretrained(tmp_path, "m")
    module, weights = loaded.module, take_weights(loaded.module, loaded.saved)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    for name, tensor in saved.named_parameters():
        with widening.widening(module):
            assert torch.equal(module.get_parameter(name), tensor.float())
        array = weights.get(name, weights.get("lm_head.weight"))
        assert (array.dtype.name, mapping.file_of(array) is not None) == (dtype, array.ndim == 2)
        np.testing.assert_array_equal(array.astype(np.float32), tensor.detach().float())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With 0 samples held out")
def test_the_readmes_example_runs(transformers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, variables := {})
    assert "The Pow in" in capsys.readouterr().out
    assert variables["ex"].run().drift <= 0.02
    assert (tmp_path / "t5.onnx").exists()
