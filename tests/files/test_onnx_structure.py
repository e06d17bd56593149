"""Functions, external data, old opsets, narrow files, and files that must be refused."""

import time

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import explorer
from tests.support import body, constant, error_of, f32, node, only, onnx_model

X = {"x": f32([[1, -2]])}
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]


def call(name, inputs, outputs, label=None, **attributes):
    return node(name, inputs, outputs, label, domain="own", **attributes)


def function(name, nodes, inputs="a", outputs="b", **options):
    return helper.make_function(
        "own", name, inputs.split(), outputs.split(), nodes, OPSETS, **options
    )


def saved(tmp_path, nodes, functions=(), weights=None):
    model = onnx_model(nodes, X, weights)
    model.opset_import.append(OPSETS[1])
    model.functions.extend(functions)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "m.onnx"


def in_onnx_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)[0]


def test_local_functions_are_inlined_with_their_attributes(tmp_path, device):
    leak = node("LeakyRelu", "a", "b")
    leak.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    functions = [
        function("Leak", [leak], attribute_protos=[helper.make_attribute("slope", 0.25)]),
        function("Block", [node("Mul", "a w", "h", "scale"), call("Leak", "h", "b")], "a w"),
    ]
    nodes = [call("Block", "x w", "h", "one"), call("Leak", "h", "y", "two", slope=0.5)]
    ex = explorer.load(
        saved(tmp_path, nodes, functions, {"w": f32([3, 4])}), inputs=X, device=device
    )
    assert only(ex.run().outputs).tolist() == [[3, -1]]
    assert ex.layers == ["one.scale", "one.Leak.LeakyRelu", "two.LeakyRelu"]


def test_operator_that_is_expanded_is_one_layer(explore):
    nodes = [node("SoftmaxCrossEntropyLoss", "x label", "y"), node("Neg", "y", "z")]
    ex = explore(nodes, {**X, "label": np.array([1])}, outputs="z")
    assert ex.layers == ["SoftmaxCrossEntropyLoss", "Neg"]
    assert only(ex.run().outputs) == pytest.approx(-np.log1p(np.exp(3)))


def test_unsupported_operators_in_branches_and_functions_are_listed_together(tmp_path):
    branch = body([node("StringNormalizer", "x", "r")], "", "r")
    nodes = [
        constant("flag", 1, bool),
        node("If", "flag", "h", then_branch=branch, else_branch=branch),
        call("F", "h", "y"),
    ]
    with pytest.raises(explorer.ExplorerError, match=r"Optional, StringNormalizer"):
        explorer.load(saved(tmp_path, nodes, [function("F", [node("Optional", "a", "b")])]))


def chain_of_functions(depth, calls):
    def level(index):
        names = ["a", *(f"t{n}" for n in range(calls - 1)), "b"]
        steps = [call(f"F{index + 1}", *names[n : n + 2]) for n in range(calls)]
        return function(f"F{index}", steps)

    last = function(f"F{depth}", [node("Neg", "a", "b")])
    return [call("F0", "x", "y")], [*map(level, range(depth)), last]


def nested_branches(depth):
    inner, plain = node("Neg", "x", "y"), body([node("Neg", "x", "r")], "", "r")
    for _ in range(depth):
        outer = onnx.NodeProto(op_type="If", input=["flag"], output=["y"])
        outer.attribute.append(helper.make_attribute("else_branch", plain))
        branch = outer.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        branch.node.add().CopyFrom(inner)
        branch.output.add(name="y")
        inner = outer
    return [constant("flag", 1, bool), inner], []


def cycle_through_a_branch():
    branch = body([node("Neg", "y", "r")], "", "r")
    choice = node("If", "flag", "h", then_branch=branch, else_branch=branch)
    return [constant("flag", 1, bool), choice, node("Neg", "h", "y")], []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (([call("F", "x", "y")], [function("F", [call("F", "a", "b")])]), "calls itself"),
        (chain_of_functions(2000, 1), "nested more than 64 deep"),
        (chain_of_functions(40, 2), "nodes with its functions inlined"),
        (nested_branches(26), "nested more than 24 deep"),
        (cycle_through_a_branch(), "has a cycle"),
    ],
)
def test_cyclic_or_over_nested_file_is_refused_at_once(tmp_path, content, cause):
    path, started = saved(tmp_path, *content), time.process_time()
    with pytest.raises(explorer.ExplorerError, match=cause):
        explorer.load(path, inputs=X, device="cpu")
    assert time.process_time() - started < 1


