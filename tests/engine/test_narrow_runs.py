"""What `weights` and `inputs` do to a model: which tensors, along which axes, with which scales."""

import json

import numpy as np
import onnx
import pytest

import explorer
from explorer import ExplorerError, FloatFormat, Plan, Precision, nn
from tests import formats_reference as reference
from tests.support import body, constant, drift_of, error_of, f32, node, only, require


def normal(rng, *shape):
    return f32(rng.normal(size=shape))


@pytest.mark.parametrize("name", [*reference.NAMES, "int4_absmax_g16"])
def test_weights_and_inputs_of_a_product_follow_the_format(explore, rng, name):
    x, w, b = normal(rng, 6, 40), normal(rng, 5, 40), normal(rng, 5)
    ex = explore([node("Gemm", "x w b", "y", "fc", transB=1)], {"x": x}, {"w": w, "b": b})
    ex.set("fc", "float32", weights=name)
    assert error_of(only(ex.run().outputs), x @ reference.narrowed(w, name).T + b) < 1e-6
    ex.set("fc", "float32", inputs=name)
    narrow = (
        reference.fixed(x, name, abs(x).max()) if name == "int8" else reference.narrowed(x, name)
    )
    narrow = reference.with_zero_point(x, x.min(), x.max()) if name == "uint8" else narrow
    assert error_of(only(ex.run().outputs), narrow @ w.T + b) < 1e-6
    ex.reset()
    assert ex.run().drift == 0


def _channels_first(w, axis):
    rows = np.moveaxis(w, axis, 0)
    return np.moveaxis(
        reference.narrowed(rows.reshape(len(rows), -1), "int8").reshape(rows.shape), 0, axis
    )


WEIGHTS = {
    "MatMul": ([node("MatMul", "x w", "y")], (2, 3, 6), (6, 4), 1),
    "MatMul on the left": ([node("MatMul", "w x", "y")], (6, 2), (4, 6), 0),
    "Transpose": ([node("Transpose", "w", "t"), node("MatMul", "x t", "y")], (2, 6), (4, 6), 0),
    "Split": (
        [
            node("Split", "w", "p q", num_outputs=2),
            node("Transpose", "q", "t"),
            node("MatMul", "x t", "y"),
        ],
        (2, 6),
        (8, 6),
        0,
    ),
    "Reshape": (
        [constant("s", [4, 6, 1], np.int64), node("Reshape", "w s", "t"), node("Conv", "x t", "y")],
        (2, 6, 3),
        (4, 6),
        0,
    ),
    "Flatten": (
        [node("Flatten", "w", "t"), node("Gemm", "x t", "y", transB=1)],
        (2, 6),
        (4, 2, 3),
        0,
    ),
    "Expand": (
        [
            constant("s", [3, 4, 6], np.int64),
            node("Expand", "w s", "e"),
            node("Transpose", "e", "t", perm=[0, 2, 1]),
            node("MatMul", "x t", "y"),
        ],
        (2, 6),
        (4, 6),
        0,
    ),
    "Conv": ([node("Conv", "x w", "y", group=2)], (2, 4, 5, 5), (6, 2, 3, 3), 0),
    "ConvTranspose": ([node("ConvTranspose", "x w", "y")], (2, 4, 5, 5), (4, 3, 2, 2), 1),
    "Einsum": ([node("Einsum", "x w", "y", equation="...hd,hde->...e")], (2, 3, 4), (3, 4, 5), 2),
    "Gather": (
        [node("ArgMax", "x", "j"), node("Gather", "w j", "y")],
        (5, 3),
        (5, 9),
        0,
    ),
    "GatherND": (
        [node("ArgMax", "x", "j", axis=1), node("GatherND", "w j", "y")],
        (4, 5),
        (5, 9),
        0,
    ),
    "GatherElements": (
        [node("ArgMax", "x", "j"), node("GatherElements", "w j", "y")],
        (5, 9),
        (5, 9),
        0,
    ),
    "transposed table": (
        [node("ArgMax", "x", "j"), node("Transpose", "w", "t"), node("Gather", "t j", "y")],
        (5, 3),
        (9, 5),
        1,
    ),
    "DeformConv": (
        [node("DeformConv", "x w x", "y", pads=[0, 0, 0, 1])],
        (1, 4, 5, 5),
        (3, 4, 1, 2),
        0,
    ),
}


