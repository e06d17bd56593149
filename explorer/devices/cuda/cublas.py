"""Matrix products through cuBLAS itself.

CuPy's ``@`` copies batched float16 operands to float32, refuses batched bfloat16, rounds its
result before a bias can be added, and uses TF32 when ``CUPY_TF32`` is set.
"""

import math

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas  # Only this form finds a library that pip installed.

from explorer.devices.base import Array
from explorer.devices.cuda.launch import call_cuda
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

# Values of cudaDataType.
_TYPES = {FLOAT32.dtype: 0, FLOAT64.dtype: 1, FLOAT16.dtype: 2, BFLOAT16.dtype: 14}
# By the operands. Unless it is pedantic, the handle's math mode can turn float32 into TF32.
_COMPUTE = {
    FLOAT64.dtype: cublas.CUBLAS_COMPUTE_64F,
    FLOAT32.dtype: cublas.CUBLAS_COMPUTE_32F_PEDANTIC,
    FLOAT16.dtype: cublas.CUBLAS_COMPUTE_32F,
    BFLOAT16.dtype: cublas.CUBLAS_COMPUTE_32F,
}


def matmul(a: Array, b: Array) -> Array:
    """Return ``a @ b`` as NumPy defines it, in float32 unless the operands are float64."""
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])

    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    dtype = FLOAT64.dtype if a.dtype == FLOAT64.dtype else FLOAT32.dtype
    if 0 in (*batch, m, n, k):
        return cupy.zeros((*batch, m, n), dtype)
    result = cupy.empty((*batch, m, n), dtype)
    a, a_operation, a_leading, a_stride = _operand(a, batch)
    b, b_operation, b_leading, b_stride = _operand(b, batch)
    one, zero = np.ones(1, dtype), np.zeros(1, dtype)
    handle = call_cuda(cupy.cuda.device.get_cublas_handle)  # Each thread makes its own.
    # cuBLAS is column-major, so it is asked for the transposed product, b' a'.
    call_cuda(
        cublas.gemmStridedBatchedEx, handle, b_operation, a_operation, n, m, k, one.ctypes.data,
        b.data.ptr, _TYPES[b.dtype], b_leading, b_stride,
        a.data.ptr, _TYPES[a.dtype], a_leading, a_stride,
        zero.ctypes.data, result.data.ptr, _TYPES[dtype], n, m * n,
        math.prod(batch), _COMPUTE[a.dtype], cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
    return result


def _operand(x: Array, batch: tuple[int, ...]) -> tuple[Array, int, int, int]:
    """Return the array to pass, whether it is transposed, and its row and batch strides."""
    rows, columns = x.shape[-2:]
    shared = x.size == rows * columns
    if not shared:
        x = cupy.broadcast_to(x, (*batch, rows, columns))
    stride = 0 if shared else rows * columns
    if not x.flags.c_contiguous and x.swapaxes(-1, -2).flags.c_contiguous:
        return x, cublas.CUBLAS_OP_T, rows, stride
    return cupy.ascontiguousarray(x), cublas.CUBLAS_OP_N, columns, stride
