"""Tables, folders and the limits on them."""

import csv
import importlib.util
import io
import itertools
import os
import unicodedata
import weakref

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import explorer
from explorer import ExplorerError, nn
from explorer.importers.data import limits, tables
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.data.reader import read_data
from tests.support import f32, node, only, onnx_model, require

ROWS = [[1.5, -2, 1250], [0.25, 3, 7]]
quickly = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode())
    return folder / name


def texts_and_labels(path):
    texts = []

    def encode(part):
        texts.extend(part)
        return {"ids": np.zeros(len(part))}

    data = read_data(path, None, Preprocessing(texts=encode, classes=["bad", "good"]))
    return texts, data.labels and np.concatenate(data.labels).tolist()


def numbers_and_labels(path, **options):
    data = read_data(path, None, Preprocessing(classes=["no", "yes"]), **options)
    rows = np.concatenate([batch["rows"] for batch in data.batches])
    return rows.tolist(), data.labels and np.concatenate(data.labels).tolist()


def pictures(folder, names):
    """Each is as wide as its place in ``names``, counted from 1."""
    for width, name in enumerate(names, 1):
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, 1)).save(folder / "photos" / name)
    return folder / "photos"


def read_pictures(inputs, labels=None, classes=()):
    def encode(images):
        return {"widths": np.array([image.width for image in images])}

    return read_data(inputs, labels, Preprocessing(images=encode, classes=classes))


def labels_of(data):
    """Return the labels in the order in which the pictures were made."""
    widths = np.concatenate([batch["widths"] for batch in data.batches])
    return data.labels and np.concatenate(data.labels)[widths.argsort()].tolist()


def declaring(path, shape):
    model = onnx_model([node("Relu", "x", "y")], {"x": np.ones([1] * len(shape), "f4")})
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        if size:
            dim.dim_value = size
    onnx.save(model, path / "m.onnx")
    return path / "m.onnx"


@pytest.mark.parametrize(
    "title",
    ["", "Review\n\n", "Text,\n", "Labels, text\n", 'sep=,\n"Best" of 2024\n', "note\n" * 20],
)
def test_title_above_a_header_changes_nothing(tmp_path, title):
    path = saved(tmp_path, f"{title}id,text,label\n1,fine,good\n2,review,bad\n")
    assert texts_and_labels(path) == (["fine", "review"], [1, 0])
    assert read_data(np.ones((2, 1)), path, Preprocessing(classes=["bad", "good"])).labels[
        0
    ].tolist() == [1, 0]
    path = saved(tmp_path, f"{title}a,b,c,label\n1.5,-2,1250,1\n0.25,3,7,0\n")
    assert numbers_and_labels(path) == (ROWS, [1, 0])


@pytest.mark.parametrize(
    "content",
    ["Labels\n\nlabel\n1\n0", "My labels, 2024\n\ntruth\n1\n0", "Run 3\nrow;truth\n0;1\n1;0"],
)
def test_title_above_labels_changes_nothing(tmp_path, content):
    data = read_data(np.ones((2, 1)), saved(tmp_path, content), Preprocessing())
    assert data.labels[0].tolist() == [1, 0]


@pytest.mark.parametrize("name", ["t.tsv", "t.txt"])
def test_unescaped_quotes_never_join_rows(tmp_path, name):
    content = 'text\tlabel\n"So good\t1\ndull\t0\nfine"\t1\n'
    assert texts_and_labels(saved(tmp_path, content, name)) == (
        ['"So good', "dull", 'fine"'],
        [1, 0, 1],
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", 'text,label\n"a,1\nb,0\nc",1'), ("t.tsv", 'text\n"a\nb\nc"')],
)
def test_quotes_that_may_join_rows_are_refused(tmp_path, name, content):
    with pytest.raises(ExplorerError, match="Quotes join lines 2 to 4"):
        texts_and_labels(saved(tmp_path, content, name))


@quickly
@given(
    st.lists(
        st.lists(st.sampled_from(["so", '"é"', "a,", "b;", "\n", "日"]), max_size=6), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_texts_that_the_csv_module_wrote_come_back(tmp_path_factory, words, delimiter, encoding):
    texts = [" ".join(["it", *each, "is"]) for each in words]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("text", "label"), *((t, 1) for t in texts)])
    path = tmp_path_factory.getbasetemp() / "texts.csv"
    path.write_bytes(stream.getvalue().encode(encoding))
    assert texts_and_labels(path) == (texts, [1] * len(texts))


