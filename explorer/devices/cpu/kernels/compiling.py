"""The decorator of all kernels, and the few machine operations that numba does not offer.

The operations are LLVM's own, so they compile for any CPU. Inner loops take pointers: an array's
slices and negative indices would cost more than a short row does, and keep it from vectorising.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
_OPTIONS = {"error_model": "numpy", "fastmath": False}


def kernel(function: Any) -> Any:
    """Compile a function for Python to call, at its first call, and keep it on disk."""
    return _kept(function, functools.partial(njit, nogil=True, no_cfunc_wrapper=True))


def c_function(function: Any, signature: Any) -> Any:
    """Compile a function now, to be called by its address, and keep it on disk."""
    return _kept(function, functools.partial(cfunc, signature))


def _kept(function: Any, decorator: Any) -> Any:
    # numba names its cache after the function, and sees no change in a helper's file.
    function.__qualname__ = f"{function.__name__}_{_VERSION}"
    try:
        return decorator(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No folder can be written.
        return decorator(**_OPTIONS)(function)


def helper(function: Any, **options: bool) -> Any:
    """Compile a function for kernels to call."""
    return njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options, **_OPTIONS)


def inlined(function: Any) -> Any:
    """Compile a function of single values, to become part of each loop that calls it."""
    return helper(function, forceinline=True)


def readable(x: np.ndarray) -> np.ndarray:
    """Return a read-only array in C order, since numba compiles anew for each kind of array."""
    x = x.view() if x.flags.c_contiguous and x.flags.aligned else x.copy()
    x.flags.writeable = False
    return x


@intrinsic
def at(_context: Any, values: Any, offset: Any) -> Any:
    """Return a pointer ``offset`` values into a contiguous array, or beyond another pointer.

    A pointer keeps nothing alive: numba frees a kernel's own array after the last use of its name.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(values, types.Array):
            start = context.make_array(values)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(values.dtype)(values, types.intp), generate


@intrinsic
def prefetch(_context: Any, pointer: Any) -> Any:
    """Start loading a line of memory into the cache. Any address will do: it cannot fault."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(arguments[0], cgutils.voidptr_t)
        for_reading, keep, data = map(cgutils.int32_t, (0, 3, 1))
        signature = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, keep, data])

    return types.void(pointer), generate


@intrinsic
def reinterpret(_context: Any, value: Any) -> Any:
    """Return a float's bits as an integer of its width, or such an integer's float."""
    family = types.Integer if isinstance(value, types.Float) else types.Float
    target = family(f"{'int' if family is types.Integer else 'float'}{value.bitwidth}")

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(value), generate


@intrinsic
def as_type_of(_context: Any, example: Any, value: Any) -> Any:
    """Undo numba's widening of numbers to 64 bits, which would halve the vector width."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], value, example)

    return example(example, value), generate


@intrinsic
def multiply_add(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c`` in the type of ``a``, as one instruction where the CPU has it."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(a)
        name = f"llvm.fmuladd.f{a.bitwidth}"
        signature = ir.FunctionType(kind, [kind] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), arguments
        )

    return a(a, a, a), generate


@intrinsic
def add_product(_context: Any, total: Any, a: Any, b: Any) -> Any:
    """Return ``total + a * b``, as a step of a sum that a loop may split over its lanes.

    numba's ``fastmath`` would reorder the function's other arithmetic too, and undo its rounding.
    """

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[1], arguments[2], flags=("contract",))
        return builder.fadd(arguments[0], product, flags=("contract", "reassoc"))

    return total(total, total, total), generate
