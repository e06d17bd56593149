"""Running ONNX's own node test cases, for the tests and for the figures in the manual."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from explorer.errors import UnsupportedError
from explorer.formats.floats import format_of
from explorer.importers.onnx.reader import graph_from_model
from explorer.runtime.compile import compile
from explorer.runtime.executor import Executor

PASSED, REFUSED, DISPUTED = "passed", "refused", "disputed"
_LEFT_OUT = ("String", "Regex", "Random", "Bernoulli", "Multinomial", "Optional", "ImageDecoder")


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def is_counted(case):
    """False for string, training, random, optional and image-decoding operators."""
    graph = case.model.graph
    types = [value.type for value in (*graph.input, *graph.output)]
    return not (
        any(n.op_type.startswith(_LEFT_OUT) or "training" in n.domain for n in nodes_of(graph))
        or any(n.op_type == "Dropout" and len(n.input) > 2 for n in graph.node)  # Training mode.
        or any(t.HasField("optional_type") for t in types)
        or any(t.tensor_type.elem_type == onnx.TensorProto.STRING for t in types)
    )


def outcome(case, backend):
    """Return PASSED, REFUSED or DISPUTED. A wrong result raises AssertionError.

    A case is disputed if its own graph cannot give what it expects: ONNX's reference evaluator
    fails it, and we give what the evaluator gives. It does not count as passed.
    """
    try:
        graph = graph_from_model(case.model, Path("case.onnx"))
        for inputs, expected in case.data_sets:
            feeds = {p.tensor: _array(x) for p, x in zip(graph.inputs, inputs, strict=True)}
            wanted = [port.tensor for port in graph.outputs]
            outputs = Executor(graph, backend).run(compile(graph, graph.plan), feeds, wanted)
            ours = [
                (p.dtype, backend.download(y)) for p, y in zip(graph.outputs, outputs, strict=True)
            ]
            if difference := _difference(case, ours, expected):
                with np.errstate(all="ignore"):
                    theirs = ReferenceEvaluator(case.model).run(None, feeds)
                fails_too = _difference(case, [(y.dtype, y) for y in theirs], expected)
                assert fails_too and not _difference(case, ours, theirs), difference  # noqa: PT018
                return DISPUTED
    except UnsupportedError:
        return REFUSED
    return PASSED


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return np.asarray(onnx.numpy_helper.to_array(value) if is_proto else value)


def _difference(case, outputs, expected):
    for (dtype, got), want in zip(outputs, map(_array, expected), strict=True):
        if (dtype, got.shape) != (want.dtype, want.shape):
            return f"{case.name}: {dtype} {got.shape} instead of {want.dtype} {want.shape}"
        try:
            if fmt := format_of(want.dtype):
                # ONNX made some 16-bit cases with 16-bit sums, where we sum in float32.
                rtol = max(case.rtol, 2.0 ** (1 - fmt.mantissa_bits))
                np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol, case.atol)
            else:
                np.testing.assert_array_equal(got, want.astype(got.dtype))
        except AssertionError as error:
            return f"{case.name}: {error}"
    return None
