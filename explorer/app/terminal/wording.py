"""Messages in the command line's words. They are written for Python, with its keywords."""

import re

_WORDS = {
    r'\bset ex\.target = "([\w.-]+)"': r"pass --target \1",
    r"\bminimize=[\"'](\w+)[\"']": r"--minimize \1",
    r"\bneeds the target '([\w.-]+)'": r"needs --target \1",
    r"\bsuch as max_drift, not max_bytes\b": "such as --max-drift, not --max-bytes",
}


def reworded(message: str) -> str:
    for python, ours in _WORDS.items():
        message = re.sub(python, ours, message)
    return message
