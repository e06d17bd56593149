"""Reading an ONNX file into a Graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from explorer.errors import CorruptFileError, ExplorerError, UnsupportedError
from explorer.graph.builder import GraphBuilder, unsupported
from explorer.graph.graph import Graph
from explorer.importers.onnx import record
from explorer.importers.onnx.appending import Head, append
from explorer.importers.onnx.ranks import Ranks
from explorer.importers.onnx.scopes import places_of
from explorer.importers.onnx.structure import Inliner, walk
from explorer.importers.onnx.support import objection
from explorer.importers.onnx.tensors import data_files, dtype_of, parse, shape_of
from explorer.importers.onnx.translation import Translator
from explorer.ops.calling import OPERATOR_ERRORS

_PROCESSOR_DOMAINS = frozenset(("com.microsoft.nchwc", "com.ms.internal.nhwc"))
_CHANGED = (
    "Another tool has changed this export, so it is read from its nodes, without the plan that it "
    "recorded."
)


@dataclass(frozen=True)
class OnnxFile:
    graph: Graph
    data: set[Path]  # The files of its external data.
    properties: dict[str, str]
    drift: float | None = None  # As measured, if it is an export of ours.
    notes: tuple[str, ...] = ()


def read_onnx(path: Path, head: Head = lambda _: ()) -> OnnxFile:
    """Read a file. Unless it is an export of ours, the layers of ``head`` are appended."""
    model = parse(path)
    try:
        data, properties = data_files(model, path), record.properties(model)
        if export := record.read(model, path):
            return OnnxFile(export.graph, data, properties, export.drift)
        notes = (_CHANGED,) if record.has_record(model) else ()
        append(model, head)
        return OnnxFile(graph_from_model(model, path), data, properties, notes=notes)
    except ExplorerError:
        raise
    except (*OPERATOR_ERRORS, onnx.defs.SchemaError) as error:
        raise CorruptFileError(f"{path} is not a valid ONNX model: {error}.") from error


def graph_from_model(
    model: onnx.ModelProto, path: Path, held: Mapping[str, np.ndarray] = {}
) -> Graph:
    """Build the graph. External data lies beside ``path``, and ``held`` has absent weights."""
    inliner = Inliner(model)
    main = inliner.main(held)
    operations, used = list(walk(main.operations)), main.reads()
    if bound := _PROCESSOR_DOMAINS.intersection(each.domain for each in operations):
        raise UnsupportedError(
            f"{path} was optimised for one kind of processor, with the operators of {min(bound)}. "
            "Save it again with graph_optimization_level set to "
            "onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED, which gives a portable file."
        )
    if missing := [why for each in operations if (why := objection(each, used))]:
        raise unsupported(missing)

    builder = GraphBuilder()
    for name, array in held.items():
        builder.weight(name, array)
    for name, value in main.inputs.items():
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            raise _not_a_tensor(f"The input {name!r}", (kind or "untyped").removesuffix("_type"))
        dtype = dtype_of(value.type.tensor_type.elem_type, f"The input {name!r}")
        builder.input(name, dtype, shape_of(value))
    bodies = [main, *(body for each in operations for body in each.bodies.values())]
    weights = {name for body in bodies for name in body.initializers} | held.keys()
    places = places_of([each.label for each in operations], weights)
    placed = dict(zip(operations, places, strict=True))
    translator = Translator(builder, inliner, placed, used, path, Ranks(model))
    translator.add_body(main)
    for name, _ in main.outputs:
        if name in translator.sequences:
            raise _not_a_tensor(f"The output {name!r}", "sequence")
    return builder.build(
        {name: name for name, _ in main.outputs},
        {name: shape_of(value) for name, value in main.outputs},
    )


def _not_a_tensor(subject: str, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} has the type {kind}, which is not supported: a model's inputs and outputs "
        "must be tensors."
    )
