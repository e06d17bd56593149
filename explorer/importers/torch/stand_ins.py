"""Tracing the first of some repeated blocks, and only a stand-in node for each of the others."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from explorer.importers.onnx.repeated_blocks import COPY, DOMAIN, ENTER, LEAVE
from explorer.importers.torch.repeats import forwards_replaced, tensors_in


class _Template(NamedTuple):
    path: str
    inputs: list[torch.Tensor]
    result: Any
    made: list[torch.Tensor]  # The tensors of the result that are not among its inputs,
    outputs: Sequence[torch.Tensor]  # and the same after their mark.


def standing_in(
    module: torch.nn.Module, repeats: Mapping[str, str]
) -> contextlib.AbstractContextManager[None]:
    """Mark the borders of each first block in a trace, for ``repeated_blocks.expand``."""
    templates: dict[str, _Template] = {}

    def call(path: str, _block: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        kind = repeats.get(path, path)
        first = None if kind == path else templates[kind]
        if first and _shapes(first.inputs) == _shapes(given):
            # Reading the first block's outputs keeps its nodes in the graph.
            read = [*given, *first.outputs]
            outputs = _marked(COPY, read, first.made, block=path, first=first.path)
        else:
            inputs = [
                _marked(ENTER, [x], [x], block=path, slot=at)[0] for at, x in enumerate(given)
            ]
            args, kwargs = _swapped((args, kwargs), given, inputs)
            result = forward(*args, **kwargs)
            made = [y for y in tensors_in(result) if not any(y is x for x in inputs)]
            outputs = _marked(LEAVE, made, made, block=path)
            templates[kind] = first = _Template(path, inputs, result, made, outputs)
        return _swapped(first.result, [*first.inputs, *first.made], [*given, *outputs])

    return forwards_replaced(module, {*repeats, *repeats.values()}, call)


def _shapes(tensors: Sequence[torch.Tensor]) -> str:
    """Spell sizes in symbols, since comparing them would add a condition to the trace."""
    return repr([(x.shape, x.dtype) for x in tensors])


def _marked(
    op: str, inputs: Sequence[torch.Tensor], like: Sequence[torch.Tensor], **attributes: Any
) -> list[torch.Tensor]:
    dtypes, shapes = [y.dtype for y in like], [y.shape for y in like]
    made = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
    )
    return [y if y.device == x.device else y.to(x.device) for x, y in zip(like, made, strict=True)]


def _swapped(values: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return tree_map_only(torch.Tensor, lambda x: replacements[id(x)], values)
