"""Recognising how a tokenizer.json prepares and splits text, among the ways that llama.cpp has.

llama.cpp has each way built in under a name. With the wrong one it still runs, on other tokens.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from explorer.targets.llama_cpp.refusals import unwritable

Spec = Mapping[str, Any]  # A tokenizer.json, or a part of it.
Step = tuple[Any, ...]

SPACE = "▁"

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN2 = _ENDINGS + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _BLANKS
)

# What matters of each kind of step.
_FIELDS = {
    "ByteLevel": ("add_prefix_space", "use_regex"),
    "Digits": ("individual_digits",),
    "Split": ("pattern", "behavior", "invert"),
    "Metaspace": ("replacement", "prepend_scheme", "split"),
    "Prepend": ("prepend",),
    "Replace": ("pattern", "content"),
}
_WORDS = ("ByteLevel", False, True)
_ESCAPE = ("Replace", ("String", " "), SPACE)


def _by(pattern: str) -> tuple[Step, ...]:
    return ("Split", ("Regex", pattern), "Isolated", False), ("ByteLevel", False, False)


# By the steps, and by whether a word that is in the vocabulary skips the merges.
_BYTE_LEVEL: dict[tuple[tuple[Step, ...], bool], str] = {
    ((_WORDS,), False): "gpt-2",
    ((("Digits", True), _WORDS), False): "smollm",
    (_by(_QWEN2), False): "qwen2",
    (_by(_LLAMA3), True): "llama-bpe",
    (_by(_LLAMA3), False): "dbrx",
    (_by(_TEKKEN), True): "tekken",
}
# Whether each puts a space before the text.
_SENTENCEPIECE: dict[tuple[Step, ...], bool] = {
    (("Prepend", SPACE), _ESCAPE): True,
    (("Metaspace", SPACE, "first", False),): True,
    (("Metaspace", SPACE, "always", False),): True,
    (("Metaspace", SPACE, "never", False),): False,
    (_ESCAPE,): False,
    (_ESCAPE, ("Split", ("String", " "), "MergedWithPrevious", False)): False,  # No space is left.
}

_NFC_NOTE = (
    "The tokenizer normalises text to NFC, and llama.cpp does not. Normalise text that may have "
    "combining accents."
)
_TEKKEN_NOTE = (
    "llama.cpp tells capitals only in ASCII, so it may split other words of mixed case or with "
    "combining marks otherwise than the tokenizer."
)
_SPACE_NOTE = (
    "Like SentencePiece, llama.cpp adds a space at the start of a text and after each special "
    "token. The tokenizer does not always, so their tokens can differ there."
)


class Splitting(NamedTuple):
    name: str | None  # Of llama.cpp's pre-tokenizer. None is for SentencePiece's way.
    adds_space: bool
    notes: list[str]


def splitting_of(spec: Spec) -> Splitting:
    model = spec["model"]
    if model["type"] != "BPE":
        raise unwritable(f"its tokenizer is a {model['type']}, and only BPE can be written")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise unwritable(f"its tokenizer has the {option} {model[option]!r}")
    steps = *_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])
    skips_merges, notes = bool(model.get("ignore_merges")), []
    if steps[:1] == (("NFC",),):
        steps, notes = steps[1:], [_NFC_NOTE]
    if name := _BYTE_LEVEL.get((steps, skips_merges)):
        return Splitting(name, False, notes + [_TEKKEN_NOTE] * (name == "tekken"))
    if steps in _SENTENCEPIECE and not skips_merges:
        adds_space = _SENTENCEPIECE[steps]
        is_alike = steps[0][0] == "Prepend" and not any(
            token["normalized"] for token in spec["added_tokens"]
        )
        return Splitting(None, adds_space, notes + [_SPACE_NOTE] * (adds_space and not is_alike))
    shown = {key: spec[key] for key in ("normalizer", "pre_tokenizer")}
    raise unwritable(
        "its tokenizer splits text in a way that is not known to be one of llama.cpp's: "
        + json.dumps(shown | {"ignore_merges": skips_merges}, ensure_ascii=False)[:600]
    )


def _steps(part: Spec | None) -> list[Step]:
    if part is None:
        return []
    if part["type"] == "Sequence":
        inner = part.get("normalizers") or part.get("pretokenizers") or ()
        return [step for each in inner for step in _steps(each)]
    values = (part[field] for field in _FIELDS.get(part["type"], ()))
    return [(part["type"], *(next(iter(x.items())) if isinstance(x, dict) else x for x in values))]