@quickly
@given(
    st.sampled_from(["text", "review,stars", "stars;review", "id,sentence,label"]),
    st.sampled_from(["", "Reviews of March\n", "Input\n\n"]),
    st.lists(
        st.sampled_from(["Fine", "Average", "input", "Fix it, text, image", "a\ntext,label,id\nb"]),
        min_size=1,
    ),
)
def test_sample_that_reads_like_a_header_or_a_total_is_a_sample(
    tmp_path_factory, header, title, texts
):
    delimiter, stream = ";" if ";" in header else ",", io.StringIO()
    names = header.split(delimiter)
    rows = [[text if name in tables.TEXT_COLUMNS else 1 for name in names] for text in texts]
    csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    path = saved(tmp_path_factory.getbasetemp(), f"{title}{header}\n{stream.getvalue()}")
    assert texts_and_labels(path)[0] == texts


def test_unquoted_row_of_usual_names_is_a_sample(tmp_path):
    path = saved(tmp_path, "text,intent\nname,input\nhello,greet\nid,text\nbye,leave")
    assert texts_and_labels(path) == (["name", "hello", "id", "bye"], None)
    lines = ["Good", "name, text", "Fine"]
    assert texts_and_labels(saved(tmp_path, "\n".join(lines), "t.txt")) == (lines, None)


def test_last_label_of_a_table_of_texts_is_no_total(tmp_path):
    path = saved(tmp_path, "text,label\nGreat,1\nAverage,0")
    assert read_data(np.ones((2, 1)), path, Preprocessing()).labels[0].tolist() == [1, 0]


def test_long_cell_is_read_and_the_csv_modules_limit_is_kept(tmp_path):
    before, text = csv.field_size_limit(), "word " * 50_000 + "end"
    assert texts_and_labels(saved(tmp_path, f"text,label\n{text},1")) == ([text], [1])
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("хорошо", "cp1251")])
def test_code_page_is_not_guessed(tmp_path, text, encoding):
    (tmp_path / "t.txt").write_bytes(f"fine\n{text}\n".encode(encoding))
    with pytest.raises(ExplorerError, match=r"line 2\. Save text as UTF-8"):
        texts_and_labels(tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("1.5,-2,1250\n0.25,3,7", None),
        ("# a b c\n1.5e0 -2  1.25E+3\n.25 +3 7\n", None),
        ("\ufeffa;b;c\r\n1,5;−2;1.250\r\n;;\r\n0,25;3;7;\r\n", None),
        ('a,b,c,remarks\n1.5,-2,"1,250",seen\n0.25,3,7,\n', None),
        (",0,1,2\n0,1.5,-2,1250\n1,0.25,3,7", None),
        ("0,1,2\n1.5,-2.0,1250.0\n0.25,3.0,7.0", None),
        ("0,1,2\n1.5,-2,1250\n0.25,3,7", None),
        ("# 100 200 300\n1.5 -2 1250\n# 9 9 9\n# old, new\n0.25 3 7\n# 1, 2", None),
        ("2024,,\na,Na,c\n1.5,-2,1250\n0.25,3,7", None),
        ("a,b,c,label\nmm,kg,s,\n1.5,-2,1250,1\n0.25,3,7,0", [1, 0]),
        ("x,y,z\n1.5,-2,1250\n0.25,3,7\nTotal,1,1257", None),
        ("Label\ta\tb\tc\n1\t1,5\t-2\t1 250\n0\t0,25\t3\t7", [1, 0]),
        ("Data, 2024\nID,a,b,c,answer\n7,1.5,-2,1250,Yes\n9,0.25,3,7,no", [1, 0]),
    ],
)
def test_numbers_are_the_same_however_they_were_saved(tmp_path, content, labels):
    assert numbers_and_labels(saved(tmp_path, content)) == (ROWS, labels)


