"""Compiling the CUDA kernels of this package, and passing them their arguments."""

import functools
import math
import re
import struct
from collections.abc import Callable
from importlib import resources
from typing import Any

import cupy
import numpy as np

from explorer.devices.base import Array
from explorer.errors import ExplorerError
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32

THREADS, WARP = 256, 32
MAX_BLOCKS = 4096
NULL = np.uintp(0)
KINDS = {fmt.dtype: kind for kind, fmt in enumerate((FLOAT32, FLOAT16, BFLOAT16))}
_OUT_OF_MEMORY = 2  # The status, to the driver and to the runtime.
# How NVRTC, Thrust and the libraries of mathematics say that memory ran out. Without room for a
# handle, cuBLAS is "not initialized".
_SHORTAGE = re.compile(
    "_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|std::bad_alloc|_ALLOC_FAILED"
    "|CUBLAS_STATUS_NOT_INITIALIZED"
)


def source(*names: str) -> str:
    folder = resources.files(__package__)
    return "".join((folder / name).read_text() for name in ("bits.cuh", *names))


def is_shortage(error: BaseException) -> bool:
    """Whether an error of CuPy's means too little memory. Each library has a class of its own."""
    if isinstance(error, cupy.cuda.compiler.CompileException) and error.__context__:
        error = error.__context__  # It has only the log of NVRTC, whose own error came first.
    if isinstance(error, cupy.cuda.driver.CUDADriverError | cupy.cuda.runtime.CUDARuntimeError):
        return error.status == _OUT_OF_MEMORY
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, ExplorerError)
    return isinstance(error, MemoryError) or (is_foreign and bool(_SHORTAGE.search(str(error))))


def call_cuda(call: Callable[..., Any], *arguments: Any) -> Any:
    """Call cuBLAS or the driver, which cannot use the memory that lies idle in CuPy's pool.

    If they lack it even once that is freed, the error is a MemoryError, which sheds the cache.
    """
    pool = cupy.get_default_memory_pool()
    try:
        return call(*arguments)
    except Exception as error:
        if not is_shortage(error):
            raise
        held = pool.total_bytes()
        pool.free_all_blocks()
        if pool.total_bytes() == held:
            raise MemoryError(str(error)) from error
    return call_cuda(call, *arguments)


def compiled(code: str, name: str, *options: str) -> Any:
    return call_cuda(_module(code, options).get_function, name)


@functools.cache
def kernel_in(file: str, name: str, *options: str) -> Any:
    """Return a kernel whose source needs no types from the host."""
    return compiled(source(file), name, *options)


@functools.cache
def _module(code: str, options: tuple[str, ...]) -> Any:
    return cupy.RawModule(code=code, options=options)


def launch(kernel: Any, threads: float, *arguments: Any) -> None:
    """Start up to so many threads. Each kernel loops over what they leave."""
    call_cuda(kernel, (min(math.ceil(threads / THREADS), MAX_BLOCKS),), (THREADS,), arguments)


def index_type(count: int) -> str:
    """Declare ``Index`` for so many values: in 32 bits if it can, where division is quicker."""
    return f"typedef {'u32' if count < 2**31 else 'u64'} Index;\n"


def record(layout: str, *fields: Any) -> np.ndarray:
    """Return a C struct, which CuPy passes by value."""
    packed = struct.pack(layout, *fields)
    return np.frombuffer(packed, f"V{len(packed)}")


def address(x: Array | None) -> int:
    return 0 if x is None else x.data.ptr


def contiguous(x: Array) -> Array:
    # ascontiguousarray would give a scalar an axis.
    return x if x.flags.c_contiguous else x.copy(order="C")
