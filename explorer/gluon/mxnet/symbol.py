"""MXNet's symbol JSON, in the three dialects that it has had."""

import ast
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError
from explorer.gluon.mxnet.operators import TRANSLATIONS, Translation
from explorer.graph.builder import unsupported
from explorer.storage.files import read_bytes

Edge = tuple[int, int]  # A node's position, and which of its outputs.

# Our own exports state each operator's Block, and each input's dtype, in these attributes.
PATH_KEY, INPUT_KEY = "__path__", "__input_dtype__"
CONSTANT_PREFIX = "_constant"  # Of a variable that holds an array from a Block's code.

LABELLED = ("SoftmaxOutput", "LinearRegressionOutput", "LogisticRegressionOutput", "SVMOutput")
SOFTMAXES = ("softmax", "log_softmax")
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}


@dataclass(frozen=True)
class SymbolNode:
    op: str  # "null" for a variable: an input or a parameter.
    name: str
    attributes: Mapping[str, Any]
    inputs: tuple[Edge, ...] = ()

    @property
    def translation(self) -> Translation:
        return TRANSLATIONS[self.op]


@dataclass(frozen=True)
class Symbol:
    """Nodes in order of execution, by a number that edges refer to."""

    nodes: Mapping[int, SymbolNode]
    heads: tuple[Edge, ...]
    unused: frozenset[str] = frozenset()  # The names of nodes that `pruned` left out.

    @property
    def variables(self) -> dict[str, SymbolNode]:
        return {node.name: node for node in self.nodes.values() if node.op == "null"}

    def pruned(self) -> "Symbol":
        """Return the symbol without the nodes that no output needs, such as labels."""
        needed = {index for index, _ in self.heads}
        for index, node in reversed(list(self.nodes.items())):
            needed.update(source for source, _ in node.inputs if index in needed)
        kept = {index: node for index, node in self.nodes.items() if index in needed}
        unused = frozenset(node.name for i, node in self.nodes.items() if i not in needed)
        return Symbol(kept, self.heads, self.unused | unused)


def read_symbol(path: Path) -> Symbol:
    content = read_bytes(path)
    try:
        document = json.loads(content)
        nodes = _nodes(document["nodes"])
        heads = tuple(_edge(head, len(document["nodes"])) for head in document["heads"])
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(f"{path} is truncated or is not a symbol file: {error}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise CorruptFileError(
            f"{path} is JSON, but not an MXNet symbol, which has a list of nodes and heads."
        ) from error

    symbol = Symbol(nodes, heads).pruned()
    if missing := [why for node in symbol.nodes.values() if (why := _objection(node))]:
        raise unsupported(missing)
    return symbol


def parse_attribute(text: str) -> Any:
    """Parse an attribute's text, such as ``"(3, 3)"``, ``"True"``, ``"None"``, ``"relu"``."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        # Python 2 wrote long integers with an L.
        return ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _nodes(entries: list[Any]) -> dict[int, SymbolNode]:
    nodes: dict[int, SymbolNode] = {}
    for index, entry in enumerate(entries):
        # In the oldest dialect "attr" holds only the user's own notes.
        texts: Any = next((entry[key] for key in ("param", "attrs", "attr") if key in entry), {})
        op, name = str(entry["op"]), str(entry["name"])
        inputs = tuple(_edge(edge, index) for edge in entry["inputs"])
        known = TRANSLATIONS.get(op)
        if known and known.name in LABELLED:
            inputs = inputs[:1]
        if known and known.name == "BatchNorm" and len(inputs) == 3:
            # Before 0.9 the running statistics were not in the graph.
            for statistic in ("moving_mean", "moving_var"):
                inputs += ((-len(nodes) - 1, 0),)
                nodes[inputs[-1][0]] = SymbolNode("null", f"{name}_{statistic}", {})
        attributes = {
            key: text if key == PATH_KEY else parse_attribute(str(text))
            for key, text in texts.items()
        }
        if op in SOFTMAXES and (dtype := attributes.pop("dtype", None)):
            # As a Cast of its own, a plan can overrule it.
            cast = {"dtype": dtype} | {k: v for k, v in attributes.items() if k == PATH_KEY}
            source = -len(nodes) - 1
            nodes[source] = SymbolNode("Cast", f"{name}_cast", cast, inputs[:1])
            inputs = ((source, 0), *inputs[1:])
        nodes[index] = SymbolNode(op, name, attributes, inputs)
    return nodes


def _edge(edge: list[Any], limit: int) -> Edge:
    node, output, *_ = map(int, edge)
    if not 0 <= node < limit or output < 0:
        raise ValueError(f"an edge points to node {node}, which does not come before it")
    return node, output


def _objection(node: SymbolNode) -> str | None:
    if node.op == "null":
        return None
    translation = TRANSLATIONS.get(node.op)
    return translation.objection(len(node.inputs), node.attributes) if translation else node.op
