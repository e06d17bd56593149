"""Matching a checkpoint with a module, and loading it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from explorer.errors import DtypeError, ModelError, listing
from explorer.formats.floats import format_of
from explorer.importers.checkpoints.matching import (
    describe_mismatch,
    match_checkpoint,
    same_values,
    without_wrappers,
)
from explorer.importers.checkpoints.reader import Checkpoint
from explorer.importers.torch.adapter import first_line
from explorer.importers.torch.tensors import Sharing, tensors_of, to_tensor
from explorer.importers.torch.widening import widening

# Nothing learns these, and whether they are saved depends on the library's version.
_BOOKKEEPING = ("num_batches_tracked", "position_ids")
_RETIRED = (*_BOOKKEEPING, "masked_bias", "inv_freq")


def matched(
    module: torch.nn.Module, saved: Checkpoint, optional: str | None = None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the array for each name of the ``state_dict``, views included, and notes.

    ``optional`` names a child whose weights the checkpoint may lack.
    """
    tensors, views = tensors_of(module), Sharing(module).views
    own = {name: tensors[name] for name in module.state_dict(keep_vars=True) if name in tensors}
    given, notes = without_wrappers(saved.arrays, own)
    given = {name: x for name, x in given.items() if not name.startswith("%")}  # Our constants.
    unsaved = [name for name in given if name not in own and (name in tensors or is_retired(name))]
    if unsaved and saved.plan is None:
        notes.append(f"The checkpoint's {listing(unsaved)} were left out: the module has its own.")
    given = {name: x for name, x in given.items() if name not in unsaved}

    parts = {name: view for name, view in views.items() if name in own and not view.is_whole}
    absent = {n for n in own if n in parts or _is(n, _BOOKKEEPING) or n.split(".")[0] == optional}
    absent -= given.keys()
    groups: dict[str, set[str]] = {}
    for name, view in views.items():
        if view.is_whole:
            groups.setdefault(view.owner, {view.owner}).add(name)
    shapes = {name: tuple(x.shape) for name, x in own.items() if name not in absent}
    arrays, more = match_checkpoint(replace(saved, arrays=given), shapes, list(groups.values()))

    derived = {name: v.of(arrays[v.owner]) for name, v in parts.items() if v.owner in arrays}
    if untied := [
        f"{parts[name].owner} and {name}"
        for name, array in derived.items()
        if not same_values(array, arrays.get(name, array))
    ]:
        problem = describe_mismatch((), (), (), untied)
        raise ModelError(f"{saved.path} does not fit this model. {problem}")
    for name, array in arrays.items():
        if (format_of(array.dtype) is not None) != own[name].is_floating_point():
            dtype = str(own[name].dtype).removeprefix("torch.")
            raise DtypeError(f"{name} is {dtype}, but is {array.dtype} in {saved.path}.")
    return arrays | derived, [*more, *notes]


def load_state(module: torch.nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Copy values in place, so that whatever aliases a weight follows it."""
    try:
        with widening(module):
            module.load_state_dict({name: to_tensor(x) for name, x in arrays.items()}, strict=False)
    except Exception as error:  # The module's own hooks can raise anything.
        raise ModelError(
            f"{type(module).__name__} does not take the checkpoint: {first_line(error)}"
        ) from error


def is_retired(name: str) -> bool:
    """Whether only older versions of a library save a tensor of this name."""
    return _is(name, _RETIRED)


def _is(name: str, kinds: tuple[str, ...]) -> bool:
    return name.rpartition(".")[2] in kinds
