import numpy as np
import pytest

import explorer
from explorer import ExplorerError, autograd, nd, nn
from tests.support import error_of, f32, fixture, mxnet_export


def attached(values, ctx=None, grad_req="write"):
    x = explorer.array(values, ctx)
    x.attach_grad(grad_req)
    return x


def convnet():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D())
    net.add(nn.Conv2D(6, 3, 2, 1, activation="tanh"), nn.AvgPool2D(), nn.Flatten(), nn.Dense(5))
    return net


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("mode", ["", "train_"])
def test_float64_gradients_and_running_statistics_match_mxnet(mode, hybridized, ctx):
    _, _, (data,), arrays = mxnet_export("convnet_float64")
    net = convnet()
    net.cast("float64")
    net.hybridize(hybridized)
    # The second round replays the cached graph.
    for _ in range(2):
        net.load_parameters(fixture("mxnet/convnet_float64.params"), ctx=ctx)
        x = attached(data, ctx)
        with autograd.record(train_mode=bool(mode)):
            y = net(x)
        y.backward(arrays["head_grad"])
        assert error_of(y, arrays[f"{mode}output0"]) < 1e-12
        assert error_of(x.grad, arrays[f"{mode}grad_input0"]) < 1e-12
        for name, parameter in net.collect_params().items():
            if parameter.grad_req != "null":
                want = arrays[f"{mode}grad:{name}"]
                np.testing.assert_allclose(parameter.grad(), want, rtol=0, atol=1e-12, strict=True)
            elif mode:
                assert error_of(parameter.data(), arrays[f"train_after:{name}"]) < 1e-6


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-5), ("float64", 1e-12)])
def test_gelqf_with_only_one_output_used_matches_mxnet(index, dtype, limit, ctx):
    arrays = np.load(fixture("mxnet/gelqf.npz"))
    a = attached(arrays[f"input{index}"].astype(dtype), ctx)
    with autograd.record():
        q, lower = explorer.linalg.gelqf(a)
        total = lower.sum()
    total.backward()
    for name, got in {"q": q, "l": lower, "output": total, "grad_input": a.grad}.items():
        assert got.dtype == dtype
        assert error_of(got, arrays[f"{name}{index}_{dtype}"]) < limit


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_gradient_has_the_dtype_of_its_tensor(dtype, ctx):
    x = attached(np.array([1, 2, 3, 4]).astype(dtype), ctx)
    with autograd.record():
        used, _ = nd.split(x, 2, axis=0)
        loss = (used.astype("float64") ** 2).sum()
    loss.backward()
    np.testing.assert_array_equal(
        x.grad.asnumpy(), np.array([2, 4, 0, 0]).astype(dtype), strict=True
    )


def test_float16_gradient_underflows_as_on_hardware(ctx):
    x = attached(np.float16([1]), ctx)
    with autograd.record():
        y = x * 1e4 * 1e-4 * 1e-4
    y.backward()
    assert x.grad.asscalar() == 0


def test_users_float64_loss_keeps_tiny_values(ctx):
    class Loss(nn.HybridBlock):
        def hybrid_forward(self, F, prediction, label):
            return F.mean(F.square(prediction - label) * 1e-60, axis=0, exclude=True)

    x = attached(np.array([[3.0, 5.0]]), ctx)
    with autograd.record():
        loss = Loss()(x, np.array([[1.0, 1.0]]))
    loss.backward()
    np.testing.assert_allclose(
        [loss.asscalar(), *x.grad.asnumpy()[0]], [1e-59, 2e-60, 4e-60], rtol=1e-15
    )


@pytest.mark.parametrize(("grad_req", "expected"), [("write", 6), ("add", 12)])
def test_grad_req_writes_or_adds(grad_req, expected, ctx):
    x = attached(f32([3]), ctx, grad_req)
    for _ in range(2):
        with autograd.record():
            y = x * x
        y.backward()
    assert x.grad.asscalar() == expected


def test_detach_and_pause_stop_the_gradient():
    x = attached(f32([3]))
    with autograd.record():
        with autograd.pause():
            assert not autograd.is_recording()
            paused = x * x
        y = x * paused + x * x.detach()
    y.backward()
    assert x.grad.asscalar() == 12
    with pytest.raises(ExplorerError, match=r"autograd\.record"):
        paused.backward()


def test_update_after_recording_does_not_change_the_recorded_gradient():
    x, w = attached(f32([3])), attached(f32([5]))
    with autograd.record():
        y = x * w
    w -= 1
    w[:] = 0
    y.backward()
    assert (x.grad.asscalar(), w.grad.asscalar(), w.asscalar()) == (5, 3, 0)


def test_frozen_parameter_has_no_gradient():
    net = nn.Dense(1, in_units=1)
    net.initialize()
    net.weight.grad_req = "null"
    with autograd.record():
        net(f32([[2]])).backward()
    assert net.bias.grad().asscalar() == 1
    with pytest.raises(ExplorerError, match="grad_req"):
        net.weight.grad()
    net.zero_grad()
    assert net.bias.grad().asscalar() == 0


