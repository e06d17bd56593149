"""Code that Blocks accept and MXNet's operators alone would not, exported to real MXNet."""

import warnings

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, nd, nn
from tests.support import error_of, f32, only

X = f32([[1, -2, 3], [-4, 5, 6]])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda F, x: x[[0, -1]], X[[0, -1]]),
        (lambda F, x: F.transpose(x, (-1, 0)), X.T),
        (lambda F, x: F.broadcast_to(x, (2, 4, 2, 3)), np.broadcast_to(X, (2, 4, 2, 3))),
        (lambda F, x: F.pad(x, "constant", (0, 1, 2, 0)), np.pad(X, ((0, 1), (2, 0)))),
        (lambda F, x: F.pad(x[None], "edge", (1,) * 6), np.pad(X[None], 1, "edge")),
        (lambda F, x: F.where(x[:1] > 0, x, -x), np.where(X[:1] > 0, X, -X)),
        (lambda F, x: F.softmax(x, dtype="float64"), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        (lambda F, x: x.astype("int32") * (x / 4), X * X / 4),
        (lambda F, x: F.LinearRegressionOutput(x, -x), X),
    ],
)
def test_export_runs_in_mxnet(function, expected, run_in_mxnet, tmp_path):
    net = nn.HybridLambda(function)
    y = net(X).asnumpy()
    net.export(tmp_path / "block")
    explorer.load(net, inputs=X, device="cpu").export(tmp_path / "graph-symbol.json")
    for got in (y, *(run_in_mxnet(tmp_path / name, [X])[0] for name in ("block", "graph"))):
        assert error_of(got, expected) < 1e-6


def test_what_mxnet_cannot_run_is_refused(tmp_path):
    net = nn.HybridLambda(lambda F, x: F.pad(x[None, None], "constant", (1,) * 8))
    net(X)
    with pytest.raises(ExplorerError, match="MXNet's Pad"):
        net.export(tmp_path / "m")
    with pytest.raises(ExplorerError, match="two tensors of one shape"):
        nd.where(X, X, X[:1])


def test_softmax_with_a_dtype_is_read_from_a_symbol(run_in_mxnet, tmp_path):
    net = nn.HybridLambda(lambda F, x: F.softmax(x, axis=0))
    net(X)
    symbol, params = net.export(tmp_path / "m")
    path = tmp_path / "m-symbol.json"
    path.write_text(path.read_text().replace('"axis"', '"dtype": "float64", "axis"'))
    (expected,) = run_in_mxnet(tmp_path / "m", [X], mkldnn=False)
    y = nn.SymbolBlock.imports(symbol, "data", params)(X).asnumpy()
    np.testing.assert_allclose(y, expected, rtol=1e-6, strict=True)
    assert error_of(only(explorer.load(symbol, params, inputs=X).run().outputs), expected) < 1e-6


def test_unused_input_and_keyword_arguments_are_exported(run_in_mxnet, tmp_path):
    class Scaled(nn.HybridBlock):
        def forward(self, unused, *, x, factor):
            return x * factor

    net = Scaled()
    net(-X, x=X, factor=3)
    symbol, params = net.export(tmp_path / "m")
    imported = nn.SymbolBlock.imports(symbol, ["data0", "data1"], params)
    np.testing.assert_array_equal(imported(-X, X), 3 * X)
    np.testing.assert_array_equal(run_in_mxnet(tmp_path / "m", [-X, X])[0], 3 * X)


@pytest.mark.parametrize("axis", [0, 1])
def test_export_warns_only_of_sizes_that_are_built_in(axis, tmp_path):
    fixed = nn.HybridLambda(lambda F, x: x.sum(axis) / x.shape[axis])
    free = nn.HybridLambda(lambda F, x: x.reshape(x.shape[0], -1))
    fixed(X), free(X)
    with pytest.warns(UserWarning, match=rf"axis {axis} into .* only for \(2, 3\)"):
        fixed.export(tmp_path / "m")
    with warnings.catch_warnings(action="error"):
        free.export(tmp_path / "m")
