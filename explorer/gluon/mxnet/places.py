"""Recovering Gluon's Blocks from the names in a symbol."""

import re
from collections.abc import Mapping

from explorer.gluon.mxnet.symbol import PATH_KEY, Symbol
from explorer.graph.naming import Place


def places_of(symbol: Symbol) -> dict[int, Place]:
    """Return each operator's Block. In a symbol made without Gluon, each is a layer by its name.

    Gluon joins the prefixes of Blocks, each a word and a count, and ends a layer's own operator
    with ``fwd``: ``resnetv10_stage1_conv0_fwd`` is in ``stage1.conv0``.
    """
    nodes = {index: node for index, node in symbol.nodes.items() if node.op != "null"}
    if any(PATH_KEY in node.attributes for node in nodes.values()):
        return {
            i: Place(str(node.attributes.get(PATH_KEY, "")), call=i) for i, node in nodes.items()
        }
    if not any(node.name.endswith("_fwd") for node in nodes.values()):
        return {index: Place(name=node.name, call=index) for index, node in nodes.items()}

    blocks = {index: _blocks(node.name) for index, node in nodes.items()}
    owners = {tuple(path) for index, path in blocks.items() if nodes[index].name.endswith("_fwd")}
    for index, path in blocks.items():
        # The activation of Dense(activation="relu") is a child without a count.
        is_own = nodes[index].op == "Activation" and path and not path[-1][-1].isdigit()
        if is_own and tuple(path[:-1]) in owners:
            path.pop()
    root = _root(blocks)
    return {
        index: Place(".".join(path[1:] if path[:1] == root else path), call=index)
        for index, path in blocks.items()
    }


def _blocks(name: str) -> list[str]:
    own = name.removesuffix("_fwd")
    parts = [part for part in re.split(r"(?<=\d)_(?!\d)", own) if part]
    # Any other operator's name ends in its own type and count, such as `_plus0`.
    return parts if own != name else parts[:-1]


def _root(blocks: Mapping[int, list[str]]) -> list[str]:
    """Return the model's own prefix, whose count depends on how many models were made before it."""
    firsts = {path[0] for path in blocks.values() if path}
    return list(firsts) if len(firsts) == 1 and any(len(p) > 1 for p in blocks.values()) else []
