"""Checking batches against a model's inputs, and converting them to its types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from explorer.devices import device_of, is_on_gpu
from explorer.devices.cpu.memory import free_bytes
from explorer.errors import InputError, listing
from explorer.formats.floats import BFLOAT16, format_of
from explorer.graph.graph import Port
from explorer.importers.data import limits
from explorer.importers.data.batching import fitted
from explorer.importers.data.preprocessing import Prepared
from explorer.importers.data.size_conditions import axis_name, check_sizes

Given = list[np.ndarray] | dict[str, np.ndarray]  # One batch, by position or by name.


class ByPosition(list[np.ndarray]):
    absent: Sequence[int] = ()  # Where the user gave None, which a module must be passed.


class ByName(dict[str, np.ndarray]):
    absent: Sequence[str] = ()


@limits.within_memory("a copy of the inputs")
def bind_batches(batches: Sequence[Given], ports: Sequence[Port]) -> list[dict[str, np.ndarray]]:
    """Check batches against a model's inputs, and return copies by name, in their types."""
    if (size := limits.bytes_of(list(batches))) > limits.FEW_BYTES:
        limits.check_bytes(size, "A copy of the inputs", free_bytes())
    prepared = [batch for batch in batches if isinstance(batch, Prepared)]
    if ports and len(prepared) == len(batches):
        batches = fitted(prepared, ports)
    bound = []
    for number, batch in enumerate(batches):
        where = f" of batch {number}" if len(batches) > 1 else ""
        arrays = _by_name(batch, ports, where)
        lengths: dict[str, tuple[int, str]] = {}
        for port in ports:
            _check_shape(arrays[port.name], port, f"The input {port.name!r}{where}", lengths)
        check_sizes(arrays, ports, where)
        bound.append(
            {p.name: _converted(arrays[p.name], p, f"The input {p.name!r}{where}") for p in ports}
        )
    return bound


def is_instance(value: object, package: str, name: str) -> bool:
    """Whether a value is of a package's class, without importing that package."""
    kinds = type(value).__mro__
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in kinds)


def as_given(batch: object) -> Given:
    """Convert a user's batch, which is an array or a tuple or dict of them, to NumPy."""
    if isinstance(batch, Mapping):
        given = {name: x for name, x in batch.items() if x is not None}
        named = ByName({name: to_numpy(x, f"The input {name!r}") for name, x in given.items()})
        named.absent = [name for name in batch if name not in given]
        return named
    parts = dict(enumerate(batch if isinstance(batch, tuple) else (batch,)))
    listed = ByPosition(to_numpy(x, f"Input {at}") for at, x in parts.items() if x is not None)
    if not listed:
        raise InputError("A batch of the inputs holds no arrays.")
    listed.absent = [position for position, x in parts.items() if x is None]
    return listed


def to_numpy(value: Any, subject: str) -> np.ndarray:
    """Take an array of NumPy, CuPy or PyTorch, a Tensor, or nested lists."""
    if is_on_gpu(value):
        return device_of(value).download(value)
    if is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu().to_dense()
        is_narrow = value.is_floating_point() and value.element_size() < 4
        name = str(value.dtype).removeprefix("torch.")
        value = (value.float() if is_narrow else value).numpy(force=True)
        # float32 holds float8 exactly.
        value = value.astype(
            {"float16": np.float16, "bfloat16": BFLOAT16.dtype}.get(name, value.dtype), copy=False
        )
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{subject} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" and format_of(array.dtype) is None:
        found = "text" if array.dtype.kind in "UST" else type(value).__name__
        if array.dtype.kind not in "UST" and (array.ndim or hasattr(value, "dtype")):
            found = f"of dtype {array.dtype}"
        raise InputError(f"{subject} must be an array of real numbers, but is {found}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _by_name(batch: Given, ports: Sequence[Port], where: str) -> dict[str, np.ndarray]:
    names = [port.name for port in ports]
    takes = f"The model takes {listing(map(repr, names), 20) or 'no inputs'}."
    if isinstance(batch, Prepared):
        batch = _taken(batch, names)
    if isinstance(batch, list):
        if len(batch) != len(names):
            raise InputError(
                f"The inputs{where} are {len(batch)} array{'s' * (len(batch) != 1)}, not "
                f"{len(names)}. {takes} Pass a dict, or a tuple in that order; a list is batches."
            )
        return dict(zip(names, batch, strict=True))
    problems = [
        f"{title} {listing(map(repr, found))}"
        for title, found in (
            ("lack", [name for name in names if name not in batch]),
            ("have the unknown", [name for name in batch if name not in names]),
        )
        if found
    ]
    if problems:
        raise InputError(f"The inputs{where} {' and '.join(problems)}. {takes}")
    return batch


def _taken(batch: Prepared, names: Sequence[str]) -> Given:
    """Pick the inputs that the model takes. A lone one gets the tokens, pixels or wave."""
    if len(names) == 1 and names[0] not in batch:
        return list(batch.values())[:1]
    return {name: x for name, x in batch.items() if name in names}


def _check_shape(x: np.ndarray, port: Port, subject: str, seen: dict[str, tuple[int, str]]) -> None:
    if not x.size and x.ndim and not len(x):
        raise InputError(f"{subject} has shape {x.shape}, which holds no samples.")
    if port.shape is None:
        return

    def fits(shape: tuple[int, ...]) -> bool:
        assert port.shape is not None
        return len(shape) == len(port.shape) and all(
            not isinstance(wanted, int) or wanted == size
            for size, wanted in zip(shape, port.shape, strict=True)
        )

    if not fits(x.shape):
        hint = ""
        if fits((1, *x.shape)):
            hint = " It lacks the batch axis: pass x[None]."
        elif x.ndim == 4 and fits(x.transpose(0, 3, 1, 2).shape):
            hint = " Its channels come last: pass x.transpose(0, 3, 1, 2)."
        elif x.ndim and isinstance(port.shape[0], int) and fits((port.shape[0], *x.shape[1:])):
            hint = f" The batch size is fixed: pass a list of batches of {port.shape[0]}."
        wanted = ", ".join("any" if size is None else axis_name(size) for size in port.shape)
        raise InputError(f"{subject} has shape {x.shape}, but the model takes ({wanted}).{hint}")
    for size, axis in zip(x.shape, port.shape, strict=True):
        # Exporters reuse names carelessly, but a length of 1 would broadcast without a word.
        if isinstance(axis, str) and axis.isidentifier():
            length, other = seen.setdefault(axis, (size, port.name))
            if length != size and other != port.name and 1 in (length, size):
                raise InputError(f"{subject} has {axis} = {size}, but {other!r} has {length}.")


def _converted(x: np.ndarray, port: Port, subject: str) -> np.ndarray:
    """Return a copy in the input's dtype. Floats keep 32 bits, for the first layer to round."""
    if format_of(x.dtype) and (nans := int(np.isnan(x).sum())):
        raise InputError(f"{subject} has {nans:,} NaN values. Remove those samples, or fill them.")
    fmt = format_of(port.dtype)
    with np.errstate(all="ignore"):
        y = np.array(x, fmt.arithmetic if fmt else port.dtype, order="C")
        both_float = fmt and format_of(x.dtype)
        changed = np.isinf(y) != np.isinf(x) if both_float else (y != x) | (y.astype(x.dtype) != x)
    if changed.any():
        raise InputError(f"{subject} holds {x[changed][0]}, which its type {y.dtype} cannot hold.")
    y.flags.writeable = False
    return y