@pytest.mark.parametrize("case", WEIGHTS)
def test_int8_has_a_scale_for_each_output_channel(explore, rng, case):
    nodes, x_shape, w_shape, axis = WEIGHTS[case]
    x, w = normal(rng, *x_shape), normal(rng, *w_shape)
    want = only(explore(nodes, {"x": x}, {"w": _channels_first(w, axis)}).run().outputs)
    ex = explore(nodes, {"x": x}, {"w": w})
    # The product's own layer, though another may read the weight first.
    ex.set(ex.layers[-1], "int8")
    result = ex.run()
    assert error_of(only(result.outputs), want) < 1e-6 < result.drift
    assert result.memory.parameters == w.size + 4 * w_shape[axis]
    assert sum(layer.bytes for layer in result.layers.values()) == result.memory.parameters


@pytest.mark.parametrize("width", [1, 2])
def test_a_depthwise_transposed_convolution_has_a_scale_for_each_channel(explore, rng, width):
    x, w = {"x": normal(rng, 2, 4, 5, 5)}, normal(rng, 4, width, 3, 3)
    w[0] *= 1000
    nodes = [node("ConvTranspose", "x w", "y", group=4)]
    narrow = reference.narrowed(w.reshape(-1, 9), "int8").reshape(w.shape)
    want = only(explore(nodes, x, {"w": narrow}).run().outputs)
    ex = explore(nodes, x, {"w": w})
    ex.set("*", "int8")
    assert error_of(only(ex.run().outputs)[:, width:], want[:, width:]) < 1e-6
    assert (ex.run().memory.parameters, ex.run().notes) == (w.size + 4 * 4 * width, ())


def test_groups_that_share_scales_get_a_note(explore, rng):
    nodes = [node("ConvTranspose", "x w", "y", group=2)]
    ex = explore(nodes, {"x": normal(rng, 2, 4, 5)}, {"w": normal(rng, 4, 3, 3)})
    ex.set("*", "int8")
    assert "share one set of scales" in ex.run().notes[-1]


def test_recurrent_weights_are_narrowed(explore, rng):
    x, w, r = normal(rng, 3, 2, 6), normal(rng, 1, 16, 6), normal(rng, 1, 16, 4)
    nodes = [node("LSTM", "x w r", "y", hidden_size=4)]
    narrow = {n: reference.narrowed(v[0], "int4")[None] for n, v in {"w": w, "r": r}.items()}
    want = only(explore(nodes, {"x": x}, narrow).run().outputs)
    ex = explore(nodes, {"x": x}, {"w": w, "r": r})
    ex.set("*", "int4_absmax")
    assert error_of(only(ex.run().outputs), want) < 1e-6


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_blocks_fused_recurrent_weights_are_narrowed(device, rng, kind):
    net, x = kind(5, 2, bidirectional=True), normal(rng, 3, 2, 7)
    net.initialize()
    ex = explorer.load(net, inputs=x, device=device)
    ex.set("*", "int4_absmax", group_size=4)
    result = ex.run()
    net(x)
    for parameter in net.collect_params().values():
        if len(parameter.shape) == 2:
            parameter.set_data(reference.narrowed(parameter.data().asnumpy(), "int4_g4"))
    assert error_of(only(result.outputs), net(x).asnumpy()) < 1e-5 < result.drift
    assert not result.notes


@pytest.mark.parametrize("picker", [constant("i", 1, np.int64), node("Identity", "j", "i")])
def test_a_matrix_from_a_stack_has_its_own_channels(explore, rng, picker):
    x, w = normal(rng, 2, 6), normal(rng, 3, 4, 6)
    nodes = [picker, node("Gather", "w i", "m"), node("Gemm", "x m", "y", transB=1)]
    ex = explore(nodes, {"x": x, "j": np.array(1)}, {"w": w})
    ex.set("*", "int8")
    assert error_of(only(ex.run().outputs), x @ reference.narrowed(w[1], "int8").T) < 1e-6


def test_matrices_that_gather_nd_picks_have_their_own_channels(explore, rng):
    x, w, picks = normal(rng, 2, 3, 6), normal(rng, 3, 6, 4), np.array([[2], [0]])
    nodes = [node("GatherND", "w j", "m"), node("MatMul", "x m", "y")]
    ex = explore(nodes, {"x": x, "j": picks}, {"w": w})
    ex.set("MatMul", "int8")
    want = x @ np.stack([reference.narrowed(w[at].T, "int8").T for at in (2, 0)])
    assert error_of(only(ex.run().outputs), want) < 1e-6


