"""SIMD vectors for numba, with Python's operators. A plain number is broadcast to all lanes.

LLVM's vectoriser narrows a loop that mixes float32 with float64, gives up on one that prefetches,
and leaves a long chain of steps waiting for each other. Its vector types have none of these
limits, and it splits them to fit any CPU's registers.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from explorer.devices.cpu.kernels.registers import VECTOR

WIDTH = max(VECTOR, 8)
WIDE = 16  # Several registers, whose steps a CPU overlaps.


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")

    def can_convert_from(self, _context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None

    def of(self, dtype: Any) -> "Lanes":
        return Lanes(dtype, self.count)


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        vector = ir.VectorType(manager[kind.dtype].get_value_type(), kind.count)
        super().__init__(manager, kind, vector)


@lower_cast(types.Number, Lanes)
def _repeat(context: Any, builder: Any, source: Any, target: Lanes, value: Any) -> Any:
    zeros = context.get_value_type(target)(None)
    value = context.cast(builder, value, source, target.dtype)
    first = builder.insert_element(zeros, value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, zeros, ir.VectorType(cgutils.int32_t, target.count)(None))


def _among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Lanes)), None)


def _define(function: Any, generate: Callable[..., Any], result: Any = None) -> None:
    """Define a binary operator, as ``generate(builder, lanes_are_floats, a, b)``."""

    @type_callable(function)
    def _(_context: Any) -> Any:
        def signature(a: Any, b: Any) -> Any:
            kind = _among(a, b)
            return kind and kind.of(result or kind.dtype)(kind, kind)

        return signature

    @lower_builtin(function, Lanes, Lanes)
    def _(_context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return generate(builder, isinstance(signature.args[0].dtype, types.Float), *arguments)


def _arithmetic(integer: str, real: str = "") -> Callable[..., Any]:
    return lambda builder, floats, a, b: getattr(builder, real if floats else integer)(a, b)


def _comparison(sign: str) -> Callable[..., Any]:
    def generate(builder: Any, floats: bool, a: Any, b: Any) -> Any:
        return (builder.fcmp_ordered if floats else builder.icmp_signed)(sign, a, b)

    return generate


_define(operator.add, _arithmetic("add", "fadd"))
_define(operator.sub, _arithmetic("sub", "fsub"))
_define(operator.mul, _arithmetic("mul", "fmul"))
_define(operator.truediv, _arithmetic("", "fdiv"))
_define(operator.and_, _arithmetic("and_"))
_define(operator.or_, _arithmetic("or_"))
_define(operator.xor, _arithmetic("xor"))
_define(operator.lshift, _arithmetic("shl"))
_define(operator.rshift, _arithmetic("ashr"))
_define(operator.lt, _comparison("<"), types.boolean)
_define(operator.le, _comparison("<="), types.boolean)
_define(operator.gt, _comparison(">"), types.boolean)


def _makers(count: int) -> tuple[Any, Any]:
    @intrinsic
    def splat(_context: Any, value: Any) -> Any:
        kind = Lanes(value, count)
        return kind(kind), lambda _context, _builder, _signature, arguments: arguments[0]

    @intrinsic
    def load(_context: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = context.get_value_type(signature.return_type)
            return builder.load(builder.bitcast(arguments[0], kind.as_pointer()), align=1)

        return Lanes(pointer.dtype, count)(pointer), generate

    return splat, load


splat, load = _makers(WIDTH)
splat_wide, load_wide = _makers(WIDE)


@intrinsic
def store(_context: Any, pointer: Any, values: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target, vector = arguments
        builder.store(vector, builder.bitcast(target, vector.type.as_pointer()), align=1)

    return types.void(pointer, values.of(pointer.dtype)), generate


def _conversion(instruction: str, result: Callable[[Any], Any]) -> Any:
    @intrinsic
    def convert(_context: Any, values: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = context.get_value_type(signature.return_type)
            return getattr(builder, instruction)(arguments[0], kind)

        return values.of(result(values.dtype))(values), generate

    return convert


_BITS = {types.float32: types.int32, types.float64: types.int64}
# The bits of floats as integers of their width, or the other way round.
reinterpreted = _conversion("bitcast", (_BITS | {bits: real for real, bits in _BITS.items()}).get)
doubles = _conversion("fpext", lambda _: types.float64)
counted = _conversion("zext", lambda _: types.int32)  # 1 where a comparison holds, and else 0.


@intrinsic
def where(_context: Any, condition: Any, a: Any, b: Any) -> Any:
    kind = _among(a, b)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return kind(condition, kind, kind), generate


def _choice(sign: str) -> Any:
    @intrinsic
    def choose(_context: Any, a: Any, b: Any) -> Any:
        kind = _among(a, b)

        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            floats = isinstance(kind.dtype, types.Float)
            return builder.select(_comparison(sign)(builder, floats, *arguments), *arguments)

        return kind(kind, kind), generate

    return choose


larger, smaller = _choice(">"), _choice("<")  # Each gives its second operand if either is NaN.


@intrinsic
def fused(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, as one instruction where the CPU has it."""
    kind = _among(a, b, c)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        name = f"llvm.fmuladd.v{kind.count}f{kind.dtype.bitwidth}"
        signature = ir.FunctionType(arguments[0].type, [arguments[0].type] * 3)
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(function, arguments)

    return kind(kind, kind, kind), generate


def _folding(combine: Any) -> Any:
    """Make a function that combines the halves of WIDTH lanes until one number is left."""

    @intrinsic
    def fold(_context: Any, values: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            vector = arguments[0]
            while half := vector.type.count // 2:
                places = ir.VectorType(cgutils.int32_t, half)
                masks = (places(list(range(start, start + half))) for start in (0, half))
                halves = [builder.shuffle_vector(vector, vector, mask) for mask in masks]
                vector = combine(builder, isinstance(values.dtype, types.Float), *halves)
            return builder.extract_element(vector, cgutils.int32_t(0))

        return values.dtype(values), generate

    return fold


total = _folding(_arithmetic("add", "fadd"))
largest = _folding(
    lambda builder, floats, a, b: builder.select(_comparison(">")(builder, floats, a, b), a, b)
)
