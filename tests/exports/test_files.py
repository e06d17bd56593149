"""What an export declares, records and checks, and what each target can hold."""

import importlib.util

import numpy as np
import onnx
import pytest

import explorer
from explorer import ExplorerError, FloatFormat, Precision, nn
from explorer.gluon.mxnet import writer as mxnet_writer
from explorer.storage import safetensors
from explorer.targets.onnx import lowering, runtime_process, saving
from explorer.targets.registry import TARGETS, target_named
from tests.exports.judges import as_specified, assert_reloads, in_runtime, operators, saved
from tests.support import DATA, drift_of, f32, only

X = f32(np.arange(2 * 2 * 4 * 4).reshape(2, 2, 4, 4) % 7 - 3)


@pytest.fixture
def ex():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3), nn.BatchNorm(scale=False), nn.Activation("relu"), nn.Dense(64))
    net.initialize()
    return explorer.load(net, inputs=X, device="cpu")


def rewrite(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def test_inputs_and_outputs_are_declared_as_the_model_had_them(export, tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        main (float16[batch, 2, length] x, int32[1] unused)
        => (float16[batch, length, 2] y, float16[batch, length, 2] twin,
            float16[batch, 2, length] x)
        { t = Transpose<perm = [0, 2, 1]>(x)  y = Exp(t)  twin = Identity(y) }"""
    onnx.helper.set_model_props(source := onnx.parser.parse_model(text), {"classes": "cat dog"})
    onnx.save(source, tmp_path / "source.onnx")
    inputs = {"x": np.ones((1, 2, 3), "f2"), "unused": np.zeros(1, "i4")}
    ex = explorer.load(tmp_path / "source.onnx", inputs=inputs, device="cpu")
    assert operators(export(ex)) == ["Transpose", "Exp", "Identity"]
    ex.set("*", "float32")
    graph = saved(written := export(ex)).graph
    assert (graph.input, graph.output) == (source.graph.input, source.graph.output)
    assert saved(written).metadata_props[0] == source.metadata_props[0]
    assert "rounds y (float16), twin (float16)" in repr(written)
    assert in_runtime(written, inputs | {"x": np.ones((4, 2, 5), "f2")})[0].shape == (4, 5, 2)


def test_reloaded_export_has_its_drift_and_takes_the_original_as_reference(ex, export, tmp_path):
    original = ex.export(tmp_path / "original.safetensors")
    ex.set("*", "float16", weights="int4")
    assert_reloads(ex, written := export(ex), X)
    assert (
        f"drift of {ex.run().drift:.2g}"
        in explorer.load(written, inputs=X, device="cpu").run().notes[0]
    )
    again = explorer.load(written, inputs=X, reference=original, device="cpu")
    assert again.run().drift == ex.run().drift


def test_export_that_another_tool_changed_is_read_from_its_nodes(ex, export):
    ex.set("*", "int8")
    (path,) = export(ex).paths

    def swap_activation(model):
        next(n for n in model.graph.node if n.op_type == "Relu").op_type = "Tanh"

    rewrite(path, swap_activation)
    result = explorer.load(path, inputs=X, device="cpu").run()
    assert drift_of(only(result.outputs), as_specified(path, {"data": X})[0]) < 1e-5
    assert "Another tool has changed this export" in result.notes[0]


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    again = explorer.load(DATA / "export-v1.onnx", inputs=X, device="cpu")
    assert [str(precision) for precision in again.plan.values()] == [
        "float32 + int8 weights + int8 inputs",
        "float32",
        "float32",
        "float32 + int4_absmax weights",
    ]
    expected = as_specified(DATA / "export-v1.onnx", {"data": X})[0]
    assert drift_of(only(again.run().outputs), expected) < 1e-5

    model = onnx.load(DATA / "export-v1.onnx")
    next(e for e in model.metadata_props if e.key.endswith(".version")).value = "3"
    onnx.save(model, tmp_path / "newer.onnx")
    with pytest.raises(ExplorerError, match=r"format version 3.*Upgrade"):
        explorer.load(tmp_path / "newer.onnx", inputs=X, device="cpu")


def spoil_onnx_tensors(patch):
    write = saving._write

    def spoiled(draft, path):
        write(draft, path)
        content = max(draft.contents.values(), key=len).tobytes()
        path.write_bytes(path.read_bytes().replace(content, content[::-1]))

    patch.setattr(saving, "_write", spoiled)


def spoil_onnx_nodes(patch):
    patch.setitem(lowering._LOWERINGS, "Relu", lambda g, context, x: g.emit("Abs", x))


def spoil_safetensors(patch):
    save = safetensors.safetensors.numpy.save_file
    patch.setattr(safetensors.safetensors.numpy, "save_file", lambda t, p, _: save(t, p))


def spoil_params(patch):
    write = mxnet_writer.write_params
    patch.setattr(
        mxnet_writer, "write_params", lambda p, arrays: write(p, {n: -x for n, x in arrays.items()})
    )


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("m.onnx", spoil_onnx_tensors, "did not read back as written"),
        ("m.onnx", spoil_onnx_nodes, "does not behave as it does here"),
        ("m.safetensors", spoil_safetensors, "did not read back as written"),
        ("m-symbol.json", spoil_params, "did not read back as written"),
    ],
)
def test_export_that_reads_back_wrong_replaces_nothing(
    ex, export, tmp_path, monkeypatch, name, spoil, message
):
    export(ex, name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ex.set("*", "float16")
    spoil(monkeypatch)
    with pytest.raises(ExplorerError, match=message):
        export(ex, name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "runs_it"), [("m.safetensors", "explorer.load"), ("m-symbol.json", "MXNet 1.9")]
)
def test_export_says_what_it_wrote(ex, export, name, runs_it):
    ex.set("0", "float16")
    written = export(ex, name)
    assert (written.bytes, written.drift) == (ex.run().memory.parameters, ex.run().drift)
    assert "6 float32, 2 float16 tensors" in repr(written)
    assert runs_it in written.notes[0]


def test_export_does_without_onnx_runtime_and_outlives_its_crash(ex, tmp_path, monkeypatch):
    (script := tmp_path / "crash.py").write_text("import os; os._exit(3)")
    monkeypatch.setattr(runtime_process, "__file__", str(script))
    assert "ended with status 3" in repr(ex.export(tmp_path / "m.onnx"))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: find(n) if n != "onnxruntime" else None
    )
    assert ex.export(tmp_path / "m.onnx").loads_in_onnxruntime is None


@pytest.mark.parametrize(
    "precision",
    [
        *map(Precision, ("float16", "bfloat16", "float64")),
        Precision(FloatFormat(exponent_bits=5, mantissa_bits=6)),
        *(Precision("float32", weights) for weights in ("tf32", "int4", "mxfp8", "nvfp4")),
        *(Precision("float32", None, inputs) for inputs in ("int8", "float8_e5m2", "int4")),
        Precision("float16", "tf32", "tf32"),
    ],
    ids=str,
)
def test_can_hold_foretells_each_export(ex, export, precision):
    def works(function, *arguments, error=ExplorerError):
        try:
            return function(*arguments)
        except error:
            return False

    for layer in ex.layers:
        ex.plan, ex.target = {layer: precision}, "onnxruntime"
        for_runtime, ex.target = works(export, ex, "runtime.onnx"), None
        found = {
            "safetensors": works(export, ex, "m.safetensors"),
            "onnx": works(export, ex),
            "onnxruntime": for_runtime
            and works(in_runtime, for_runtime, {"data": X}, error=Exception),
            "mxnet": works(export, ex, "m-symbol.json"),
            "llama.cpp": works(export, ex, "m.gguf"),
            "compressed-tensors": works(setattr, ex, "target", "compressed-tensors") is None,
        }
        foretold = {
            n: not t.objection(ex._model.graph, layer, precision) for n, t in TARGETS.items()
        }
        assert foretold == {target: bool(each) for target, each in found.items()}, layer


def test_unknown_target_is_named(ex):
    with pytest.raises(ExplorerError, match="Did you mean 'onnxruntime'"):
        target_named("onnxruntme")
