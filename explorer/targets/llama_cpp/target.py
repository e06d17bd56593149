"""llama.cpp as a target. The modules that need gguf or torch are imported on demand."""

from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.quantized import QuantFormat
from explorer.graph.graph import Graph, Node
from explorer.graph.operands import operands_of
from explorer.importers.checkpoints.gguf_files.architectures import QUERY, TABLE
from explorer.importers.checkpoints.gguf_files.seal import is_sealed
from explorer.importers.models import Model, Origin
from explorer.plan.precision import Precision
from explorer.runtime.compile import compile
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.storage.destinations import Destination, Kind
from explorer.targets.base import Deployment, Target, Written
from explorer.targets.llama_cpp.refusals import unwritable

_EXPORT = Kind("an earlier GGUF export", is_sealed, is_model=True)
_NOT_A_DECODER = (
    "it is not a causal language model of the Llama, Mistral, Qwen2, Qwen3 or Gemma families"
)


class LlamaCpp(Target):
    name, suffix = "llama.cpp", ".gguf"
    # Without float16, since norms are written in float32 and a search must count true bytes.
    formats = tuple(GGUF_TYPES)
    cache_options = MappingProxyType(
        {
            name: f"llama.cpp's -ctk {own} -ctv {own}"
            for name, own in {
                **{"float32": "f32", "float16": "f16", "bfloat16": "bf16"},
                **{"q8_0": "q8_0", "q4_0": "q4_0"},
            }.items()
        }
    )

    def destinations(self, path: Path, graph: Graph | None) -> Sequence[Destination]:
        return [Destination(path, _EXPORT)]

    def measured_under(self, target: str | None) -> str | None:
        return self.name  # Nothing else runs its files.

    def takes(self, graph: Graph) -> bool:
        return TABLE in graph.weights and f"model.layers.0.{QUERY}.weight" in graph.weights

    def check_model(self, model: Model) -> None:
        from explorer.targets.llama_cpp.settings import settings_of
        from explorer.targets.llama_cpp.tokenizer import tokenizer_metadata

        if model.origin is None and not self.takes(model.graph):
            raise unwritable(_NOT_A_DECODER)
        origin = _known(model.origin)
        settings = settings_of(origin, model.graph.weights)
        if origin.outline is not None:
            from explorer.targets.alterations import alteration

            if reason := alteration(origin, model.graph.weights):
                raise unwritable(reason)
        tokenizer_metadata(origin, settings.tokens)

    def overhead(self, model: Model) -> int:
        from explorer.targets.llama_cpp.writer import header_bytes

        return header_bytes(_known(model.origin), model.graph.weights)

    def dtype_objection(self, dtype: FloatFormat) -> str | None:
        return None if dtype in (FLOAT32, FLOAT16, BFLOAT16) else dtype.name

    def operand_objection(self, node: Node, fmt: QuantFormat, *, is_weight: bool) -> str | None:
        if not is_weight:
            return f"{fmt.name} inputs"
        return None if GGUF_TYPES.get(fmt.name) == fmt else fmt.name

    def objection(self, graph: Graph, layer: str, precision: Precision) -> str | None:
        return super().objection(graph, layer, precision) or _misfit(graph, layer, precision)

    def check(self, compiled: CompiledPlan) -> None:
        if not self.takes(compiled.graph):
            raise unwritable(_NOT_A_DECODER)
        if reasons := self.objections(compiled.graph, compiled.plan):
            raise self.refusal(reasons)

    def write(self, deployment: Deployment, destinations: Sequence[Destination]) -> Written:
        from explorer.targets.llama_cpp.writer import write_gguf

        compiled = compile(deployment.graph, deployment.graph.plan)
        return write_gguf(destinations[0], compiled, _known(deployment.origin), deployment.drift)


def _known(origin: Origin | None) -> Origin:
    if origin is None:
        raise unwritable(
            "it has no configuration or tokenizer. Load its Hugging Face id or folder as the "
            "model, with these weights as the checkpoint"
        )
    return origin


def _misfit(graph: Graph, layer: str, precision: Precision) -> str | None:
    """Say if a layer's rows do not divide into whole blocks."""
    if (fmt := precision.weights) is None:
        return None
    for index in graph.layers[layer]:
        for slot in operands_of(graph).weights.get(index, ()):
            if (
                length := graph.weights[graph.nodes[index].inputs[slot]].shape[-1]
            ) % fmt.super_block:
                return f"{fmt.name} for rows of {length}, which is no multiple of {fmt.super_block}"
    return None
