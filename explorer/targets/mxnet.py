"""MXNet's symbol and parameters as a target, for a model that came from MXNet or from a Block."""

from collections.abc import Sequence
from pathlib import Path

from explorer.errors import UnsupportedError, listing
from explorer.formats.floats import BFLOAT16, FLOAT16, FloatFormat
from explorer.formats.quantized import QuantFormat
from explorer.gluon.mxnet.from_graph import symbol_from_graph
from explorer.gluon.mxnet.writer import SUFFIX, symbol_destinations, write_export
from explorer.graph.graph import Graph, Node
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.storage.destinations import Destination
from explorer.targets.base import Deployment, Reasons, Target, Written

_NOTES = {
    BFLOAT16: "It has bfloat16 layers, so it is for explorer.load and SymbolBlock, not for MXNet.",
    FLOAT16: "It is for MXNet 1.9, whose CPU build loads float16 layers but does not run them all.",
}


class Mxnet(Target):
    name, suffix = "mxnet", SUFFIX
    formats = ("float16",)

    def destinations(self, path: Path, graph: Graph | None) -> Sequence[Destination]:
        return symbol_destinations(path)

    def takes(self, graph: Graph) -> bool:
        return bool(graph.calls) or not graph.nodes

    def dtype_objection(self, dtype: FloatFormat) -> str | None:
        return None if dtype.is_native else dtype.name

    def operand_objection(self, node: Node, fmt: QuantFormat, *, is_weight: bool) -> str | None:
        return fmt.name

    def check(self, compiled: CompiledPlan) -> None:
        if not self.takes(compiled.graph):
            operators = listing(dict.fromkeys(node.op for node in compiled.graph.nodes))
            raise UnsupportedError(
                "Only a model from MXNet or from a Block can be written as a symbol. This one has "
                f"ONNX operators: {operators}. Export it as .safetensors."
            )
        super().check(compiled)

    def refusal(self, reasons: Reasons) -> UnsupportedError:
        layers = listing(dict.fromkeys(path for paths in reasons.values() for path in paths))
        return UnsupportedError(
            f"MXNet's files hold only float dtypes, so not the formats of {layers}. Export it as "
            ".safetensors."
        )

    def write(self, deployment: Deployment, destinations: Sequence[Destination]) -> Written:
        symbol, arrays = symbol_from_graph(deployment.graph)
        write_export(destinations, symbol, arrays)
        dtypes = {precision.dtype for precision in deployment.graph.plan.values()}
        note = next((_NOTES[each] for each in _NOTES if each in dtypes), "It is for MXNet 1.9.")
        return Written(destinations, arrays, [note])
