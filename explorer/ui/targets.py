"""The targets as the widget names and offers them."""

from typing import Any

from explorer.formats.kv_cache import CACHE_FORMATS
from explorer.graph.graph import Graph
from explorer.targets.registry import TARGETS, formats_of

_TITLES = {"onnx": "ONNX", "onnxruntime": "ONNX Runtime", "mxnet": "MXNet"}


def title_of(target: str) -> str:
    return _TITLES.get(target, target)


def with_target_named(text: str, target: str | None) -> str:
    return f"{text}; for {title_of(target)}" if target else text


def offered(graph: Graph) -> list[dict[str, Any]]:
    """Return the menu's entries as JSON: no target, and then those that take this model."""
    none = {"name": None, "title": "none", "ending": ".safetensors", "formats": formats_of(None)}
    return [
        {**none, "can_time": False, "lacks_caches": []},
        *(
            {
                "name": name,
                "title": title_of(name),
                "ending": target.suffix,
                "formats": target.formats,
                "can_time": target.can_time,
                "lacks_caches": [each for each in CACHE_FORMATS if not target.takes_cache(each)],
            }
            for name, target in TARGETS.items()
            if target.takes(graph)
        ),
    ]
