import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from tokenizers import Tokenizer

import explorer
from tests.support import constant, drift_of, error_of, f32, node, only, onnx_model, require

SENTENCES = [
    "A man is playing a guitar on the street.",
    "Hello.",
    "Rounding errors add up quietly, and then the quarterly report is suddenly wrong by a lot.",
    "The cat sat on the mat",
]


@pytest.fixture(scope="module")
def minilm():
    try:
        model, vocabulary = (
            hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
            for name in ("onnx/model.onnx", "tokenizer.json")
        )
    except OSError as error:
        require(False, f"MiniLM cannot be downloaded: {error}")
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_padding()
    padded = np.array([each.ids for each in tokenizer.encode_batch(SENTENCES)])
    mask = (padded > 0).astype(np.int64)
    return model, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}


def run_in_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, inputs)[0]


def test_minilm_matches_onnx_runtime_and_halves_in_float16(minilm, device, tmp_path):
    model, inputs = minilm
    ex = explorer.load(model, inputs=inputs, device=device)
    full, want = ex.run(), run_in_onnx_runtime(model, inputs)
    assert full.drift == 0
    real = inputs["attention_mask"] == 1
    np.testing.assert_allclose(only(full.outputs)[real], want[real], rtol=0, atol=1e-5)
    # On padding, ONNX Runtime's own settings differ by over 1e-5, so there the limit is relative.
    assert error_of(only(full.outputs), want) < 1e-5

    ex.set("*", "float16")
    half = ex.run()
    assert np.isfinite(only(half.outputs)).all()
    assert half.drift == pytest.approx(drift_of(only(half.outputs)[real], want[real]), rel=1e-2)
    assert 0.001 < half.drift < 0.003
    assert half.memory.parameters / full.memory.parameters == pytest.approx(0.5, abs=1e-3)
    assert not any(layer.overflows for layer in half.layers.values())
    assert max(layer.drift for layer in half.layers.values()) < 0.01

    again = explorer.load(ex.export(tmp_path / "m.safetensors"), inputs=inputs, device=device)
    np.testing.assert_array_equal(only(again.run().outputs), only(half.outputs))


