"""compressed-tensors as a target. The modules that need torch are imported on demand."""

import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from explorer.errors import UnsupportedError
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.graph.sharing import readers_by_matrix
from explorer.importers.models import Model
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.runtime.compile import compile
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.storage.destinations import Destination
from explorer.targets.base import Deployment, Reasons, Target, Written
from explorer.targets.compressed_tensors import folder, schemes

# vLLM joins these into one product.
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_HEAD = "lm_head"
_LINEARS: weakref.WeakKeyDictionary[Graph, dict[str, int]] = weakref.WeakKeyDictionary()


class CompressedTensors(Target):
    name, suffix, has_one_dtype = "compressed-tensors", "", True
    formats = "int8", "float8_e4m3fn", "int4", "int4_g64", "int4_g128"
    cache_options = MappingProxyType(
        {
            "float8_e4m3fn": "vLLM's --kv-cache-dtype fp8_e4m3",
            "float8_e5m2": "vLLM's --kv-cache-dtype fp8_e5m2",
        }
    )

    def destinations(self, path: Path, graph: Graph | None) -> Sequence[Destination]:
        return folder.destinations(path)

    def takes(self, graph: Graph) -> bool:
        ports = {port.name for port in (*graph.inputs, *graph.outputs)}
        return ports >= {"input_ids", "logits"} and bool(_linears(graph))

    def check_model(self, model: Model) -> None:
        if model.origin is None or not self.takes(model.graph):
            raise UnsupportedError(
                "compressed-tensors holds a language model of transformers with Linear layers, and "
                "needs its configuration. Load its Hugging Face id or folder as the model."
            )
        from explorer.targets.compressed_tensors.writer import saved_names

        saved_names(model.origin, model.graph)

    def dtype_objection(self, dtype: FloatFormat) -> str | None:
        return None if dtype in (FLOAT32, FLOAT16, BFLOAT16) else dtype.name

    def objection(self, graph: Graph, layer: str, precision: Precision) -> str | None:
        if not self.takes(graph):
            return "this model's operators"
        effective = operands_of(graph).effective(layer, precision)
        weights, inputs = effective.weights, effective.inputs
        if reason := self.dtype_objection(precision.dtype):
            return reason
        if (row := _linears(graph).get(layer)) is None:
            return (
                "narrow formats outside a model's inner Linear layers"
                if weights or inputs
                else None
            )
        if weights and (reason := schemes.weights_objection(weights, row)):
            return reason
        return schemes.inputs_objection(inputs, weights) if inputs else None

    def conflicts(self, graph: Graph, plan: Plan) -> Reasons:
        dtypes = Counter(each.dtype for each in plan.values())
        is_loaded = all(plan[path].dtype is graph.plan[path].dtype for path in plan)
        usual = dtypes.most_common(1)[0][0]
        found = {
            f"other dtypes beside {usual}": [
                path for path in plan if not is_loaded and plan[path].dtype is not usual
            ],
            "narrow inputs without narrow weights": [
                path for path in _linears(graph) if plan[path].inputs and not plan[path].weights
            ],
            "different formats in layers that vLLM fuses": [
                path
                for layers in self.fused_layers(graph)
                if len({(plan[each].weights, plan[each].inputs) for each in layers}) > 1
                for path in layers
            ],
        }
        return {reason: layers for reason, layers in found.items() if layers}

    def narrowable(self, graph: Graph) -> Sequence[str]:
        return list(_linears(graph))

    def fused_layers(self, graph: Graph) -> Sequence[Sequence[str]]:
        linears = _linears(graph)
        sets = (
            [path.removesuffix(names[0]) + name for name in names]
            for path in linears
            for names in _FUSED
            if path.endswith(f".{names[0]}")
        )
        return [[path for path in each if path in linears] for each in sets]

    def check(self, compiled: CompiledPlan) -> None:
        if reasons := self.objections(compiled.graph, compiled.plan):
            raise self.refusal(reasons)

    def write(self, deployment: Deployment, destinations: Sequence[Destination]) -> Written:
        from explorer.targets.compressed_tensors.writer import write_folder

        assert deployment.origin
        compiled = compile(deployment.graph, deployment.graph.plan)
        return write_folder(destinations, compiled, deployment.origin)


def _linears(graph: Graph) -> dict[str, int]:
    """Return the layers that may be narrowed, with the length of their rows."""
    if graph not in _LINEARS:
        shared, found = readers_by_matrix(graph), {}
        for path, indices in graph.layers.items():
            name, nodes = f"{path}.weight", [graph.nodes[index] for index in indices]
            is_linear = all(
                (node.op == "Gemm" and node.attributes.get("transB") and node.inputs[1] == name)
                or (node.op == "Add" and f"{path}.bias" in node.inputs)
                for node in nodes
            )
            if is_linear and name in graph.weights and name not in shared and path != _HEAD:
                found[path] = graph.weights[name].shape[1]
        _LINEARS[graph] = found
    return _LINEARS[graph]
