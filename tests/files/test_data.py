"""Texts, images, loaders and labels, in the forms in which people have them."""

import importlib.util
import json

import numpy as np
import onnx
import pytest
from PIL import Image

import explorer
from explorer import ExplorerError, nn
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.data.reader import read_data
from tests.support import f32, node, only, onnx_model, require

WORDS = ["[PAD]", "[UNK]", "good", "bad", "café"]
# A text's scores are the sums of its words' rows. Padding would add to the first class.
TABLE = f32([[50, 0], [0, 0], [0, 1], [2, 0], [0, 4]])
TEXTS, SCORES = ["good good", "bad", "bad café good"], [[0, 2], [2, 0], [2, 5]]
RED, BLUE = (255, 0, 0), (0, 0, 255)


def module(name):
    require(importlib.util.find_spec(name), f"{name} is not installed")
    return importlib.import_module(name)


def name_classes(folder, *names):
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))


@pytest.fixture
def text_model(tmp_path):
    tokenizers = module("tokenizers")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    name_classes(tmp_path, "NEGATIVE", "POSITIVE")
    nodes = [
        node("Gather", "table input_ids", "rows"),
        node("Cast", "attention_mask", "flags", to=1),
        node("Unsqueeze", "flags one", "row"),
        node("MatMul", "row rows", "sums"),
        node("Squeeze", "sums one", "y"),
    ]
    inputs = dict.fromkeys(["input_ids", "attention_mask"], np.ones((1, 1), np.int32))
    (tmp_path / "onnx").mkdir()
    onnx.save(onnx_model(nodes, inputs, {"table": TABLE, "one": [1]}), tmp_path / "onnx/m.onnx")
    return tmp_path / "onnx/m.onnx"


@pytest.fixture
def image_model(tmp_path):
    """Its classes are the colour channels."""
    nodes = [node("GlobalAveragePool", "image", "means"), node("Flatten", "means", "y")]
    onnx.save(onnx_model(nodes, {"image": np.ones((1, 3, 4, 4), "f4")}), tmp_path / "m.onnx")
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 4, "width": 4}}')
    name_classes(tmp_path, "red, scarlet", "green", "Deep blue")
    return tmp_path / "m.onnx"


def photos(root, colours):
    for name, colour in colours.items():
        (root / "my photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 5), colour).save(root / "my photos" / name)
    return root / "my photos"


def test_texts_go_through_the_tokenizer_a_folder_up(text_model):
    labels = ["positive", "negative", "negative"] * 4
    result = explorer.load(text_model, inputs=TEXTS * 4, labels=labels).run()
    assert only(result.outputs)[:3].tolist() == SCORES
    assert result.accuracy == 8 / 12


def test_table_of_texts_brings_its_labels(text_model):
    path = text_model.with_name("reviews.tsv")
    path.write_text('sentence\tlabel\n"good\t0\nbad\t0\ncafé\t0\n', encoding="utf-8")
    assert explorer.load(text_model, inputs=path).run().accuracy == 1 / 3
    for rows, cause in [("bad\tn/a", "'n/a' on line 2"), ("\t1", "Line 2 .* has no text")]:
        path.write_text(f"sentence\tlabel\n{rows}")
        with pytest.raises(ExplorerError, match=cause):
            explorer.load(text_model, inputs=path)


def test_model_without_a_mask_never_sees_padding(text_model):
    nodes = [node("Gather", "table ids", "rows"), node("ReduceSum", "rows one", "y", keepdims=0)]
    inputs = {"ids": np.ones((1, 1), np.int64)}
    onnx.save(onnx_model(nodes, inputs, {"table": TABLE, "one": [1]}), text_model)
    result = explorer.load(text_model, inputs=TEXTS, labels=[1, 0, 1]).run()
    assert (only(result.outputs).tolist(), result.accuracy) == (SCORES[:1], 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TXT", "\r\n\r\n".join(TEXTS).encode("utf-8-sig")),
        ("a.txt", "\r".join(["Text", *TEXTS, " "]).encode("utf-16")),
        ("a b", "\n".join(TEXTS).encode("utf-32")),
        ("a.CSV", 'Reviews\n\nid;Text\n1;good good\n;\n2;"bad"\n3;bad café good'.encode()),
    ],
)
def test_text_file_gives_the_same_result_however_it_was_saved(text_model, name, content):
    text_model.with_name(name).write_bytes(content)
    result = explorer.load(text_model, inputs=str(text_model.with_name(name))).run()
    assert only(result.outputs).tolist() == SCORES