def test_a_causal_convolutions_kernel_is_narrowed(explore, rng):
    require(onnx.defs.has("CausalConvWithState"), "this version of onnx lacks the operator")
    x, w = {"x": normal(rng, 1, 4, 5)}, normal(rng, 4, 1, 3)
    nodes = [node("CausalConvWithState", "x w", "y state")]
    want = only(explore(nodes, x, {"w": _channels_first(w, 0)}, opset=29).run().outputs)
    ex = explore(nodes, x, {"w": w}, opset=29)
    ex.set("*", "int8")
    assert error_of(only(ex.run().outputs), want) < 1e-6 < ex.run().drift


@pytest.mark.parametrize(("op", "axis"), [("Conv", 1), ("ConvTranspose", 0)])
def test_a_kernel_that_is_data_has_blocks_along_its_input_channels(explore, rng, op, axis):
    def in_blocks(x, axis):
        moved = np.moveaxis(x, axis, -1)
        narrow = reference.narrowed(moved.reshape(-1, 40), "mxfp4")
        return np.moveaxis(narrow.reshape(moved.shape), -1, axis)

    x, kernel = normal(rng, 1, 40, 5), np.moveaxis(normal(rng, 40, 3, 2), 0, axis)
    nodes = [node(op, "x k", "y")]
    want = only(explore(nodes, {"x": in_blocks(x, 1), "k": in_blocks(kernel, axis)}).run().outputs)
    ex = explore(nodes, {"x": x, "k": kernel})
    ex.set("*", inputs="mxfp4")
    assert error_of(only(ex.run().outputs), want) < 1e-6


@pytest.mark.parametrize(
    ("op", "w", "other"),
    [
        ("Mul", np.ones((4, 6), "f4"), f32(2)),
        ("DequantizeLinear", np.ones((4, 6), "i1"), f32(2)),
        ("Reshape", np.ones(24, "f4"), np.array([4, 6])),
    ],
)
def test_a_table_that_stays_wide_gets_a_note(explore, op, w, other):
    nodes = [node(op, "w other", "t"), node("Gather", "t ids", "y")]
    ex = explore(nodes, {"ids": np.array([3, 1])}, {"w": w, "other": other})
    ex.set("*", "int4")
    assert f"weights of {op} are computed" in ex.run().notes[-1]


def test_rows_of_a_stored_attention_mask_are_no_embedding(explore, rng):
    mask = np.where(np.tri(4), normal(rng, 4, 4), f32(-1e9))
    nodes = [node("Gather", "mask at", "m"), node("Add", "x m", "s"), node("Softmax", "s", "y")]
    ex = explore(nodes, {"x": normal(rng, 2, 4), "at": np.array([1, 2])}, {"mask": mask})
    ex.set("*", "int8")
    assert ex.run().drift == 0


def test_a_fixed_row_and_learned_queries_are_not_weights(explore, rng):
    x, rows, queries, w = (normal(rng, *shape) for shape in ((2, 3, 4), (2, 4), (3, 6), (4, 6)))
    nodes = [
        constant("i", 1, np.int64),
        constant("s", [2, 3, 6], np.int64),
        node("Gather", "rows i", "row"),
        node("Expand", "queries s", "e"),
        node("Transpose", "e", "q", perm=[0, 1, 2]),
        node("Transpose", "w", "t"),
        node("MatMul", "q t", "p"),
        node("Sum", "x p row", "y"),
    ]
    ex = explore(nodes, {"x": x}, {"rows": rows, "queries": queries, "w": w})
    ex.set("*", "int8")
    want = x + queries @ reference.narrowed(w, "int8").T + rows[1]
    assert error_of(only(ex.run().outputs), want) < 1e-6


def test_channels_that_a_reshape_cuts_from_one_axis_are_left_with_a_note(explore, rng):
    nodes = [
        constant("s", [6, 4], np.int64),
        node("Reshape", "w s", "t"),
        node("MatMul", "x t", "y"),
    ]
    ex = explore(nodes, {"x": normal(rng, 2, 6)}, {"w": normal(rng, 4, 6)})
    ex.set("*", "int8")
    assert ex.run().drift == 0
    assert "weights of MatMul" in ex.run().notes[-1]


def test_products_that_disagree_on_a_transposed_weight_get_a_note(explore, rng):
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x t", "h"), node("MatMul", "h t", "y")]
    ex = explore(nodes, {"x": normal(rng, 2, 4)}, {"w": normal(rng, 4, 4)})
    ex.set("MatMul", "int8")
    assert "through Transpose, so it is not narrowed" in ex.run().notes[-1]
    ex.set("MatMul_1", "int8")
    assert ex.run().drift > 0
    assert not ex.run().notes


