"""Naming a PyTorch module's batches, and choosing how they are passed to it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from explorer.errors import InputError, listing
from explorer.graph.graph import Port
from explorer.importers.data.binding import ByName, ByPosition, Given, bind_batches
from explorer.importers.data.preprocessing import Rows
from explorer.importers.data.random_inputs import candidates_for_weight, first_that_runs
from explorer.importers.torch.adapter import Adapter, Batches, Call
from explorer.importers.torch.snapshot import Snapshot

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def named(module: torch.nn.Module, given: Sequence[Given], *, strict: bool) -> tuple[Call, Batches]:
    """Name the inputs after the arguments of ``forward``, and check the batches.

    If ``strict``, a name that only its ``**kwargs`` would take is refused.
    """
    # A table's rows have no name, so they are the first argument.
    given = [list(batch.values()) if isinstance(batch, Rows) else batch for batch in given]
    call = _call(module, given[0], strict)
    return call, _in_common_dtypes(given, call.names)


def random_inputs(module: torch.nn.Module, snapshot: Snapshot) -> Given:
    """Return a random batch that the module takes, guessed from its first matrix."""
    weights = ((each, p) for each in module.modules() for p in each.parameters(False))
    owner, weight = next(((each, p) for each, p in weights if p.ndim > 1), (None, None))
    if weight is None:
        raise InputError("Nothing in the module tells the size of its input. Pass inputs.")
    is_table = isinstance(owner, torch.nn.Embedding)
    call = Call(
        ["input"], by_name=False, dtypes={"input": torch.int64 if is_table else weight.dtype}
    )
    adapter = Adapter(module, call, snapshot)
    candidates = candidates_for_weight(tuple(weight.shape), is_table)
    x = first_that_runs(candidates, lambda x: adapter.run({"input": x}))
    return [x.astype(np.int64) if is_table else x]


def _call(module: torch.nn.Module, batch: Given, strict: bool) -> Call:
    parameters = parameters_of(module)
    known = [name for name, parameter in parameters.items() if parameter.kind in _BY_POSITION]
    if isinstance(batch, list):
        absent = batch.absent if isinstance(batch, ByPosition) else ()
        positions = [at for at in range(len(batch) + len(absent)) if at not in absent]
        names = [known[at] if at < len(known) else f"input{at}" for at in positions]
        return Call(names, by_name=False, absent=tuple(absent))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    unknown = batch.keys() - parameters.keys() - {"token_type_ids"}
    if unknown and (strict or not takes_any):
        raise InputError(
            f"The inputs have the unknown {listing(map(repr, sorted(unknown)))}. The model "
            f"takes {listing(map(repr, known), 8)}."
        )
    names = sorted(batch, key=lambda name: known.index(name) if name in known else len(known))
    nones = dict.fromkeys(batch.absent if isinstance(batch, ByName) else ())
    return Call(names, by_name=True, options=nones)


def _in_common_dtypes(given: Sequence[Given], names: Sequence[str]) -> Batches:
    """Check the batches, and give each input the one dtype that holds all of its values."""
    if len({tuple(batch.absent) for batch in given if isinstance(batch, ByPosition)}) > 1:
        raise InputError("The batches have None in different places. Load each kind by itself.")
    seen: dict[str, set[np.dtype[Any]]] = {name: set() for name in names}
    for batch in given:
        for name, x in (
            batch.items() if isinstance(batch, dict) else zip(names, batch, strict=False)
        ):
            seen.get(name, set()).add(x.dtype)
    dtypes = {name: _holding(found) for name, found in seen.items()}
    batches = bind_batches(given, [Port(name, name, dtype) for name, dtype in dtypes.items()])
    return [{name: x.astype(dtypes[name], copy=False) for name, x in b.items()} for b in batches]


def _holding(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return np.result_type(*(np.float32 if dtype.kind == "V" else dtype for dtype in dtypes))


def parameters_of(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters
