"""Reading a model from MXNet's symbol and parameters."""

import re
from pathlib import Path

from explorer.errors import InputError, MissingFileError, listing
from explorer.gluon.mxnet.reader import graph_from_symbol, unwrapped
from explorer.gluon.mxnet.symbol import read_symbol
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.models import Model, with_export
from explorer.storage.files import PathLike


def read_symbol_model(path: Path, checkpoint: PathLike | None) -> Model:
    symbol = read_symbol(path)
    saved = read_checkpoint(checkpoint_beside(path) if checkpoint is None else checkpoint)
    plain = unwrapped(saved, symbol.variables)
    graph = graph_from_symbol(symbol, plain.arrays, saved.path)
    name, sources = path.stem.removesuffix("-symbol"), (path.resolve(), *saved.sources)
    return with_export(Model(graph, name, sources, notes=plain.notes), saved)


def checkpoint_beside(symbol: Path) -> Path:
    """Return the one ``prefix-0000.params`` that belongs to ``prefix-symbol.json``."""
    prefix = symbol.name.removesuffix(".json").removesuffix("-symbol")
    pattern = re.compile(re.escape(prefix) + r"-\d+\.params")
    found = sorted(file for file in symbol.parent.iterdir() if pattern.fullmatch(file.name))
    if not found:
        raise MissingFileError(
            f"{symbol} has no weights, and there is no {prefix}-0000.params beside it. Pass its "
            "checkpoint too."
        )
    if len(found) > 1:
        raise InputError(f"Say which checkpoint to use: {listing(file.name for file in found)}.")
    return found[0]