@quickly
@given(
    st.lists(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=2), max_size=5),
    st.sampled_from([",.", ";.", ";,", "\t,", " ."]),
    st.booleans(),
)
def test_numbers_come_back_exactly(tmp_path_factory, rows, marks, has_header):
    rows = [*rows, [0.5, 2.0]]
    lines = [["a", "b"]] * has_header + [[repr(x).replace(".", marks[1]) for x in r] for r in rows]
    path = saved(tmp_path_factory.getbasetemp(), "\n".join(map(marks[0].join, lines)))
    assert numbers_and_labels(path) == (rows, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;b\n1,234;5\n6;7", "'1,234' on line 2 .* may be 1234 or 1.234"),
        ("a;b\n1,5;2.5", "decimal comma, but '2.5'"),
        ("1,,3\n4,5,6", "'' on line 1 .* column 2"),
        ("NA,NA\n4,5\n6,7", "'NA' on line 1"),
        ("1,,\n4,5,6\n7,8,9", "but line 1 has 1"),
        (",2,\n4,5,6\n7,8,9", "but line 1 has 2"),
        ("1,x\n4,5,6\n7,8,9", "Line 2 .* has 3 cells"),
        ("inf,-inf\n4,5", "'inf' on line 1"),
        ("#DIV/0!,#N/A\n4,5", "'#DIV/0!' on line 1"),
        ("a,b,c\nNA,NA,x\n4,5,6", "'NA' on line 2"),
        ("0,1,2\n5,6,7", "Line 1 .* may be a sample, or the columns' names"),
        ("400,410\n.1,.2\n.3,.4", "Line 1 .* may be a sample, or the columns' names"),
        ("a,b\n1,oops\n3,4", "'oops' on line 2 .* column 'b'"),
        ("1,2\n3,4,5\n6,7,8", "Line 2 .* has 3 cells"),
        ("id,a,label\n1,2,\n2,3,", "label '' on line 2"),
        ("id,text,label\n1,fine,0", "no tokenizer"),
    ],
)
def test_doubtful_numbers_are_not_guessed(tmp_path, content, cause):
    with pytest.raises(ExplorerError, match=cause):
        numbers_and_labels(saved(tmp_path, content))


def test_fractional_targets_go_only_to_a_metric(tmp_path):
    path = saved(tmp_path, "a;target\n1;0,5\n2;3")
    assert numbers_and_labels(path) == ([[1], [2]], None)
    assert numbers_and_labels(path, any_targets=True) == ([[1], [2]], [0.5, 3])


def test_rows_reach_every_kind_of_model(tmp_path):
    path = saved(tmp_path, "a,b,label\n" + "1,-2,0\n3,4,0\n" * 600)
    models = [declaring(tmp_path, (None, 2)), nn.Activation("relu")]
    for model in models:
        result = explorer.load(model, inputs=path).run()
        assert (only(result.outputs)[:2].tolist(), result.accuracy) == ([[1, 0], [3, 4]], 0.5)
    inputs = dict.fromkeys("BA", f32([[0]]))
    onnx.save(onnx_model([node("Sub", "B A", "y")], inputs), tmp_path / "two.onnx")
    result = explorer.load(tmp_path / "two.onnx", inputs=path, labels=False).run()
    assert only(result.outputs)[:2].tolist() == [[-3], [1]]


def test_rows_reach_a_pytorch_module(tmp_path):
    require(importlib.util.find_spec("torch"), "PyTorch is not installed")
    import torch

    module = torch.nn.Linear(3, 2)
    result = explorer.load(module, inputs=saved(tmp_path, "1,5;-2;1250\n0,25;3;7")).run()
    np.testing.assert_allclose(only(result.outputs), module(torch.tensor(ROWS)).detach(), rtol=1e-4)


def test_rows_fill_a_shape_only_where_their_order_is_clear(tmp_path):
    path = saved(tmp_path, "1,2,3,4,5,6,7,8")
    outputs = explorer.load(declaring(tmp_path, (None, 1, 2, 4)), inputs=path).run().outputs
    assert only(outputs).tolist() == [[[[1, 2, 3, 4], [5, 6, 7, 8]]]]
    for shape, cause in [((None, 2, 2, 2), "in which order"), ((None, 7), "8 columns.*`label`")]:
        with pytest.raises(ExplorerError, match=cause):
            explorer.load(declaring(tmp_path, shape), inputs=path)


@pytest.mark.parametrize(
    "content",
    [
        "image_name,label\nc.jpg,2\na.jpg,0\nb.jpg,1",
        "C:\\old\\C.JPG,2\nC:\\old\\A.JPG,0\nC:\\old\\B.JPG,1",
        "name,scan,label\nZoe,c,2\nBen,a,0\nAnn,b,1",
    ],
)
def test_labels_follow_their_files_under_another_suffix(tmp_path, content):
    folder = pictures(tmp_path, ["a.png", "b.png", "c.png"])
    opened = [Image.open(file) for file in folder.iterdir()]
    for inputs in (folder, folder.glob("*"), opened):
        assert labels_of(read_pictures(inputs, saved(tmp_path, content))) == [0, 1, 2]


@pytest.mark.parametrize("content", ["scan,label\n1.jpg,0\n2.jpg,1", "img_id,label\nx,0\ny,1"])
def test_table_that_names_other_files_is_refused(tmp_path, content):
    with pytest.raises(ExplorerError, match=r"no label for .*a\.png"):
        read_pictures(pictures(tmp_path, ["a.png", "b.png"]), saved(tmp_path, content))