def test_fused_attention_narrows_both_operands_of_both_products(explore, rng):
    q, k, v = normal(rng, 3, 1, 1, 5, 8)
    ex = explore([node("Attention", "q k v", "y")], {"q": q, "k": k, "v": v}, opset=23)
    ex.set("*", inputs="mxfp4")
    q, k, v = (reference.narrowed(each, "mxfp4") for each in (q[0, 0], k[0, 0], v[0, 0].T))
    scores = np.exp(q @ k.T / np.sqrt(f32(8)))
    want = reference.narrowed(scores / scores.sum(1, keepdims=True), "mxfp4") @ v.T
    assert error_of(only(ex.run().outputs)[0, 0], want) < 1e-6


def test_a_narrow_weight_comes_from_the_master_and_is_then_held_in_the_dtype(explore, rng):
    w = normal(rng, 8, 8) * f32(1e-3)
    ex = explore([node("Gemm", "x w", "y", transB=1)], {"x": np.eye(8, dtype="f4")}, {"w": w})
    ex.set("*", "float16", weights="int8")
    want = reference.narrowed(w, "int8").astype(np.float16).T
    np.testing.assert_array_equal(only(ex.run().outputs), want)


def test_float32_is_never_tf32_and_tf32_saves_nothing(explore):
    ex = explore([node("MatMul", "x w", "y")], {"x": f32([[2048.75]])}, {"w": f32([[1]])})
    plain = ex.run()
    ex.set("*", "tf32")
    assert ex.plan[ex.layers[0]] == Precision("float32", "tf32", "tf32")
    assert (only(plain.outputs).item(), only(ex.run().outputs).item()) == (2048.75, 2048)
    assert ex.run().memory == plain.memory


def test_a_tie_is_stored_once_for_each_format(explore, rng):
    nodes = [node("Gather", "w ids", "e", "embed"), node("Gemm", "e w", "y", "head", transB=1)]
    ex = explore(nodes, {"ids": np.array([3, 1])}, {"w": normal(rng, 16, 8)})
    ex.plan = {"embed": "int8", "head": "float32"}
    assert ex.run().memory.parameters == 512 + 128 + 16 * 4
    ex.set("head", "float16", weights="int8")
    assert ex.run().memory.parameters == 128 + 16 * 4


def test_a_custom_dtype_rounds_every_tensor_and_counts_its_bits(explore):
    ex = explore([node("Mul", "x w", "y")], {"x": f32([1.07, 3, 100])}, {"w": f32([1, 1.3, 3])})
    ex.set("*", FloatFormat(exponent_bits=4, mantissa_bits=2))
    result = ex.run()
    assert only(result.outputs).tolist() == [1, 4, np.inf]
    assert (result.memory.parameters, result.findings[0].kind) == (3, "overflow")


def test_computed_weights_are_left_alone_with_a_note(explore, rng):
    nodes = [node("Mul", "w w", "t", "square"), node("MatMul", "x t", "y", "fc")]
    ex = explore(nodes, {"x": normal(rng, 2, 4)}, {"w": normal(rng, 4, 4)})
    ex.set("*", "int4")
    assert ex.run().drift == 0
    assert "weights of fc are computed" in ex.run().notes[-1]


@pytest.mark.parametrize(
    "joining",
    [
        node("Concat", "w x", "j", axis=0),
        node("Where", "c w v", "j"),
        node(
            "If",
            "c",
            "j",
            then_branch=body([node("Identity", "w", "a")], "", "a"),
            else_branch=body([node("Identity", "v", "b")], "", "b"),
        ),
    ],
    ids=lambda joining: joining.op_type,
)
def test_weights_that_are_mixed_with_data_are_left_alone_with_a_note(explore, rng, joining):
    nodes = [joining, node("Transpose", "j", "t"), node("MatMul", "x t", "y", "fc")]
    x, w, v = normal(rng, 3, 4, 4)
    ex = explore(nodes, {"x": x, "c": np.array(True)}, {"w": w, "v": v})
    ex.set("*", "int4")
    assert ex.run().drift == 0
    assert "weights of fc are computed, mixed with data" in ex.run().notes[-1]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Concat", "v x", "t", axis=0), node("MatMul", "t w", "y")],
        [node("Gather", "w ids", "t"), node("MatMul", "t x", "y")],
    ],
    ids=["class token", "embedding"],
)
def test_learned_values_that_serve_as_data_need_no_note(explore, rng, nodes):
    x, w, v = normal(rng, 3, 4, 4)
    ex = explore(nodes, {"x": x, "ids": np.array([3, 1, 0, 1])}, {"w": w, "v": v})
    ex.set("*", "int4")
    assert (ex.run().drift > 0, ex.run().notes) == (True, ())


