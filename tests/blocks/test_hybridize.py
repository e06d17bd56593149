"""A hybridized Block is judged by the same Block without a cached graph."""

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, autograd, nn
from tests.support import f32, only

X = f32([[1, 2], [3, 5]])


class Custom(nn.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm()
        self.w = self.params.get("w", shape=(2,), init="ones")

    def hybrid_forward(self, F, x, w):
        return self.function(self, x, w)


def paused(net, x, w):
    with autograd.pause():
        square = x * x
    return square * x


def predicting(net, x, w):
    with autograd.predict_mode():
        return net.norm(x)


def aliased(net, x, w):
    y = same = x * w
    y += 1
    return y * same


def changes_argument(net, x, w):
    same = x
    x += 1
    return x * same


def accumulates(net, x, w):
    total = explorer.array(np.ones_like(X))
    total += x
    return total


FUNCTIONS = [
    paused,
    predicting,
    aliased,
    changes_argument,
    accumulates,
    lambda net, x, w: x * w.max().asscalar(),
    lambda net, x, w: x * explorer.array(w),
    lambda net, x, w: x * (2 if autograd.is_recording() else 3),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_call_computes_what_the_plain_block_does(function, ctx):
    def history(hybridized):
        net, seen = Custom(function), []
        net.initialize(ctx=ctx)
        net.hybridize(hybridized)
        for step in range(3):
            net.w.set_data([step + 1, 1])
            x = explorer.array(X, ctx)
            x.attach_grad()
            seen.append(net(x).asnumpy())
            for training in (False, True):
                with autograd.record(training):
                    y = net(x)
                y.backward()
                seen += [y.asnumpy(), x.grad.asnumpy()]
        return seen

    np.testing.assert_array_equal(history(True), history(False))


@pytest.mark.parametrize(
    ("function", "expected"),
    [(aliased, (X + 1) ** 2), (changes_argument, (X + 1) ** 2), (accumulates, X + 1)],
)
def test_graph_follows_changes_in_place(function, expected, device):
    net = Custom(function)
    net.initialize()
    outputs = explorer.load(net, inputs=X, device=device).run().outputs
    np.testing.assert_array_equal(only(outputs), expected)


def test_move_to_a_device_is_made_in_every_call(ctx):
    net = nn.HybridLambda(lambda F, x: (x * 2).as_in_context(ctx))
    net.hybridize()
    assert [net(X).context for _ in range(2)] == [ctx, ctx]


def test_plain_child_runs_in_every_call():
    factors, net = iter([2, 3]), nn.HybridSequential()
    net.add(nn.Lambda(lambda x: x * next(factors)))
    net.hybridize()
    np.testing.assert_array_equal([net(X).asnumpy() for _ in range(2)], [2 * X, 3 * X])


def test_training_mode_inside_a_block_cannot_be_exported(tmp_path):
    def training(net, x, w):
        with autograd.train_mode():
            return net.norm(x)

    net = Custom(training)
    net.initialize()
    net(X)
    with pytest.raises(ExplorerError, match="BatchNorm in training mode"):
        net.export(tmp_path / "m")