def test_branches_nested_to_the_limit_run_and_export(tmp_path):
    ex = explorer.load(saved(tmp_path, *nested_branches(24)), inputs=X)
    again = explorer.load(ex.export(tmp_path / "m.safetensors"), inputs=X)
    assert only(again.run().outputs).tolist() == [[-1, 2]]


def with_external_weight(folder, dims=(2, 1), **entries):
    folder.mkdir(exist_ok=True)
    model = onnx_model([node("MatMul", "x w", "y")], X)
    weight = model.graph.initializer.add(name="w", dims=dims, data_type=TensorProto.FLOAT)
    weight.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_models_folder_is_refused(tmp_path, how):
    f32([3, 4]).tofile(tmp_path / "w.bin")
    location = {"relative": "../w.bin", "absolute": tmp_path / "w.bin", "link": "w.bin"}[how]
    path = with_external_weight(tmp_path / "model", location=location)
    (tmp_path / "model" / "w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(explorer.ExplorerError, match="outside the model's folder"):
        explorer.load(path, inputs=X)


def test_model_and_data_may_both_be_links_into_a_cache(tmp_path):
    target = with_external_weight(tmp_path / "blobs", location="w.bin")
    f32([3, 4]).tofile(tmp_path / "blobs" / "a1b2")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(target)
    (tmp_path / "snapshot" / "w.bin").symlink_to(tmp_path / "blobs" / "a1b2")
    assert only(explorer.load(tmp_path / "snapshot" / "m.onnx", inputs=X).run().outputs) == -5


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"dims": (2**20, 2**20)}, "truncated"),
        ({"offset": 4}, "truncated"),
        ({"length": 4}, "takes 8 bytes"),
    ],
)
def test_size_of_external_data_is_checked_before_it_is_read(tmp_path, entries, cause):
    f32([3, 4]).tofile(tmp_path / "w.bin")
    with pytest.raises(explorer.ExplorerError, match=cause):
        explorer.load(with_external_weight(tmp_path, location="w.bin", **entries), inputs=X)


def test_weights_past_2_gb_are_read_without_going_through_protobuf(tmp_path, monkeypatch):
    with (tmp_path / "w.bin").open("wb") as stream:
        stream.seek(2**31 + 8)  # A hole, which takes no room.
        f32([3, 4]).tofile(stream)
    path = with_external_weight(tmp_path, location="w.bin", offset=2**31 + 8)
    for route in ("numpy_helper.to_array", "shape_inference.infer_shapes"):
        monkeypatch.delattr(f"onnx.{route}")
    assert only(explorer.load(path, inputs=X).run().outputs) == -5


def test_symbolic_axes_may_differ_from_batch_to_batch(explore):
    nodes = [node("Shape", "x", "shape"), node("Exp", "x", "h"), node("Reshape", "h shape", "y")]
    ex = explore(nodes, [{"x": np.zeros(shape, "f4")} for shape in ((1, 3), (4, 7))])
    assert ex.run().memory.activations == 2 * 4 * 28


def test_positions_and_lengths_stay_exact_in_16_bits(explore):
    nodes = [
        *(constant(name, value) for name, value in (("zero", 0), ("one", 1), ("two", 2))),
        node("Size", "x", "count"),
        node("Cast", "count", "length", to=TensorProto.FLOAT),
        node("Mul", "length two", "twice"),
        node("Range", "zero twice one", "places"),
        node("Div", "places two", "halves"),
        node("Cast", "halves", "indices", to=TensorProto.INT64),
        node("Abs", "x", "h"),
        node("Gather", "h indices", "y"),
    ]
    x = f32(np.arange(2051) % 200)
    ex = explore(nodes, {"x": x})
    for dtype in ("float16", "bfloat16"):
        ex.set("*", dtype)
        np.testing.assert_array_equal(only(ex.run().outputs), x.repeat(2))


