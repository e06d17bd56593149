"""Each format in an ONNX export, judged by ONNX Runtime and by onnx.reference."""

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, FloatFormat, nn
from tests.exports.judges import (
    as_specified,
    assert_reloads,
    in_reference,
    in_runtime,
    operators,
    saved,
)
from tests.support import drift_of, f32, mxnet_export, node, only

# The type of the elements in the file, and the opset that brought it.
WEIGHTS = {
    "int8": ("INT8", 13),
    "float8_e4m3fn": ("FLOAT8E4M3FN", 19),
    "float8_e5m2": ("FLOAT8E5M2", 19),
    "int4": ("INT4", 21),
    "int4_g5": ("INT4", 21),
    "nvfp4": ("FLOAT4E2M1", 23),
    "mxfp8": ("FLOAT8E4M3FN", 24),
    "mxfp4": ("FLOAT4E2M1", 24),
}


@pytest.fixture
def products(explore, rng):
    """Every kind of product, with lengths that no block divides."""
    shapes = {
        "grouped": (6, 2, 3, 3),
        "up": (6, 10, 2, 2),
        "batched": (10, 49, 3),
        "rows": (37, 30),
        "columns": (37, 35),
        "table": (9, 35),
        "vector": (35,),
    }
    nodes = [
        node("Conv", "x grouped", "a", "conv", group=2, pads=[1] * 4),
        node("ConvTranspose", "a up", "b", "deconv"),
        node("Reshape", "b lines", "c"),
        node("MatMul", "c batched", "d", "batched"),
        node("Flatten", "d", "e"),
        node("Gemm", "e rows", "f", "linear", transB=1),
        node("MatMul", "f columns", "g", "dense"),
        node("Gather", "table ids", "h", "embedding"),
        node("Add", "g h", "y", "add"),
        node("MatMul", "y vector", "score", "score"),
    ]
    weights = {name: f32(rng.normal(size=shape)) / 4 for name, shape in shapes.items()}
    inputs = {"x": f32(rng.normal(size=(8, 4, 6, 6))), "ids": np.arange(8)}
    weights["lines"] = np.array([0, 10, 1, 49])
    return explore(nodes, inputs, weights, "y score", opset=13), inputs


@pytest.mark.parametrize("name", WEIGHTS)
def test_narrow_weights_are_stored_so_and_run_as_shown(products, export, name):
    (ex, inputs), (element, opset) = products, WEIGHTS[name]
    ex.set("*", name)
    result, written = ex.run(), export(ex)
    model = saved(written)
    types = {x.name: x.DataType.Name(x.data_type) for x in model.graph.initializer}
    assert {types[name] for name in ("grouped", "up", "batched", "rows")} == {element}
    assert types["table"] == ("INT8" if name == "int8" else element if "fp4" in name else "UINT8")
    assert sum(len(x.raw_data) for x in model.graph.initializer) == result.memory.parameters
    assert (written.bytes, written.dtypes) == (result.memory.parameters, {name: 7, "int64": 1})
    assert (written.opset, written.drift) == (opset, result.drift)
    assert result.drift > 1e-3
    for judge in [as_specified] * (opset < 23) + [in_reference] * (opset > 13):
        for got, want in zip(judge(written, inputs), result.outputs.values(), strict=True):
            assert drift_of(got, want) < 1e-5
    assert_reloads(ex, written, inputs)


