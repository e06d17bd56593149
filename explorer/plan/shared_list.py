"""An immutable list whose changed copies share most of their memory, as a plan's history needs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Tree = tuple[Any, ...]  # Of items, or of trees that hold `span` items each.

_BRANCHES = 32


class SharedList(Generic[T]):
    """A tree of tuples. Changing an item copies only the few tuples above it."""

    def __init__(self, items: Iterable[T]) -> None:
        self._root: Tree = tuple(items)
        self._span = 1  # How many items lie beneath each of the root's entries.
        while len(self._root) > _BRANCHES:
            starts = range(0, len(self._root), _BRANCHES)
            self._root = tuple(self._root[start : start + _BRANCHES] for start in starts)
            self._span *= _BRANCHES

    def __getitem__(self, index: int) -> T:
        found: Any = self._root
        span = self._span
        while span:
            found, index, span = found[index // span], index % span, span // _BRANCHES
        return found

    def __iter__(self) -> Iterator[T]:
        items: Iterable[Any] = self._root
        span = self._span
        while span := span // _BRANCHES:
            items = [item for branch in items for item in branch]
        return iter(items)

    def replaced(self, changes: Mapping[int, T]) -> "SharedList[T]":
        copy: SharedList[T] = SharedList(())
        copy._root, copy._span = _replaced(self._root, self._span, changes), self._span
        return copy

    def differences(self, other: "SharedList[T]") -> Iterator[int]:
        """Yield the indices at which a list of the same length differs, skipping what is shared."""
        return _differences(self._root, other._root, self._span, 0)


def _replaced(tree: Tree, span: int, changes: Mapping[int, Any]) -> Tree:
    entries, beneath = list(tree), dict[int, dict[int, Any]]()
    for index, item in changes.items():
        beneath.setdefault(index // span, {})[index % span] = item
    for slot, items in beneath.items():
        entries[slot] = items[0] if span == 1 else _replaced(tree[slot], span // _BRANCHES, items)
    return tuple(entries)


def _differences(ours: Tree, theirs: Tree, span: int, start: int) -> Iterator[int]:
    for slot, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if one is other:
            continue
        if span > 1:
            yield from _differences(one, other, span // _BRANCHES, start + slot * span)
        elif one != other:
            yield start + slot
