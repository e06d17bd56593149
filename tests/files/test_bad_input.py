"""Whatever a user can get wrong is an ExplorerError that names the cause."""

import json

import numpy as np
import onnx
import pytest

import explorer
from explorer import ExplorerError, nn
from tests.support import f32, fixture, mxnet_export, node, only, onnx_model

X = np.ones((2, 3, 4, 4), np.float32)


def small_net(channels=2):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(channels, 3), nn.BatchNorm(), nn.Dense(3))
    net.initialize()
    net(X)
    return net


@pytest.fixture
def files(tmp_path, monkeypatch):
    """One valid file of each kind, in the working folder."""
    monkeypatch.chdir(tmp_path)
    net = small_net()
    net.export("m")
    explorer.load(net, inputs=X).export("m.safetensors")
    model = onnx_model([node("Conv", "x w", "y")], {"x": X}, {"w": X})
    for axis, size in enumerate(X.shape[1:], 1):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = size
    onnx.save(model, "m.onnx")
    np.save("x.npy", X)
    np.savez("x.npz", data=X)
    return tmp_path


LOADS = {
    "m-symbol.json": lambda: explorer.load("m-symbol.json", "m-0000.params", inputs=X),
    "m-0000.params": lambda: explorer.load("m-symbol.json", "m-0000.params", inputs=X),
    "m.safetensors": lambda: explorer.load("m.safetensors", inputs=X),
    "m.onnx": lambda: explorer.load("m.onnx", inputs=X),
    "x.npy": lambda: explorer.load("m.safetensors", inputs="x.npy"),
    "x.npz": lambda: explorer.load("m.safetensors", inputs="x.npz"),
}


@pytest.mark.parametrize("name", LOADS)
def test_missing_or_truncated_file_is_named(files, name):
    assert LOADS[name]().run().drift == 0
    content = (files / name).read_bytes()
    for length in {0, 3, 20, *range(len(content) - 1, 0, -len(content) // 25)}:
        (files / name).write_bytes(content[:length])
        with pytest.raises(ExplorerError, match=name):
            LOADS[name]()
    (files / name).unlink()
    with pytest.raises(FileNotFoundError, match=name) as caught:
        LOADS[name]()
    assert isinstance(caught.value, ExplorerError)


@pytest.mark.parametrize("name", LOADS)
def test_file_with_changed_bytes_loads_or_is_refused(files, name, rng):
    content, refused = (files / name).read_bytes(), 0
    for _ in range(150):
        mutated = bytearray(content)
        place = rng.integers(len(content) if rng.random() < 0.7 else 100)
        mutated[place] = rng.choice([rng.integers(256), rng.integers(48, 58), 0, 255])
        (files / name).write_bytes(mutated)
        try:
            LOADS[name]().run()
        except ExplorerError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["m-0000.params"], "weights but no graph"),
        (["m-0000.params", "m-symbol.json"], "Pass the -symbol.json"),
        (["m.onnx", "x.npy"], "pass it as inputs"),
        (["x.npy"], "is not an ONNX file"),
        (["."], "is a folder"),
        ([42], "must be a Block or the path"),
        (["m-symbol.json", "m.onnx"], "is not a .params"),
    ],
)
def test_wrong_kind_of_file_is_explained(files, arguments, cause):
    with pytest.raises(ExplorerError, match=cause):
        explorer.load(*arguments)


