"""The error for a model that llama.cpp would load, and then run as another."""

from explorer.errors import UnsupportedError


def unwritable(cause: str) -> UnsupportedError:
    return UnsupportedError(f"This model cannot be written for llama.cpp: {cause}.")
