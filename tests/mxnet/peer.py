"""Real MXNet 1.9.1, in an environment of its own. It answers one JSON request a line."""

import json
import sys
import traceback
import warnings

import mxnet as mx
import numpy as np


def load(stem, names):
    return mx.gluon.SymbolBlock.imports(f"{stem}-symbol.json", names, f"{stem}-0000.params")


def dtypes(stem, names):
    return {
        name: np.dtype(p.data().dtype).name
        for name, p in load(stem, names).collect_params().items()
    }


def run(stem, names):
    """Run an export on the arrays in `stem`.npz, and put its outputs in their place."""
    given = np.load(f"{stem}.npz")
    symbol, (arguments, statistics) = mx.sym.load(f"{stem}-symbol.json"), ({}, {})
    for key, array in dict(mx.nd.load(f"{stem}-0000.params")).items():
        (statistics if key.startswith("aux:") else arguments)[key[4:]] = array
    arguments.update({name: mx.nd.array(given[name], dtype=given[name].dtype) for name in names})
    shapes, _, _ = symbol.infer_shape(
        **{name: x.shape for name, x in arguments.items() if name in symbol.list_arguments()}
    )
    for name, shape in zip(symbol.list_arguments(), shapes, strict=True):
        if name.endswith("_label"):
            arguments[name] = mx.nd.zeros(shape)
    outputs = symbol.bind(mx.cpu(), arguments, aux_states=statistics, grad_req="null").forward()
    np.savez(f"{stem}.npz", *(y.asnumpy() for y in outputs))


def publish(stem, model, side):
    """Write a model of Gluon's zoo with random weights in each way that Gluon can."""
    mx.random.seed(0)
    net = mx.gluon.model_zoo.vision.get_model(model, classes=7)
    net.initialize(mx.init.Xavier(factor_type="in"))
    net.hybridize()
    x = mx.nd.random.normal(shape=(1, 3, side, side))
    net(x)
    for name, parameter in net.collect_params().items():
        if not name.endswith("weight"):
            parameter.set_data(parameter.data() + mx.nd.random.uniform(0, 0.2, parameter.shape))
    np.savez(f"{stem}.npz", x=x.asnumpy(), y=net(x).asnumpy())
    net.export(stem)
    net.save_parameters(f"{stem}.params")
    net.collect_params().save(f"{stem}-stripped.params", strip_prefix=net.prefix)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        action, *arguments = json.loads(line)
        try:
            function = {"dtypes": dtypes, "run": run, "publish": publish}[action]
            answer = {"result": function(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