@pytest.mark.parametrize("peak", [3001, 70000])
def test_index_of_a_peak_is_never_rounded(explore, peak):
    nodes = [node("ArgMax", "x", "y", axis=1, keepdims=0)]
    ex = explore(nodes, {"x": f32([np.arange(70001) == peak])})
    ex.set("*", "float16")
    assert (only(ex.run().outputs).tolist(), ex.run().agreement) == ([peak], 1)


def test_float16_file_can_be_converted_again(explore, tmp_path, device):
    w, x = np.float16([[1.001, 2], [3, 4]]), {"x": np.float16([[1, 0]])}
    ex = explore([node("MatMul", "x w", "y")], x, {"w": w})
    assert str(ex.plan["MatMul"].dtype) == "float16"
    assert "already float16" in ex.run().notes[0]
    for dtype in ("bfloat16", "float16"):
        ex.set("*", dtype)
        ex = explorer.load(ex.export(tmp_path / f"{dtype}.safetensors"), inputs=x, device=device)
        # The way back to float16 does not restore the bits that bfloat16 lost.
        assert only(ex.run().outputs).tolist() == [[1, 2]]
        assert (str(ex.plan["MatMul"].dtype), ex.run().memory.parameters) == (dtype, 8)
        assert f"already {dtype}" in ex.run().notes[0]


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 21])
def test_old_opsets_match_onnx_runtime(explore, tmp_path, rng, opset):
    def given(op, inputs, output, since, **values):
        """What became an input in opset ``since`` was an attribute before."""
        if opset < since:
            return [node(op, inputs, output, **values)]
        stored = [
            constant(output + name, value, "f4" if isinstance(value, float) else "i8")
            for name, value in values.items()
        ]
        return [*stored, node(op, " ".join([inputs, *(output + n for n in values)]), output)]

    nodes = [
        *given("Clip", "x", "a", 11, min=-0.5, max=1.0),
        *given("Pad", "a", "b", 11, pads=[0, 1, 0, 0, 1, 2], value=0.5),
        *given("Slice", "b", "c", 10, starts=[1], ends=[5], axes=[2]),
        *given("Unsqueeze", "c", "d", 13, axes=[1]),
        *given("ReduceMean", "d", "e", 18, axes=[3]),
        *given("Squeeze", "e", "f", 13, axes=[3]),
        node("Dropout", "f", "g mask"),
        node("Softmax", "g", "y"),
    ]
    inputs = {"x": f32(rng.normal(size=(2, 3, 4)))}
    ex = explore(nodes, inputs, opset=opset)
    assert error_of(only(ex.run().outputs), in_onnx_runtime(tmp_path / "model.onnx", inputs)) < 1e-6


@pytest.mark.parametrize(
    ("op", "gates", "activations"),
    [
        ("RNN", 1, ["HardSigmoid", "Tanh"]),
        ("GRU", 3, ["HardSigmoid", "Tanh", "Sigmoid", "Softsign"]),
        ("LSTM", 4, ["HardSigmoid", "Tanh", "Tanh", "Sigmoid", "Softsign", "Relu"]),
    ],
)
@pytest.mark.parametrize("clip", [{}, {"clip": 0.7}])
def test_unusual_recurrent_layers_match_onnx_runtime(
    explore, tmp_path, rng, op, gates, activations, clip
):
    shapes = {"w": (2, 3 * gates, 4), "r": (2, 3 * gates, 3), "p": (2, 9)}
    weights = {name: f32(rng.normal(size=shape)) for name, shape in shapes.items()}
    options = {"activations": activations, "activation_alpha": [0.3], "activation_beta": [0.4]}
    given = "x w r _ _ _ _ p" if op == "LSTM" else "x w r"
    nodes = [node(op, given, "y", hidden_size=3, direction="bidirectional", **options, **clip)]
    inputs = {"x": f32(rng.normal(size=(6, 2, 4)))}
    ex = explore(nodes, inputs, weights)
    assert error_of(only(ex.run().outputs), in_onnx_runtime(tmp_path / "model.onnx", inputs)) < 1e-5


def test_operator_of_an_unknown_opset_is_refused(explore):
    with pytest.raises(explorer.ExplorerError, match="Neg of opset 999"):
        explore([node("Neg", "x", "y")], X, opset=999)


