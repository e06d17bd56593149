import math

import gfloat
import gfloat.formats
import numpy as np
import pytest

from explorer.devices.base import StatsRequest
from explorer.devices.statistics import Statistics
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS

ORACLES = {
    FLOAT16: gfloat.formats.format_info_binary16,
    BFLOAT16: gfloat.formats.format_info_bfloat16,
    FLOAT32: gfloat.formats.format_info_binary32,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got, want)
    numbers = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]))


def hard_values(fmt, dtype, rng):
    """Every 16-bit code, every midpoint with its neighbours, and random bit patterns."""
    codes = np.arange(2**16, dtype=np.uint16)
    if fmt is FLOAT32:
        codes = np.concatenate([codes, rng.integers(2**32, size=2**16), [0x7F7FFFFF]]).astype("u4")
    low = codes.view(fmt.dtype).astype(np.float64)
    high = (codes + 1).view(fmt.dtype).astype(np.float64)
    high = np.where(np.isinf(high), np.sign(high) * 2.0 ** (2 ** (fmt.exponent_bits - 1)), high)
    middle = ((low + high) / 2).astype(dtype)
    random = np.frombuffer(rng.bytes(2**19), dtype)
    nearby = [np.nextafter(middle, dtype(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([low.astype(dtype), middle, *nearby, random])


def measure(backend, x, fmt, *, saturate=False, floor=None, **arrays):
    table = backend.statistics_table(1)
    arrays = {name: backend.upload(array) for name, array in arrays.items()}
    probe = StatsRequest(table[0], floor=floor, **arrays)
    y = backend.round(backend.upload(x), fmt, saturate=saturate, probe=probe)
    return backend.download(y), Statistics.from_row(backend.download(table)[0])


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16], ids=str)
def test_rounding_float32_matches_ml_dtypes_bit_for_bit(backend, fmt, rng):
    x = hard_values(fmt, np.float32, rng)
    before = x.copy()
    got = backend.download(backend.round(backend.upload(x), fmt))
    assert_same_bits(got, x.astype(fmt.dtype).astype(np.float32))
    assert_same_bits(x, before)


@pytest.mark.parametrize("fmt", ORACLES, ids=str)
def test_rounding_float64_rounds_once_as_gfloat_does(backend, fmt, rng):
    x = hard_values(fmt, np.float64, rng)
    got = backend.download(backend.round(backend.upload(x), fmt))
    want = np.copysign(gfloat.round_ndarray(ORACLES[fmt], x), x)
    assert_same_bits(got, want.astype(np.float32))


@pytest.mark.parametrize("source", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("target", FORMATS, ids=str)
def test_every_16_bit_code_converts_to_every_format(backend, source, target):
    x = np.arange(2**16, dtype=np.uint16).view(source.dtype)
    got = backend.download(backend.round(backend.upload(x), target))
    assert_same_bits(got, x.astype(np.float32).astype(target.dtype).astype(target.arithmetic))


def test_saturation_keeps_infinities_and_nan(backend):
    x = np.array([1e6, -3.4e38, np.inf, -np.inf, np.nan, 65519], np.float32)
    y, found = measure(backend, x, FLOAT16, saturate=True)
    np.testing.assert_array_equal(y, [65504, -65504, np.inf, -np.inf, np.nan, 65504])
    assert (found.overflows, found.infinities, found.nans) == (2, 2, 1)


def test_statistics_match_numpy(backend, rng):
    reference = rng.normal(size=(7, 3001)).astype(np.float32)
    x = reference + np.float32(0.01) * rng.normal(size=reference.shape).astype(np.float32)
    x[0, :3] = [1e-9, 0, -60000]
    y, found = measure(backend, x, FLOAT16, reference=reference)
    error = np.linalg.norm(y.astype(float) - reference) / np.linalg.norm(reference.astype(float))
    assert found.drift == pytest.approx(error, rel=1e-12)
    assert (found.absmax, found.underflows, found.overflows) == (60000, 1, 0)


def test_drift_is_infinite_only_where_the_reference_was_finite(backend):
    x = np.array([1e5, 1], np.float32)
    assert measure(backend, x, FLOAT16, reference=x)[1].drift == math.inf
    assert measure(backend, x, FLOAT16, reference=np.float32([np.inf, 1]))[1].drift == 0


@pytest.mark.parametrize("size", [1e-300, 1e300, 1.5e308])
def test_drift_of_extreme_float64_values_does_not_overflow(backend, size):
    reference = np.full(100, size)
    _, found = measure(backend, reference * 0.75, FLOAT64, reference=reference)
    _, exact = measure(backend, reference / 2, FLOAT64, reference=reference / 2)
    assert found.drift == pytest.approx(0.25)
    assert (found + exact).drift == pytest.approx(0.25 / math.sqrt(1.25))


def test_masks_and_padding_are_left_out(backend):
    reference = np.float32([[2, -1e30], [4, 4]])
    x = np.float32([[3, -1e30], [9, 9]])
    keep = np.array([True, False])
    _, found = measure(backend, x, FLOAT16, reference=reference, floor=-5e3, keep=keep)
    assert (found.drift, found.overflows, found.absmax) == (0.5, 0, 9)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_rounding_keeps_scalar_and_empty_shapes(backend, shape):
    x = np.full(shape, 2049, np.float32)
    y, _ = measure(backend, x, FLOAT16, reference=x)
    np.testing.assert_array_equal(y, np.full(shape, 2048, np.float32), strict=True)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 5), (5, 4)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((2, 1, 3, 5), (4, 5, 1)),
        ((5,), (2, 5, 4)),
        ((3, 5), (5,)),
        ((5,), (5,)),
        ((3, 0), (0, 4)),
    ],
    ids=str,
)
def test_products_accumulate_in_float32_or_wider(backend, fmt, shapes, rng):
    a, b = (rng.normal(size=shape).astype(fmt.dtype) for shape in shapes)
    want = a.astype(float) @ b.astype(float)
    layouts = [backend.upload(b)]
    if b.ndim > 1:
        layouts.append(backend.upload(b.swapaxes(-1, -2).copy()).swapaxes(-1, -2))
    for layout in layouts:
        got = backend.download(backend.matmul(backend.upload(a), layout))
        assert got.dtype == fmt.arithmetic
        np.testing.assert_allclose(got, want, atol=1e-14 if fmt is FLOAT64 else 1e-6)
