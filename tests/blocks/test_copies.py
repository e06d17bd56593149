import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import explorer
from explorer import nn


def doubled(F, x):
    return F.add(x, x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copy_of_a_block_with_lambdas_computes_the_same(clone):
    net = nn.HybridSequential()
    with net.name_scope():
        net.add(nn.Dense(2, weight_initializer="ones"), nn.HybridLambda(doubled), nn.Lambda("relu"))
    net.initialize()
    net.hybridize()
    x = np.array([[1, 2], [-3, 1]], np.float32)
    net(x)

    twin = clone(net)
    net.cast("float16")

    assert twin(x).asnumpy().tolist() == [[6, 6], [0, 0]]
    assert twin.collect_params()["0.weight"].dtype == np.float32


def test_unpickled_tensor_has_its_operators_in_a_fresh_process():
    code = "import pickle, sys; print((pickle.load(sys.stdin.buffer)[1:] * 2).sum().asscalar())"
    saved = pickle.dumps(explorer.array([1, 2, 3]))
    done = subprocess.run([sys.executable, "-c", code], input=saved, capture_output=True)
    assert done.stdout.strip() == b"10.0", done.stderr
