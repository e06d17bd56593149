"""The castable checkpoint as a target. It holds every format and operator."""

from collections.abc import Sequence
from pathlib import Path

from explorer.castable.file import CASTABLE, castable_content, write_castable
from explorer.graph.graph import Graph
from explorer.storage.destinations import Destination
from explorer.targets.base import Deployment, Target, Written

_NOTE = "explorer.load runs it, and a Block or a PyTorch module can take its weights."


class Safetensors(Target):
    name, suffix = "safetensors", ".safetensors"

    def destinations(self, path: Path, graph: Graph | None) -> Sequence[Destination]:
        return [Destination(path, CASTABLE)]

    def measured_under(self, target: str | None) -> str | None:
        return target  # The file holds the plan, with its target.

    def takes_cache(self, name: str | None) -> bool:
        return True

    def write(self, deployment: Deployment, destinations: Sequence[Destination]) -> Written:
        content = castable_content(deployment.graph, deployment.drift)
        write_castable(destinations[0], content)
        return Written(destinations, content.tensors, [_NOTE], content.entries)