@pytest.mark.parametrize(
    "content",
    [
        "1\n0\n1",
        "\ufefflabel\r\n1\r\n\r\n0\r\n1\r\n",
        "truth\n1.0\n0.0\n1.000000000000000000e+00\n",
        "1,0,1\n",
        "Label;id\nDog;7\ncat;8\ndog;9\n;\n",
        "# my labels\ndog\ncat, house cat\ndog",
        ",0\n0,1\n1,0\n2,1\n",
    ],
)
def test_label_file_gives_the_same_labels_however_it_was_saved(tmp_path, content):
    (tmp_path / "y.csv").write_bytes(content.encode())
    named = Preprocessing(classes=["cat, house cat", "dog"])
    assert read_data(np.ones((3, 2)), tmp_path / "y.csv", named).labels[0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("dog\nbird\ndog", "'bird' on line 2"),
        ("dog\ncrane\ndog", "'crane' on line 2"),
        ("5,1\n0,0\n1,1", "2 columns"),
        ("1\n0.5\n1", r"'0\.5' on line 2"),
        ("id,label\n1,0\n2,\n3,1", "'' on line 3"),
        ("id\n0\n1\n2", "last column .* is 'id'"),
        ("1\n0", "2 labels for 3 samples"),
        ("\n", "holds no labels"),
    ],
)
def test_doubtful_labels_are_not_guessed(tmp_path, content, cause):
    (tmp_path / "y.csv").write_text(content)
    named = Preprocessing(classes=["crane", "dog", "crane"])
    with pytest.raises(ExplorerError, match=cause):
        read_data([np.ones((2, 2)), np.ones((1, 2))], tmp_path / "y.csv", named)


def test_class_folders_are_matched_by_name_and_not_by_order(image_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = photos(tmp_path, {"deep_blue/a.PNG": BLUE, "Scarlet/b.JPG": RED, "green/c.bmp": RED})
    for stray in ("notes.txt", ".DS_Store", "green/._c.png"):
        (folder / stray).write_text("stray")
    (folder / "green/loop").symlink_to(folder)
    result = explorer.load(image_model, inputs="~/my photos/").run()
    assert result.accuracy == 2 / 3
    assert result.notes == ("Files that are no images were left out: 1.",)
    assert explorer.load(image_model, inputs=folder, labels=False).run().accuracy is None


def test_folders_that_are_not_the_models_classes_give_no_accuracy(image_model, tmp_path):
    folder = photos(tmp_path, {"apple/a.png": RED, "green/b.png": RED})
    result = explorer.load(image_model, inputs=folder).run()
    assert (result.accuracy, "'apple'" in result.notes[0]) == (None, True)
    # Without names, sorted order is trusted only for as many folders as there are classes.
    (tmp_path / "config.json").unlink()
    assert explorer.load(image_model, inputs=folder).run().accuracy is None
    result = explorer.load(image_model, inputs=photos(tmp_path, {"sky/c.png": BLUE})).run()
    assert (result.accuracy, "sky = 2" in result.notes[0]) == (2 / 3, True)


def test_table_is_matched_with_images_by_file_name(image_model, tmp_path):
    folder = photos(tmp_path, {"2.png": RED, "10.png": BLUE})
    (tmp_path / "y.csv").write_text("filename,label\n10.png,2\nother.png,1\n2.png,0\n")
    assert explorer.load(image_model, inputs=folder, labels=tmp_path / "y.csv").run().accuracy == 1
    result = explorer.load(image_model, inputs=folder, labels=[0, 2]).run()
    assert (result.accuracy, "2.png before 10.png" in result.notes[0]) == (1, True)
    photos(tmp_path, {"3.png": RED})
    with pytest.raises(ExplorerError, match=r"no label for .*3\.png"):
        explorer.load(image_model, inputs=folder, labels=tmp_path / "y.csv")


def test_grey_palette_and_rgba_images_give_the_same_pixels(image_model, tmp_path):
    grey = Image.new("L", (4, 4), 51)
    deep = Image.fromarray(np.full((4, 4), 51 * 257, np.uint16))
    paths = [tmp_path / f"{index}.png" for index in range(5)]
    for image, path in zip([deep, *map(grey.convert, "L P LA RGBA".split())], paths, strict=True):
        image.save(path)
    result = explorer.load(image_model, inputs=[*paths, grey]).run()
    np.testing.assert_allclose(only(result.outputs), np.full((6, 3), 0.2), rtol=1e-6)


def test_images_are_cut_to_a_fixed_batch_size(image_model, tmp_path):
    model = onnx.load(image_model)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, image_model)
    folder = photos(tmp_path, {"0/a.png": RED, "1/b.png": RED, "2/c.png": BLUE})
    assert explorer.load(image_model, inputs=folder).run().accuracy == 2 / 3


