"""Random operators. Their draws come from the host, so that every plan and device shares them."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import checked_shape, onnx_dtype
from explorer.ops.registry import Attributes, Operator, op

Stream = Sequence[int]  # Says which draws a node gets.


def stream_of(seed: float | None, ordinal: int, iterations: Sequence[int] = ()) -> Stream:
    """Return the stream of a graph's n-th random node, in these iterations of the loops around it.

    As in a runtime, nodes that state the same seed draw alike.
    """
    own = (0, ordinal) if seed is None else (1, int(np.float32(seed).view(np.uint32)))
    return *own, *(iteration + 1 for iteration in iterations)


def uniform(stream: Stream, shape: Any) -> np.ndarray:
    """Return float32 values from [0, 1)."""
    return np.random.default_rng(stream).random(checked_shape(shape), np.float32)


def normal(stream: Stream, shape: Any) -> np.ndarray:
    return np.random.default_rng(stream).standard_normal(checked_shape(shape), np.float32)


def gumbel(stream: Stream, shape: Any) -> np.ndarray:
    return np.random.default_rng(stream).gumbel(size=checked_shape(shape)).astype(np.float32)


def _dtype(given: Attributes) -> np.dtype[Any]:
    return onnx_dtype(given.get("dtype", 1))


def _arithmetic(dtype: int) -> np.dtype[Any]:
    return np.dtype(np.float64 if onnx_dtype(dtype) == np.float64 else np.float32)


@op("RandomNormal", returns=(_dtype,), draws=True)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    stream: Stream = (),
) -> Array:
    return np.asarray(normal(stream, shape).astype(_arithmetic(dtype)) * scale + mean)


@op("RandomUniform", returns=(_dtype,), draws=True)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    stream: Stream = (),
) -> Array:
    return np.asarray(uniform(stream, shape).astype(_arithmetic(dtype)) * (high - low) + low)


def _register_like(plain: Operator) -> None:
    """Register the twin that takes its shape from an input, as the importer does its dtype."""

    def forward(x: Array, **attributes: Any) -> Array:
        return plain(shape=x.shape, **attributes)

    x, _ = inspect.signature(forward).parameters.values()
    _shape, *attributes = inspect.signature(plain.forward).parameters.values()
    vars(forward)["__signature__"] = inspect.Signature([x, *attributes])
    op(f"{plain.name}Like", returns=(_dtype,), shapes=(0,), draws=True)(forward)


_register_like(random_normal)
_register_like(random_uniform)


@op(
    "Bernoulli",
    since=15,
    returns=(lambda given: _dtype(given) if "dtype" in given else 0,),
    decides=True,
    draws=True,
)
def bernoulli(
    chance: Array, *, dtype: int | None = None, seed: float | None = None, stream: Stream = ()
) -> Array:
    hits = device_of(chance).upload(uniform(stream, chance.shape)) < chance
    is_float = dtype is None or onnx_dtype(dtype).kind in "fV"
    return hits.astype(chance.dtype if dtype is None or is_float else onnx_dtype(dtype))


@op(
    "Multinomial",
    since=7,
    returns=(lambda given: onnx_dtype(given.get("dtype", 6)),),
    decides=True,
    draws=True,
)
def multinomial(
    scores: Array,
    *,
    dtype: int = 6,
    sample_size: int = 1,
    seed: float | None = None,
    stream: Stream = (),
) -> Array:
    """Sample classes by the Gumbel-max trick, so that a small error changes few choices."""
    rows, classes = scores.shape
    noise = device_of(scores).upload(gumbel(stream, (rows, sample_size, classes)))
    return (scores[:, None] + noise).argmax(-1).astype(onnx_dtype(dtype))


@op("Dropout", since=12, returns=(0, np.bool_), sizes=(1, 2), draws=True)
def dropout(
    x: Array,
    ratio: Array = None,
    training_mode: Array = None,
    *,
    seed: int | None = None,
    stream: Stream = (),
) -> tuple[Array, Array]:
    """Return the values and their mask. The importer drops a Dropout that is never training."""
    share = _kept_share(ratio, training_mode)
    kept = device_of(x).upload(uniform(stream, x.shape) < np.float32(share))
    return x * kept * x.dtype.type(1 / share), kept


@dropout.gradient
def _(dy: Any, y: Any, x: Array, ratio: Array = None, training_mode: Array = None) -> tuple[Array]:
    return (namespace(x).where(y[1], dy[0] / _kept_share(ratio, training_mode), 0),)


def _kept_share(ratio: Array, training_mode: Array) -> float:
    if training_mode is None or not training_mode.item():
        return 1.0
    dropped = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= dropped < 1:
        raise ValueError(f"its ratio must be at least 0 and below 1, not {dropped}")
    return 1 - dropped
