"""The layers as a tree of containers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    path: str
    label: str
    depth: int
    members: tuple[int, ...]  # The positions of the layers at or beneath it.
    is_group: bool


def rows_of(paths: Sequence[str]) -> list[Row]:
    """Return the tree from the top down. A container with one child shares that child's row."""
    parts = [path.split(".") for path in paths]
    rows: list[Row] = []

    def visit(members: list[int], start: int, depth: int) -> None:
        branches: dict[tuple[str, bool], list[int]] = {}
        for member in members:
            is_last = len(parts[member]) == start + 1
            branches.setdefault((parts[member][start], is_last), []).append(member)
        for branch in branches.values():
            first, end = parts[branch[0]], start + 1
            while len(branch) > 1 and all(
                len(parts[member]) > end + 1 and parts[member][end] == first[end]
                for member in branch
            ):
                end += 1
            end = end if len(branch) > 1 else len(first)
            label = ".".join(first[start:end])
            rows.append(Row(".".join(first[:end]), label, depth, tuple(branch), len(branch) > 1))
            if len(branch) > 1:
                visit(branch, end, depth + 1)

    visit(list(range(len(paths))), 0, 0)
    return rows


def sections_of(paths: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return runs of layers, each the outermost container with at most two thirds of them."""
    owners = [""] * len(paths)
    divided = {-1: True}  # Whether the latest row of each depth gives way to its children.
    for row in rows_of(paths):
        is_section = divided[row.depth - 1]
        divided[row.depth] = is_section and 3 * len(row.members) > 2 * len(paths)
        for member in row.members if is_section else ():
            owners[member] = row.path
    runs, start = [], 0
    for owner, members in itertools.groupby(owners):
        stop = start + len(list(members))
        runs.append((".".join(owner.split(".")[-2:]), start, stop))
        start = stop
    return runs
