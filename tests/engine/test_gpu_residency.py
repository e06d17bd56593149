"""What stays on the GPU: packed weights, logits and the statistics of calibration."""

# ruff: noqa: F811 (the imported fixtures are arguments)

import contextlib
import gc

import numpy as np
import pytest

from explorer.analysis.refinement import gathering
from explorer.devices import CPU
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.layout import QuantLayout
from explorer.formats.presets import PRESETS
from explorer.quantize.methods.nearest import nearest
from explorer.quantize.packed import PackedWeight
from explorer.quantize.scales import best_scales
from tests.engine.test_gpu import counts, cupy  # noqa: F401
from tests.support import f32, node

FORMATS = [x for x in (PRESETS | GGUF_TYPES).values() if x.is_scaled and not x.per_token]
WORDS = 600


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_packed_weight_has_the_bits_of_its_values_and_about_its_own_size(cupy, backend, fmt, rng):
    for shape, axes in (((9, 256), (1,)), ((37, 5), (0,)))[: 1 if fmt.super_block else 2]:
        x = f32(rng.normal(size=shape) * 10.0 ** rng.integers(-6, 4, (shape[0], 1)))
        x[0, :2] = 0, -0.0
        weight = nearest("w", x, layout := QuantLayout.of_weight(fmt, axes))
        packed = PackedWeight.of(weight, backend)
        for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64):
            got, want = backend.download(packed.values(dtype)), weight.dequantized(fmt=dtype)
            np.testing.assert_array_equal(got, want)
            assert fmt.super_block or got.tobytes() == want.tobytes()  # With the signs of zeros.
        if x.size > 1000:  # Its scales may be wider than a file's, and it has a table of elements.
            assert packed.nbytes <= layout.bytes(shape) + x.size // 4 + 1024


def test_pools_peak_shows_what_narrow_weights_save(cupy, explore, rng):
    nodes = [node("MatMul", f"t{i} w{i}", f"t{i + 1}") for i in range(12)]
    weights = {f"w{i}": f32(rng.normal(size=(64, 64)) / 8) for i in range(12)}
    ex, peaks = explore(nodes, {"t0": f32(rng.normal(size=(1, 64)))}, weights, "t12"), {}
    for name in (None, "int8", "int4"):
        ex.set("*", "float16", weights=name)
        result = ex.run()
        peaks[name] = result.inference.peak_bytes
        # One weight at a time is unpacked, and each has a table of its elements.
        assert 0 < peaks[name] - result.memory.parameters < 2 * 64 * 64 + 12 * 1024 + 4096
    assert peaks["int4"] < 0.4 * peaks[None] < peaks["int8"] < 0.75 * peaks[None]


def language_model(rng):
    """One causal attention between a table of tokens and its transpose."""
    weights = {"table": f32(rng.normal(size=(WORDS, 8)))}
    weights |= {name: f32(rng.normal(size=(8, 8)) / 3) for name in ("wq", "wk", "wv")}
    nodes = [
        node("Gather", "table ids", "e"),
        *(node("MatMul", f"e w{name}", name) for name in "qkv"),
        node("Attention", "q k v", "a", is_causal=1, q_num_heads=1, kv_num_heads=1),
        node("Transpose", "table", "head"),
        node("MatMul", "a head", "logits"),
    ]
    return (
        nodes,
        [{"ids": rng.integers(WORDS, size=(2, 12))} for _ in range(3)],
        weights,
        "logits",
        23,
    )


def test_language_models_logits_are_reduced_on_the_device(counts, explore, rng):
    given, one_batch = language_model(rng), 2 * 12 * WORDS * 4
    counts.clear()
    ex = explore(*given)
    assert counts["bytes_to_host"] < one_batch
    ex.set("*", "float16", weights="int8")
    counts.clear()
    result = ex.run()
    ex.changes()
    ex.sensitivity(["int8"])
    assert counts["bytes_to_host"] < one_batch
    assert result.perplexity > 1
    assert result.kl_divergence > 0
    assert result.outputs["logits"].shape == (2, 12, WORDS)


def test_generating_copies_a_few_numbers_for_each_token(counts, explore, rng):
    ex = explore(*language_model(rng))
    ex.set("*", "float16", weights="int8")
    ex.run()
    counts.clear()
    assert len(ex.generate([1, 2, 3], 10).tokens) == 10
    assert counts["bytes_to_host"] <= 2 * 10 * 32


def test_percentile_of_calibration_copies_no_activation(counts, explore, rng):
    x = f32(rng.integers(-9, 9, (512, 64)))
    ex = explore([node("MatMul", "x w", "y")], {"x": x}, {"w": f32(rng.normal(size=(64, 1)))})
    counts.clear()
    ex.calibrate(percentile=99)
    ex.set("*", inputs="int8")
    ex.run()
    assert counts["bytes_to_host"] < x.nbytes / 10


@pytest.mark.parametrize(
    "fmt", [x for x in FORMATS if x.super_block or x.scale.is_searched], ids=str
)
def test_searched_scales_have_the_bits_of_the_cpus(cupy, fmt, rng):
    for shape, axes in (((9, 512), (1,)), ((150, 5), (0,))):
        x = f32(rng.standard_t(3, shape) * 10.0 ** rng.integers(-9, 5, (shape[0], 1)))
        x[1], x[2, :3], x[3] = 0, (-0.0, 1, -1), abs(x[3])
        layout = QuantLayout.of_weight(fmt, axes)
        got, want = nearest("w", x, layout, cupy.asarray(x)), nearest("w", x, layout)
        assert got.codes().tobytes() == want.codes().tobytes()
        np.testing.assert_equal(got.scales, want.scales)
        if not fmt.super_block:
            x[4, :3], importance = (np.inf, np.nan, 3e38), f32(rng.random(shape))
            got = best_scales(cupy.asarray(x), layout, cupy.asarray(importance)).on_host()
            np.testing.assert_equal(got, best_scales(x, layout, importance))


