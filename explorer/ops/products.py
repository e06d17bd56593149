"""Matrix products."""

import math
import string
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.devices.cpu.parallel import serial_blas
from explorer.devices.fusion import Formula
from explorer.errors import UnsupportedError
from explorer.ops.helpers import unbroadcast, with_bias
from explorer.ops.registry import op


@op("MatMul", product=True)
def matmul(a: Array, b: Array) -> Array:
    return _product(a, b, later=False)


@matmul.fusion
def _(a: Array, b: Array) -> Formula | None:
    return with_bias(_product(a, b, later=True), None) if min(a.ndim, b.ndim) > 1 else None


def _product(a: Array, b: Array, *, later: bool) -> Array:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"a product of {a.shape} with {b.shape} needs equal inner sizes")
    return device_of(a).matmul(a, b, later=later)


@matmul.gradient
def _matmul_gradient(dy: Array, y: Array, a: Array, b: Array) -> tuple[Array, ...]:
    left, right = a, b
    if b.ndim == 1:
        right, dy = b[:, None], dy[..., None]
    if a.ndim == 1:
        left, dy = a[None], dy[..., None, :]
    da = unbroadcast(matmul(dy, right.swapaxes(-1, -2)), left.shape)
    if right.ndim == 2:
        # Folding the batch into the rows saves holding a weight gradient for each sample.
        left, dy = left.reshape(-1, left.shape[-1]), dy.reshape(-1, dy.shape[-1])
    db = unbroadcast(matmul(left.swapaxes(-1, -2), dy), right.shape)
    return da.reshape(a.shape), db.reshape(b.shape)


@matmul.data_gradient
def _(dy: Array, y: Array, a: Array, b: Array) -> tuple[Array, ...]:
    if min(a.ndim, b.ndim) == 1:
        return _matmul_gradient(dy, y, a, b)
    return (matmul(dy, b.swapaxes(-1, -2)),)


@op("Gemm", since=7, product=True)
def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise ValueError("the second operand must have two dimensions")
    y = matmul(_transposed(a, transA), _transposed(b, transB))
    if alpha != 1:
        y *= alpha
    if c is not None and beta:
        c = device_of(c).widen(c)
        y += c if beta == 1 else beta * c
    return y


@gemm.fusion
def _(
    a: Array, b: Array, c: Array = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Formula | None:
    if a.ndim < 2 or b.ndim != 2 or (c is not None and beta != 1):
        return None
    y = _product(_transposed(a, transA), _transposed(b, transB), later=alpha == 1)
    if alpha != 1:
        y *= alpha
    return with_bias(y, c)


@gemm.gradient
def _(
    dy: Array,
    y: Array,
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> tuple[Array, ...]:
    da, db = _matmul_gradient(alpha * dy, y, _transposed(a, transA), _transposed(b, transB))
    return _transposed(da, transA), _transposed(db, transB), beta * dy


@gemm.data_gradient
def _(dy: Array, y: Array, a: Array, b: Array, c: Array = None, **given: Any) -> tuple[Array]:
    da = gemm(dy, b, alpha=given.get("alpha", 1.0), transB=not given.get("transB"))
    return (_transposed(da, given.get("transA", 0)),)


def _transposed(x: Array, wanted: int) -> Array:
    return x.swapaxes(-1, -2) if wanted and x.ndim > 1 else x


@op("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    with serial_blas():
        return namespace(operands[0]).einsum(equation.replace(" ", ""), *operands, optimize=True)


@einsum.fusion
def _(*operands: Array, equation: str) -> Formula | None:
    """Compute an Einsum of two operands as a batched matrix product, where it is one."""
    if len(operands) != 2:
        return None
    (left, right), result = _spelled_out(equation, operands)
    letters, lengths = left + right, operands[0].shape + operands[1].shape
    sizes = dict(zip(letters, lengths, strict=False))
    if (
        (len(left), tuple(map(sizes.get, letters))) != (operands[0].ndim, lengths)
        or any(len(set(term)) < len(term) for term in (left, right, result))
        or not set(left) ^ set(right) <= set(result) <= set(letters)
    ):
        return None
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    summed = [c for c in left if c not in result]

    def matrices(x: Array, term: str, *groups: list[str]) -> Array:
        x = x.transpose([term.index(c) for group in groups for c in group])
        return x.reshape([math.prod(sizes[c] for c in group) for group in groups])

    device_of(*operands).wait(*operands)
    a = matrices(operands[0], left, batch, rows, summed)
    b = matrices(operands[1], right, batch, summed, columns)
    order = batch + rows + columns
    y = matmul(a, b).reshape([sizes[c] for c in order])
    return Formula.of("copy", y.transpose([order.index(c) for c in result]), spare=True)


@einsum.gradient
def _(dy: Array, y: Array, *operands: Array, equation: str) -> tuple[Array, ...]:
    xp = namespace(dy)
    terms, result = _spelled_out(equation, operands)
    gradients = []
    for index, (term, operand) in enumerate(zip(terms, operands, strict=True)):
        if len(set(term)) < len(term):
            raise UnsupportedError("Einsum has no gradient along a diagonal.")
        # The ones give back the axes that this operand alone has.
        factors = [*operands[:index], xp.ones_like(operand), *operands[index + 1 :], dy]
        gradients.append(einsum(*factors, equation=f"{','.join([*terms, result])}->{term}"))
    return tuple(gradients)


def _spelled_out(equation: str, operands: tuple[Any, ...]) -> tuple[list[str], str]:
    """Return an equation's terms and result, with letters in place of each ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)
    ]
    letters = spare[: max(hidden)]
    terms = [
        term.replace("...", letters[len(letters) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    return terms, result.replace("...", letters)


@op("Det")
def determinant(x: Array) -> Array:
    """Compute the determinant on the host, so that both devices agree."""
    return np.linalg.det(device_of(x).download(x))


@determinant.gradient
def _(dy: Array, y: Array, x: Array) -> tuple[Array]:
    device = device_of(x)
    return ((dy * y)[..., None, None] * device.upload(np.linalg.inv(device.download(x)).mT),)
