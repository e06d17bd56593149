"""The devices' fused kernels, against each operator's plain definition in float64."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

from explorer.devices import CPU
from explorer.devices.base import StatsRequest
from explorer.devices.fusion import Formula
from explorer.devices.statistics import ScoreRows, Statistics
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat
from explorer.objectives.metrics import kl_divergences
from explorer.ops import find_operator
from explorer.ops.calling import compute
from explorer.plan.precision import Precision
from tests.support import f32

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("fusing"),
]

IMAGE = (2, 4, 9, 11)
CASES = [
    ("Neg", [(3, 70)], {}),
    ("Add", [(3, 5, 70), (70,)], {}),
    ("Add", [(2, 1, 3, 1), (4, 1, 600)], {}),
    ("Sub", [(), (3, 700)], {}),
    ("Sub", [(), ()], {}),
    ("Mul", [(2, 1, 2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2, 1, 2)], {}),
    ("Div", [(40, 33), (40, 1)], {}),
    ("Pow", [(40, 33), (33,)], {}),
    ("Clip", [(40, 33), (), ()], {}),
    *[(op, [(1100,)], {}) for op in ("Relu", "Sigmoid", "HardSwish", "Erf", "Gelu")],
    *[(op, [(1100,)], {}) for op in ("Sqrt", "Reciprocal")],
    ("ReduceMean", [(3, 900, 37)], {"axes": [-1]}),
    ("ReduceMean", [(3, 40_000)], {"axes": [1], "keepdims": 0}),
    ("ReduceMean", [(70,)], {"keepdims": 0}),
    ("Gelu", [(1100,)], {"approximate": "tanh"}),
    ("Swish", [(1100,)], {"alpha": 1.7}),
    *[("Softmax", [shape], {}) for shape in ((3, 30, 37), (40, 1), (5, 2100))],
    ("LayerNormalization", [(3, 9, 37), (37,), (37,)], {"epsilon": 0.1}),
    ("LayerNormalization", [(5, 2100), (2100,)], {}),
    ("BatchNormalization", [IMAGE, *[(4,)] * 4], {"epsilon": 9.0}),
    ("BatchNormalization", [(3, 5, 41, 67), *[(5,)] * 4], {"epsilon": 9.0}),
    ("BatchNormalization", [(3, 1, 700), *[(1,)] * 4], {"epsilon": 9.0}),
    ("BatchNormalization", [(30, 4), *[(4,)] * 4], {"epsilon": 9.0, "unit_scale": 1}),
    ("Gemm", [(7, 5), (6, 5), (6,)], {"transB": 1, "alpha": 0.5}),
    ("Einsum", [(2, 5, 3, 4), (2, 6, 3, 4)], {"equation": "bqhd,bkhd->bhqk"}),
    ("Einsum", [(2, 3, 4), (5, 4, 3)], {"equation": "...ij, kji -> k..."}),
    ("Einsum", [(4,), (4,)], {"equation": "i,i"}),
    ("Conv", [IMAGE, (6, 4, 3, 3), (6,)], {"pads": [1, 1, 1, 1]}),
    ("Conv", [IMAGE, (6, 4, 1, 1)], {}),
    ("Conv", [IMAGE, (6, 2, 1, 1)], {"group": 2}),
    ("Conv", [IMAGE, (6, 4, 1, 1)], {"strides": [2, 2]}),
    ("Conv", [IMAGE, (6, 4, 1, 1)], {"pads": [0, 0, 3, 1]}),
    ("Conv", [IMAGE, (6, 4, 2, 3)], {"strides": [3, 2], "pads": [4, 0, 0, 5]}),
    ("Conv", [IMAGE, (6, 2, 3, 2)], {"group": 2, "dilations": [2, 3], "strides": [1, 2]}),
    ("Conv", [IMAGE, (8, 1, 3, 3), (8,)], {"group": 4, "auto_pad": "SAME_LOWER"}),
    ("Conv", [(1, 2, 40, 50), (2, 1, 5, 3)], {"group": 2, "strides": [1, 2]}),
    ("Conv", [(2, 3, 50), (5, 3, 4), (5,)], {"strides": [3], "pads": [2, 1]}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("MaxPool", [(2, 3, 20)], {"kernel_shape": [3], "dilations": [2]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2]}),
]


def fused(backend, op, inputs, attributes):
    operator = find_operator(op)
    (formula,) = compute(operator, inputs, attributes, 1, backend, verify=True, fuse=True)
    assert isinstance(formula, Formula)
    return backend.download(backend.round(formula, FLOAT32, overwrite=True))


def plain(op, inputs, attributes):
    y = find_operator(op)(*(x.astype(np.float64) for x in inputs), **attributes)
    return y[0] if isinstance(y, tuple) else y


def measured(backend, x, fmt, *, floor=None, **arrays):
    table = backend.statistics_table(1)
    probe = StatsRequest(table[0], floor=floor, **{k: backend.upload(v) for k, v in arrays.items()})
    y = backend.round(Formula.of("relu", backend.upload(x)), fmt, probe=probe)
    return backend.download(y), Statistics.from_row(backend.download(table)[0])


@pytest.mark.parametrize(("op", "shapes", "attributes"), CASES, ids=str)
def test_fused_operator_matches_its_definition(backend, op, shapes, attributes, rng):
    for fmt, special in zip((FLOAT32, FLOAT16, BFLOAT16), (np.inf, np.nan, -np.inf), strict=True):
        inputs = [np.array(2 * rng.normal(size=shape), fmt.dtype) for shape in shapes]
        for spoiled in (None, 0, -1):
            if spoiled is not None:
                inputs[spoiled].flat[rng.integers(inputs[spoiled].size)] = special
            on_device = [backend.upload(x.copy()) for x in inputs]
            got = fused(backend, op, on_device, attributes)
            want = plain(op, inputs, attributes)
            np.testing.assert_allclose(got, f32(want), rtol=2e-6, atol=3e-5, strict=True)
            for before, after in zip(inputs, on_device, strict=True):
                np.testing.assert_array_equal(backend.download(after), f32(before))


@pytest.mark.parametrize("op", ["Add", "Softmax", "Conv"])
def test_transposed_reversed_and_expanded_operands_are_read_rightly(backend, op, rng):
    x = f32(rng.normal(size=(3, 3, 3, 3)))

    def views(x, xp):
        second = xp.broadcast_to(x[0, :, ::-1, 1:2], x.shape)
        return [x.transpose(3, 0, 2, 1)[:, ::-1], second][: 1 if op == "Softmax" else 2]

    got = fused(backend, op, views(backend.upload(x), backend.xp), {})
    np.testing.assert_allclose(got, plain(op, views(x, np), {}), atol=1e-5)


@pytest.mark.parametrize("exponent", [2, 3])
def test_squares_and_cubes_are_rounded_correctly(exponent, rng):
    x = f32([*rng.normal(size=999), -0.0, 1e30, -np.inf, np.nan])
    got = fused(CPU, "Pow", [x, f32(exponent)], {})
    np.testing.assert_array_equal(got, f32(x.astype(float) ** exponent))


@pytest.mark.parametrize(
    ("op", "exact", "ulps"), [("Erf", scipy.special.erf, 2), ("Sigmoid", scipy.special.expit, 3)]
)
def test_polynomials_are_within_a_few_ulps_everywhere(op, exact, ulps, rng):
    x = np.concatenate(
        [np.linspace(-87, 9, 2**20, dtype="f4"), np.frombuffer(rng.bytes(2**20), "f4")]
    )
    x = x[(x > -87) | (x < -104) | (op == "Erf")]  # Between those, 1 + exp(-x) overflows.
    x = x[~np.isnan(x)]
    want = exact(x.astype(float))
    assert (abs(fused(CPU, op, [x], {}) - want) <= ulps * np.spacing(abs(f32(want)))).all()


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16], ids=str)
def test_attention_does_not_round_its_probabilities(backend, fmt, rng):
    shares = f32(scipy.special.softmax(3 * rng.normal(size=(2, 3, 5, 9)), -1))
    values = rng.normal(size=(2, 3, 9, 4)).astype(fmt.dtype)
    values[0, 0, 0, 0] = np.inf
    got = backend.download(backend.weigh(backend.upload(shares), backend.upload(values)))
    np.testing.assert_allclose(got, shares.astype(float) @ values.astype(float), atol=5e-7)


def test_softmax_underflows_gradually():
    x = np.stack([np.zeros(999, "f4"), np.linspace(-110, -80, 999, dtype="f4")], 1)
    got, want = fused(CPU, "Softmax", [x], {})[:, 1], np.exp(x[:, 1].astype(float))
    assert (abs(got - want) <= 2 * np.spacing(f32(want))).all()


@pytest.mark.parametrize(
    "bits", [(5, 10), (8, 7), (8, 10), (2, 1), (4, 3), (8, 22), (7, 23), (8, 23)], ids=str
)
@pytest.mark.parametrize(("floor", "saturate"), [(None, False), (-1e4, False), (-2.0, True)])
def test_ordinary_values_and_masks_round_as_all_others_do(bits, floor, saturate, rng, monkeypatch):
    """The general kernel, which judges here, is checked bit for bit in test_devices.py."""
    fmt = FloatFormat(exponent_bits=bits[0], mantissa_bits=bits[1])
    dropped = 23 - fmt.mantissa_bits
    ties = (rng.integers(2**31, size=2**16) >> dropped << dropped | (1 << dropped) // 2).astype(
        "u4"
    )
    # Sorted, so that most chunks hold nothing out of range.
    x = np.sort(np.concatenate([ties - 1, ties, ties + 1, ties & 0xFF7F0000])).view("f4")
    x = np.concatenate([f32([0, -0.0]), x, -x, f32([-np.inf] * 4096)])
    found = []
    for fuses_from in (0, math.inf):
        monkeypatch.setattr(CPU, "fuses_from", fuses_from)
        row = CPU.statistics_table(1)[0]
        y = CPU.round(x, fmt, saturate=saturate, probe=StatsRequest(row, floor=floor))
        found.append((y.view("u4"), row))
    for got, want in zip(*found, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("mask", [-1e4, -3e38, -np.inf])
@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_masked_scores_are_left_out_of_the_drift(backend, fmt, mask, rng):
    scores, hidden = f32(rng.normal(size=(64, 64))), np.triu(np.ones((64, 64), bool), 1)
    reference = np.where(hidden, f32(mask), scores + f32(0.01))
    row = backend.statistics_table(1)[0]
    formula = Formula.of("add", *map(backend.upload, (scores, f32(np.where(hidden, 2 * mask, 0)))))
    probe = StatsRequest(row, backend.upload(reference), -1e4)
    y = backend.download(backend.round(formula, fmt, probe=probe)).astype(float)
    found = Statistics.from_row(backend.download(row))
    drift = np.linalg.norm(y[~hidden] - reference[~hidden]) / np.linalg.norm(
        reference[~hidden].astype(float)
    )
    assert found.drift == pytest.approx(drift, rel=1e-12)
    assert (found.absmax, found.overflows, found.infinities) == (abs(scores[~hidden]).max(), 0, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_formula_is_measured_without_padding_masks_or_a_broken_reference(backend, dtype, rng):
    x = f32(rng.normal(size=(40, 333)))
    reference, keep = np.maximum(x, 0).astype(dtype), rng.random(40) < 0.7
    keep[[3, 20]], reference[3, 5], reference[20, 0], x[30, 1] = True, np.nan, -1e9, 1e-9
    y, found = measured(backend, x, FLOAT16, reference=reference, keep=keep, floor=-5e3)
    np.testing.assert_array_equal(y, f32(np.maximum(x, 0).astype(np.float16)))
    counted = keep[:, None] & (reference > -5e3)
    ours, theirs = y[counted].astype(float), reference[counted].astype(float)
    drift = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert found.drift == pytest.approx(drift, rel=1e-12)
    assert (found.absmax, found.underflows, found.overflows, found.nans) == (x.max(), 1, 0, 0)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Gemm", [(600, 90), (1700, 90), (1700,)], {"transB": 1}),
        ("Conv", [(2, 64, 41, 30), (24, 64, 3, 3)], {"pads": [1, 1, 1, 1], "strides": [2, 1]}),
        ("Conv", [(7, 16, 7, 7), (600, 8, 3, 3)], {"pads": [1, 1, 1, 1], "group": 2}),
        ("Conv", [(3, 200, 20, 20), (300, 200, 1, 1)], {}),
        ("Conv", [(3, 40, 40, 40), (40, 1, 3, 3)], {"group": 40}),
        ("Conv", [(2, 64, 9000), (5, 64, 7)], {"pads": [3, 5], "strides": [2]}),
        ("Conv", [(1, 64, 4, 2500), (5, 64, 3, 3)], {"pads": [1, 1, 1, 1]}),
        ("Softmax", [(3000, 100)], {}),
        ("Gemm", [(197, 700), (700, 701), (701,)], {}),
        ("Conv", [(1, 64, 14, 14), (300, 64, 3, 3)], {"pads": [1, 1, 1, 1]}),
        ("Conv", [(9, 90, 7, 7), (1100, 45, 1, 1)], {"group": 2}),
    ],
    ids=str,
)
def test_work_that_is_cut_into_tasks_is_whole(op, shapes, attributes, rng):
    inputs = [f32(rng.normal(size=shape)) for shape in shapes]
    got = fused(CPU, op, inputs, attributes)
    np.testing.assert_allclose(got, plain(op, inputs, attributes), atol=2e-4)


@pytest.mark.parametrize(
    "shapes",
    [((5, 7, 90, 60), (7, 60, 80)), ((2, 1, 300, 70), (3, 70, 900)), ((9, 3000), (2, 3000, 800))],
)
def test_batched_product_that_is_cut_into_tiles_is_whole(shapes, rng):
    a, b = (rng.normal(size=shape) for shape in shapes)
    np.testing.assert_allclose(CPU.matmul(a, b), a @ b, atol=1e-11)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((900, 700, 1), 32), ((1, 700, 900), 32), ((1, 700, 900), 700), ((1, 600_000, 1), 600_000)],
)
def test_scaled_rounding_that_is_cut_into_tasks_is_whole(shape, block, rng):
    x = f32(rng.normal(size=shape))
    absmax = np.maximum.reduceat(abs(x), range(0, shape[1], block), axis=1)
    np.testing.assert_array_equal(CPU.block_absmax(x, block), absmax)
    scales, row = absmax / np.float32(200), CPU.statistics_table(1)[0]
    element = Precision(weights="int8").weights.element
    y = CPU.quantize(
        x, scales.astype(float), block, element, rescale=False, probe=StatsRequest(row)
    )
    unclipped = np.rint(x / scales.repeat(block, axis=1)[:, : shape[1]])
    np.testing.assert_array_equal(y, unclipped.clip(element.lowest, element.max))
    found = Statistics.from_row(row)
    assert (found.absmax, found.overflows) == (absmax.max(), (y != unclipped).sum())


@pytest.mark.parametrize("name", ["int8", "int4", "float8_e5m2", "mxfp4"])
@pytest.mark.parametrize("shape", [(700, 37, 1), (9, 37, 75), (900, 37, 3)])
def test_scaled_values_reach_their_dtype_as_numpy_casts_them(backend, name, shape, rng):
    x = f32(rng.normal(size=shape) * 10.0 ** rng.integers(-9, 6, (shape[0], 1, shape[2])))
    scales = np.maximum.reduceat(abs(x), range(0, 37, 11), axis=1) / np.float32(9)
    x.flat[:4] = np.nan, np.inf, -np.inf, -0.0
    given = backend.upload(x), backend.upload(scales.astype(float)), 11
    element = Precision(weights=name).weights.element
    exact = backend.download(backend.quantize(*given, element))
    for fmt in (FLOAT16, BFLOAT16):
        got = backend.download(backend.quantize(*given, element, fmt=fmt))
        want = f32(exact.clip(-fmt.max, fmt.max).astype(fmt.dtype))
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got.flat[1:]), np.signbit(want.flat[1:]))


@pytest.mark.parametrize("bits", [(5, 23), (2, 23), (8, 22), (4, 3)], ids=str)
def test_scaled_values_keep_to_the_range_of_a_custom_dtype(backend, bits, rng):
    fmt = FloatFormat(exponent_bits=bits[0], mantissa_bits=bits[1])
    x = f32(rng.normal(size=(99, 13, 1)) * 10.0 ** rng.integers(-15, 9, (99, 1, 1)))
    scales = abs(x).max(1, keepdims=True).astype(float) / 127
    given = backend.upload(x), backend.upload(scales), 13, Precision(weights="int8").weights.element
    exact = backend.download(backend.quantize(*given)).astype(float).clip(-fmt.max, fmt.max)
    powers = np.maximum(np.ldexp(0.5, np.frexp(exact)[1]), fmt.smallest_normal)
    steps = powers / 2**fmt.mantissa_bits
    got = backend.download(backend.quantize(*given, fmt=fmt))
    np.testing.assert_array_equal(got, np.rint(exact / steps) * steps)


@pytest.mark.parametrize(("noise", "classes"), [(0, 40), (1e-3, 20_001), (30, 333), (1, 7)])
def test_comparison_of_logits_matches_scipy(backend, noise, classes, rng):
    reference = f32(100 + 5 * rng.normal(size=(9, classes)))
    y = f32(reference + noise * rng.normal(size=reference.shape))
    y[0, [3, -1]] = reference[0, [3, -1]] = 900  # Of equal scores, the first is the top one.
    y[1, 2], reference[1, 2] = -np.inf, -1e4
    got = ScoreRows(*backend.compare_scores(*map(backend.upload, (y, reference)), -1e4).T)

    ours, theirs = (np.ma.array(x, float, mask=reference == -1e4) for x in (y, reference))
    for column, x in zip(got, (ours - theirs, theirs), strict=False):
        np.testing.assert_allclose(column, (x * x).sum(1), rtol=1e-12)
    for column, x in zip(got[2:], (ours - theirs, theirs), strict=False):
        np.testing.assert_allclose(column, x.var(1) * x.count(1), rtol=1e-12)
    want = kl_divergences(ours.data, theirs.data, are_logits=True)
    np.testing.assert_allclose(got.divergence, want, rtol=1e-7, atol=1e-15 * bool(noise))
    np.testing.assert_allclose(got.log_total, scipy.special.logsumexp(ours.data, 1), rtol=1e-13)
    np.testing.assert_array_equal(got[-2:], [y.argmax(1), reference.argmax(1)])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_comparison_of_logits_shows_each_value_that_is_not_finite(backend, value, rng):
    y, reference = f32(rng.normal(size=(2, 6, 37)))
    y[0, 0] = y[1, -1] = reference[2, 0] = reference[3, -1] = y[4, 5] = reference[4, 5] = value
    table = backend.compare_scores(*map(backend.upload, (y, reference)), -np.inf)
    assert np.isfinite(table).all(1).tolist() == [False] * 5 + [True]


def test_divergence_matches_scipy(rng):
    reference = 5 * rng.normal(size=(9, 201))
    y = reference + rng.normal(size=reference.shape)
    log_q, log_p = (scipy.special.log_softmax(each, 1) for each in (y, reference))
    want = (np.exp(log_p) * (log_p - log_q)).sum(1)
    y[0, 0], y[1, 0], y[2, 0], reference[3, 0] = np.nan, -np.inf, np.inf, np.nan
    got = kl_divergences(y, reference, are_logits=True)
    np.testing.assert_allclose(got, [np.inf] * 3 + list(want[4:]), rtol=1e-7)


def test_kernels_need_no_extension_of_the_instruction_set(tmp_path):
    """On x86, "generic" has neither F16C nor AVX nor fused multiplication."""
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "ordinary_values or within_a_few_ulps or reach_their_dtype or underflows_gradually"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