def test_git_lfs_pointer_is_recognised(files):
    (files / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(ExplorerError, match="git lfs pull"):
        explorer.load("m.onnx")


def test_checkpoint_of_another_model_lists_what_differs(files):
    small_net(channels=5).export("wider")
    with pytest.raises(ExplorerError, match=r"0\.weight is \(5, 3, 3, 3\), not \(2, 3, 3, 3\)"):
        explorer.load("m-symbol.json", "wider-0000.params", inputs=X)
    with pytest.raises(ExplorerError, match=r"Missing: 0\.weight.*Not in the model: hybrid"):
        explorer.load("m-symbol.json", mxnet_export("conv_variants")[1], inputs=X)
    with pytest.raises(ExplorerError, match="does not fit this Block"):
        explorer.load(small_net(), fixture("mxnet/dense_float32.params"), inputs=X)


def test_symbols_unsupported_operators_are_listed_at_once(files):
    symbol = json.loads((files / "m-symbol.json").read_text())
    for entry in symbol["nodes"]:
        entry["op"] = {"Convolution": "Correlation", "BatchNorm": "Custom"}.get(
            entry["op"], entry["op"]
        )
    (files / "m-symbol.json").write_text(json.dumps(symbol))
    with pytest.raises(ExplorerError, match="Correlation, Custom"):
        explorer.load("m-symbol.json")


@pytest.mark.parametrize(
    ("model", "inputs", "cause"),
    [
        ("m.onnx", {"image": X}, "lack 'x' and have the unknown 'image'"),
        ("m.onnx", (X, X), "2 arrays, not 1"),
        ("m.onnx", X[0], "lacks the batch axis"),
        ("m.onnx", X.transpose(0, 2, 3, 1), "channels come last"),
        ("m.onnx", [X, X[..., :2]], r"of batch 1 has shape \(2, 3, 4, 2\)"),
        ("m.onnx", X[:0], "no samples"),
        ("m.onnx", [], "empty list"),
        ("m.onnx", X.tolist(), "taken as batches"),
        ("m.onnx", X * np.nan, "96 NaN"),
        ("m.onnx", X.astype(float) * 1e300, "cannot hold"),
        ("m.onnx", np.array(["text"]), "is text"),
        ("m-symbol.json", X[:, :2], "layer '0'.*expected 3 channels"),
        ("m-symbol.json", X[0], "needs 4 axes"),
        ("m-symbol.json", X[..., :3], r"layer '2' cannot take tensors of shape \(2, 4\), \(3, 8\)"),
    ],
)
def test_inputs_that_do_not_fit_are_explained(files, model, inputs, cause):
    with pytest.raises(ExplorerError, match=cause):
        explorer.load(model, inputs=inputs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": [0, 1, 2]}, r"shape \(3,\) fit no output"),
        ({"labels": [0, 3]}, "label 3 is none of the model's classes"),
        ({"labels": [0, 0.5]}, "class numbers"),
        ({"device": "cuda"}, "'auto', 'cpu' or 'gpu'"),
        ({"reference": "float16"}, "float32 or float64"),
        ({"reference": "flaot64"}, "Unknown dtype"),
        ({"cache_bytes": -1}, "cache_bytes"),
    ],
)
def test_bad_options_are_explained(files, options, cause):
    with pytest.raises(ExplorerError, match=cause):
        explorer.load("m.safetensors", inputs=X, **options)


def test_every_form_of_the_same_inputs_gives_the_same_result(files, monkeypatch):
    monkeypatch.setenv("HOME", str(files))
    np.savez("unnamed.npz", X)
    forms = [
        (X,),
        {"data": X},
        [X],
        "x.npy",
        "~/x.npz",
        files / "unnamed.npz",
        X.astype(">f8"),
        X.astype("u1"),
    ]
    want = only(explorer.load("m-symbol.json", inputs=X).run().outputs)
    for inputs in [*forms, np.asfortranarray(X), explorer.array(X)]:
        np.testing.assert_array_equal(
            only(explorer.load("m-symbol.json", inputs=inputs).run().outputs), want
        )


def test_fractions_are_not_truncated_into_an_integer_input(explore):
    nodes, table = [node("Gather", "table x", "y")], {"table": f32([[1], [2]])}
    assert explore(nodes, [{"x": np.array([0])}, {"x": f32([1])}], table).run().drift == 0
    with pytest.raises(ExplorerError, match=r"holds 0\.5"):
        explore(nodes, [{"x": np.array([0])}, {"x": f32([0.5])}], table)


def test_failed_change_leaves_the_plan_as_it_was(files):
    ex = explorer.load("m.safetensors", inputs=X)
    ex.set("0", "float16")
    before = ex.plan
    for change in (
        lambda: ex.set("9", "float16"),
        lambda: ex.set("*", "float12"),
        lambda: ex.set("*", "float16", weights="int9"),
        lambda: setattr(ex, "plan", {"1": "float16", "typo": "float16"}),
        lambda: setattr(ex, "plan", "plan.json"),
    ):
        with pytest.raises(ExplorerError):
            change()
        assert ex.plan is before


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda ex, _: ex.set(["head", "stem"], "float16"), "one string"),
        (lambda ex, _: ex.plan[["head"]], "one string"),
        (lambda *_: explorer.Plan({0: "float16"}), "one string"),
        (lambda ex, _: ex.set("*", np.generic), "Unknown dtype"),
        (lambda _, load: load(reference=("a", "b", "c")), "pair, not 3"),
        (lambda _, load: load(labels=[[[1], [2, 3]]]), "not an array"),
        (lambda *_: explorer.init.seed(-1), "whole number"),
        (lambda *_: explorer.autograd.backward(np.ones(2)), "nothing to differentiate"),
    ],
)
def test_argument_of_another_kind_is_named(explore, mistake, cause):
    def load(**options):
        return explore([node("Exp", "x", "y")], {"x": f32([[1, 2]])}, **options)

    with pytest.raises(explorer.ExplorerError, match=cause):
        mistake(load(), load)
