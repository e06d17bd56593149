"""Blocks that hold other Blocks, or a function."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from explorer.gluon.blocks.block import Block, HybridBlock
from explorer.gluon.calls.subscripts import SubscriptError
from explorer.gluon.nd.namespace import F


class Sequential(Block):
    """Runs its children in order."""

    def add(self, *blocks: Block) -> None:
        for block in blocks:
            self.register_child(block)

    def forward(self, x: Any, *args: Any) -> Any:
        for block in self:
            x, args = block(x, *args), ()
            if isinstance(x, list | tuple):
                x, *rest = x
                args = tuple(rest)
        return (x, *args) if args else x

    def __getitem__(self, key: int | slice) -> Any:
        children = list(self)
        if not isinstance(key, slice):
            if not -len(children) <= key < len(children):
                raise SubscriptError(f"{self.name} has {len(children)} children, and no [{key}].")
            return children[key]
        part = type(self)(prefix=self.prefix)
        part.add(*children[key])
        return part

    def __iter__(self) -> Iterator[Block]:
        return iter(self._children.values())

    def __len__(self) -> int:
        return len(self._children)


class HybridSequential(Sequential, HybridBlock):
    """A Sequential whose graph can be cached."""


class Lambda(Block):
    """Wraps ``function(*tensors)``, or the operator of that name."""

    def __init__(self, function: str | Callable[..., Any], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._function = getattr(F, function) if isinstance(function, str) else function

    def forward(self, *args: Any) -> Any:
        return self._function(*args)


class HybridLambda(Lambda, HybridBlock):
    """Wraps ``function(F, *tensors)``, or the operator of that name."""

    def __init__(self, function: str | Callable[..., Any], prefix: str | None = None) -> None:
        super().__init__(function if isinstance(function, str) else partial(function, F), prefix)