@pytest.mark.parametrize("hybridized", [False, True])
def test_dropout_drops_afresh_in_training_only(hybridized, ctx):
    layer, x = nn.Dropout(0.75), attached(np.ones(4000, np.float16), ctx)
    layer.hybridize(hybridized)
    with autograd.record():
        first, second = layer(x), layer(x)
    second.backward()
    assert set(second.asnumpy()) == {0, 4}
    assert second.asnumpy().mean(dtype=float) == pytest.approx(1, abs=0.1)
    assert (first.asnumpy() != second.asnumpy()).any()
    np.testing.assert_array_equal(x.grad, second, strict=True)
    np.testing.assert_array_equal(layer(x), x)


LAYERS = {
    "Conv1D": (lambda: nn.Conv1D(4, 2, dilation=2, groups=2), (2, 4, 5)),
    "Conv3D": (lambda: nn.Conv3D(2, 2, padding=1, activation="softrelu"), (1, 2, 2, 3, 2)),
    "Conv1DTranspose": (lambda: nn.Conv1DTranspose(4, 3, 2, 1, 1, groups=2), (2, 2, 4)),
    "Conv3DTranspose": (lambda: nn.Conv3DTranspose(2, 2, dilation=2), (1, 2, 2, 2, 2)),
    "AvgPool3D": (lambda: nn.AvgPool3D(2, ceil_mode=True), (1, 2, 3, 3, 3)),
    "GlobalMaxPool1D": (nn.GlobalMaxPool1D, (2, 3, 4)),
    "BatchNorm": (lambda: nn.BatchNorm(axis=-1), (3, 2, 4)),
    "LayerNorm": (lambda: nn.LayerNorm(axis=1), (2, 3, 4)),
    "InstanceNorm": (lambda: nn.InstanceNorm(axis=2, scale=True), (2, 3, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2), (2, 4, 3)),
    "PReLU": (lambda: nn.PReLU(in_channels=3), (2, 3, 4)),
    "Swish": (lambda: nn.Swish(2), (2, 3)),
    "RNN": (lambda: nn.RNN(3, 2, "tanh"), (3, 2, 4)),
    "GRU": (lambda: nn.GRU(3, bidirectional=True, layout="NTC"), (2, 3, 4)),
    "LSTM": (lambda: nn.LSTM(3, 2, dropout=0.5), (3, 2, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_gradients_in_training_match_central_differences(name, ctx, rng):
    make, shape = LAYERS[name]
    layer, x = make(), attached(rng.normal(size=shape), ctx)
    layer.cast("float64")
    layer.initialize(explorer.init.Normal(0.5), ctx=ctx)
    head = rng.normal(size=layer(x).shape)

    def loss():
        explorer.init.seed(1)
        with autograd.record():
            return (layer(x) * head).sum()

    loss().backward()
    for tensor in [x, *(p.data() for p in layer.collect_params().values() if p.grad_req != "null")]:
        start, direction = tensor.asnumpy(), rng.normal(size=tensor.shape)
        sides = []
        for step in (1e-6, -1e-6, 0):
            tensor[:] = start + step * direction
            sides.append(float(loss()))
        assert np.vdot(tensor.grad, direction) == pytest.approx(
            (sides[0] - sides[1]) / 2e-6, rel=1e-6, abs=1e-8
        )


KEYS = [
    1,
    (-1, slice(None, None, -2)),
    (..., None, 2),
    (slice(1, None), [2, 0, 0]),
    ([0, 1], [2, 1], slice(1, 3)),
    np.array([[True, False, True], [False, False, True]]),
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_and_its_gradient_match_numpy(key, ctx, rng):
    data = rng.normal(size=(2, 3, 4))
    x = attached(data, ctx)
    with autograd.record():
        y = x[key]
    y.backward()
    expected = np.zeros_like(data)
    np.add.at(expected, key, 1)
    np.testing.assert_array_equal(y.asnumpy(), data[key], strict=True)
    np.testing.assert_array_equal(x.grad, expected)


def test_arithmetic_matches_numpy_and_keeps_the_dtype(ctx, rng):
    a, b = rng.uniform(1, 2, size=(2, 3, 3))

    def formula(x, y):
        return (2 - x) / y * 3 + 1 / x - (-y) ** 2 + 2**x + (x > y) + x @ y.T + b * abs(x)

    got = formula(explorer.array(a, ctx), explorer.array(b, ctx))
    np.testing.assert_allclose(got.asnumpy(), formula(a, b), rtol=1e-14, strict=True)
    assert (explorer.array(np.float16([1]), ctx) * 0.1 + 1).dtype == np.float16


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 2), ({"grad_scale": 3}, 6), ({"normalization": "batch"}, 0.5)]
)
def test_make_loss_sends_back_its_scale_whatever_arrives(options, expected, ctx):
    x = attached(np.ones((4, 1), np.float32), ctx)
    with autograd.record():
        y = nd.MakeLoss(x * 2, **options) * 7
    y.backward()
    assert x.grad.asnumpy().tolist() == [[expected]] * 4


@pytest.mark.parametrize(
    "head", ["SoftmaxOutput", "SVMOutput", "LinearRegressionOutput", "LogisticRegressionOutput"]
)
def test_head_with_a_loss_of_its_own_is_not_differentiated(head):
    x = attached([[1, 2]])
    with autograd.record():
        y = getattr(nd, head)(x, explorer.array([1]))
    with pytest.raises(ExplorerError, match=f"{head} has no gradient"):
        y.backward()
