"""Putting a checkpoint's arrays into Parameters: all of them, or on any error none."""

import warnings
from collections.abc import Mapping

import numpy as np

from explorer.devices import CPU
from explorer.errors import DtypeError, InputError, ModelError, listing
from explorer.formats.floats import FloatFormat, format_of, parse_format, widest
from explorer.gluon.mxnet.reader import unwrapped
from explorer.gluon.mxnet.symbol import CONSTANT_PREFIX
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.parameters.matching import match_names
from explorer.gluon.parameters.parameter import Parameter, saturating_cast
from explorer.gluon.tensors.context import ContextLike, device_for
from explorer.importers.checkpoints.matching import describe_mismatch, same_values
from explorer.importers.checkpoints.reader import Checkpoint
from explorer.plan.plan import with_target
from explorer.runtime.compile import compile
from explorer.storage.mapping import detached


def load_into(
    parameters: Mapping[str, Parameter],
    checkpoint: Checkpoint,
    ctx: ContextLike,
    allow_missing: bool,
    ignore_extra: bool,
    restore_prefix: str,
    cast_dtype: bool,
    dtype_source: str,
    block_prefix: str,
) -> None:
    if dtype_source not in ("current", "saved"):
        raise InputError(f"dtype_source must be 'current' or 'saved', not {dtype_source!r}.")
    device_for(ctx)
    checkpoint = unwrapped(checkpoint, all_names(parameters))
    arrays = {
        restore_prefix + name: array
        for name, array in checkpoint.arrays.items()
        if name in parameters or not name.startswith(CONSTANT_PREFIX)
    }
    targets = match_names(parameters, arrays.keys(), block_prefix)
    loaded = {id(parameters[name]): key for key, name in targets.items()}
    problems = describe_mismatch(
        [name for name, p in parameters.items() if id(p) not in loaded and not allow_missing],
        [key for key in arrays if key not in targets and not ignore_extra],
        [
            f"{name} is {arrays[key].shape} in the file, not {parameters[name].shape}"
            for key, name in targets.items()
            if not parameters[name]._accepts(arrays[key].shape)
        ],
        [
            f"{key} and {other}"
            for key, name in targets.items()
            if not same_values(arrays[key], arrays[other := loaded[id(parameters[name])]])
        ],
    )
    if problems:
        raise ModelError(
            f"{checkpoint.path} does not fit this Block. {problems} Use the Block's own "
            "checkpoint, or allow_missing=True and ignore_extra=True to load part of it."
        )
    if not targets and parameters and arrays:
        raise ModelError(f"No name in {checkpoint.path} is one of this Block's: {listing(arrays)}.")

    saved = {name: arrays[key] for key, name in targets.items()}
    _check_dtypes(parameters, saved, checkpoint, cast_dtype)
    held = _dtypes_of_packed(checkpoint)
    dtypes = {
        name: held.get(key, arrays[key].dtype)
        if dtype_source == "saved"
        else parameters[name].dtype
        for key, name in targets.items()
    }
    values = {name: _in_dtype(array, dtypes[name], name) for name, array in saved.items()}
    for name, tensor in values.items():
        parameters[name]._replace(tensor, ctx)
    for note in checkpoint.notes:
        warnings.warn(note, stacklevel=4)


def all_names(parameters: Mapping[str, Parameter]) -> set[str]:
    """Return their structural and their prefixed names."""
    return {*parameters, *(parameter.name for parameter in parameters.values())}


def _check_dtypes(
    parameters: Mapping[str, Parameter],
    saved: Mapping[str, np.ndarray],
    checkpoint: Checkpoint,
    cast_dtype: bool,
) -> None:
    if not cast_dtype and (packed := checkpoint.packed):
        formats = listing(dict.fromkeys(packed.values()))
        raise DtypeError(
            f"{checkpoint.path} holds {listing(packed, 2)} as {formats}. "
            "Pass cast_dtype=True to load the float values that they stand for."
        )
    differing = [name for name, array in saved.items() if array.dtype != parameters[name].dtype]
    for name in differing:
        ours, theirs = parameters[name].dtype, saved[name].dtype
        mismatch = f"The parameter {name!r} is {ours}, but {checkpoint.path} holds it as {theirs}"
        if not cast_dtype:
            more = f", and {len(differing) - 1} more differ" if len(differing) > 1 else ""
            raise DtypeError(
                f"{mismatch}{more}. Pass cast_dtype=True, with dtype_source='current' to convert "
                "the file's values or dtype_source='saved' to take the file's dtypes."
            )
        if (format_of(ours) is None) != (format_of(theirs) is None):
            raise DtypeError(f"{mismatch}. cast_dtype does not turn integers into floats, or back.")


def _dtypes_of_packed(checkpoint: Checkpoint) -> dict[str, np.dtype]:
    """Return, for each quantised weight, the dtype in which its layers read it."""
    graph, packed = checkpoint.exported, checkpoint.packed
    if graph is None or not packed:
        return {}
    read: dict[str, list[FloatFormat]] = {}
    for node, step in zip(
        graph.nodes, compile(graph, with_target(graph.plan, None)).steps, strict=True
    ):
        for name, fmt in zip(node.inputs, step.reads, strict=True):
            if fmt and name in packed:
                read.setdefault(name, []).append(fmt)
    return {name: widest(formats).dtype for name, formats in read.items()}


def _in_dtype(values: np.ndarray, dtype: np.dtype, name: str) -> Tensor:
    values = detached(values)  # Training changes a parameter in place.
    if format_of(dtype):
        return saturating_cast(Tensor(CPU.upload(values), values.dtype), parse_format(dtype), name)
    if (values.astype(dtype) != values).any():
        raise DtypeError(f"The file's values for {name!r} do not fit its dtype, {dtype}.")
    return Tensor(values.astype(dtype), dtype)
