"""Small things that Gluon code takes for granted, and the errors for their misuse."""

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, autograd, nd, nn, zoo
from tests.support import f32, fixture

X = f32([[1.5, -2, 3], [4, 0.25, 2]])


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: nd.zeros((2, 1), x.context), np.zeros((2, 1))),
        (lambda x: nd.zeros((0, 3), x.context, None), np.zeros((0, 3))),
        (lambda x: nd.full((2,), 3, x.context), [3, 3]),
        (lambda x: nd.full(shape=2, val=3, ctx=x.context), [3, 3]),
        (lambda x: 2 % x, 2 % X),
        (lambda x: nd.equal(x, 2), X == 2),
        (lambda x: nd.greater(2, x), X < 2),
        (lambda x: nd.lesser_equal(x, x[:1]), X[:1] >= X),
        (lambda x: x.reshape_like(x.T), X.reshape(3, 2)),
        (lambda x: x[:1].broadcast_like(x), X[[0, 0]]),
        (lambda x: x.slice(begin=(1,), end=(2,)), X[1:]),
        (lambda x: x.pick(f32([2, 0])), [3, 4]),
        (lambda x: x.topk(), [[2], [0]]),
        (lambda x: x.sign() * x.round(), [[2, 2, 3], [4, 0, 2]]),
        (lambda x: x.copyto(x.context), X),
        (lambda x: x.copyto(nd.zeros((2, 3), x.context)), X),
        (lambda x: explorer.linalg.gemm2(x, x, transpose_b=True, alpha=2), 2 * X @ X.T),
    ],
)
def test_idiom_gives_what_numpy_does(compute, expected, ctx):
    y = compute(explorer.array(X, ctx))
    y.wait_to_read()
    nd.waitall()
    assert y.context == ctx
    np.testing.assert_array_equal(y.asnumpy(), f32(expected), strict=True)


@pytest.mark.parametrize(
    ("op", "slope"), [("log1p", lambda x: 1 / (1 + x)), ("expm1", np.exp)], ids=["log1p", "expm1"]
)
def test_function_near_zero_keeps_its_digits_and_its_gradient(op, slope, ctx):
    values = np.array([1e-60, -1e-9, 0, 0.49, 0.5, -0.5, -0.9, 20])
    x = explorer.array(values, ctx)
    x.attach_grad()
    with autograd.record():
        y = getattr(nd, op)(x)
    np.testing.assert_allclose(y, getattr(np, op)(values), rtol=1e-14)
    np.testing.assert_allclose(autograd.grad(y, x), slope(values), rtol=1e-7)
    assert not x.grad.asnumpy().any()


def test_random_values_have_their_distribution_and_are_drawn_in_every_call(ctx):
    nd.random.seed(0)
    normal = nd.random.normal(3, 2, (100, 100), ctx=ctx).asnumpy()
    uniform = nd.random.uniform(-1, 3, 10000, "float64", ctx).asnumpy()
    assert (normal.dtype, uniform.dtype) == (np.float32, np.float64)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.1)
    assert (uniform.min(), uniform.max()) == pytest.approx((-1, 3), abs=0.01)
    net = nn.HybridLambda(lambda F, x: x + F.random.normal(shape=x.shape))
    net.hybridize()
    assert (net(X).asnumpy() != net(X).asnumpy()).all()


def test_list_is_saved_as_mxnet_saves_it_and_a_dict_keeps_its_names(tmp_path):
    theirs, ours = fixture("mxnet/formats/nameless_list.params"), tmp_path / "a.params"
    nd.save(ours, nd.load(theirs))
    assert ours.read_bytes() == theirs.read_bytes()
    nd.save(ours, {"x": explorer.array(X)})
    np.testing.assert_array_equal(nd.load(ours)["x"].asnumpy(), X, strict=True)


def called(layer):
    layer.initialize()
    return layer(X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: called(nn.LayerNorm(axis=-5)), "axis -5"),
        (lambda: nn.Dense(2).collect_params("*weight"), "regular expression"),
        (lambda: nn.SymbolBlock("a", "b"), "imports"),
        (lambda: zoo.get_model("resnet18_v1", colour=True), "no option colour"),
        (lambda: nn.LSTM(3, projection_size=2), "no option projection_size"),
        (lambda: nn.LSTMCell(3, size=2), "no option size"),
        (lambda: nn.Parameter("w", stype="default", size=2), "no option size"),
        (lambda: nn.Parameter("w", grad_stype="row_sparse"), "cannot be sparse"),
        (lambda: nn.Sequential()[0], "0 children"),
        (lambda: len(explorer.array(np.float32(1))), "no length"),
        (lambda: nd.relu(X, 3), "3 has no place"),
    ],
)
def test_mistake_is_explained(mistake, message):
    with pytest.raises(ExplorerError, match=message):
        mistake()


@pytest.mark.parametrize("name", ["_blocks", "_layers"])
def test_block_may_keep_its_children_under_a_common_private_name(name):
    class Net(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            setattr(self, name, nn.Dense(1, weight_initializer="ones"))

        def hybrid_forward(self, F, x):
            return getattr(self, name)(x)

    net = Net()
    net.initialize()
    net.cast({name: "float16"})
    y = net(np.ones((1, 3), np.float16))
    assert (y.dtype, y.asscalar()) == (np.float16, 3)