@pytest.mark.parametrize(
    ("dtype", "size"), [(np.int8, 64), (ml_dtypes.int4, 32), (ml_dtypes.float8_e4m3fn, 64)]
)
def test_quantised_file_keeps_its_nodes_and_its_size(explore, tmp_path, rng, device, dtype, size):
    nodes = [
        node("QuantizeLinear", "x step zero", "codes", "quantize"),
        node("DequantizeLinear", "codes step zero", "h", "dequantize"),
        node("DequantizeLinear", "w scale", "weight", "unpack"),
        node("MatMul", "h weight", "y", "dense"),
    ]
    weights = {"w": f32(rng.integers(-8, 8, (8, 8))).astype(dtype), "scale": f32(0.1)}
    weights |= {"step": f32(0.25), "zero": np.uint8(128)}
    inputs = {"x": f32(rng.normal(size=(4, 8)))}
    ex = explore(nodes, inputs, weights, opset=21)
    (want,) = ReferenceEvaluator(str(tmp_path / "model.onnx")).run(None, inputs)
    assert error_of(only(ex.run().outputs), want) < 1e-6
    assert (ex.run().drift, ex.run().memory.parameters) == (0, size + 4 + 4 + 1)
    assert ex.layers == ["quantize", "dequantize", "unpack", "dense"]

    ex.set("*", "float16")
    assert 0 < ex.run().drift < 0.01
    assert (ex.run().layers["unpack"].bytes, ex.run().findings) == (size + 2, ())
    again = explorer.load(ex.export(tmp_path / "m.safetensors"), inputs=inputs, device=device)
    np.testing.assert_array_equal(only(again.run().outputs), only(ex.run().outputs))


def test_dynamically_quantised_file_matches_onnx_runtime(explore, tmp_path, rng):
    nodes = [
        node("DynamicQuantizeLinear", "x", "codes step zero"),
        node("MatMulInteger", "codes w zero", "total"),
        node("Cast", "total", "h", to=TensorProto.FLOAT),
        node("Mul", "h step", "y"),
    ]
    inputs = {"x": f32(rng.normal(size=(4, 16)))}
    ex = explore(nodes, inputs, {"w": rng.integers(-60, 60, (16, 8), np.int8)})
    assert error_of(only(ex.run().outputs), in_onnx_runtime(tmp_path / "model.onnx", inputs)) < 1e-6
    ex.set("*", "bfloat16")
    assert 0 < ex.run().drift < 0.03


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_sampling_far_outside_an_image_matches_onnx_runtime(
    explore, tmp_path, rng, mode, padding_mode
):
    inputs = {
        "x": f32(rng.normal(size=(2, 3, 4, 5))),
        "grid": f32(2 * rng.normal(size=(2, 6, 6, 2))),
    }
    nodes = [node("GridSample", "x grid", "y", mode=mode, padding_mode=padding_mode)]
    ex = explore(nodes, inputs, opset=20)
    assert error_of(only(ex.run().outputs), in_onnx_runtime(tmp_path / "model.onnx", inputs)) < 1e-5


def test_mutated_file_with_every_kind_of_structure_gives_a_result_or_an_explorer_error(
    tmp_path, rng
):
    branch = body([call("F", "h", "r")], "", "r")
    step = body(
        [node("If", "go", "next", then_branch=branch, else_branch=branch)],
        "i:int64 go:bool h",
        "go:bool next next",
    )
    nodes = [constant("n", 2, np.int8), node("Loop", "n _ x", "last y", body=step)]
    path = saved(tmp_path, nodes, [function("F", [node("Neg", "a", "b")])])
    content, refused = path.read_bytes(), 0
    for _ in range(400):
        changed = bytearray(content)
        changed[rng.integers(len(content))] = rng.integers(128)
        path.write_bytes(changed)
        try:
            explorer.load(path, inputs=X, device="cpu")
        except explorer.ExplorerError:
            refused += 1
    assert 0 < refused < 400


def test_clip_with_attributes_takes_a_tensor_large_enough_to_be_fused(explore, rng):
    x = f32(rng.normal(size=(300, 300)) * 4)
    ex = explore([node("Clip", "x", "y", min=0.0, max=6.0)], {"x": x}, opset=9)
    np.testing.assert_array_equal(ex.run().outputs["y"], x.clip(0, 6))
