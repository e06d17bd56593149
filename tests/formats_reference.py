"""Each narrow format, written plainly with ml_dtypes and gfloat, for rows that are channels."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np

F32 = np.float32
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
# Those whose scales follow a formula. test_integer_formats.py has those that are searched for.
NAMES = """tf32 float8_e4m3fn float8_e5m2 int8 uint8 int4_absmax mxfp8 mxfp6 mxfp4 mxfp8_ceil
mxfp4_ceil nvfp4""".split()


def ieee(exponent_bits, mantissa_bits):
    return gfloat.FormatInfo(
        "custom",
        k=1 + exponent_bits + mantissa_bits,
        precision=mantissa_bits + 1,
        bias=2 ** (exponent_bits - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Extended,
        has_nz=True,
        num_high_nans=2**mantissa_bits - 1,
        has_subnormals=True,
        is_twos_complement=False,
    )


def cast(x, dtype):
    largest = F32(ml_dtypes.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype).astype(F32)


def fixed(x, name, absmax):
    """With one scale, or one for each row."""
    dtype = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2}.get(name)
    largest = {"int8": 127, "int4": 7}.get(name) or ml_dtypes.finfo(dtype).max
    scale = np.where(absmax > 0, F32(absmax) / F32(largest), F32(1))
    if dtype:
        return cast(x / scale, dtype) * scale
    return np.rint(x / scale).clip(-largest - 1, largest) * scale + F32(0)


def with_zero_point(x, low, high, largest=255):
    """As ONNX's DynamicQuantizeLinear does, for one range or one for each row."""
    low, high = np.minimum(low, 0).astype(float), np.maximum(high, 0).astype(float)
    scale = F32(np.where(high > low, (high - low) / largest, 1))
    zero = F32(np.rint(-low / scale))
    return ((np.rint(x / scale) + zero).clip(0, largest) - zero) * scale + F32(0)


def _blockwise(x, size, function):
    return np.hstack([function(x[:, i : i + size]) for i in range(0, x.shape[1], size)])


def _rows(x):
    return abs(x).max(1, keepdims=True)


def narrowed(x, name):
    if name == "tf32":
        return F32(gfloat.round_ndarray(ieee(8, 10), x.astype(np.float64), sat=True))
    if name.startswith("float8"):
        return fixed(x, name, abs(x).max())
    if name == "int8":
        return fixed(x, name, _rows(x))
    if name == "uint8":
        return with_zero_point(x, x.min(1, keepdims=True), x.max(1, keepdims=True))
    if name.endswith("_ceil"):
        dtype = {"mxfp8_ceil": E4M3, "mxfp4_ceil": E2M1}[name]

        def rounded_up(block):
            with np.errstate(divide="ignore"):
                wanted = np.log2(_rows(block).astype(float) / float(ml_dtypes.finfo(dtype).max))
            scale = F32(2 ** np.ceil(wanted).clip(-127, 127))
            return cast(block / scale, dtype) * scale

        return _blockwise(x, 32, rounded_up)
    if name.startswith("int4"):  # As inputs, int4 has this rule too.
        size = int(name.partition("_g")[2] or 32)
        return _blockwise(x, size, lambda block: fixed(block, "int4", _rows(block)))
    if name == "nvfp4":
        second = abs(x).max() / F32(6 * 448)

        def scaled(block):
            scale = cast(np.maximum(_rows(block) / (6 * second), F32(2**-9)), E4M3) * second
            return cast(block / scale, E2M1) * scale

        return _blockwise(x, 16, scaled)
    element = {"mxfp8": "e4m3", "mxfp6": "e2m3", "mxfp4": "e2m1"}[name]
    info = getattr(gfloat.formats, f"format_info_{name}_{element}")

    def microscaled(block):
        rows = block.astype(np.float64)
        return F32([gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in rows])

    return _blockwise(x, 32, microscaled)
