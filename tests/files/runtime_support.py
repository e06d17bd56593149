"""Small models of ONNX Runtime's own operators, and that runtime as their judge."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from tests.support import onnx_model

LEVELS = ort.GraphOptimizationLevel


def session(path, level=LEVELS.ORT_DISABLE_ALL, saved_as=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = level
    if saved_as:
        options.optimized_model_filepath = str(saved_as)
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def runtime_outputs(path, feeds, level=LEVELS.ORT_DISABLE_ALL):
    running = session(path, level)
    names = [each.name for each in running.get_outputs()]
    return dict(zip(names, running.run(None, feeds), strict=True))


def contrib(op, inputs, outputs="y", domain="com.microsoft", **attributes):
    """A node whose inputs and outputs are names with spaces between. `_` is none."""
    inputs, outputs = ([name.strip("_") for name in each.split()] for each in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, domain=domain, **attributes)


def saved(path, nodes, feeds, weights=None, outputs="y", opset=21):
    model = onnx_model(nodes, feeds, weights, outputs, opset)
    for domain in {each.domain for each in nodes} - {""}:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    onnx.save(model, path)
    return path


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def codes(rng, dtype, *shape, bits=8):
    """Weights take 7 bits: without VNNI, ONNX Runtime's products of uint8 and int8 saturate."""
    low = -(2 ** (bits - 1)) if np.dtype(dtype).name.startswith("int") else 0
    return rng.integers(low, low + 2**bits, shape).astype(dtype)
