"""Findings about whole outputs: another length than the reference's, or another order."""

from collections.abc import Iterator, Mapping, Sequence

from explorer.analysis.diagnostics.findings import Finding
from explorer.graph.graph import Graph, Port
from explorer.objectives.reordering import Mismatch

OUTPUT_KINDS = ("shape", "order")


def mismatch_findings(
    graph: Graph, ports: Sequence[Port], mismatches: Mapping[str, Mismatch]
) -> Iterator[Finding]:
    deciders = _deciding_layers(graph) if mismatches else {}
    for port in ports:
        if (found := mismatches.get(port.name)) is None:
            continue
        layer = deciders.get(port.tensor, "")
        where = f" in one of {found.batches} such batches" if found.batches > 1 else ""
        shapes = f"shape {found.shape} and the reference's {found.expected}{where}"
        advice = f"keep {layer} and the layers that feed it wider" if layer else "use wider formats"
        if found.moved:
            message = (
                f"The output {port.name!r} has {found.moved} rows in another order, with {shapes}. "
                "Rounding has changed a ranking, and the drift compares rows by position: if their "
                f"order matters, {advice}."
            )
        else:
            message = (
                f"The output {port.name!r} changed its length: it has {shapes}. Rounding has moved "
                f"a value across a threshold, so the drift is infinite: {advice}."
            )
        yield Finding("order" if found.moved else "shape", layer, message, found.batches)


def _deciding_layers(graph: Graph) -> dict[str, str]:
    """Return the last layer before each tensor that makes a choice, or else just the last."""
    ranks: dict[str, tuple[bool, int]] = {}
    for index, node in enumerate(graph.nodes):
        found = [ranks[name] for name in node.inputs if name in ranks]
        if node.layer is not None:
            found.append((node.operator.decides or node.op in ("Ceil", "Floor", "Round"), index))
        if found:
            ranks |= dict.fromkeys(node.outputs, max(found))
    return {name: str(graph.nodes[index].layer) for name, (_, index) in ranks.items()}
