"""Messages in the widget's words. They are written for Python, with its names and its advice."""

import re

from explorer.errors import ExplorerError
from explorer.targets.registry import TARGETS
from explorer.ui.targets import title_of

# What the widget calls a thing that Python names, or how it is done without Python.
_WORDS = {
    r"\bmax_bytes\b": "size budget",
    r"\bmax_drift\b": "drift budget",
    r"\bmax_kl\b": "KL budget",
    r"\bmax_accuracy_drop is a share.*": "An accuracy drop is less than 100 points.",
    r"\bmax_accuracy_drop\b": "accuracy budget",
    r"\bmax_metric_drop\b": "metric budget",
    r"\bgroup_size\b": "group size",
    r"\bexponent_bits\b": "exponent bits",
    r"\bmantissa_bits\b": "mantissa bits",
    r"\bpass x\[None\]": "add a first axis of length 1",
    r"\bpass x\.transpose\(0, 3, 1, 2\)": "move them to the second axis",
    r"\bexplorer\.load\b": "Precision Explorer",
    r"\bExplorer\.export\b": "Export",
    r"End it in (?=\.safetensors)": "End it in .html, .json, ",
    r"\bPass more as calibration=": "Load it with more calibration data",
    r"\bPass other data to load as calibration=": "Load it with calibration data of its own",
    r"\bpass other data to load as calibration=": "load it with calibration data of its own",
    r"\bPass real data to load, as inputs= and calibration=": "Load it with real inputs",
    r', as in ex\.set\("\*", "int4"\)': "",
    r', as in ex\.target = "[\w.-]+"': "",
    r'\bsearch with minimize="time"': "search for the least time",
    r"\bminimize='time'": "a search for the least time",
    r"\bThat is not the drift of\b": "Its drift there is not the",
    r"\bpass inputs\b": "load it with inputs",
    r"\bPass inputs\b": "Load it with inputs",
    **{re.escape(f'set ex.target = "{x}"'): f"choose the target {title_of(x)}" for x in TARGETS},
    **{re.escape(f"target {x!r}"): f"target {title_of(x)}" for x in TARGETS},
}

# Advice that takes a keyword or an attribute, for which the widget has no control.
_REST = r"(?:[^.\n]|\.(?=\w))*"  # Of a sentence.
_PYTHON = r"(?:\b[a-z_]+=|(?<!\S)ex\.\w+|(?<!\S)\.layers\b)"
_VERB = r"(?:pass|give|call|set|use|see|name|replace)\b"
_ALTERNATIVE = re.compile(rf", or (?={_VERB}|[a-z_]+=)[^.,\n]*?{_PYTHON}{_REST}")
_ADVICE = re.compile(rf"(?<=\.) (?:[^.\n]*, |or )?{_VERB}[^.\n]*?{_PYTHON}{_REST}\.", re.IGNORECASE)


def reworded(message: str) -> str:
    """Return a message without Python's names, and without advice that only code can follow."""
    for python, ours in _WORDS.items():
        is_first = re.match(python, message)
        message = re.sub(python, ours, message)
        message = message[0].upper() + message[1:] if is_first else message
    return _ADVICE.sub("", _ALTERNATIVE.sub("", message))


def explain(error: Exception) -> str:
    """Return what the widget says of an error, which has no cell to be raised in."""
    if isinstance(error, ExplorerError):
        return reworded(str(error))
    return f"{type(error).__name__}: {error}"
