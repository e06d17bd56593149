"""Every error that a user can cause. Each is also the built-in that fits it."""

import difflib
from collections.abc import Iterable


class ExplorerError(Exception):
    """Something that the user can put right. The message says what, where and how."""


class PlanError(ExplorerError, ValueError):
    """A format, pattern or plan that cannot be used."""


class UnknownLayerError(PlanError, KeyError):
    """A path that names no layer."""

    # KeyError would print the message in quotes.
    __str__ = Exception.__str__


class InputError(ExplorerError, ValueError):
    """Data or an argument that does not fit the model."""


class OptionError(InputError, TypeError):
    """An argument that a Block or a Parameter does not take."""


class ModelError(ExplorerError, ValueError):
    """A model that is inconsistent, or a checkpoint that is not the model's."""


class UnsupportedError(ModelError, NotImplementedError):
    """A valid model that uses something the engine does not have."""


class DtypeError(ExplorerError, TypeError, ValueError):
    """Two dtypes that differ where nothing is converted implicitly."""


class CorruptFileError(ExplorerError, ValueError):
    """A file whose content cannot be read."""


class FileAccessError(ExplorerError, OSError):
    """A file that the system will not read or write."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A path at which there is nothing."""


class DeviceError(ExplorerError, RuntimeError):
    """A device that is absent or out of memory."""


def listing(items: Iterable[object], limit: int = 6) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def did_you_mean(given: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence with the nearest match, after a space, or nothing if none is near."""
    closest = difflib.get_close_matches(given, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {closest[0]!r}?" if closest else ""