def layers(rng, count, width):
    nodes = [node("MatMul", f"t{i} w{i}", f"t{i + 1}") for i in range(count)]
    weights = {f"w{i}": f32(rng.normal(size=(width, width)) / width**0.5) for i in range(count)}
    return nodes, weights, f"t{count}"


def correlated(rng, width, *counts):
    mixing = rng.normal(size=(width, width)) * np.geomspace(1, 0.01, width)[:, None]
    return [{"t0": f32(rng.normal(size=(n, 16, width)) @ mixing)} for n in counts]


@pytest.mark.parametrize(
    "formats", [{"weights": "int4"}, {"weights": "q4_0"}, {"weights": "int8", "inputs": "uint8"}]
)
def test_refining_copies_only_codes_and_vectors(counts, explore, rng, formats, monkeypatch):
    monkeypatch.setattr(gathering, "_STAGE_BYTES", (1, 1))  # Each layer is then a stage.
    nodes, weights, last = layers(rng, 3, 192)
    nodes.append(node("ReduceMean", last, "y", axes=[1, 2]))
    x, seen = correlated(rng, 192, 8, 32)
    ex = explore(nodes, x, weights, "y", 17, calibration=seen)
    ex.set("*", **formats)
    ex.run()
    counts.clear()
    result = ex.refine()
    assert any(layer.refined for layer in result.layers.values())
    # The Hessians, the weights or their held-out rows would each take at least this.
    assert counts["bytes_to_host"] < sum(w.nbytes for w in weights.values())


def test_a_weight_too_large_to_fit_on_the_gpu_is_fitted_on_the_host(
    cupy, explore, rng, monkeypatch
):
    nodes, weights, last = layers(rng, 2, 64)
    x, seen = correlated(rng, 64, 8, 32)
    drifts = []
    for copies in (1, 2**40):
        monkeypatch.setattr(gathering, "_WEIGHT_COPIES", copies)
        ex = explore(nodes, x, weights, last, calibration=seen)
        ex.set("*", "int4")
        drifts.append((ex.run().drift, ex.refine().drift))
    assert drifts[0][1] < 0.7 * drifts[0][0]
    assert drifts[1] == pytest.approx(drifts[0], rel=0.05)


@contextlib.contextmanager
def room_for(cupy, size):
    gc.collect()
    (pool := cupy.get_default_memory_pool()).free_all_blocks()
    pool.set_limit(pool.total_bytes() + size)
    try:
        yield
    finally:
        pool.set_limit(0)


def test_a_model_that_fits_only_when_packed_can_be_explored(cupy, counts, explore, rng):
    nodes, weights, last = layers(rng, 40, 128)
    size = sum(w.nbytes for w in weights.values())
    given = nodes, {"t0": f32(rng.normal(size=(2, 128)))}, weights, last
    ex = explore(*given)
    ex.set("*", "float16", weights="int4")
    want = ex.run().drift, ex.run().outputs[last]
    ex.close()
    del ex
    with room_for(cupy, size // 3):
        ex = explore(*given)
        ex.set("*", "float16", weights="int4")
        result = ex.run()
        assert result.drift == want[0]
        np.testing.assert_array_equal(result.outputs[last], want[1])
        assert result.inference.peak_bytes < size / 5
        counts.clear()
        ex.set(ex.layers[0], "bfloat16", weights="int4")
        ex.run()
        # The reference's weights come from the host once more, and the packed ones do not.
        assert counts["bytes_to_device"] < 1.05 * size


def test_the_host_searches_for_scales_where_the_gpu_has_no_room(cupy, explore, rng):
    nodes, weights, last = layers(rng, 1, 256)
    x, layout = f32(rng.normal(size=(2, 256))), QuantLayout.of_weight(GGUF_TYPES["q6_k"], (0,))
    with room_for(cupy, 4 * weights["w0"].nbytes):
        ex = explore(nodes, {"t0": x}, weights, last)
        ex.set("*", "q6_k")
        want = x @ nearest("w", weights["w0"], layout).dequantized()
        np.testing.assert_allclose(ex.run().outputs[last], want, atol=1e-5)


def test_the_host_refines_where_the_gpu_runs_out_of_memory(cupy, explore, rng, monkeypatch):
    for estimate in ("_WEIGHT_COPIES", "_STATISTICS_COPIES"):
        monkeypatch.setattr(gathering, estimate, 0)
    x, seen = correlated(rng, 32, 4, 16)
    weights = {"w": f32(rng.normal(size=(32, 1024)))}
    on_host = []
    monkeypatch.setattr(CPU, "for_each", lambda work, tasks: on_host.extend(map(work, tasks)))
    with room_for(cupy, 14 * 2**20):
        ex = explore([node("MatMul", "t0 w", "y")], x, weights, calibration=seen)
        ex.set("*", "int4")
        assert ex.run().drift > ex.refine().drift
    assert on_host


def test_refining_leaves_a_pruned_channel_at_zero(explore, rng):
    x, seen = correlated(rng, 64, 4, 32)
    (w := f32(rng.normal(size=(64, 1100))))[:, 7] = 0
    ex = explore([node("MatMul", "t0 w", "y")], x, {"w": w}, calibration=seen)
    ex.set("*", "mxfp4")
    result = ex.refine()
    assert any(layer.refined for layer in result.layers.values())
    assert not result.outputs["y"][..., 7].any()
