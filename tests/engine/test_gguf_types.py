"""GGUF's block types as formats, judged by the gguf package."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import explorer
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.layout import QuantLayout
from explorer.quantize.gguf_packing import packed, unpacked
from explorer.quantize.methods.nearest import nearest
from tests.exports.judges import assert_reloads
from tests.support import drift_of, f32, node, only


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


def fit(name, w):
    return nearest("w", w, QuantLayout(GGUF_TYPES[name], (1,)))


@pytest.mark.parametrize("name", GGUF_TYPES)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    size=st.sampled_from([0, 1e-9, 1e-3, 1, 1e4, 1e30]),
    shift=st.sampled_from([0, 5, -5]),
)
def test_gguf_reads_our_bytes_as_we_do(name, seed, size, shift):
    rng = np.random.default_rng(seed)
    w = f32((rng.standard_t(3, (3, 512)) + shift) * size)
    w[0, :40] = 0
    weight = fit(name, w)
    assert packed(weight).size == weight.layout.bytes(w.shape)
    np.testing.assert_array_equal(
        gguf.dequantize(packed(weight), kind_of(name)), weight.dequantized()
    )
    assert np.isfinite(weight.dequantized()).all()
    if size in (1e-3, 1):
        assert drift_of(weight.dequantized(), w) < 2.5 / 2 ** GGUF_TYPES[name].element.bits


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_we_read_any_bytes_as_gguf_does(rng, name):
    layout = QuantLayout(GGUF_TYPES[name], (1,))
    data = rng.integers(0, 256, (8, layout.bytes((1, 512))), np.uint8)
    with np.errstate(invalid="ignore"):
        got = unpacked("w", layout, data, (8, 512)).dequantized()
        np.testing.assert_array_equal(got, gguf.dequantize(data, kind_of(name)))


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q5_1", "q4_0", "q4_1"])
def test_the_error_is_below_that_of_ggufs_own_rounding(rng, name):
    w = f32(rng.standard_t(5, (32, 256)))
    theirs = gguf.dequantize(gguf.quantize(w, kind_of(name)), kind_of(name))
    assert drift_of(fit(name, w).dequantized(), w) < 0.97 * drift_of(theirs, w)


@pytest.mark.parametrize(
    ("name", "plain", "cost"),
    [
        ("q4_k", "q4_1", 1.03),
        ("q5_k", "q5_1", 1.06),
        ("iq4_xs", "iq4_nl", 1.03),
        ("iq4_nl", "q4_0", 0.92),
    ],
)
def test_levels_and_tables_lose_little_against_plain_blocks(rng, name, plain, cost):
    w = f32(rng.standard_t(5, (32, 256)))
    errors = [drift_of(fit(each, w).dequantized(), w) for each in (name, plain)]
    assert errors[0] < cost * errors[1]


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_type_is_run_refined_and_saved_like_any_format(explore, rng, tmp_path, name):
    """Its rows are no multiple of a block, and the weight has its inputs first."""
    mixing = rng.normal(size=(40, 40)) * np.geomspace(1, 0.02, 40)[:, None]
    inputs, seen = ({"x": f32(rng.normal(size=(count, 40)) @ mixing)} for count in (32, 400))
    w = f32(rng.normal(size=(40, 24)))
    ex = explore([node("MatMul", "x w", "y")], inputs, {"w": w}, calibration=seen)
    ex.set("*", name.upper())
    before, fmt = ex.run(), GGUF_TYPES[name]
    assert drift_of(only(before.outputs), inputs["x"] @ fit(name, w.T).dequantized().T) < 1e-6
    size = gguf.GGML_QUANT_SIZES[kind_of(name)][1]
    assert before.memory.parameters == 24 * size * (2 if fmt.super_block == 32 else 1)
    assert ex.refine().drift < 0.85 * before.drift
    assert_reloads(ex, ex.export(tmp_path / "m.safetensors"), inputs)
    with pytest.raises(explorer.ExplorerError, match=f"ONNX cannot hold {name} weights"):
        ex.export(tmp_path / "m.onnx")


def test_a_type_is_for_finite_weights_alone(explore):
    ex = explore([node("MatMul", "x w", "y")], {"x": f32([[1]])}, {"w": f32([[1, np.inf]])})
    with pytest.raises(explorer.ExplorerError, match="q4_k is for weights"):
        ex.set("*", inputs="q4_k")
    ex.set("*", "q4_k")
    with pytest.raises(explorer.ExplorerError, match="infinities, which q4_k cannot hold"):
        ex.run()
