"""A Graph under a plan as an MXNet symbol, with a Cast wherever two formats meet."""

from typing import Any

import numpy as np

from explorer.formats.floats import FloatFormat, format_of, widest
from explorer.gluon.mxnet.operators import TRANSLATIONS
from explorer.gluon.mxnet.symbol import INPUT_KEY, PATH_KEY, Edge, Symbol, SymbolNode
from explorer.gluon.mxnet.usage import usage_of
from explorer.graph.graph import Graph, MxnetCall
from explorer.graph.recast import stored_as
from explorer.runtime.compile import compile


def symbol_from_graph(graph: Graph) -> tuple[Symbol, dict[str, np.ndarray]]:
    """Return the symbol and its parameters, for a graph that came from MXNet or from a Block."""
    writer = _Writer(graph)
    for call in graph.calls:
        writer.add(call)
    heads = tuple(writer.edge(port.tensor, None) for port in graph.outputs)
    return Symbol(writer.nodes, heads), writer.arrays


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[int, SymbolNode] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self._graph, self._steps = graph, compile(graph, graph.plan).steps
        self._producers = graph.producers
        self._dtypes = {name: array.dtype for name, array in graph.stored.items()}
        self._edges: dict[tuple[str, np.dtype[Any]], Edge] = {}
        for port in graph.inputs:
            # The data keeps 32 bits until a layer rounds it, as it does in a run.
            dtype = fmt.arithmetic if (fmt := format_of(port.dtype)) else port.dtype
            self._dtypes[port.tensor] = dtype
            variable = SymbolNode("null", port.name, {INPUT_KEY: dtype.name})
            self._edges[port.tensor, dtype] = self._append(variable), 0

    def add(self, call: MxnetCall) -> None:
        translation = TRANSLATIONS[call.op]
        layer, fmt = self._layer_of(call)
        attributes = dict(call.attributes)
        dtypes = [self._dtypes[name] for name in call.inputs]
        stored = [name in self._graph.stored for name in call.inputs]
        if translation.name == "Cast":
            formats: dict[int, FloatFormat] = {}
            attributes["dtype"] = fmt.name if fmt else attributes["dtype"]
        else:
            usage = usage_of(translation, attributes, dtypes, stored)
            arriving = [found for slot in usage.data if (found := format_of(dtypes[slot]))]
            formats = usage.formats(fmt or widest(arriving)) if arriving else {}
        if translation.name == "Embedding" and formats:
            attributes["dtype"] = formats[1].name
        inputs = tuple(self.edge(name, formats.get(slot)) for slot, name in enumerate(call.inputs))
        name = f"{layer or call.op}_{len(self.nodes)}"
        index = self._append(SymbolNode(call.op, name, attributes | {PATH_KEY: layer}, inputs))

        dtypes = [formats[slot].dtype if slot in formats else d for slot, d in enumerate(dtypes)]
        made = usage_of(translation, attributes, dtypes, stored).outputs
        for position, (output, dtype) in enumerate(zip(call.outputs, made, strict=True)):
            self._dtypes[output] = dtype
            self._edges[output, dtype] = index, position

    def edge(self, name: str, fmt: FloatFormat | None) -> Edge:
        """Return a tensor in a format, storing a weight so or casting anything else."""
        dtype = fmt.dtype if fmt else self._dtypes[name]
        if (name, dtype) not in self._edges:
            if name in self._graph.stored:
                array, copy = self._graph.stored[name], name
                copy += f"@{dtype.name}" if name in self.arrays else ""
                self.arrays[copy] = stored_as(self._graph, name, fmt) if fmt else array
                node = SymbolNode("null", copy, {})
            else:
                source = self._edges[name, self._dtypes[name]]
                attributes = {"dtype": dtype.name, PATH_KEY: ""}
                node = SymbolNode("Cast", f"cast_{len(self.nodes)}", attributes, (source,))
            self._edges[name, dtype] = self._append(node), 0
        return self._edges[name, dtype]

    def _layer_of(self, call: MxnetCall) -> tuple[str, FloatFormat | None]:
        """Return the layer that a call's nodes belong to and its format, if there is one."""
        pending, seen = list(call.outputs), set(call.inputs)
        while pending:
            name = pending.pop()
            if name not in seen and name in self._producers:
                seen.add(name)
                index = self._producers[name]
                node, step = self._graph.nodes[index], self._steps[index]
                if node.layer is not None:
                    return node.layer, step.writes[0] or next(filter(None, step.reads))
                pending += node.inputs
        return "", None

    def _append(self, node: SymbolNode) -> int:
        self.nodes[len(self.nodes)] = node
        return len(self.nodes) - 1
