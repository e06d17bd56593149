"""Matching a checkpoint's names with a model's, strictly, through the prefixes of wrappers."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from explorer.errors import ModelError, listing
from explorer.importers.checkpoints.reader import Checkpoint

# What DataParallel, torch.compile and a training wrapper put before each name.
_WRAPPER = re.compile(r"(module|_orig_mod|model)\.")
_MAX_WRAPPERS = 4
# torch.compile can also wrap a part of a model.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def match_checkpoint(
    checkpoint: Checkpoint,
    expected: Mapping[str, tuple[int, ...]],
    tied: Sequence[Collection[str]] = (),
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the array for every expected name, and notes for the user.

    The names of a ``tied`` group get one array object, and the file needs only one of them.
    """
    arrays, notes = without_wrappers(checkpoint.arrays, expected)
    found = {name: arrays[name] for name in expected if name in arrays}
    misshapen = [
        f"{name} is {array.shape} in the file, not {tuple(expected[name])}"
        for name, array in found.items()
        if array.shape != tuple(expected[name])
    ]
    untied = []
    for group in tied:
        names = [name for name in expected if name in group]
        if saved := [name for name in names if name in found]:
            first = found[saved[0]]
            if checkpoint.blocks is None:  # A GGUF file may hold a tied table in two types.
                untied += [f"{saved[0]} and {n}" for n in saved if not same_values(first, found[n])]
            found.update(dict.fromkeys(names, first))
    missing = [name for name in expected if name not in found]
    extra = [name for name in arrays if name not in expected]
    if problems := describe_mismatch(missing, extra, misshapen, untied):
        raise ModelError(
            f"{checkpoint.path} does not fit this model. {problems} Use the model's own checkpoint."
        )
    return {name: found[name] for name in expected}, [*checkpoint.notes, *notes]


def without_wrappers(
    arrays: Mapping[str, np.ndarray], expected: Collection[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Strip the one prefix that makes more names match than any other, or none, does."""
    options: dict[str, dict[str, np.ndarray]] = {}
    for prefix in {prefix for name in arrays for prefix in _prefixes(name)}:
        options[repr(prefix)] = {name.removeprefix(prefix): a for name, a in arrays.items()}
    for removed, renamed in [("", dict(arrays)), *options.items()]:
        inner = {_COMPILED.sub("", name): array for name, array in renamed.items()}
        if inner.keys() != renamed.keys() and all(
            inner.keys() != o.keys() for o in options.values()
        ):
            options[f"{removed} and '_orig_mod.'".removeprefix(" and ")] = inner
    scores = {
        removed: sum(name in expected for name in renamed)
        for removed, renamed in options.items()
        if len(renamed) == len(arrays)  # Otherwise two names became one.
    }
    top = max(scores.values(), default=0)
    best = [removed for removed, score in scores.items() if score == top]
    if len(best) != 1 or top <= sum(name in expected for name in arrays):
        return dict(arrays), []
    return options[best[0]], [f"The prefix {best[0]} was stripped from the checkpoint's names."]


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    if a is b or a.shape != b.shape:
        return a is b
    return a.tobytes() == b.tobytes() if a.dtype == b.dtype else bool((a == b).all())


def describe_mismatch(
    missing: Sequence[str],
    extra: Sequence[str],
    misshapen: Sequence[str],
    untied: Sequence[str] = (),
) -> str:
    groups = {
        "Missing": missing,
        "Not in the model": extra,
        "Of another shape": misshapen,
        "Tied in the model, but different in the file": untied,
    }
    return " ".join(f"{title}: {listing(names, 4)}." for title, names in groups.items() if names)


def _prefixes(name: str) -> list[str]:
    ends = [0]
    while len(ends) <= _MAX_WRAPPERS and (wrapper := _WRAPPER.match(name, ends[-1])):
        ends.append(wrapper.end())
    return [name[:end] for end in ends[1:]]