@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_quantised_inputs_keep_their_calibrated_scales(products, export, name):
    ex, inputs = products
    ex.set("*", weights=name, inputs=name)
    ex.calibrate(99)
    written = export(ex)
    assert operators(written).count("QuantizeLinear") == 6
    # Larger inputs than those of the calibration must clip alike.
    louder = inputs | {"x": 3 * inputs["x"]}
    for batch, run in ((inputs, ex), (louder, explorer.load(written, inputs=louder, device="cpu"))):
        want = run.run().outputs["y"]
        assert drift_of(as_specified(written, batch)[0], want) < ex.run().drift / 5
    assert_reloads(ex, written, inputs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("narrow", [{}, {"weights": "int8", "inputs": "int8"}])
def test_dtypes_run_as_shown_in_the_reference_evaluator(products, export, dtype, narrow):
    ex, inputs = products
    ex.set("*", dtype, **narrow)
    result, written = ex.run(), export(ex)
    y, _ = in_reference(written, inputs)
    assert y.dtype == np.float32
    assert drift_of(y, result.outputs["y"]) < max(1.5 * result.drift, 1e-7)
    assert drift_of(y, result.reference["y"]) == pytest.approx(
        drift_of(result.outputs["y"], result.reference["y"]), rel=0.4, abs=1e-7
    )
    if not narrow:
        assert operators(written).count("Cast") == 3  # The input and the two outputs.
    assert_reloads(ex, written, inputs)


@pytest.mark.parametrize("name", ["int8", "int4", "float8_e4m3fn", "float16"])
def test_mxnets_resnet_runs_as_shown(export, name):
    symbol, params, inputs, _ = mxnet_export("cifar_resnet20_v1_float32")
    batch = {"data": inputs[0][:2]}
    ex = explorer.load(symbol, params, inputs=batch, device="cpu")
    ex.set("*", name)
    judge, limit = (in_reference, 2 * ex.run().drift) if name == "float16" else (as_specified, 1e-4)
    assert drift_of(judge(export(ex), batch)[0], only(ex.run().outputs)) < limit


@pytest.mark.parametrize("name", ["int8", "int4_g4", "float8_e5m2"])
@pytest.mark.parametrize("group", [2, 6])
def test_grouped_transposed_convolution_runs_as_shown(explore, export, rng, name, group):
    """onnx.reference cannot run one."""
    inputs, weights = {"x": f32(rng.normal(size=(2, 6, 4, 4)))}, f32(rng.normal(size=(6, 5, 3, 3)))
    ex = explore([node("ConvTranspose", "x w", "y", group=group)], inputs, {"w": weights})
    ex.set("*", name)
    assert drift_of(in_runtime(export(ex), inputs)[0], only(ex.run().outputs)) < 1e-5


def test_export_is_checked_on_the_device_of_the_run(export, device, rng):
    net, inputs = nn.Dense(3), {"data": f32(rng.normal(size=(2, 40)))}
    net.initialize()
    ex = explorer.load(net, inputs=inputs, device=device, target="onnxruntime")
    ex.set("*", "int4")
    assert drift_of(in_runtime(export(ex), inputs)[0], only(ex.run().outputs)) < 1e-5


def test_dequantised_values_saturate_in_a_float16_layer(explore, export):
    inputs = {"x": f32([[1e-3]])}
    ex = explore([node("MatMul", "x w", "y")], inputs, {"w": f32([[1e5, -1e5]])})
    ex.set("*", "float16", weights="int8")
    np.testing.assert_array_equal(in_reference(export(ex), inputs)[0], only(ex.run().outputs))
    assert np.isfinite(only(ex.run().outputs)).all()


@pytest.mark.parametrize("activation", [("Relu", "x"), ("Clip", "x low high")])
def test_float8_inputs_survive_onnx_runtimes_optimiser(explore, export, rng, activation):
    inputs, weights = {"x": f32(rng.normal(size=(4, 8)))}, {"w": f32(rng.normal(size=(8, 3)))}
    nodes = [node(*activation, "a"), node("MatMul", "a w", "y")]
    ex = explore(nodes, inputs, weights | {"low": f32(0), "high": f32(1)})
    ex.set("*", inputs="float8_e4m3fn")
    assert drift_of(in_runtime(export(ex), inputs)[0], only(ex.run().outputs)) < 1e-5


def test_formats_that_onnx_lacks_are_refused_with_their_layers(products, export, tmp_path):
    ex, _ = products
    before = (path := export(ex).paths[0]).read_bytes()
    ex.set("conv", FloatFormat(exponent_bits=5, mantissa_bits=6))
    ex.set("linear", weights="tf32")
    ex.set("de*", inputs="mxfp8")
    ex.set("add", inputs="mxfp8")  # It has no product.
    reasons = r"float_e5m6 \(conv\); mxfp8 inputs \(deconv, dense\); tf32 weights \(linear\)\."
    with pytest.raises(ExplorerError, match=reasons):
        export(ex)
    assert path.read_bytes() == before


def test_inputs_inside_a_fused_attention_are_refused(explore, export, rng):
    inputs = {"x": f32(rng.normal(size=(1, 2, 3, 4)))}
    ex = explore([node("Attention", "x x x", "y", "attend")], inputs, opset=23)
    assert drift_of(in_runtime(export(ex), inputs)[0], only(ex.run().outputs)) < 1e-5
    ex.set("*", inputs="int8")
    with pytest.raises(ExplorerError, match=r"int8 inputs inside a fused Attention \(attend\)"):
        export(ex)
