"""The dtypes in which a module gets its inputs. Only the module can tell ids from pixels."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from explorer.formats.floats import format_of
from explorer.graph.graph import Port
from explorer.importers.data.binding import bind_batches
from explorer.importers.torch.adapter import Adapter, Batches
from explorer.importers.torch.tensors import to_array, to_tensor

_MOST_TRIALS = 32  # Of those that change only some inputs.


def with_input_types(
    adapter: Adapter, batches: Batches, *, as_given: bool
) -> tuple[Adapter, Batches]:
    """Choose the dtypes in which the module gets its inputs, and convert the batches for them.

    As few change as the module needs, since each decides some of its arithmetic.
    Unless ``as_given``, the first choice is int64 for integers and the weights' dtype for floats.
    Floats that come first always start from that dtype. If nothing runs, the choice is the one
    that got furthest, whose error says the most.
    """
    floats = (p.dtype for p in adapter.module.parameters() if p.is_floating_point())
    own = list(dict.fromkeys(floats)) or [torch.float32]
    options = {}
    for position, name in enumerate(adapter.call.names):
        seen = [batch[name] for batch in batches]
        is_main = position == 0 and format_of(seen[0].dtype) is not None
        options[name] = _options(seen, own, as_given and not is_main)
    failed = []
    for dtypes in _choices(options, own[0]):
        call = replace(adapter.call, dtypes=dtypes)
        trial = Adapter(adapter.module, call, adapter.snapshot, adapter.record)
        if (steps := trial.steps_before_failing(batches[0])) is None:
            break
        failed.append((steps, trial))
    else:
        _, trial = max(failed, key=lambda each: each[0])
    ports = [Port(name, name, _held_as(dtype)) for name, dtype in trial.call.dtypes.items()]
    return trial, bind_batches(batches, ports)


def _held_as(dtype: torch.dtype) -> np.dtype:
    """Return the dtype of an input's array. Floats keep 32 bits, for the first layer to round."""
    exact = to_array(torch.empty(0, dtype=dtype)).dtype
    return fmt.arithmetic if (fmt := format_of(exact)) else exact


def _options(
    seen: Sequence[np.ndarray], own: list[torch.dtype], as_given: bool
) -> list[torch.dtype]:
    given = to_tensor(np.empty(0, seen[0].dtype)).dtype
    if given == torch.bool:
        return [given, torch.int64, own[0]]
    if given.is_floating_point:
        # NumPy makes float64 without being asked.
        first = torch.float32 if given == torch.float64 and given not in own else given
        options = [first if as_given else own[0], *own, torch.float32, given]
        options += [torch.int64] * all(np.array_equal(x, np.trunc(x)) for x in seen)
    else:
        # PyTorch has few operators for the unsigned types above uint8.
        is_usable = as_given and (given.is_signed or given == torch.uint8)
        options = [given if is_usable else torch.int64, torch.int64, *own]
    options += [torch.bool] * all(((x == 0) | (x == 1)).all() for x in seen)
    return list(dict.fromkeys(options))


def _choices(
    options: Mapping[str, Sequence[torch.dtype]], usual: torch.dtype
) -> Iterator[dict[str, torch.dtype]]:
    firsts = {name: dtypes[0] for name, dtypes in options.items()}
    few_changes = (
        firsts | dict(zip(names, dtypes, strict=True))
        for count in range(len(options) + 1)
        for names in itertools.combinations(options, count)
        for dtypes in itertools.product(*(options[name][1:] for name in names))
    )
    yield from itertools.islice(few_changes, _MOST_TRIALS)
    if next(few_changes, None):
        floats = {name: usual if x.is_floating_point else x for name, x in firsts.items()}
        yield floats
        yield floats | {name: torch.int64 for name in options if torch.int64 in options[name]}
        yield dict.fromkeys(options, usual)
