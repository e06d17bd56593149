"""Linear algebra on Tensors."""

from typing import Any

from explorer.gluon.nd.namespace import F
from explorer.gluon.nd.tensor import Tensor

__all__ = ["gelqf", "gemm2"]


def gelqf(a: Any) -> tuple[Tensor, Tensor]:
    """Return ``q, l`` with ``a = l @ q``, for matrices of shape ``(..., m, n)`` with ``m <= n``.

    ``q`` has orthonormal rows and ``l`` is lower triangular. Signs are LAPACK's, so the diagonal
    of ``l`` may be negative.
    """
    q, lower = F.linalg.gelqf(a)
    return q, lower


def gemm2(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, alpha: float = 1
) -> Tensor:
    """Return ``alpha * a @ b``, for matrices on the last two axes."""
    product: Tensor = F.linalg.gemm2(a, b, transpose_a, transpose_b, alpha)
    return product
