"""The innermost steps of a matrix product, written for the vector registers of this CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
VECTOR = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # Floats in a register.
# A tile of sums stays in registers, of which x86 has only 16 before AVX-512.
TILE_ROWS, _ACROSS = (8, 3) if VECTOR == 16 or "+neon" in _FEATURES else (6, 2)
TILE_COLUMNS = _ACROSS * VECTOR
_UNROLLED = 4
LINE = 16  # Values in a line of the cache.
SQUARE = 8  # The side of what `transpose` takes.

_FLOATS = ir.VectorType(ir.FloatType(), VECTOR)
_POINTER = types.CPointer(types.float32)


def _indices(values: Any) -> Any:
    values = list(values)
    return ir.VectorType(cgutils.int32_t, len(values))(values)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(
        ir.VectorType(value.type, VECTOR)(None), value, cgutils.int32_t(0)
    )
    return builder.shuffle_vector(first, first, _indices([0] * VECTOR))


def _place(builder: Any, pointer: Any, offset: Any, kind: Any = _FLOATS) -> Any:
    offset = cgutils.intp_t(offset) if isinstance(offset, int) else offset
    return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())


def _rows(builder: Any, pointer: Any, stride: Any, count: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, stride.type(row))]) for row in range(count)]


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _multiply(builder: Any, across: int, *arguments: Any) -> None:
    a, a_stride, panel, depth, y, y_stride, adds = arguments
    columns, rows = range(0, across * VECTOR, VECTOR), _rows(builder, a, a_stride, TILE_ROWS)
    targets = [
        _place(builder, x, at) for x in _rows(builder, y, y_stride, TILE_ROWS) for at in columns
    ]
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in targets]

    def fetch_result(index: Any) -> None:
        """Fetch a row of the result. All at once would stall, for want of buffers."""
        last = depth.type(TILE_ROWS - 1)
        row = builder.udiv(index, depth.type(_UNROLLED))
        row = builder.select(builder.icmp_signed("<", row, last), row, last)
        start = builder.gep(y, [builder.mul(row, y_stride)])
        for column in range(0, across * VECTOR, LINE):
            address = _place(builder, start, column, cgutils.int8_t)
            _call(
                builder,
                "llvm.prefetch.p0",
                ir.VoidType(),
                address,
                *map(cgutils.int32_t, (1, 3, 1)),
            )

    def add_term(index: Any) -> None:
        line = builder.gep(panel, [builder.mul(index, depth.type(TILE_COLUMNS))])
        vectors = [builder.load(_place(builder, line, at), align=4) for at in columns]
        for number, row in enumerate(rows):
            value = _repeated(builder, builder.load(builder.gep(row, [index])))
            for vector, total in zip(vectors, sums[across * number :], strict=False):
                given = value, vector, builder.load(total)
                builder.store(_call(builder, f"llvm.fmuladd.v{VECTOR}f32", _FLOATS, *given), total)

    whole = builder.and_(depth, depth.type(-_UNROLLED))
    for start, stop, step in ((depth.type(0), whole, _UNROLLED), (whole, depth, 1)):
        with cgutils.for_range_slice(builder, start, stop, depth.type(step)) as (index, _):
            if step > 1:
                fetch_result(index)
            for term in range(step):
                add_term(builder.add(index, depth.type(term)))
    with builder.if_then(adds):
        for target, total in zip(targets, sums, strict=True):
            builder.store(builder.fadd(builder.load(target, align=4), builder.load(total)), total)
    for target, total in zip(targets, sums, strict=True):
        builder.store(builder.load(total), target, align=4)


@intrinsic
def multiply_tile(
    _context: Any,
    vectors: Any,
    a: Any,
    a_stride: Any,
    panel: Any,
    depth: Any,
    y: Any,
    y_stride: Any,
    adds: Any,
) -> Any:
    """Write, or add, TILE_ROWS rows times the first ``vectors`` of ``(depth, TILE_COLUMNS)``."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vectors, *rest = arguments
        for across in range(1, _ACROSS + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, vectors.type(across))):
                _multiply(builder, across, *rest)

    size = types.intp
    return types.void(size, _POINTER, size, _POINTER, size, _POINTER, size, types.boolean), generate


@intrinsic
def transpose(_context: Any, source: Any, source_stride: Any, target: Any, stride: Any) -> Any:
    """Copy a SQUARE of values, with its rows as columns."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(ir.FloatType(), SQUARE)
        sources, targets = (_rows(builder, arguments[i], arguments[i + 1], SQUARE) for i in (0, 2))
        rows = [builder.load(_place(builder, row, 0, kind), align=4) for row in sources]
        # Each step exchanges one bit of a value's row with that bit of its column.
        for bit in (1, 2, 4):
            low = _indices(SQUARE + i - bit if i & bit else i for i in range(SQUARE))
            high = _indices(SQUARE + i if i & bit else i + bit for i in range(SQUARE))
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(SQUARE)
            ]
        for row, target in zip(rows, targets, strict=True):
            builder.store(row, _place(builder, target, 0, kind), align=4)

    return types.void(_POINTER, types.intp, _POINTER, types.intp), generate


@intrinsic
def copy_vector(_context: Any, source: Any, target: Any, count: Any) -> Any:
    """Write a whole VECTOR: at most ``count`` values, and then zeros. It reads only those."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        source, target, count = arguments
        count = _repeated(builder, builder.trunc(count, cgutils.int32_t))
        wanted = builder.icmp_signed("<", _indices(range(VECTOR)), count)
        given = _place(builder, source, 0), cgutils.int32_t(4), wanted, _FLOATS(None)
        values = _call(builder, f"llvm.masked.load.v{VECTOR}f32.p0", _FLOATS, *given)
        builder.store(values, _place(builder, target, 0), align=4)

    return types.void(_POINTER, _POINTER, types.intp), generate
