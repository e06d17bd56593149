"""``params=`` for children made outside a ``name_scope``, whose prefixed names cannot match."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from explorer.gluon.blocks.block import Block


def share_by_path(parent: "Block", name: str) -> None:
    """Give a new child the parameters that its parent was given under the child's path."""
    child, start = parent._children[name], f"{name}."
    given = {
        path.removeprefix(start): parameter
        for path, parameter in parent.params._by_path.items()
        if path.startswith(start)
    }
    if not given or child.params._by_name:
        return
    child.params._by_path = given
    for key, own in child._own_parameters().items():
        # One that has been initialised belongs to a Block that was in use before.
        if key in given and not own._has_data and not own._is_deferred:
            if own.shape is not None:
                given[key].shape = own.shape
            child.params.update({k: given[key] for k, p in child.params.items() if p is own})
            for attribute in [k for k, p in child._attributes.items() if p is own]:
                setattr(child, attribute, given[key])
    for inner in child._children:
        share_by_path(child, inner)
