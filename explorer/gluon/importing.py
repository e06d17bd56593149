"""Opening a Block as a model, together with its batches."""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from explorer.errors import InputError
from explorer.formats.floats import format_of
from explorer.gluon.blocks.block import Block, HybridBlock
from explorer.gluon.blocks.symbol_block import SymbolBlock
from explorer.gluon.layers.basic import Embedding
from explorer.gluon.mxnet.reader import unwrapped
from explorer.gluon.parameters.loading import all_names
from explorer.gluon.symbols.tracing import graph_of, restoring, trace
from explorer.graph.graph import Port
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.data.binding import Given, bind_batches
from explorer.importers.data.random_inputs import candidates_for_weight, first_that_runs
from explorer.importers.input_checks import explaining_layout
from explorer.importers.models import Model, with_export
from explorer.runtime.batch_pass import Batch
from explorer.storage.files import PathLike


def open_block(
    block: Block, checkpoint: PathLike | None, given: list[Given] | None
) -> tuple[Model, Sequence[Batch]]:
    saved = None
    if checkpoint is not None:
        saved = unwrapped(read_checkpoint(checkpoint), all_names(block.collect_params()))
    with restoring(block) if saved else contextlib.nullcontext():
        if saved:
            # Its notes go into the result, not into warnings.
            quiet = replace(saved, notes=())
            block.collect_params().load(quiet, cast_dtype=True, dtype_source="saved")
        given = given or [[_random_for_block(block)]]
        # Only the trace can tell the inputs' dtypes, so they are bound once before it too.
        batches = bind_batches(given, _provisional_ports(block, given[0]))
        with explaining_layout(batches[0], lambda batch: _try_block(block, *batch.values())):
            graph = graph_of(block, batches)
    model = Model(graph, type(block).__name__)
    if saved:
        model = with_export(replace(model, sources=saved.sources, notes=saved.notes), saved)
    return model, bind_batches([dict(batch) for batch in batches], graph.inputs)


def _provisional_ports(block: Block, batch: Given) -> list[Port]:
    """Return ports for a batch, named as an export names them or as ``forward`` does."""
    count = len(batch)
    names = [f"data{position}" for position in range(count)] if count > 1 else ["data"]
    if isinstance(block, SymbolBlock):
        names = block._input_names
    elif isinstance(batch, dict):
        names = arguments if set(arguments := _arguments(block)[:count]) == set(batch) else names
    arrays = batch if isinstance(batch, dict) else dict(zip(names, batch, strict=False))

    def dtype(name: str) -> np.dtype:
        given = arrays[name].dtype if name in arrays else np.dtype(np.float32)
        return fmt.arithmetic if (fmt := format_of(given)) else given

    return [Port(name, name, dtype(name)) for name in names]


def _arguments(block: Block) -> list[str]:
    if isinstance(block, HybridBlock) and type(block).forward is HybridBlock.forward:
        return list(inspect.signature(block.hybrid_forward).parameters)[1:]
    return list(inspect.signature(block.forward).parameters)


def _random_for_block(block: Block) -> np.ndarray:
    owner, shape = next(
        (
            (each, parameter.shape)
            for _, each in block._walk_blocks()
            for parameter in each._own_parameters().values()
            if parameter.shape and len(parameter.shape) > 1
        ),
        (block, (0,)),
    )
    if not all(shape):
        raise InputError("The Block does not know the size of its input yet. Pass inputs.")

    candidates = candidates_for_weight(shape, isinstance(owner, Embedding))
    return first_that_runs(candidates, lambda x: _try_block(block, x))


def _try_block(block: Block, *inputs: np.ndarray) -> None:
    with restoring(block):
        trace(block, list(inputs))