@pytest.mark.parametrize(("on_disk", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_however_they_are_stored(tmp_path, on_disk, typed):
    folder = pictures(tmp_path, unicodedata.normalize(on_disk, "thé/é.png café/ü.png").split())
    next(folder.iterdir()).joinpath("._é.png").write_bytes(b"\0\5\26\7")
    table = saved(tmp_path, unicodedata.normalize(typed, "file,label\nü.png,café\né.png,thé"))
    classes = unicodedata.normalize(typed, "Thé Café").split()
    for inputs, labels in [(folder, None), (folder, table), (list(folder.glob("*/*.png")), table)]:
        assert labels_of(read_pictures(inputs, labels, classes)) == [0, 1]


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        ("dog/2023/a.png cat/b.png cat/dog/c.png", ["cat", "dog"], [1, 0, 0]),
        ("dog/0/a.png cat/1/b.png cat/0/c.png", [], [1, 0, 0]),
        ("1/x/a.png 0/y/b.png", [], [1, 0]),
        ("train/dog/a.png test/cat/b.png train/cat/x/c.png", [], [1, 0, 0]),
        ("set/dog/a.png set/cat/b.png", ["cat", "dog"], [1, 0]),
        ("train/a.png test/b.png", [], None),
        ("x_train/b/1.png x_train/a/2.png val17/a/3.png val17/b/4.png", [], [1, 0, 0, 1]),
        ("one/b/1.png one/a/2.png two/a/3.png two/b/4.png", [], None),
        ("car/day/1.png car/night/2.png train/day/3.png train/night/4.png", [], None),
        ("car/day/1.png train/night/2.png", [], [0, 1]),
        ("lion/1/a.png wolf/0/b.png", ["cat", "dog"], None),
    ],
)
def test_class_folders_may_have_subfolders(tmp_path, names, classes, expected):
    assert labels_of(read_pictures(pictures(tmp_path, names.split()), None, classes)) == expected


def test_notes_hold_no_path_and_sources_hold_every_file(tmp_path):
    folder = pictures(tmp_path, ["a.png", "sub/b.png"])
    (folder / "private.pdf").touch()
    labels = saved(tmp_path, "truth\n0\n1")
    data = read_pictures(folder, labels)
    assert len(data.notes) == 3
    assert not [note for note in data.notes if os.sep in note or "private" in note]
    assert set(data.sources) == {folder / "a.png", folder / "sub/b.png", labels}


def test_only_one_photo_is_held_at_full_size(tmp_path):
    held = []

    def encode(images):
        assert not any(image() for image in held)
        held.extend(map(weakref.ref, images))
        return {"x": np.ones((len(images), 1))}

    folder = pictures(tmp_path, [f"{name}.png" for name in "abc"])
    assert read_data(folder, None, Preprocessing(images=encode)).batches[0]["x"].shape == (3, 1)


def test_endless_or_huge_inputs_are_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_BATCHES", 1000)
    monkeypatch.setattr(tables, "MAX_LINES", 1000)
    counter = itertools.count()
    np.savez_compressed(tmp_path / "x.npz", np.zeros(2**18))
    for inputs, cause in [
        ((np.ones(2**14) for _ in counter), "limit is 1 MiB"),
        (itertools.repeat(np.ones(1)), "more than 1,000 batches"),
        (tmp_path / "x.npz", "limit is 1 MiB"),
        (saved(tmp_path, "1\n" * 1001), "more than 1,000 lines"),
        (np.broadcast_to(f32(1), (10**7, 10**7)), "A copy of the inputs"),
    ]:
        with pytest.raises(ExplorerError, match=cause):
            explorer.load(nn.Activation("relu"), inputs=inputs)
    assert next(counter) == 9
    with pytest.raises(ExplorerError, match=r"shape \(1000000, 1000000\) would have more than"):
        explorer.load(declaring(tmp_path, (10**6, 10**6)))


def test_running_out_of_memory_is_not_blamed_on_a_file(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    folder = pictures(tmp_path, ["a.png"])
    monkeypatch.setattr(Image, "open", fail)
    with pytest.raises(ExplorerError, match="not enough memory"):
        read_pictures(folder)


@pytest.mark.parametrize("dtype", ["complex64", "object", "datetime64[s]"])
def test_array_of_another_kind_is_named_by_its_dtype(dtype):
    with pytest.raises(ExplorerError) as caught:
        read_data(np.zeros((2, 2), dtype), None, Preprocessing())
    assert dtype in str(caught.value)
