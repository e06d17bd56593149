"""Integer operands: cast explicitly where they meet floats, and refused at a first layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from explorer.formats.floats import FLOAT32, format_of, widest
from explorer.gluon.calls.conversions import CASTS, check_input
from explorer.gluon.mxnet.operators import Translation
from explorer.gluon.mxnet.usage import usage_of
from explorer.gluon.tensors.base import (
    BaseTensor,
)

# Their results are fractions, whatever their operands are.
_FRACTIONAL = frozenset(
    """arccos arccosh arcsin arcsinh arctan arctanh cos cosh erf exp expm1 log log10 log1p log2
    reciprocal rsqrt sigmoid sin sinh softsign sqrt tan tanh hard_sigmoid smooth_l1 mean norm
    softmax log_softmax Activation LeakyReLU Pooling Pooling_v1 LRN L2Normalization
    SoftmaxActivation SoftmaxOutput LogisticRegressionOutput _linalg_gelqf _linalg_gemm2
    _contrib_div_sqrt_dim _contrib_AdaptiveAvgPooling2D _contrib_BilinearResize2D""".split()
)
_COUNTING = frozenset("sum add_n dot batch_dot broadcast_add broadcast_sub negative".split())
_OPERANDS = ("scalar", "a_min", "a_max", "constant_value", "value")


def integer_casts(
    translation: Translation, inputs: Sequence[BaseTensor], attributes: Mapping[str, Any]
) -> dict[int, np.dtype[Any]]:
    """Return the dtype that each integer or boolean operand must be cast to. Indices never are."""
    if translation.name in CASTS or all(format_of(x.dtype) for x in inputs):
        return {}
    # Roles are only worked out for floats, so the question is asked as if all were.
    direct = [x._parameter is not None for x in inputs]
    usage = usage_of(translation, attributes, [FLOAT32.dtype] * len(inputs), direct)
    integers = {slot: inputs[slot] for slot in usage.data if not format_of(inputs[slot].dtype)}
    if not integers:
        return {}
    floats = {slot: fmt for slot in usage.data if (fmt := format_of(inputs[slot].dtype))}
    if weights := [fmt for slot, fmt in floats.items() if inputs[slot]._weights]:
        for x in integers.values():
            check_input(x, widest(weights), translation.name)
    if floats:
        return dict.fromkeys(integers, widest(weights or floats.values()).dtype)
    common = np.result_type(*(x.dtype for x in integers.values()))
    if _needs_floats(translation.name, attributes, common):
        common = FLOAT32.dtype
    return {slot: common for slot, x in integers.items() if x.dtype != common}


def _needs_floats(op: str, attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> bool:
    numbers = [float(attributes[key]) for key in _OPERANDS if key in attributes]
    if op in _FRACTIONAL or not all(number.is_integer() for number in numbers):
        return True
    if dtype.kind == "b":
        return op in _COUNTING or bool(numbers)
    return any(not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max for number in numbers)
