"""Handing a file's operations to a GraphBuilder."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from explorer.errors import ModelError
from explorer.formats.floats import format_of
from explorer.graph.builder import GraphBuilder, unsupported
from explorer.graph.naming import Place, join
from explorer.importers.onnx.contrib import EXPANSIONS, Expander
from explorer.importers.onnx.control_flow import add_if, add_loop, add_scan
from explorer.importers.onnx.ranks import Ranks
from explorer.importers.onnx.structure import Body, Inliner, Operation, walk
from explorer.importers.onnx.support import EXPANDED, objection, wanted_outputs
from explorer.importers.onnx.tensors import CODES, array_of, attribute_value
from explorer.ops.helpers import NARROW_DTYPES
from explorer.ops.narrow import pack_codes

_LARGEST_LITERAL = 8  # Values. Some exporters write every weight as a Constant node.
_MAKE_SEQUENCES = frozenset(
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SplitToSequence".split()
)


class Translator:
    def __init__(
        self,
        builder: GraphBuilder,
        inliner: Inliner,
        places: Mapping[Operation, Place],
        used: set[str],
        path: Path,
        ranks: Ranks,
    ) -> None:
        self.sequences: set[str] = set()  # The values that are no tensors.
        self._builder, self._inliner, self._path = builder, inliner, path
        self._places, self._used, self._ranks = dict(places), used, ranks
        self._splits: dict[str, tuple[list[str], dict[str, Any]]] = {}
        self._edges: dict[str, list[tuple[int, int]]] = {}  # Of each part of a split.

    def add_body(self, body: Body) -> None:
        for name, tensor in body.initializers.items():
            self._store(name, array_of(tensor, self._path), is_weight=True)
        for operation in body.operations:
            self._add(operation)

    def _add(self, operation: Operation) -> None:
        builder, op, inputs = self._builder, operation.op, operation.inputs
        builder.enter(self._places[operation])
        outputs = wanted_outputs(operation, self._used)
        attributes = {n: attribute_value(a, self._path) for n, a in operation.attributes.items()}
        if op in _MAKE_SEQUENCES:
            self.sequences.update(outputs)
        if operation.bodies:
            self._add_region(replace(operation, outputs=outputs), attributes)
        elif (operation.domain, op) in EXPANSIONS:
            builder.enter(self._as_one_layer(operation))
            Expander(builder, operation, self._ranks).expand(attributes, self._used)
        elif op in EXPANDED:
            self._expand(operation)
        elif op == "Constant":
            self._add_constant(outputs[0], attributes)
        elif op == "Dropout":
            self._add_dropout(operation, outputs, attributes)
        elif op == "CastLike":
            attributes["to"] = CODES[builder.dtype(inputs[1])]
            builder.add("Cast", inputs[:1], outputs, attributes)
        elif op != "SequenceAt" or not self._add_part(inputs[0], inputs[1], outputs[0]):
            if op == "QuantizeLinear" and len(inputs) > 2 and inputs[2]:
                # At run time, a 4-bit zero point looks like an 8-bit one.
                attributes["output_dtype"] = CODES[builder.dtype(inputs[2])]
            elif op in ("EyeLike", "RandomNormalLike", "RandomUniformLike"):
                attributes.setdefault("dtype", CODES[builder.dtype(inputs[0])])
            elif op == "SplitToSequence":
                self._splits[outputs[0]] = inputs, attributes
            elif op == "Identity" and inputs[0] in self.sequences:
                self.sequences.update(outputs)
            builder.add(op, inputs, outputs, attributes, operation.opset)

    def _add_region(self, operation: Operation, attributes: Mapping[str, Any]) -> None:
        bodies = list(operation.bodies.values())
        if operation.op == "If":
            add_if(self._builder, operation, self.add_body)
            sources = [name for name, _ in bodies[0].outputs]
        elif operation.op == "Loop":
            sources = operation.inputs[2:]
            self._pass_sequences(sources, list(bodies[0].inputs)[2:])
            add_loop(self._builder, operation, self.add_body)
        else:
            sources = []
            add_scan(self._builder, operation, attributes, self.add_body)
        self._pass_sequences(sources, operation.outputs)

    def _pass_sequences(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        pairs = zip(sources, targets, strict=False)
        self.sequences.update(target for source, target in pairs if source in self.sequences)

    def _as_one_layer(self, call: Operation) -> Place:
        """Return the place for all the nodes that stand for one."""
        place = self._places[call]
        return Place(place.module, place.name or join(place.module, call.op), place.call or call)

    def _expand(self, call: Operation) -> None:
        operations = self._inliner.inline(self._function_of(call), call)
        place = self._as_one_layer(call)
        self._used |= Body(operations=operations).reads()
        for operation in walk(operations):
            if reason := objection(operation, self._used):
                raise unsupported([f"{call.op}, which needs {reason}"])
            self._places[operation] = place
        for operation in operations:
            self._add(operation)

    def _function_of(self, call: Operation) -> onnx.FunctionProto:
        schema: Any = onnx.defs.get_schema(call.op, call.opset)
        node = onnx.NodeProto(op_type=call.op, input=call.inputs, output=call.outputs)
        for name, attribute in call.attributes.items():
            if name not in schema.attributes:
                raise unsupported([f"{call.op} with the attribute {name!r}"])
            node.attribute.append(attribute)
            node.attribute[-1].name = name
        if schema.has_context_dependent_function:
            types = [
                onnx.helper.make_tensor_type_proto(CODES[self._builder.dtype(name)], None)
                if name
                else onnx.TypeProto()
                for name in call.inputs
            ]
            versions = schema.context_dependent_function_opset_versions
            content = schema.get_context_dependent_function_with_opset_version(
                max(version for version in versions if version <= call.opset),
                node.SerializeToString(),
                [each.SerializeToString() for each in types],
            )
        else:
            versions = schema.function_opset_versions
            content = schema.get_function_with_opset_version(
                max(version for version in versions if version <= call.opset)
            )
        function = onnx.FunctionProto.FromString(content)
        if not function.node:
            raise unsupported([f"{call.op} in this form"])
        defaults = (each.default_value for each in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.type)
        return function

    def _add_constant(self, name: str, attributes: Mapping[str, Any]) -> None:
        kind = next(iter(attributes), "no value")
        value: Any = attributes.get(kind)
        if kind in ("value_float", "value_floats", "value_int", "value_ints"):
            value = np.array(value, np.float32 if "float" in kind else np.int64)
        elif kind != "value":
            raise unsupported([f"Constant with {kind}"])
        largest = _LARGEST_LITERAL if format_of(value.dtype) else _LARGEST_LITERAL**3
        self._store(name, value, is_weight=value.size > largest)

    def _store(self, name: str, value: np.ndarray, *, is_weight: bool) -> None:
        builder, code = self._builder, CODES[value.dtype]
        if not is_weight:
            builder.constant(value, name)
        elif code in NARROW_DTYPES:
            packed = builder.weight(f"{name}.packed", pack_codes(value))
            builder.add("UnpackCodes", [packed], [name], {"to": code, "shape": list(value.shape)})
        else:
            builder.weight(name, value)

    def _add_dropout(
        self, operation: Operation, outputs: Sequence[str], attributes: Mapping[str, Any]
    ) -> None:
        builder, (x, _, mode) = self._builder, (*operation.inputs, "", "")[:3]
        if mode and ((training := builder.value(mode)) is None or training.any()):
            both = [*outputs, f"{outputs[0]}%mask"][:2]
            builder.add("Dropout", operation.inputs, both, attributes, operation.opset)
            return
        builder.add("Identity", [x], outputs[:1], {})
        if len(outputs) > 1:
            kept = np.ones(1, bool if operation.opset >= 10 else builder.dtype(x))
            builder.add("ConstantOfShape", [builder.emit("Shape", x)], outputs[1:], {"value": kept})

    def _add_part(self, sequence: str, position: str, output: str) -> bool:
        """Take a known part of a known split from the tensor itself, where gradients can pass."""
        builder = self._builder
        if sequence not in self._splits:
            return False
        (x, *split), attributes = self._splits[sequence]
        index = builder.value(position)
        sizes = builder.value(split[0]) if any(split) else np.array(1)
        if index is None or sizes is None or (index.item() < 0 and not sizes.ndim):
            return False
        at, axis = int(index.item()), attributes.get("axis", 0)
        if not any(split):
            row = builder.constant(np.array([at] if attributes.get("keepdims", 1) else at))
            builder.add("Gather", [x, row], [output], {"axis": axis})
            return True
        if not sizes.ndim:
            edges = at * int(sizes), (at + 1) * int(sizes)
        elif -len(sizes) <= at < len(sizes):
            if sequence not in self._edges:
                self._edges[sequence] = list(itertools.pairwise([0, *np.cumsum(sizes).tolist()]))
            edges = self._edges[sequence][at]
        else:
            raise ModelError(f"{output!r} is part {at} of a split into {len(sizes)}.")
        bounds = [builder.constant(np.array([value], np.int64)) for value in (*edges, axis)]
        builder.add("Slice", [x, *bounds], [output], {})
        return True