def test_a_narrow_format_alone_keeps_the_rest_and_a_dtype_replaces_it():
    plan = Plan({"a": "bfloat16", "b": Precision("float16", inputs="fp8")}).set(
        "*", "int4", group_size=64
    )
    assert plan["a"] == Precision("bf16", weights="int4_g64")
    assert str(plan["b"]) == "float16 + int4_g64 weights + float8_e4m3fn inputs"
    assert plan.set("b", "float16")["b"] == Precision("float16")


class TestCalibration:
    NODES = (node("MatMul", "x w", "h", "first"), node("MatMul", "h w", "y", "second"))

    @pytest.fixture
    def batches(self, rng):
        return [{"x": normal(rng, 200, 8) * f32(scale)} for scale in (1, 3)]

    def test_one_scale_serves_every_batch_and_every_plan(self, explore, rng, batches):
        w, x = normal(rng, 8, 8), np.concatenate([batch["x"] for batch in batches])
        ex = explore(self.NODES, batches, {"w": w})
        ex.set("first", inputs="int8")
        want = reference.fixed(x[:200], "int8", abs(x).max()) @ w @ w
        assert drift_of(only(ex.run().outputs), want) < 1e-6
        ex.set("*", "bfloat16", weights="int4", inputs="int8")
        assert ex.plan.calibration.ranges["second"] == (pytest.approx(abs(x @ w).max()),)

    def test_a_percentile_is_within_one_percent(self, explore, rng, batches):
        ex = explore(self.NODES, batches, {"w": normal(rng, 8, 8)})
        ex.set("first", inputs="int8")
        ex.calibrate(percentile=99)
        want = np.percentile(abs(np.concatenate([batch["x"] for batch in batches])), 99)
        assert ex.plan.calibration.ranges["first"] == (pytest.approx(want, rel=0.01),)
        with pytest.raises(ExplorerError, match="percentile must be"):
            ex.calibrate(percentile=0.99)

    def test_ranges_are_kept_until_the_weights_change(self, explore, rng, batches, tmp_path):
        w, path = normal(rng, 8, 8), tmp_path / "plan.json"
        ex = explore(self.NODES, batches, {"w": w})
        ex.set("*", inputs="fp8")
        ex.plan.save(path)
        assert json.loads(path.read_text())["formats"]["float8_e4m3fn"]["overflow"] == "saturate"
        assert Plan.load(path) == ex.plan

        other_data = explore(self.NODES, batches[0], {"w": w})
        other_data.plan = Plan.load(path)
        assert other_data.plan.calibration == ex.plan.calibration
        newer = explore(self.NODES, batches, {"w": 2 * w})
        newer.plan = Plan.load(path)
        assert (
            newer.plan.calibration.ranges["second"][0]
            == 2 * ex.plan.calibration.ranges["second"][0]
        )

    def test_a_branch_that_never_ran_has_no_scale(self, explore, rng):
        then, other = (body([node("MatMul", "x w", n, n)], "", n) for n in ("taken", "not"))
        nodes = [node("If", "c", "y", then_branch=then, else_branch=other)]
        ex = explore(nodes, {"c": np.array(True), "x": normal(rng, 2, 4)}, {"w": normal(rng, 4, 4)})
        ex.set("*", inputs="int8")
        assert 0 < ex.run().drift < 0.02
        assert "No batch reached" in ex.run().notes[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": {"*": {"wieghts": "int8"}}}, "Did you mean 'weights'"),
        ({"layers": {"*": {"dtype": "flaot16"}}}, "Did you mean 'float16'"),
        ({"calibraton": {}}, "Did you mean 'calibration'"),
        ({"calibration": {"ranges": {"a": [-1]}}}, "list of ranges"),
        ({"formats": {"int8": {"overflow": "wrap"}}}, "this release has only"),
        ({"formats": {"itn8": {}}}, "Did you mean 'int8'"),
        ({"calibration": {"ranges": {"haed": [1]}}}, "\"ranges\": 'haed' .* Did you mean 'head'"),
        ({"upcasts": ["haed"]}, "\"upcasts\": 'haed' .* Did you mean 'head'"),
    ],
)
def test_typos_in_a_plan_file_are_named(tmp_path, change, message):
    document = {"format": "precision-explorer-plan", "version": 1, "layers": {}, **change}
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(ExplorerError, match=message):
        Plan({"head": "float32"}).updated(Plan.load(tmp_path / "plan.json"))
