"""Other programs that run an ONNX export."""

import os

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import explorer


def in_runtime(path, inputs, *, optimised=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(os.fspath(path), options).run(None, inputs)


def as_specified(path, inputs):
    """For a file that is not for ONNX Runtime, whose optimiser would round the activations too."""
    return in_runtime(path, inputs, optimised=False)


def in_reference(path, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(saved(path)).run(None, inputs)


def saved(path):
    onnx.checker.check_model(os.fspath(path), full_check=True)
    return onnx.load(os.fspath(path))


def operators(path):
    return [node.op_type for node in saved(path).graph.node if node.op_type != "Constant"]


def initializers(path):
    return {x.name: onnx.numpy_helper.to_array(x) for x in saved(path).graph.initializer}


def assert_reloads(ex, path, inputs):
    again = explorer.load(path, inputs=inputs, device=ex.device)
    assert (again.layers, again.plan) == (ex.layers, ex.plan)
    np.testing.assert_equal(again.run().outputs, ex.run().outputs)
    assert again.run().memory == ex.run().memory
