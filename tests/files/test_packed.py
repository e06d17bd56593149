"""Exports to safetensors with weights below 16 bits."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors

import explorer
from explorer import ExplorerError, FloatFormat, Plan, nn
from explorer.storage.safetensors import read_tensors, write_tensors
from tests import formats_reference as reference
from tests.support import DATA, f32, mxnet_export, node, only


def network():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(5, 3), nn.BatchNorm(), nn.Conv2DTranspose(3, 2), nn.Flatten(), nn.Dense(7))
    net.initialize()
    return net


@pytest.fixture
def x(rng):
    return f32(rng.normal(size=(4, 5, 5, 5)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*reference.NAMES, "int4_g7"])
def test_it_holds_the_counted_bytes_and_reloads_bit_identically(tmp_path, device, x, name, dtype):
    ex = explorer.load(network(), inputs=x, device=device)
    ex.set("*", dtype, weights=name, inputs=name)
    result, path = ex.run(), ex.export(tmp_path / "m.safetensors")
    tensors = safetensors.deserialize((tmp_path / "m.safetensors").read_bytes())
    assert sum(len(tensor["data"]) for _, tensor in tensors) == result.memory.parameters

    for source in ([path], [network(), path]):
        again = explorer.load(*source, inputs=x, device=device)
        assert again.plan == ex.plan
        assert again.run().memory.parameters == result.memory.parameters
        np.testing.assert_array_equal(only(again.run().outputs), only(result.outputs))
    rewritten = safetensors.deserialize(
        again.export(tmp_path / "n.safetensors").paths[0].read_bytes()
    )
    assert dict(rewritten) == dict(tensors)


def test_another_program_can_decode_the_tensors(explore, rng, tmp_path):
    w = f32(rng.normal(size=(3, 64)))
    ex = explore([node("Gemm", "x w", "y", transB=1)], {"x": w}, {"w": w})

    def exported(name):
        ex.set("*", name)
        return read_tensors(ex.export(tmp_path / "m.safetensors").paths[0])[0]

    found = exported("int8")
    np.testing.assert_array_equal(found["w"] * found["w_scale"], reference.narrowed(w, "int8"))
    found = exported("mxfp4")
    codes = np.stack([found["w"] & 15, found["w"] >> 4], -1).reshape(3, 64)
    values = f32(codes.view(ml_dtypes.float4_e2m1fn)) * 2.0 ** (f32(found["w_scale"]) - 127).repeat(
        32, 1
    )
    np.testing.assert_array_equal(values, reference.narrowed(w, "mxfp4"))


def test_a_tie_in_three_formats_and_a_custom_dtype_survive(explore, device, rng, tmp_path):
    nodes = [node("MatMul", f"{a} w", b, b) for a, b in zip("xab", "aby", strict=True)]
    inputs = {"x": f32(rng.normal(size=(2, 9)))}
    ex = explore(nodes, inputs, {"w": f32(rng.normal(size=(9, 9)))})
    ex.plan = {"a": "int4", "b": FloatFormat(exponent_bits=5, mantissa_bits=5), "y": "int8"}
    written = ex.export(tmp_path / "m.safetensors")
    assert written.bytes == ex.run().memory.parameters == (41 + 18) + 112 + (81 + 36)
    again = explorer.load(written, inputs=inputs, device=device)
    np.testing.assert_array_equal(only(again.run().outputs), only(ex.run().outputs))
    assert "already float_e5m5 and int4 and int8" in again.run().notes[0]


def test_it_loads_into_a_float_block_only_with_cast_dtype(tmp_path, x):
    ex = explorer.load(network(), inputs=x, device="cpu")
    ex.set("*", "nvfp4")
    path, net = ex.export(tmp_path / "m.safetensors"), network()
    with pytest.raises(ExplorerError, match=r"as nvfp4\. Pass cast_dtype=True"):
        net.load_parameters(path)
    net.load_parameters(path, cast_dtype=True)
    np.testing.assert_allclose(net(x).asnumpy(), only(ex.run().outputs), rtol=1e-6)
    with pytest.raises(ExplorerError, match="A Block holds float64"):
        net.cast(ex.plan)
    with pytest.raises(ExplorerError, match="only emulated"):
        net.cast(FloatFormat(exponent_bits=4, mantissa_bits=4))
    with pytest.raises(ExplorerError, match="0, 2, 4"):
        ex.export(tmp_path / "m-symbol.json")


def test_it_restores_its_plan_as_the_checkpoint_of_a_symbol(tmp_path):
    symbol, params, inputs, _ = mxnet_export("lstm_tagger")
    ex = explorer.load(symbol, params, inputs=inputs, device="cpu")
    ex.set("*", "float16", weights="int4")
    written = ex.export(tmp_path / "m.safetensors")
    assert written.dtypes["int4"] == 4
    again = explorer.load(symbol, written, inputs=inputs, device="cpu")
    assert again.plan == ex.plan
    np.testing.assert_equal(again.run().outputs, ex.run().outputs)
    assert f"a drift of {written.drift:.2g}." in again.run().notes[-1]


def test_an_export_of_an_export_does_not_claim_less_drift(tmp_path, x):
    ex = explorer.load(network(), inputs=x, device="cpu")
    ex.set("*", "int4")
    first = ex.export(tmp_path / "first.safetensors")
    again = explorer.load(first, inputs=x, device="cpu")
    second = again.export(tmp_path / "second.safetensors")
    assert f"a drift of {first.drift:.2g}." in second.notes[-1]
    assert explorer.load(second, inputs=x, device="cpu").run().notes == again.run().notes
    again.set("*", "float16", weights="int4")
    third = explorer.load(again.export(tmp_path / "third.safetensors"), inputs=x, device="cpu")
    assert "measured" not in third.run().notes[-1]


def test_the_references_file_is_not_replaced_by_accident(tmp_path, x):
    ex = explorer.load(network(), inputs=x, device="cpu")
    original = ex.export(tmp_path / "original.safetensors")
    ex.set("*", "int4")
    narrow = ex.export(tmp_path / "narrow.safetensors")
    again = explorer.load(narrow, inputs=x, reference=original, device="cpu")
    with pytest.raises(ExplorerError, match="overwrite=True"):
        again.export(original)


def test_nan_is_refused_where_the_format_has_none(explore, tmp_path):
    ex = explore([node("MatMul", "x w", "y")], {"x": f32([[1]])}, {"w": f32([[1, np.nan]])})
    ex.set("*", "int8")
    with pytest.raises(ExplorerError, match="w has NaNs, which int8 cannot hold"):
        ex.export(tmp_path / "m.safetensors")
    assert not (tmp_path / "m.safetensors").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [10**9, 10**9]},
        {"axes": [7]},
        {"axes": []},
        {"scales": []},
        {"format": "int8"},
        {"of": "v"},
    ],
)
def test_a_description_that_does_not_fit_is_refused(explore, rng, tmp_path, change):
    w = f32(rng.normal(size=(4, 4)))
    ex = explore([node("MatMul", "x w", "y")], {"x": w}, {"w": w})
    ex.set("*", "int4")
    (path,) = ex.export(tmp_path / "m.safetensors").paths
    tensors, metadata = read_tensors(path)
    entry = json.loads(metadata["precision_explorer.packing"])["w"] | change
    write_tensors(
        path, tensors, metadata | {"precision_explorer.packing": json.dumps({"w": entry})}
    )
    with pytest.raises(ExplorerError, match="is corrupt"):
        explorer.load(path, inputs=w)


def test_packed_checkpoint_and_plan_of_version_1_open(device):
    saved = np.load(DATA / "packed-v1.npz")
    ex = explorer.load(DATA / "packed-v1.safetensors", inputs=saved["x"], device=device)
    plan = Plan.load(DATA / "packed-plan-v1.json")
    assert (ex.plan, ex.plan.calibration) == (plan, plan.calibration)
    assert {str(each.weights) for each in plan.values()} > {
        *"tf32 float8_e4m3fn float8_e5m2 int8 int4_absmax mxfp8 mxfp4 nvfp4".split()
    }
    for name, y in ex.run().outputs.items():
        np.testing.assert_allclose(y, saved[name], atol=1e-5)
