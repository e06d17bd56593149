"""Chat messages, as lists or in a JSON Lines file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError, InputError
from explorer.importers.data import tables
from explorer.importers.data.preprocessing import Conversation

_FORM = '{"role": "user", "content": "Hello"}'


def are_messages(items: Sequence[Any]) -> bool:
    """Whether a list starts as a conversation or as several do, and not as batches of arrays."""
    first = _unwrapped(items[0]) if items else None
    first = first[0] if isinstance(first, list | tuple) and first else first
    return isinstance(first, Mapping) and any(
        isinstance(first.get(key), str) for key in ("role", "content")
    )


def conversations_of(items: Sequence[Any], places: Sequence[str] = ()) -> list[Conversation]:
    """Check one conversation's messages, or several conversations. ``places`` name the items."""
    if isinstance(_unwrapped(items[0]), Mapping):
        places = places or [f"Message {at}" for at in range(len(items))]
        return [list(map(_message, items, places))]
    places = places or [f"Conversation {at}" for at in range(len(items))]
    return list(map(_conversation, items, places))


def read_conversations(path: Path) -> list[Conversation]:
    """Read a file with a conversation on each line, or with the messages of one."""
    items, places = [], []
    for number, line in tables.filled(tables.read_lines(path, "a JSON Lines file")):
        places.append(f"Line {number} of {path}")
        try:
            items.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise CorruptFileError(f"{places[-1]} is not JSON: {error}.") from error
    if not are_messages(items):
        raise InputError(
            f"{path} is JSON, and does not start with chat messages such as [{_FORM}]. Pass its "
            "texts as a list, a text file or a CSV file."
        )
    return conversations_of(items, places)


def _unwrapped(item: Any) -> Any:
    return item.get("messages", item) if isinstance(item, Mapping) else item


def _conversation(item: Any, place: str) -> Conversation:
    messages = _unwrapped(item)
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"{place} is not a list of messages such as {_FORM}.")
    return [_message(each, f"{place}, message {at},") for at, each in enumerate(messages)]


def _message(item: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        raise InputError(f'{place} has no "role". A message looks like {_FORM}.')
    # A template leaves out, without a word, what it does not understand.
    if not isinstance(item.get("content"), str) and not item.get("tool_calls"):
        raise InputError(f'{place} has no text as its "content". A message looks like {_FORM}.')
    return item
