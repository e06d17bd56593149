"""Texts, images and sounds are prepared as transformers prepares them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import soundfile
import tokenizers
import transformers
from PIL import Image

import explorer
from explorer import ExplorerError
from explorer.graph.graph import Port
from explorer.importers.data.binding import bind_batches
from explorer.importers.data.reader import read_data
from explorer.importers.huggingface.processors.sidecar_files import preprocessing_beside
from tests.support import f32, node, onnx_model

WORDS = ["[PAD]", "[UNK]", "[SEP]", "good", "bad"]
TEXTS = ["good", "bad good bad good bad good bad"]


def read(folder, inputs, labels=None):
    return read_data(inputs, labels, preprocessing_beside(folder / "m.onnx"))


def bound(folder, inputs, **shapes):
    ports = [Port(name, name, np.dtype("f4"), shape) for name, shape in shapes.items()]
    return bind_batches(read(folder, inputs).batches, ports)


def write_json(path, **settings):
    path.write_text(json.dumps(settings))


def noise(rng, *sizes):
    return [Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)) for size in sizes]


def tone(rate, seconds=0.25, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture
def words(tmp_path):
    """A bare tokenizer.json that cuts and pads to 4 tokens."""
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A [SEP]", special_tokens=[("[SEP]", 2)]
    )
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.fixture
def waves(tmp_path):
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    return tmp_path


def test_importing_explorer_leaves_transformers_alone():
    code = "import sys, explorer; explorer.load; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_settings_inside_tokenizer_json_neither_cut_nor_pad(words):
    assert read(words, TEXTS[:1]).batches[0]["input_ids"].tolist() == [[3, 2]]
    assert read(words, TEXTS).batches[0]["input_ids"].tolist() == [
        [3, 2, 0, 0, 0, 0, 0, 0],
        [4, 3, 4, 3, 4, 3, 4, 2],
    ]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("tokenizer_config.json", "model_max_length"),
        ("config.json", "max_position_embeddings"),
        ("sentence_bert_config.json", "max_seq_length"),
    ],
)
def test_texts_are_cut_at_the_models_limit(words, name, key):
    write_json(words / name, **{key: 5})
    assert read(words, TEXTS).batches[0]["input_ids"][1].tolist() == [4, 3, 4, 3, 2]


def test_fixed_sizes_of_a_model_are_filled(words):
    (batch,) = bound(words, TEXTS * 6, input_ids=(12, 3), attention_mask=(12, 3))
    assert batch["input_ids"].tolist() == [[3, 2, 0], [4, 3, 2]] * 6
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]] * 6
    with pytest.raises(ExplorerError, match="multiple of 12"):
        bound(words, TEXTS, input_ids=(12, 3))


def test_vocabulary_without_tokenizer_json_is_found(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nbad\n")
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    (tmp_path / "config.json").write_text("[another program's]")
    assert read(tmp_path, ["Bad, good"]).batches[0]["input_ids"].tolist() == [[2, 6, 1, 5, 3]]


def test_code_beside_a_model_is_never_run(words, rng):
    (words / "own.py").write_text(f"open({str(words / 'ran')!r}, 'w')")
    write_json(words / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", None]})
    kinds = dict.fromkeys(["AutoImageProcessor", "AutoFeatureExtractor"], "own.P")
    write_json(words / "preprocessor_config.json", auto_map=kinds)
    soundfile.write(words / "a.wav", tone(8000), 8000)
    for inputs in (TEXTS, noise(rng, (4, 4)), words / "a.wav"):
        with pytest.raises(ExplorerError, match="custom code"):
            read(words, inputs)
    assert not (words / "ran").exists()


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "CLIP", "Detr", "Levit"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_images_are_processed_as_transformers_does(tmp_path, rng, kind, is_nested):
    small = {"size": {"shortest_edge": 40, "longest_edge": 60}} if kind == "Detr" else {}
    getattr(transformers, f"{kind}ImageProcessorPil")(**small).save_pretrained(tmp_path)
    if is_nested:
        alone = tmp_path / "preprocessor_config.json"
        write_json(
            tmp_path / "processor_config.json", image_processor=json.loads(alone.read_text())
        )
        alone.unlink()
    images = noise(rng, (61, 50), (20, 73))
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(
        images, return_tensors="np"
    )
    (batch,) = read(tmp_path, images).batches
    assert batch.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(batch[name], x)


@pytest.mark.parametrize("kind", [{"feature_extractor_type": "DetrFeatureExtractor"}, {}])
def test_max_size_limits_the_longer_side_and_padding_needs_a_mask(tmp_path, rng, kind):
    write_json(tmp_path / "preprocessor_config.json", size=40, max_size=60, **kind)
    batches = bound(tmp_path, noise(rng, (10, 30), (20, 16)), x=(None, 3, None, None))
    assert [batch["x"].shape for batch in batches] == [(1, 3, 20, 60), (1, 3, 50, 40)]


def test_convnext_with_a_null_crop_pct_has_its_default(tmp_path, rng):
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224})
    settings = json.loads(processor.to_json_string()) | {"crop_pct": None, "size": 224}
    write_json(tmp_path / "preprocessor_config.json", **settings)
    images = noise(rng, (301, 250))
    expected = processor(images, return_tensors="np").pixel_values
    # torchvision, if it is installed, rounds a pixel otherwise than Pillow.
    np.testing.assert_allclose(
        read(tmp_path, images).batches[0]["pixel_values"], expected, atol=0.02
    )


def test_untyped_settings_get_just_their_own_steps(tmp_path):
    write_json(
        tmp_path / "preprocessor_config.json",
        size={"shortest_edge": 4},
        do_center_crop=True,
        crop_size=2,
        image_mean=[0.1, 0.2, 0.3],
        image_std=[0.5, 0.5, 0.5],
    )
    x = read(tmp_path, Image.new("RGB", (9, 6), (51, 102, 255))).batches[0]["pixel_values"]
    np.testing.assert_allclose(x[0].transpose(1, 2, 0), [[[0.2, 0.4, 1.4]] * 2] * 2, rtol=1e-6)
    with pytest.raises(ExplorerError, match="40,000 pixels a side"):
        read(tmp_path, Image.new("RGB", (10_000, 1)))


@pytest.mark.parametrize("top", [65535, 4095, 255])
def test_pgm_is_scaled_by_its_own_maximum(tmp_path, top):
    write_json(tmp_path / "preprocessor_config.json", do_rescale=False)
    greys = np.array([0, top // 5, top], ">u2" if top > 255 else "u1")
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 %d\n" % top + greys.tobytes())
    x = read(tmp_path, tmp_path / "a.pgm").batches[0]["pixel_values"]
    assert x[0, :, 0].tolist() == [[0, 51, 255]] * 3


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains"),
    [
        ("a.wav", 16_000, "PCM_16", [1]),
        ("a.WAV", 44_100, "PCM_24", [1.5, 0.5]),
        ("a.wav", 8000, "FLOAT", [1]),
        ("a.flac", 48_000, "PCM_16", [1, 1.8, 0.2]),
    ],
)
def test_sound_is_mixed_and_resampled(waves, name, rate, subtype, gains):
    soundfile.write(waves / name, np.outer(tone(rate), gains), rate, subtype)
    (x,) = read(waves, str(waves / name)).batches[0]["input_values"]
    assert len(x) == 4000
    np.testing.assert_allclose(x[200:-200], tone(16_000)[200:-200], atol=2e-4)


def test_tone_above_the_models_range_does_not_alias(waves):
    soundfile.write(waves / "a.wav", tone(48_000, hertz=12_000), 48_000)
    assert abs(read(waves, waves / "a.wav").batches[0]["input_values"][0, 200:-200]).max() < 1e-3


def test_class_folders_of_sounds_give_an_accuracy(waves):
    for name, level, count in [
        ("high/a.wav", 0.5, 90),
        ("low/b.flac", -0.5, 70),
        ("low/c.wav", 0.5, 70),
    ]:
        (waves / "clips" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(waves / "clips" / name, np.full(count, level), 16_000)
    Image.new("RGB", (4, 4)).save(waves / "clips/cover.jpg")
    write_json(waves / "config.json", id2label={0: "low", 1: "high"})
    nodes = [node("ReduceMean", "x one", "mean"), node("MatMul", "mean w", "logits")]
    weights = {"w": f32([[-1, 1]]), "one": [1]}
    onnx.save(onnx_model(nodes, {"x": f32([[0]])}, weights, "logits"), waves / "m.onnx")
    result = explorer.load(waves / "m.onnx", inputs=waves / "clips").run()
    assert (result.outputs["logits"].tolist(), result.accuracy) == ([[-0.5, 0.5]], 2 / 3)
    rows = [batch["x"] for batch in bound(waves, waves / "clips", x=(None, 80))]
    assert np.concatenate(rows).sum(1).tolist() == [40, -35, 35]


def test_whisper_gets_the_features_of_a_sounds_start(tmp_path):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(tmp_path)
    soundfile.write(tmp_path / "a.wav", wave := f32(tone(16_000, 3)), 16_000, "FLOAT")
    data = read(tmp_path, [tmp_path / "a.wav"])
    expected = extractor(wave, sampling_rate=16_000, return_tensors="np").input_features
    np.testing.assert_array_equal(data.batches[0]["input_features"], expected)
    assert "1 of the 1 sounds had to be cut" in data.notes[0]


def test_sounds_that_cannot_be_used_say_why(waves):
    (waves / "text.wav").write_text("not a sound")
    soundfile.write(waves / "empty.wav", np.zeros(0), 8000)
    soundfile.write(waves / "long.wav", np.zeros(601), 1)
    soundfile.write(waves / "nan.wav", np.full(9, np.nan), 8000, "FLOAT")
    causes = {"text": "not a readable", "empty": "no sound", "long": "601 sec", "nan": "not finite"}
    for name, cause in causes.items():
        with pytest.raises(ExplorerError, match=cause):
            read(waves, waves / f"{name}.wav")
