"""ONNX Runtime's own operators compute here what they compute there, and export again."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import explorer
from explorer.errors import UnsupportedError
from tests.files.runtime_support import LEVELS, codes, contrib, normal, runtime_outputs, saved
from tests.support import error_of, f32, node, only


@pytest.fixture
def agrees(tmp_path, device):
    """Compare a model, and its exports, with ONNX Runtime. Codes may differ at a few ties."""

    def compare(got, want):
        assert got.keys() == want.keys()
        for name, y in want.items():
            assert (got[name].dtype, got[name].shape) == (y.dtype, y.shape)
            if y.dtype.itemsize == 1:
                steps = abs(got[name].astype(int) - y)
                assert steps.max() <= 1
                assert steps.mean() < 0.01
            else:
                assert error_of(got[name], y) < 1e-5

    def check(nodes, feeds, weights=None, outputs="y", opset=21, level=LEVELS.ORT_DISABLE_ALL):
        nodes = nodes if isinstance(nodes, list) else [nodes]
        path = saved(tmp_path / "theirs.onnx", nodes, feeds, weights, outputs, opset)
        want = runtime_outputs(path, feeds, level)
        ex = explorer.load(path, inputs=feeds, device=device)
        compare(ex.run().outputs, want)
        ex.export(again := tmp_path / "again.safetensors")
        compare(explorer.load(again, inputs=feeds, device=device).run().outputs, want)
        ex.export(again := tmp_path / "again.onnx")
        compare(runtime_outputs(again, feeds), want)
        return ex

    return check


def blocked(rng, bits, zeros, width=80, block=32):
    count = -(-width // block)
    weights = {"w": codes(rng, "u1", 12, count, block * bits // 8), "s": normal(rng, 12, count)}
    if zeros == "packed":
        weights["z"] = codes(rng, "u1", 12, -(-count * bits // 8))
    elif zeros == "float":
        weights["z"] = normal(rng, 12, count) + 2 ** (bits - 1)
    return weights, {"K": width, "N": 12, "bits": bits, "block_size": block}


@pytest.fixture
def needs_integer_kernel(tmp_path, rng):
    """Skip on a processor for which ONNX Runtime ignores accuracy_level at this width."""

    def check(bits):
        (weights, given), feeds = blocked(rng, bits, None), {"x": normal(rng, 2, 80)}
        nodes = [
            contrib("MatMulNBits", "x w s", f"y{n}", accuracy_level=n, **given) for n in (0, 4)
        ]
        path = saved(tmp_path / "levels.onnx", nodes, feeds, weights, "y0 y4")
        if error_of(*runtime_outputs(path, feeds).values()) < 1e-5:
            pytest.skip(f"ONNX Runtime has no integer kernel for {bits} bits on this processor")

    return check


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "zeros"), [*itertools.product((2, 4, 8), (None, "packed")), (2, "float"), (4, "float")]
)
def test_matmul_nbits(agrees, needs_integer_kernel, rng, bits, zeros, level):
    if level:
        needs_integer_kernel(bits)
    weights, given = blocked(rng, bits, zeros)
    weights["b"], x = normal(rng, 12), normal(rng, 2, 3, 80)
    x[0, 0, :32] = 0
    inputs = f"x w s {'z' if zeros else '_'} _ b"
    ex = agrees(contrib("MatMulNBits", inputs, accuracy_level=level, **given), {"x": x}, weights)
    result = ex.run()
    assert list(result.layers) == ["MatMulNBits"]
    assert result.memory.parameters == sum(each.nbytes for each in weights.values())
    assert only(result.layers).bytes == result.memory.parameters


@pytest.mark.parametrize(
    ("bits", "block"), [(2, 16), (2, 128), (2, 256), *itertools.product((4, 8), (16, 256, 512))]
)
def test_matmul_nbits_in_blocks_of_each_size(agrees, needs_integer_kernel, rng, bits, block):
    needs_integer_kernel(bits)
    weights, given = blocked(rng, bits, None, 512, block)
    nodes = contrib("MatMulNBits", "x w s", accuracy_level=4, **given)
    agrees(nodes, {"x": normal(rng, 2, 512)}, weights)


def test_matmul_nbits_takes_weights_that_nodes_compute(agrees, rng):
    weights, given = blocked(rng, 4, "packed")
    weights |= {"s": weights["s"].astype("f2").ravel(), "flip": np.uint8(0x88)}
    nodes = [
        node("BitwiseXor", "w flip", "flipped"),
        node("BitwiseXor", "z flip", "zeros"),
        node("Cast", "s", "scales", to=1),
        contrib("MatMulNBits", "x flipped scales zeros", accuracy_level=4, **given),
    ]
    # ONNX Runtime takes its integer kernel only once it has folded those nodes.
    agrees(nodes, {"x": normal(rng, 3, 80)}, weights, level=LEVELS.ORT_ENABLE_BASIC)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_of_packed_bytes(agrees, rng, bits, zeros):
    weights = {"w": codes(rng, "u1", 9, 48 * bits // 8), "s": normal(rng, 9, 3)}
    weights |= {"z": codes(rng, "u1", 9, -(-3 * bits // 8))} if zeros else {}
    nodes = contrib("GatherBlockQuantized", "w i s" + " z" * zeros, bits=bits, block_size=16)
    result = agrees(nodes, {"i": np.array([[0, 8, 3], [2, 2, 5]])}, weights).run()
    assert only(result.layers).bytes == sum(each.nbytes for each in weights.values())


@pytest.mark.parametrize(("gathered", "quantized"), [(0, 1), (0, -1), (1, 0), (0, 0), (-1, 1)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_of_four_bit_tensors(agrees, rng, dtype, gathered, quantized):
    shape = [40, 40]
    shape[quantized] = 3
    weights = {"w": codes(rng, dtype, 40, 40, bits=4), "s": normal(rng, *shape)}
    weights |= {"z": codes(rng, dtype, *shape, bits=4)} if dtype is ml_dtypes.uint4 else {}
    given = {"gather_axis": gathered, "quantize_axis": quantized, "block_size": 16}
    nodes = contrib("GatherBlockQuantized", "w i s" + " z" * ("z" in weights), **given)
    agrees(nodes, {"i": np.array([[0, 39, 17], [2, 2, 33]], np.int32)}, weights)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("columns", [(), (12,)])
@pytest.mark.parametrize("op", ["MatMulIntegerToFloat", "DynamicQuantizeMatMul"])
def test_integer_products_with_float_results(agrees, rng, op, columns, dtype):
    weights = {
        "w": codes(rng, dtype, 20, 12, bits=7),
        "ws": normal(rng, *columns),
        "wz": codes(rng, dtype, *columns, bits=3),
        "b": normal(rng, 12),
    }
    if op == "DynamicQuantizeMatMul":
        ex = agrees(contrib(op, "x w ws wz b"), {"x": normal(rng, 2, 3, 20)}, weights)
    else:
        weights |= {"xs": f32(0.02), "xz": np.uint8(120)}
        ex = agrees(contrib(op, "x w xs ws xz wz b"), {"x": codes(rng, "u1", 2, 3, 20)}, weights)
    assert only(ex.run().layers).bytes >= weights["w"].nbytes


@pytest.mark.parametrize("bias", ["", "_ _ b"])
@pytest.mark.parametrize("rows", [(2, 3), (1, 1)])
def test_integer_product_with_a_scale_for_each_row(agrees, rng, rows, bias):
    feeds = {"x": codes(rng, "u1", *rows, 20), "xs": normal(rng, *rows, 1)}
    weights = {"w": codes(rng, "i1", 20, 12, bits=7), "ws": normal(rng, 12) / 1e4}
    nodes = contrib("MatMulIntegerToFloat", f"x w xs ws {bias}")
    agrees(nodes, feeds, weights | {"b": normal(rng, 12)})


def scales(dtype):
    middle = 128 if dtype == "u1" else 0
    found = {"xs": f32(0.0213), "ws": f32(0.0171), "ys": f32(0.0307)}
    return found | {
        f"{n}z": np.array(middle + by, dtype) for n, by in zip("xwy", (-9, 4, 7), strict=True)
    }


@pytest.mark.parametrize("result", ["", "ys yz"])
@pytest.mark.parametrize("turned", [0, 1])
def test_qgemm(agrees, rng, turned, result):
    weights = scales("u1") | {
        "w": codes(rng, "i1", 12, 12, bits=7),
        "ws": abs(normal(rng, 12)) / 200,
        "wz": np.zeros(12, "i1"),
        "c": codes(rng, "i4", 12, bits=12),
    }
    nodes = contrib("QGemm", f"x xs xz w ws wz c {result}", alpha=0.7, transA=turned, transB=turned)
    agrees(nodes, {"x": codes(rng, "u1", 12, 12)}, weights)


POOL = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    ("op", "inputs", "given"),
    [
        ("QLinearAdd", "x xs xz w ws wz ys yz", {}),
        ("QLinearAdd", "x xs xz w ws wz ys", {}),
        ("QLinearMul", "x xs xz w ws wz ys yz", {}),
        ("QLinearSigmoid", "x xs xz ys yz", {}),
        ("QLinearLeakyRelu", "x xs xz ys yz", {"alpha": 0.2}),
        ("QLinearSoftmax", "x xs xz fine yz", {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", "x xs xz fine yz", {"opset": 11, "axis": 2}),
        ("QLinearSoftmax", "x xs xz ys yz", {"opset": 13}),
        ("QLinearConcat", "ys yz x xs xz x ws wz", {"axis": -2}),
        ("QLinearWhere", "flags x xs xz w ws wz ys yz", {}),
        ("QLinearGlobalAveragePool", "x xs xz fine yz", {}),
        ("QLinearGlobalAveragePool", "x xs xz fine yz", {"channels_last": 1}),
        ("QLinearAveragePool", "x xs xz ys yz", POOL),
        ("QLinearAveragePool", "x xs xz ys yz", POOL | {"count_include_pad": 1}),
        ("QLinearAveragePool", "x xs xz ys yz", POOL | {"channels_last": 1, "ceil_mode": 1}),
        ("NhwcMaxPool", "x", POOL),
        ("QLinearConv", "x xs xz k fine kz ys yz c", {"channels_last": 1, "pads": [1, 0, 1, 0]}),
        ("QLinearConv", "x xs xz k fine kz ys yz", {"strides": [2, 1]}),
        ("DequantizeLinear", "x xs xz", {}),
    ],
)
def test_operators_on_codes(agrees, rng, op, inputs, given, dtype):
    weights = scales(dtype) | {
        "w": codes(rng, dtype, 5, 4),
        "fine": f32(1 / 256),
        "flags": rng.random((5, 4)) < 0.5,
        "k": codes(rng, "i1", 6, 4, 3, 2, bits=7),
        "kz": np.int8(0),
        "c": codes(rng, "i4", 6, bits=12),
    }
    agrees(contrib(op, inputs, **given), {"x": codes(rng, dtype, 2, 4, 5, 4)}, weights)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", ml_dtypes.int4])
def test_quantize_and_dequantize_of_each_width(agrees, rng, dtype):
    weights = {"s": abs(normal(rng, 4)) / 9, "z": codes(rng, dtype, 4, bits=3)}
    nodes = [
        contrib("QuantizeLinear", "x s z", "q", axis=2),
        contrib("DequantizeLinear", "q s z", axis=2),
    ]
    agrees(nodes, {"x": normal(rng, 2, 3, 4)}, weights)


@pytest.mark.parametrize(
    ("op", "inputs", "given"),
    [
        ("Gelu", "x", {}),
        ("BiasGelu", "x b", {}),
        ("FastGelu", "x b", {}),
        ("FastGelu", "x", {}),
        ("QuickGelu", "x", {}),
        ("QuickGelu", "x", {"alpha": 1.0}),
        ("FusedMatMul", "x m", {"alpha": 0.3, "transB": 1}),
        ("FusedMatMul", "x x", {"transA": 1}),
        ("FusedMatMul", "x x", {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedMatMul", "x x", {"transBatchA": 1, "transA": 1}),
        ("FusedConv", "x k b", {"activation": "Relu", "pads": [1, 1, 1, 1]}),
        ("FusedConv", "x k b x", {"activation": "Tanh", "pads": [1, 1, 1, 1]}),
        ("FusedConv", "x k", {"activation": "Clip", "activation_params": [0.0, 6.0]}),
        ("FusedConv", "x k", {"activation": "LeakyRelu", "activation_params": [0.3]}),
        ("FusedConv", "x k", {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
        ("SimplifiedLayerNormalization", "x b", {"domain": "", "epsilon": 0.1}),
        ("LayerNormalization", "x b b", {"domain": "", "epsilon": 0.1}),
    ],
)
def test_fused_operators(agrees, rng, op, inputs, given):
    weights = {"b": normal(rng, 4), "m": normal(rng, 4, 4), "k": normal(rng, 4, 4, 3, 3)}
    agrees(contrib(op, inputs, **given), {"x": normal(rng, 4, 4, 4, 4)}, weights, opset=14)


@pytest.mark.parametrize(
    "given",
    [
        {"activation": "Relu", "transB": 1, "alpha": 0.5},
        {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.4, "beta": 2.0},
    ],
)
def test_fused_gemm(agrees, rng, given):
    weights = {"w": normal(rng, 4, 4), "b": normal(rng, 4)}
    agrees(contrib("FusedGemm", "x w b", **given), {"x": normal(rng, 3, 4)}, weights)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("SkipLayerNormalization", "x skip g b c"),
        ("SkipLayerNormalization", "x skip g"),
        ("SkipSimplifiedLayerNormalization", "x skip g c"),
    ],
)
def test_normalisation_of_a_sum(agrees, rng, op, inputs):
    feeds = {"x": normal(rng, 2, 3, 8), "skip": normal(rng, 2, 3, 8)}
    weights = {name: normal(rng, 8) for name in "gbc"}
    agrees(contrib(op, inputs, "y _ _ total", epsilon=0.01), feeds, weights, "y total")


MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)


@pytest.mark.parametrize("inputs", ["ids kinds w p k g b mask", "ids _ w p _ g b _ places"])
def test_embeddings_with_their_normalisation(agrees, rng, inputs):
    feeds = {
        name: codes(rng, "u1", 2, 5, bits=3).astype("i4") for name in ("ids", "kinds", "places")
    }
    weights = {name: normal(rng, 8, 6) for name in "wpk"} | {n: normal(rng, 6) for n in "gb"}
    nodes = contrib("EmbedLayerNormalization", inputs, "y lengths total")
    agrees(nodes, feeds | {"mask": MASK}, weights, "y lengths total")


def test_quantised_embeddings_with_their_normalisation(agrees, rng):
    feeds = {name: codes(rng, "u1", 2, 5, bits=3).astype("i4") for name in ("ids", "kinds")}
    weights = {n: codes(rng, "u1", 8, 6) for n in "wpk"} | {n: codes(rng, "u1", 6) for n in "gb"}
    weights |= {f"{name}s": abs(normal(rng)) / 50 for name in "wpkgb"}
    weights |= {f"{name}z": codes(rng, "u1") for name in "wpkgb"}
    inputs = "ids kinds w p k g b mask ws ps ks gs bs wz pz kz gz bz"
    nodes = contrib("QEmbedLayerNormalization", inputs, "y lengths")
    agrees(nodes, feeds | {"mask": MASK}, weights, "y lengths")


MASKS = {
    "flags": MASK,
    "ends": np.array([5, 3], np.int32),
    "ends and starts": np.array([5, 3, 2, 0], np.int32),
    "pairs": np.tril(MASK[:, None] * MASK[:, :, None]) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("given", [{}, {"scale": 0.2, "mask_filter_value": -2.0}])
def test_attention_under_each_kind_of_mask(agrees, rng, mask, given):
    weights = {"w": normal(rng, 6, 28) / 2, "b": normal(rng, 28), "extra": normal(rng, 1, 2, 5, 5)}
    given = given | {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 12]}
    feeds = {"x": normal(rng, 2, 5, 6), "mask": MASKS[mask]}
    agrees(contrib("Attention", "x w b mask _ extra", **given), feeds, weights)


@pytest.mark.parametrize("causal", [0, 1])
def test_quantised_attention(agrees, rng, causal):
    weights = scales("u1") | {"w": codes(rng, "u1", 8, 24), "b": normal(rng, 24), "ws": f32(0.003)}
    nodes = contrib("QAttention", "x w b xs ws mask xz wz", num_heads=2, unidirectional=causal)
    agrees(nodes, {"x": codes(rng, "u1", 2, 5, 8), "mask": MASK}, weights)


@pytest.mark.parametrize(
    ("inputs", "causal"), [("q k v b mask", 0), ("q k v", 1), ("q k v _ _ _ pk pv", 1)]
)
def test_multi_head_attention(agrees, rng, inputs, causal):
    feeds = {name: normal(rng, 2, 5, 8) for name in "qkv"} | {"mask": MASK}
    feeds |= {name: normal(rng, 2, 2, 3, 4) for name in ("pk", "pv")}
    outputs = "y keys values" if "pk" in inputs else "y"
    nodes = contrib("MultiHeadAttention", inputs, outputs, num_heads=2, unidirectional=causal)
    agrees(nodes, feeds, {"b": normal(rng, 24)}, outputs)


NBITS = {"K": 16, "N": 16, "block_size": 16}


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (contrib("MatMulNBits", "x w x _ w", **NBITS), "MatMulNBits with g_idx"),
        (contrib("MatMulNBits", "x w x", bits=3, **NBITS), "with 3 bits"),
        (contrib("MatMulNBits", "x w x", weight_prepacked=1, **NBITS), "weight_prepacked"),
        (contrib("MatMulNBits", "x w _", **NBITS), "without scales"),
        (contrib("MatMulNBits", "x w x", K=16, N=16), "block_size"),
        (contrib("Gelu", "x", approximate="tanh"), "Gelu .*approximate"),
        (contrib("FastGelu", "x", bias=1.0), "attribute 'bias'"),
        (contrib("FusedConv", "x x", activation="Mish"), "activation 'Mish'"),
        (contrib("FusedConv", "x x", activation="Relu", layout=1), "layout"),
        (contrib("FusedGemm", "x x", activation="Relu", activation_alpha=1.0), "alpha"),
        (contrib("QLinearConv", "w x w w x w x w", layout=1), "layout"),
        (contrib("Attention", "x x x", num_heads=1, do_rotary=1), "do_rotary"),
        (contrib("Attention", "x x x _ x", num_heads=1), "with past"),
        (contrib("SkipLayerNormalization", "x x x", "n y"), "output 2, 'y'"),
        (contrib("GroupQueryAttention", "x"), "com.microsoft.GroupQueryAttention"),
        (contrib("Conv", "x x", domain="com.microsoft.nchwc"), "ORT_ENABLE_EXTENDED"),
    ],
)
def test_a_form_that_is_not_implemented_is_refused_by_name(tmp_path, rng, refused, message):
    feeds = {"x": normal(rng, 16, 16)}
    path = saved(tmp_path / "m.onnx", [refused], feeds, {"w": codes(rng, "u1", 16, 8)})
    with pytest.raises(UnsupportedError, match=message):
        explorer.load(path, inputs=feeds, device="cpu")
