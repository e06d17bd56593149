"""Arithmetic on tensors and scalars, comparisons, products and conversions."""

import math
from collections.abc import Callable
from typing import Any

from explorer.formats.floats import format_of, widest
from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    refuse,
    translates,
)

Binary = Callable[[Builder, Value, Value], Value]
# Each function's operator for two tensors, for a number on the right, and for one on the left.
BINARY: dict[str, tuple[str, str, str]] = {}


def _unary(name: str, *ops: str) -> None:
    @translates(name)
    def translate(g: Builder, data: Value) -> Value:
        for op in ops:
            data = g.emit(op, data)
        return data


for _name in "abs ceil cos cosh erf exp floor log reciprocal relu sigmoid sign".split():
    _unary(_name, _name.title())
for _name in "sin sinh softsign sqrt tan tanh".split():
    _unary(_name, _name.title())
for _name in "sin cos tan sinh cosh tanh".split():
    _unary(f"arc{_name}", f"A{_name}")
_unary("negative", "Neg")
_unary("rsqrt", "Sqrt", "Reciprocal")
for _name in ("_copy", "identity", "BlockGrad", "stop_gradient", "make_loss"):
    _unary(_name, "Identity")


@translates("square")
def square(g: Builder, data: Value) -> Value:
    return g.emit("Mul", data, data)


@translates("log2")
def log2(g: Builder, data: Value) -> Value:
    return g.emit("Div", g.emit("Log", data), g.scalar(math.log(2), data))


@translates("log10")
def log10(g: Builder, data: Value) -> Value:
    return g.emit("Div", g.emit("Log", data), g.scalar(math.log(10), data))


@translates("log1p")
def log1p(g: Builder, data: Value) -> Value:
    # Near 0, where 1 + x would round x away, it is 2 atanh(x / (2 + x)).
    half, one, two = (g.scalar(value, data) for value in (0.5, 1, 2))
    small = g.emit("Clip", data, g.scalar(-0.5, data), half)
    near = g.emit("Mul", g.emit("Atanh", g.emit("Div", small, g.emit("Add", small, two))), two)
    far = g.emit("Log", g.emit("Add", data, one))
    return g.emit("Where", g.emit("Less", g.emit("Abs", data), half), near, far)


@translates("expm1")
def expm1(g: Builder, data: Value) -> Value:
    # tanh(x / 2) (exp(x) + 1) is the same, and cancels nothing near 0.
    ratio = g.emit("Tanh", g.emit("Mul", data, g.scalar(0.5, data)))
    return g.emit("Mul", ratio, g.emit("Add", g.emit("Exp", data), g.scalar(1, data)))


@translates("smooth_l1")
def smooth_l1(g: Builder, data: Value, *, scalar: float = 1) -> Value:
    bound = scalar**-2
    inner = g.emit("Clip", data, g.scalar(-bound, data), g.scalar(bound, data))
    rest = g.emit("Sub", data, g.emit("Mul", inner, g.scalar(0.5, data)))
    return g.emit("Mul", g.emit("Div", inner, g.scalar(bound, data)), rest)


@translates("round")
def round_away_from_zero(g: Builder, data: Value) -> Value:
    size = g.emit("Abs", data)
    whole = g.emit("Floor", size)
    up = g.emit("GreaterOrEqual", g.emit("Sub", size, whole), g.scalar(0.5, data))
    return g.emit("Mul", g.emit("Sign", data), g.emit("Add", whole, g.converted(up, g.dtype(data))))


@translates("clip")
def clip(g: Builder, data: Value, *, a_min: float, a_max: float) -> Value:
    return g.emit("Clip", data, g.scalar(a_min, data), g.scalar(a_max, data))


