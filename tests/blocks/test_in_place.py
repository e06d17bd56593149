import copy
import pickle

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, autograd, nn
from tests.support import f32


@pytest.mark.parametrize(
    "statements",
    [
        "x[0][:] = 7",
        "x[1][2][0] = 7",
        "x[1:][0, 1] = 7",
        "x.reshape(-1)[3:5] = 7",
        "x[0][1] += 7",
        "row = x[1]; row *= 2",
        "row = x[1]; x[:] = 5; row[0] = 1; row += 1",
        "x[[0, 1]][:] = 7",
        "x[index] = 0",
        "x[0, index] = 0",
    ],
)
def test_writes_have_the_effect_that_they_have_in_numpy(statements, ctx):
    expected = f32(np.arange(12).reshape(2, 3, 2))
    x = explorer.array(expected, ctx)
    exec(statements, {"x": x, "index": explorer.array([1], ctx)})
    exec(statements, {"x": expected, "index": np.array([1])})
    np.testing.assert_array_equal(x.asnumpy(), expected, strict=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copied_block_is_written_through_its_own_data(clone, ctx):
    net = nn.Dense(2, in_units=2)
    net.initialize("ones", ctx=ctx)
    other = clone(net)
    other.weight.data(ctx)[0][:] = 7
    assert other.weight.data().asnumpy().tolist() == [[7, 7], [1, 1]]
    assert net.weight.data().asnumpy().tolist() == [[1, 1], [1, 1]]


def test_recorded_update_is_seen_through_every_name(ctx):
    x = explorer.array([1, 2], ctx)
    x.attach_grad()
    with autograd.record():
        y = same = x * 2
        y += x
    same.backward()
    assert x.grad.asnumpy().tolist() == [3, 3]


def test_writes_that_would_lose_something_are_refused():
    x, y, whole = explorer.array([1]), explorer.array([0]), explorer.array(np.array([1]))
    x.attach_grad()
    with autograd.record():
        with pytest.raises(ExplorerError, match="cannot be recorded"):
            y[:] = x
        with pytest.raises(ExplorerError, match="cannot change in place"):
            x -= y
    with pytest.raises(ExplorerError, match="float32 cannot replace int64"):
        whole *= 0.5
