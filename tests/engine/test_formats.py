"""The rounding of each narrow and custom format, bit for bit."""

import copy
import pickle

import gfloat
import numpy as np
import pytest

from explorer import ExplorerError, FloatFormat, Precision
from explorer.devices import CPU
from explorer.devices.base import StatsRequest
from explorer.devices.statistics import Statistics
from explorer.formats.layout import QuantLayout
from explorer.formats.packing import pack_floats, unpack_floats
from explorer.formats.presets import find_quant_format
from explorer.quantize.scales import fake_quantize
from tests import formats_reference as reference
from tests.support import f32


def through(backend, x, name, axes=(1,), range=None, probe=None):
    layout = QuantLayout(find_quant_format(name), axes, range)
    return backend.download(fake_quantize(backend, backend.upload(x), layout, probe))


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(got))


def around(values):
    """Every value, every midpoint, and their neighbours in float32."""
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    points = f32([*values, *(values[1:] + values[:-1]) / 2, -0.0])
    return np.concatenate([points, *(np.nextafter(points, f32(to)) for to in (np.inf, -np.inf))])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "mxfp6", "mxfp4", "int8", "int4"])
def test_elements_round_as_ml_dtypes_does_at_every_code_and_midpoint(backend, name):
    element = find_quant_format(name).element
    codes = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype).astype(np.float32)
    x = np.concatenate([around(codes), f32([1e6, -1e6, np.inf, -np.inf])])
    if element.is_integer:
        want = np.rint(x).clip(element.lowest, element.max) + f32(0)
    else:
        want = reference.cast(x, element.dtype)
    one = backend.upload(np.ones((1, 1, 1)))
    got = backend.quantize(backend.upload(x.reshape(1, -1, 1)), one, x.size, element)
    assert_same_bits(backend.download(got).ravel(), want)


@pytest.mark.parametrize("name", [*reference.NAMES, "int4_absmax_g5"])
def test_tensors_match_the_reference_along_either_axis(backend, rng, name):
    x = f32(rng.standard_t(3, (7, 75)) * 10.0 ** rng.uniform(-3, 3, (7, 1)))
    x[3] = 0
    want = reference.narrowed(x, name)
    assert_same_bits(through(backend, x, name), want)
    assert_same_bits(through(backend, x.T.copy(), name, (0,)), want.T)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp4"])
def test_mx_blocks_match_gfloat_at_both_ends_of_float32(backend, rng, name):
    x = f32(rng.uniform(-1, 1, (5, 32)) * [[1e-44], [1e-39], [1e-36], [1e30], [3e38]])
    assert_same_bits(through(backend, x, name), reference.narrowed(x, name))


@pytest.mark.parametrize("name", reference.NAMES)
def test_devices_agree_on_any_bit_pattern(backend, rng, name):
    exponents = rng.integers(0, 250, (24, 1, 1)) + rng.integers(0, 7, (24, 40, 2))
    exponents[:4] = rng.integers(0, 3, (4, 40, 2))
    bits = rng.integers(0, 2**32, exponents.shape) & 0x807FFFFF | exponents << 23
    for x in np.split(bits.astype(np.uint32).view(np.float32), 6):
        got = through(backend, x, name)
        assert_same_bits(got, through(CPU, x, name))
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float_e4m2", "float64"])
def test_strided_operands_are_narrowed_and_then_rounded_to_the_layers_dtype(backend, rng, dtype):
    fmt = Precision(dtype).dtype
    info = reference.ieee(fmt.exponent_bits, fmt.mantissa_bits)

    def in_dtype(values):
        return f32(gfloat.round_ndarray(info, values.astype(np.float64), sat=True))

    x = in_dtype(rng.standard_t(3, (7, 75)) * 10.0 ** np.linspace(-7, 5, 7)[:, None])
    operand = backend.round(backend.upload(x.T.copy()), fmt).T
    cases = [(name, (1,), None, reference.narrowed(x, name)) for name in reference.NAMES]
    for name in ("int8", "float8_e4m3fn", "float8_e5m2"):
        cases += [(name, (), top, reference.fixed(x, name, top)) for top in (1e-4, 3.0, 9e4)]
    for name, axes, top, want in cases:
        got = fake_quantize(
            backend, operand, QuantLayout(find_quant_format(name), axes, top), fmt=fmt
        )
        assert_same_bits(f32(backend.download(got)), in_dtype(want))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", reference.NAMES)