@translates("hard_sigmoid")
def hard_sigmoid(g: Builder, data: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.emit("HardSigmoid", data, alpha=alpha, beta=beta)


@translates("_contrib_div_sqrt_dim")
def divide_by_root_of_width(g: Builder, data: Value) -> Value:
    width = g.emit("Squeeze", g.emit("Shape", data, start=-1))
    root = g.emit("Sqrt", g.converted(width, "float64"))
    return g.emit("Div", data, g.converted(root, g.dtype(data)))


def _binary(name: str, function: Binary, stem: str, tensors: str, mirror: str = "") -> None:
    """Register ``nd.<name>``'s operators, most of whose names MXNet makes from ``stem``.

    ``mirror`` is the stem of the operation that gives the same for swapped operands, if any.
    """

    def on_tensors(g: Builder, lhs: Value, rhs: Value) -> Value:
        return function(g, lhs, rhs)

    def on_scalar(g: Builder, data: Value, *, scalar: float = 1, is_int: bool = False) -> Value:
        return function(g, data, g.scalar(scalar, data))

    def from_scalar(g: Builder, data: Value, *, scalar: float = 1, is_int: bool = False) -> Value:
        return function(g, g.scalar(scalar, data), data)

    legacy = f"{stem.title().replace('_', '')}Scalar"
    translates(*tensors.split(), f"_{stem}", f"_{stem.title()}")(on_tensors)
    translates(f"_{stem}_scalar", f"_{legacy}")(on_scalar)
    if not mirror:
        translates(f"_r{stem}_scalar", f"_R{legacy}")(from_scalar)
    BINARY[name] = tensors.split()[0], f"_{stem}_scalar", f"_{mirror or 'r' + stem}_scalar"


def _operation(op: str) -> Binary:
    return lambda g, a, b: g.emit(op, a, b)


def _comparison(op: str, *, negate: bool = False) -> Binary:
    """Return a comparison that gives 0 and 1 in the operands' dtype, as MXNet's do."""

    def compare(g: Builder, a: Value, b: Value) -> Value:
        truth = g.emit(op, a, b)
        return g.converted(g.emit("Not", truth) if negate else truth, g.dtype(a))

    return compare


def _connective(op: str) -> Binary:
    return lambda g, a, b: g.converted(
        g.emit(op, g.converted(a, bool), g.converted(b, bool)), g.dtype(a)
    )


# The broadcasting name comes first, and is the one written: it takes all that the others do.
_ADDS = "broadcast_add broadcast_plus elemwise_add _add _grad_add"
_binary("add", _operation("Add"), "plus", _ADDS, mirror="plus")
_binary("subtract", _operation("Sub"), "minus", "broadcast_sub broadcast_minus elemwise_sub _sub")
_binary("multiply", _operation("Mul"), "mul", "broadcast_mul elemwise_mul", mirror="mul")
_binary("divide", _operation("Div"), "div", "broadcast_div elemwise_div")
_binary("power", _operation("Pow"), "power", "broadcast_power")
_binary("modulo", _operation("Mod"), "mod", "broadcast_mod")
for _name, _function, _mirror in (
    ("maximum", _operation("Max"), "maximum"),
    ("minimum", _operation("Min"), "minimum"),
    ("equal", _comparison("Equal"), "equal"),
    ("not_equal", _comparison("Equal", negate=True), "not_equal"),
    ("greater", _comparison("Greater"), "lesser"),
    ("greater_equal", _comparison("GreaterOrEqual"), "lesser_equal"),
    ("lesser", _comparison("Less"), "greater"),
    ("lesser_equal", _comparison("LessOrEqual"), "greater_equal"),
    ("logical_and", _connective("And"), "logical_and"),
    ("logical_or", _connective("Or"), "logical_or"),
    ("logical_xor", _connective("Xor"), "logical_xor"),
):
    _binary(_name, _function, _name, f"broadcast_{_name}", _mirror)


@translates("logical_not")
def logical_not(g: Builder, data: Value) -> Value:
    return g.converted(g.emit("Not", g.converted(data, bool)), g.dtype(data))


@translates("add_n", "ElementWiseSum")
def add_n(g: Builder, *args: Value) -> Value:
    return g.emit("Sum", *args)


@translates("where")
def where(g: Builder, condition: Value, x: Value, y: Value) -> Value:
    """Choose from ``x`` or ``y``. A condition with one axis chooses rows."""
    shape = g.emit("Shape", condition)
    ones = g.ones_for_axes(g.emit("Shape", x))
    missing = g.emit("Slice", ones, g.emit("Shape", shape), g.emit("Shape", ones))
    rows = g.emit("Reshape", g.converted(condition, bool), g.shape_from(shape, missing))
    return g.emit("Where", rows, x, y)


@translates("dot")
def dot(
    g: Builder, lhs: Value, rhs: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    """Sums over the last axis of ``lhs`` and the first of ``rhs``, or when transposed the other."""
    a = g.emit("Flatten", lhs, axis=1 if transpose_a else -1)
    b = g.emit("Flatten", rhs, axis=-1 if transpose_b else 1)
    y = g.emit("Gemm", a, b, transA=int(transpose_a), transB=int(transpose_b))
    first, last = {"start": 1}, {"end": -1}
    rows = g.emit("Shape", lhs, **(first if transpose_a else last))
    columns = g.emit("Shape", rhs, **(last if transpose_b else first))
    return g.with_an_axis(g.emit("Reshape", y, g.shape_from(rows, columns)))


@translates("batch_dot")
def batch_dot(
    g: Builder, lhs: Value, rhs: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    a = g.swapped(lhs, -1, -2) if transpose_a else lhs
    return g.emit("MatMul", a, g.swapped(rhs, -1, -2) if transpose_b else rhs)


@translates("_linalg_gemm2", "linalg_gemm2")
def gemm2(
    g: Builder,
    A: Value,
    B: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    axis: int = -2,
) -> Value:
    if axis != -2:
        raise refuse("linalg_gemm2", axis=axis)
    y = batch_dot(g, A, B, transpose_a=transpose_a, transpose_b=transpose_b)
    return y if alpha == 1 else g.emit("Mul", y, g.scalar(alpha, y))


@translates("_linalg_gelqf", "linalg_gelqf")
def gelqf(g: Builder, A: Value) -> Any:
    return g.emit_all("Gelqf", 2, A)


@translates("Cast", "cast")
def cast(g: Builder, data: Value, *, dtype: object) -> Value:
    return g.converted(data, dtype)


@translates("amp_cast")
def amp_cast(g: Builder, data: Value, *, dtype: object) -> Value:
    return g.converted(data, dtype) if format_of(g.dtype(data)) else g.emit("Identity", data)


@translates("amp_multicast")
def amp_multicast(g: Builder, *data: Value, num_outputs: int, cast_narrow: bool = False) -> Any:
    formats = [fmt for x in data if (fmt := format_of(g.dtype(x)))]
    if len(formats) < len(data):
        raise refuse("amp_multicast", inputs="integers")
    target = min(formats, key=lambda fmt: fmt.bits) if cast_narrow else widest(formats)
    return [g.converted(x, target.dtype) for x in data]
