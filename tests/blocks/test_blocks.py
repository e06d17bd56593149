"""Parameters, users' own Blocks, and tracing."""

import copy

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, init, nd, nn
from tests.support import f32, fixture, mxnet_export, only


class Scaled(nn.HybridBlock):
    """Written as Gluon 1 taught."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self._units = units
        with self.name_scope():
            self.weight = self.params.get("weight", shape=(units, 0), allow_deferred_init=True)
            self.scale = self.params.get_constant("scale", [2.0] * units)

    def hybrid_forward(self, F, x, weight, scale):
        y = F.FullyConnected(
            data=x, weight=weight, num_hidden=self._units, no_bias=True, name="fwd"
        )
        return F.broadcast_mul(F.maximum(y, 0), scale.reshape((1, -1)))


def test_users_block_infers_its_shape_and_is_one_layer(ctx, device, rng):
    net, x = nn.Sequential(), f32(rng.normal(size=(2, 5)))
    net.add(Scaled(3), nn.Lambda("tanh"))
    net.initialize(ctx=ctx)
    with pytest.raises(ExplorerError, match="not known yet"):
        net[0].weight.data()
    y = net(x)
    np.testing.assert_allclose(
        y, np.tanh(2 * np.maximum(x @ net[0].weight.data().asnumpy().T, 0)), atol=1e-6
    )
    ex = explorer.load(net, inputs={"x": x}, device=device)
    assert ex.layers == ["0", "1"]
    np.testing.assert_array_equal(only(ex.run().outputs), y)


def test_cupy_or_numpy_goes_in_and_a_tensor_comes_out(backend):
    net = nn.Dense(2, in_units=3, weight_initializer="ones")
    net.initialize()
    y = net(backend.upload(np.ones((1, 3), "f4")))
    assert (y.context.device_type, y.asnumpy().tolist()) == (backend.name, [[3, 3]])


def test_known_size_cannot_change():
    layer = nn.Dense(3)
    layer.initialize()
    with pytest.raises(ExplorerError, match="a known size cannot change"):
        layer.weight.shape = (4, 2)
    layer(np.ones((1, 2), "f4"))
    with pytest.raises(ExplorerError, match="a known size cannot change"):
        layer.weight.set_data(np.ones((3, 5), "f4"))
    with pytest.raises(ExplorerError, match=r"\(1, 5\), \(3, 2\)"):
        layer(np.ones((1, 5), "f4"))


@pytest.mark.parametrize("initialized_first", [False, True])
def test_set_data_before_initialisation_finishes_is_kept(initialized_first, ctx):
    layer = nn.Dense(1)
    if initialized_first:
        layer.initialize(ctx=ctx)
    layer.weight.set_data(f32([[3, 4]]))
    layer.initialize(ctx=ctx)
    assert layer(f32([[1, 1]])).asscalar() == 7
    layer.initialize(init.Zero(), force_reinit=True)
    assert layer(f32([[1, 1]])).asscalar() == 0


def test_uninitialised_block_says_what_to_call():
    with pytest.raises(ExplorerError, match=r"initialize\(\) or load_parameters\(\)"):
        nn.Dense(1)(f32([[1]]))


@pytest.mark.parametrize(
    ("initializer", "deviation"),
    [
        (None, 0.07 / 3**0.5),
        (init.Normal(0.5), 0.5),
        ("xavier", (1 / 150) ** 0.5),
        (init.MSRAPrelu("in", 0), 0.1),
        (init.Orthogonal(1), (1 / 200) ** 0.5),
    ],
)
def test_initializer_has_gluons_spread_and_leaves_the_bias_at_zero(initializer, deviation):
    layer = nn.Dense(100, in_units=200)
    layer.initialize(initializer)
    assert layer.weight.data().asnumpy().std() == pytest.approx(deviation, rel=0.02)
    assert not layer.bias.data().asnumpy().any()


def test_deep_copy_is_independent(ctx):
    net = nn.Dense(1, in_units=1, weight_initializer="ones")
    net.initialize(ctx=ctx)
    net.hybridize()
    net(f32([[2]]))
    twin = copy.deepcopy(net)
    twin.weight.set_data([[5]])
    assert [block(f32([[2]])).asscalar() for block in (net, twin)] == [2, 10]
    assert twin.weight.data().context == ctx


def test_unroll_stops_each_sample_at_its_valid_length(ctx, rng):
    cell, x = nn.LSTMCell(3), f32(rng.normal(size=(2, 4, 5)))
    cell.initialize(init.Normal(1), ctx=ctx)
    outputs, states = cell.unroll(4, x, valid_length=f32([2, 4]), merge_outputs=True)
    steps, short = cell.unroll(2, [x[:1, 0], x[:1, 1]])
    np.testing.assert_allclose(outputs[0, :2], nd.concat(*steps, dim=0), atol=1e-6)
    np.testing.assert_allclose(states[1][0], short[1][0], atol=1e-6)
    assert not outputs[0, 2:].asnumpy().any()


def test_loading_a_block_with_a_checkpoint_leaves_the_block_as_it_was():
    net = explorer.zoo.get_model("cifar_resnet20_v1")
    inputs = mxnet_export("cifar_resnet20_v1_float16")[2]
    ex = explorer.load(
        net, fixture("mxnet/cifar_resnet20_v1_float16.params"), inputs=inputs, device="cpu"
    )
    assert {str(precision.dtype) for precision in ex.plan.values()} == {"float16"}
    assert ex.layers[7:9] == ["features.2.0.Add", "features.2.0.Relu"]
    assert (net.output.weight.dtype, net.features[0].weight.shape) == (np.float32, (16, 0, 3, 3))
    with pytest.raises(ExplorerError, match="has no values"):
        net.output.weight.data()


def test_later_changes_to_a_block_do_not_reach_its_explorer():
    net = nn.Dense(1, in_units=1, weight_initializer="ones")
    net.initialize()
    ex = explorer.load(net, inputs=f32([[2]]), device="cpu", cache_bytes=0)
    net.weight.data()[:] = 9
    net.cast("float16")
    ex.set("*", "float64")
    assert only(ex.run().outputs) == 2


def test_block_called_twice_is_one_layer_with_its_worst_figures():
    act, net = nn.Activation("relu"), nn.Sequential()
    net.add(act, nn.Lambda(lambda x: x / 100), act)
    result = explorer.load(net, inputs=f32([[300]]), device="cpu").run()
    assert (list(result.layers), result.layers["0"].absmax) == (["0", "1"], 300)


def test_reshape_by_the_batch_size_holds_for_other_batches(tmp_path):
    net = nn.Lambda(lambda x: x.reshape(x.shape[0], -1).sum(axis=1))
    path = explorer.load(net, inputs=np.ones((2, 3, 2), "f4"), device="cpu").export(
        tmp_path / "m.safetensors"
    )
    assert (
        only(explorer.load(path, inputs=np.ones((4, 3, 2), "f4")).run().outputs).tolist() == [6] * 4
    )


def test_size_that_is_built_into_the_graph_is_never_used_on_other_sizes(tmp_path):
    net, x = nn.Lambda(lambda x: x.sum(axis=0) / len(x)), np.ones((4, 2), "f4")
    with pytest.raises(ExplorerError, match="builds the sizes of its input into its graph"):
        explorer.load(net, inputs=[x, x[:3]], device="cpu")
    path = explorer.load(net, inputs=x, device="cpu").export(tmp_path / "m.safetensors")
    with pytest.raises(ExplorerError, match="batch size is fixed"):
        explorer.load(path, inputs=x[:3])


@pytest.mark.parametrize(
    "function", [lambda x: x * 2 if x.sum() > 0 else x, lambda x: explorer.array(x.asnumpy())]
)
def test_block_that_reads_values_in_python_runs_but_is_not_traced(function):
    net = nn.Lambda(function)
    assert net(f32([0])).asscalar() == 0
    with pytest.raises(ExplorerError, match="reads a tensor's values"):
        explorer.load(net, inputs=f32([1]))


def test_layers_hidden_in_a_list_are_not_baked_in_as_constants():
    hidden = nn.Dense(1, in_units=1)
    hidden.initialize()
    with pytest.raises(ExplorerError, match="not in a list"):
        explorer.load(nn.Lambda(lambda x: hidden(x)), inputs=f32([[1]]))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Dense(0), "units must be a positive"),
        (lambda: nn.Activation("rleu"), "Unknown activation"),
        (lambda: nn.Conv2D(4, (3, 3, 3)), "kernel_size must be one number or 2"),
        (lambda: nn.Conv2D(4, 3, groups=3), "multiples of groups"),
        (lambda: nn.Dense(1).cast("int8"), "Unknown dtype"),
        (lambda: nn.Dense(1).export("m"), "Call the Block on one batch"),
        (lambda: nd.Correlation, "no operator 'Correlation'"),
        (lambda: nd.softmax(f32([1]), axsi=1), "'axsi'"),
        (lambda: explorer.zoo.get_model("resnet18"), "Did you mean 'resnet18_v"),
    ],
)
def test_misuse_names_its_cause(make, cause):
    with pytest.raises(ExplorerError, match=cause):
        make()


def test_a_wrong_number_of_inputs_is_named():
    net, x = nn.HybridSequential(), np.ones((1, 2), np.float32)
    net.add(nn.Dense(2))
    net.initialize()
    for call in (
        lambda: net(x, x),
        lambda: explorer.load(net, inputs=(x, x)),
        lambda: net[0](x, x),
    ):
        with pytest.raises(ExplorerError, match="cannot take 2 inputs"):
            call()
