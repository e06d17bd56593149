"""Readable names for the sizes that PyTorch's exporter calls ``s26``."""

import itertools
import re
from dataclasses import replace

from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Port
from explorer.importers.data.size_conditions import SYMBOL, with_condition


def with_named_axes(graph: Graph, condition: str) -> Graph:
    """Give each symbol a name of its own, in the ports and in the ``condition`` on their sizes."""
    names: dict[str, str] = {}
    for port in (*graph.inputs, *graph.outputs):
        stem = re.sub(r"\W+|^(?=\d)", "_", port.name, flags=re.ASCII)
        for axis, size in enumerate(port.shape or ()):
            for symbol in (each for each in SYMBOL.findall(str(size)) if each not in names):
                word = _meaning(port, axis)
                numbered = (f"{stem}_{word}_{number}" for number in itertools.count(2))
                options = itertools.chain((word, f"{stem}_{word}"), numbered)
                names[symbol] = next(each for each in options if each not in names.values())

    def spelt(text: str) -> str:
        return SYMBOL.sub(lambda symbol: names.get(symbol[0], symbol[0]), text)

    def named(port: Port) -> Port:
        axes = tuple(spelt(size) if isinstance(size, str) else size for size in port.shape or ())
        return replace(port, shape=axes) if axes else port

    inputs, outputs = tuple(map(named, graph.inputs)), tuple(map(named, graph.outputs))
    return with_condition(replace(graph, inputs=inputs, outputs=outputs), spelt(condition))


def _meaning(port: Port, axis: int) -> str:
    """Guess what a free axis is from its place, and from the names that transformers uses."""
    name, rank = port.name.lower(), len(port.shape or ())
    if axis == 0:
        return "batch"
    if name.startswith("decoder_"):
        return "decoder_sequence"
    if name.startswith("input_values"):
        return "samples"
    if name.startswith("input_features"):
        return "frames"
    is_image = (rank > 3 and "attention" not in name) or (rank == 3 and name.startswith("pixel"))
    if is_image and axis >= rank - 2:
        return "height" if axis == rank - 2 else "width"
    if is_image:
        return "channels" if rank == 4 else "frames"
    is_sequence = not format_of(port.dtype) or "mask" in name or (rank, axis) == (3, 1)
    return "sequence" if is_sequence else "length"
