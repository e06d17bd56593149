"""Running a symbol on Tensors: a hybridized Block's cached graph, or an imported one."""

from collections import Counter
from collections.abc import Callable, Mapping

from explorer.gluon.mxnet.symbol import Symbol, SymbolNode
from explorer.gluon.nd.tensor import DISPATCHER, Tensor
from explorer.graph.builder import unsupported

RunNode = Callable[[int, SymbolNode, list[Tensor]], list[Tensor]]


def interpret(
    symbol: Symbol,
    variables: Mapping[str, Tensor],
    run_node: RunNode = lambda _, node, xs: DISPATCHER.apply(node.op, xs, node.attributes),
) -> list[Tensor]:
    """Run each node in turn, and free each value after its last reader."""
    readers = Counter(source for node in symbol.nodes.values() for source, _ in node.inputs)
    readers.update(source for source, _ in symbol.heads)
    values: dict[int, list[Tensor]] = {}

    def take(source: int, position: int) -> Tensor:
        readers[source] -= 1
        outputs = values[source] if readers[source] else values.pop(source)
        if position >= len(outputs):
            raise unsupported([f"output {position} of {symbol.nodes[source].op}"])
        return outputs[position]

    for index, node in symbol.nodes.items():
        if node.op == "null":
            values[index] = [variables[node.name]]
        else:
            values[index] = run_node(index, node, [take(*edge) for edge in node.inputs])
    return [take(*edge) for edge in symbol.heads]