def test_minilm_in_float16_drifts_as_onnx_runtime_does_with_a_cast_pair_after_each_node(minilm):
    path, inputs = minilm
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    floats = {
        v.name for v in model.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT:
            weight.raw_data = onnx.numpy_helper.to_array(weight).astype("f2").astype("f4").tobytes()
    nodes = []
    for each in model.graph.node:
        nodes.append(each)
        if (name := each.output[0]) in floats and each.op_type != "Constant":
            each.output[0] = f"{name}.wide"
            nodes.append(node("Cast", f"{name}.wide", f"{name}.half", to=TensorProto.FLOAT16))
            nodes.append(node("Cast", f"{name}.half", name, to=TensorProto.FLOAT))
    graph = helper.make_graph(
        nodes, "pairs", model.graph.input, model.graph.output, model.graph.initializer
    )
    paired = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    theirs = run_in_onnx_runtime(paired.SerializeToString(), inputs)

    ex = explorer.load(path, inputs=inputs, device="cpu")
    ex.set("*", "float16")
    real = inputs["attention_mask"] == 1
    assert ex.run().drift == pytest.approx(
        drift_of(theirs[real], only(ex.run().reference)[real]), rel=0.15
    )


def test_minilms_layers_have_module_names(minilm):
    ex = explorer.load(minilm[0], device="cpu")
    attention = "encoder.layer.0.attention.self."
    own = [path.removeprefix(attention) for path in ex.layers if path.startswith(attention)]
    assert own == ["query", "key", "value", "MatMul", "Div", "Add", "Softmax", "MatMul_1"]
    assert {"embeddings.word_embeddings", "encoder.layer.5.output.LayerNorm"} < set(ex.layers)
    assert "random" in ex.run().notes[0]


def chain(*names):
    tensors = ["x", *(f"t{index}" for index in range(len(names) - 1)), "y"]
    return [
        node("Relu", a, b, name) for a, b, name in zip(tensors, tensors[1:], names, strict=False)
    ]


@pytest.mark.parametrize(
    ("names", "layers"),
    [
        (
            ["/layer1/layer1.0/act/Relu", "/layer1/layer1.0/Relu", "/Relu"],
            ["layer1.0.act", "layer1.0.Relu", "Relu"],
        ),
        (["/a/act/Relu", "/a/act_1/Relu", "/a/ln_1/Relu"], ["a.act", "a.ln_1"]),
        (
            ["model/dense/Relu", "Relu_7", "model/dense"],
            ["model.dense.Relu", "Relu_7", "model.dense_1"],
        ),
        (["", "", "Relu"], ["Relu", "Relu_1", "Relu_2"]),
    ],
)
def test_layers_are_named_from_node_names(explore, names, layers):
    assert explore(chain(*names), {"x": f32([1])}).layers == layers


def test_layers_are_named_from_the_dynamo_exporters_scopes(explore):
    nodes = chain("a", "b")
    for each, scopes in zip(
        nodes, (["", "block", "block.act", "relu"], ["", "block", "relu_1"]), strict=True
    ):
        each.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    assert explore(nodes, {"x": f32([1])}).layers == ["block.act", "block.Relu"]


def test_all_unsupported_operators_are_listed_at_load(explore):
    nodes = [
        node("StringNormalizer", "x", "a"),
        node("Fancy", "a", "b", domain="com.example"),
        node("Relu", "b", "y", colour=1),
    ]
    with pytest.raises(
        explorer.ExplorerError, match=r"Relu .*'colour'.*StringNormalizer, com\.example\.Fancy"
    ):
        explore(nodes, {"x": f32([1])})


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused(explore):
    assert (
        only(explore([node("Neg", "h", "y"), node("Exp", "x", "h")], {"x": f32([0])}).run().outputs)
        == -1
    )
    with pytest.raises(explorer.ExplorerError, match="cycle"):
        explore([node("Neg", "h", "y"), node("Add", "x y", "h")], {"x": f32([0])})


def test_weights_in_constant_nodes_are_counted_and_cast(explore):
    ex = explore(
        [constant("w", np.ones((4, 4))), node("MatMul", "x w", "y")], {"x": f32([[1] * 4])}
    )
    ex.set("*", "float16")
    assert (ex.run().memory.parameters, ex.run().reference_memory.parameters) == (32, 64)


def test_external_data_is_read_and_its_absence_named(tmp_path):
    x = {"x": f32([[1, 2]])}
    model = onnx_model([node("MatMul", "x w", "y")], x, {"w": f32([[3], [4]])})
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    assert only(explorer.load(tmp_path / "m.onnx", inputs=x).run().outputs) == 11
    (tmp_path / "m.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"m\.data"):
        explorer.load(tmp_path / "m.onnx", inputs=x)


def test_index_out_of_range_is_refused_on_any_device(explore):
    with pytest.raises(
        explorer.ExplorerError, match="index 7 is out of range for a table of 3 rows"
    ):
        explore(
            [node("Gather", "table x", "y")],
            {"x": np.array([1, 7])},
            {"table": np.ones((3, 2), "f4")},
        )


@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("target", [9, 18, 36, 58, 0.2, 0.3, 0.4, 0.8, 1.05, 1.1, 1.7])
def test_nearest_pixel_in_a_tie_is_onnxruntimes(explore, transform, target):
    x = {"x": np.arange(14, dtype="f4").reshape(1, 1, 1, 14)}
    is_size = isinstance(target, int)
    nodes = [
        constant("to", [1, 1, 1, target], np.int64 if is_size else np.float32),
        node(
            "Resize",
            "x _ _ to" if is_size else "x _ to",
            "y",
            coordinate_transformation_mode=transform,
            nearest_mode="floor" if transform == "asymmetric" else "round_prefer_ceil",
        ),
    ]
    (want,) = onnxruntime.InferenceSession(onnx_model(nodes, x).SerializeToString()).run(None, x)
    np.testing.assert_array_equal(only(explore(nodes, x).run().outputs), want)