def test_devices_agree_on_every_16_bit_value(backend, name, dtype):
    fmt = Precision(dtype).dtype
    x = np.arange(2**16, dtype=np.uint16).view(fmt.dtype).reshape(-1, 256)

    def on(device, top):
        row, layout = device.statistics_table(1)[0], QuantLayout(find_quant_format(name), (1,), top)
        y = fake_quantize(
            device, device.round(device.upload(x), fmt), layout, StatsRequest(row), fmt
        )
        found = Statistics.from_row(device.download(row))
        return f32(device.download(y)), (found.absmax, found.overflows, found.count)

    for top in (None, 100.0) if find_quant_format(name).is_static else (None,):
        (got, counted), (want, expected) = on(backend, top), on(CPU, top)
        assert_same_bits(got, want)
        assert counted == expected
        np.testing.assert_array_equal(np.isnan(got), np.isnan(f32(x)))


@pytest.mark.parametrize("name", reference.NAMES[1:])
def test_nan_stays_and_infinities_saturate_without_spoiling_the_scale(backend, name):
    row = backend.statistics_table(1)[0]
    x = f32([[np.nan, np.inf, -np.inf, 1.5, -0.75], [0, 0, 0, 0, 0]])
    got = through(backend, x, name, probe=StatsRequest(row))
    assert np.isnan(got[0, 0])
    assert 1.5 <= got[0, 1] * 1.000001 < 2
    assert -2 < got[0, 2] <= (-0.749999 if name == "uint8" else -1.499999)
    np.testing.assert_array_equal(got[:, 3:], reference.narrowed(x[:, 3:], name))
    found = Statistics.from_row(backend.download(row))
    assert (found.absmax, found.overflows, found.count) == (1.5, 2, 10)


def test_float8_saturates_and_counts_what_it_clips(backend):
    row = backend.statistics_table(1)[0]
    got = through(backend, f32([1000, 464, 465, -1000]), "fp8", (), 448.0, StatsRequest(row))
    assert got.tolist() == [448, 448, 448, -448]
    assert Statistics.from_row(backend.download(row)).overflows == 3


@pytest.mark.parametrize("bits", [(2, 1), (4, 3), (5, 6), (8, 10), (6, 23), (9, 4), (11, 30)])
def test_custom_formats_match_gfloat_and_pack_without_loss(backend, rng, bits):
    fmt, info = FloatFormat(exponent_bits=bits[0], mantissa_bits=bits[1]), reference.ieee(*bits)
    codes = np.arange(2**fmt.bits) if fmt.bits < 13 else rng.integers(0, 2**fmt.bits, 2000)
    values = gfloat.decode_ndarray(info, codes)
    with np.errstate(over="ignore"):
        x = np.concatenate([around(values), f32(rng.normal(size=500)), f32([np.nan, 3e38])])
        want = gfloat.round_ndarray(info, x.astype(np.float64)).astype(fmt.dtype)
    assert_same_bits(backend.download(backend.round(backend.upload(x), fmt)), want)

    values = values.astype(fmt.dtype)
    packed = pack_floats(values, fmt)
    assert_same_bits(unpack_floats(packed, values.size, fmt), values)
    stream = int.from_bytes(packed.tobytes(), "little")
    stored = np.array([stream >> i * fmt.bits & 2**fmt.bits - 1 for i in range(codes.size)])
    np.testing.assert_array_equal(stored[~np.isnan(values)], codes[~np.isnan(values)])


def test_a_custom_format_is_one_object_by_any_route():
    fmt = FloatFormat(exponent_bits=5, mantissa_bits=6)
    assert str(fmt) == "float_e5m6"
    assert (
        fmt
        is Precision("float_e5m6").dtype
        is copy.deepcopy(fmt)
        is pickle.loads(pickle.dumps(fmt))
    )
    assert FloatFormat(exponent_bits=5, mantissa_bits=10) is Precision("half").dtype


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FloatFormat(exponent_bits=1, mantissa_bits=3), "exponent_bits must be"),
        (lambda: FloatFormat(exponent_bits=5, mantissa_bits=2.5), "mantissa_bits must be"),
        (lambda: Precision("float32", weights="itn8"), "Did you mean 'int8'"),
        (lambda: Precision("mxpf4"), "Did you mean 'mxfp4'"),
        (lambda: Precision("float32", inputs="float16"), "is the layer's dtype"),
        (lambda: Precision("int8", weights="int4"), "Both int8 and int4"),
        (lambda: Precision("mxfp8", group_size=64), "group_size is for integer"),
        (lambda: Precision(weights="int8_dynamic"), "is for inputs. For weights, use int8"),
        (lambda: Precision("int4", group_size="row"), "whole number or 'channel'"),
        (lambda: Precision("int4", group_size=0), "positive whole number"),
        (lambda: Precision("mxfp4_g16"), "cannot be set"),
        (Precision, "No format"),
    ],
)
def test_bad_formats_are_named(make, message):
    with pytest.raises(ExplorerError, match=message):
        make()