def test_texts_or_images_that_cannot_be_prepared_say_why(image_model, tmp_path):
    folder = photos(tmp_path, {"a.png": RED})
    (tmp_path / "preprocessor_config.json").write_text('{"do_flip_channel_order": true}')
    for model, inputs, cause in [
        (image_model, ["a text"], "no tokenizer"),
        (image_model, folder, "do_flip_channel_order"),
        (image_model, ["missing.npy"], "no file missing.npy"),
        (nn.Dense(2), folder, "no processor"),
    ]:
        with pytest.raises(ExplorerError, match=cause):
            explorer.load(model, inputs=inputs)


def test_shuffling_loader_keeps_each_label_with_its_sample(tmp_path):
    torch = module("torch")
    x = torch.eye(10, dtype=torch.bfloat16)
    pairs = torch.utils.data.TensorDataset(x, torch.arange(10))
    dicts = [{"data": row, "label": label} for row, label in pairs]
    for dataset in (pairs, dicts):
        loader = torch.utils.data.DataLoader(dataset, batch_size=4, shuffle=True)
        for inputs in (loader, list(loader))[: 1 + (dataset is pairs)]:
            assert explorer.load(nn.Activation("relu"), inputs=inputs).run().accuracy == 1
    with pytest.raises(ExplorerError, match="Pass DataLoader"):
        explorer.load(nn.Activation("relu"), inputs=pairs)


def test_batch_encoding_of_torch_tensors_is_taken_by_name(torch, text_model):
    file = str(text_model.parents[1] / "tokenizer.json")
    tokenizer = module("transformers").PreTrainedTokenizerFast(
        tokenizer_file=file, pad_token="[PAD]"
    )
    encoding = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    assert only(explorer.load(text_model, inputs=encoding).run().outputs).tolist() == SCORES


@pytest.mark.parametrize("stray", [5, -1])
@pytest.mark.parametrize("is_turned", [False, True])
def test_token_id_that_an_embedding_would_clip_is_refused(tmp_path, stray, is_turned):
    net = nn.HybridSequential()
    net.add(*[nn.HybridLambda(lambda F, x: F.transpose(x))] * is_turned, nn.Embedding(5, 2))
    net.initialize()
    net(f32([[0, 4]]))
    for model in (net, net.export(tmp_path / "m")[0]):
        with pytest.raises(ExplorerError, match=f"batch 1 holds the token id {stray},.* 0 to 4"):
            explorer.load(model, inputs=[f32([[0, 4]]), f32([[1, stray]])])


def test_negative_id_that_onnx_wraps_around_gets_a_note(explore):
    ex = explore([node("Gather", "table x", "y")], {"x": np.array([[-1]])}, {"table": TABLE})
    assert "'x' holds negative ids" in ex.run().notes[0]


@pytest.mark.parametrize(
    ("shape", "cause"), [((2, 8, 8, 3), "channels come last"), ((3, 8, 8), "lacks the batch axis")]
)
def test_layout_is_explained_for_a_model_that_declares_no_shape(tmp_path, shape, cause):
    net = nn.Conv2D(2, 3, in_channels=3)
    net.initialize()
    net(np.ones((1, 3, 8, 8), np.float32))
    for model in (net, net.export(tmp_path / "m")[0]):
        with pytest.raises(ExplorerError, match=cause):
            explorer.load(model, inputs=np.ones(shape, np.float32))
