import ml_dtypes
import numpy as np
import pytest

import explorer
from explorer import ExplorerError, Plan, autograd, nd, nn, zoo
from tests.support import error_of, f32, fixture, mxnet_export, only

DTYPES = ["float16", "bfloat16", "float32", "float64"]


class Residual(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = nn.HybridSequential()
        self.body.add(nn.Conv2D(3, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
        self.head = nn.Dense(4)
        self.calls = 0

    def hybrid_forward(self, F, x):
        self.calls += 1
        y = self.body(x)
        return self.head(F.tanh(y) + y)


@pytest.fixture
def net(ctx):
    net = Residual()
    net.initialize(explorer.init.Xavier(), ctx=ctx)
    return net


@pytest.fixture
def x(rng):
    return f32(rng.normal(size=(2, 3, 4, 4)))


def dtypes(net):
    return {name: parameter.dtype.name for name, parameter in net.collect_params().items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("moment", range(3), ids=["new", "deferred", "hybridized"])
def test_cast_reaches_every_child_at_any_moment(dtype, moment, x, ctx):
    net = Residual()
    steps = [
        lambda: net.initialize(ctx=ctx),
        lambda: (net.hybridize(), net(x.astype(net.head.weight.dtype))),
    ]
    steps.insert(moment, lambda: net.cast(dtype))
    for step in steps:
        step()
    assert net(x.astype(dtype)).dtype == dtype
    wide = np.promote_types(np.float32, dtype).name
    for name, parameter in net.collect_params().items():
        assert parameter.dtype == parameter.data().dtype == (wide if "body.1" in name else dtype)


def test_hybridized_block_replays_its_graph_until_something_is_cast(net, x):
    eager = net(x).asnumpy()
    net.hybridize()
    for _ in range(3):
        np.testing.assert_array_equal(net(x), eager)
    assert net.calls == 2
    net.head.weight.set_data(net.head.weight.data() * 2)
    np.testing.assert_allclose(net(x), 2 * eager, rtol=1e-6)
    net.head.cast("float64")
    assert (net(x).dtype, net.calls) == (np.float64, 3)


def test_parameter_cast_converts_data_and_gradient(net, x):
    with autograd.record():
        net(x).backward()
    weight = net.head.weight
    data, gradient = weight.data().asnumpy(), weight.grad().asnumpy()
    weight.cast("bfloat16")
    np.testing.assert_array_equal(
        weight.data().asnumpy(), data.astype(ml_dtypes.bfloat16), strict=True
    )
    np.testing.assert_array_equal(
        weight.grad().asnumpy(), gradient.astype(ml_dtypes.bfloat16), strict=True
    )
    with pytest.raises(ExplorerError, match=r"weight is bfloat16 but \w+bias is float32"):
        net(x)


def test_overflow_in_a_cast_saturates_and_names_the_parameter(net):
    net.head.bias.set_data([1e6, -1e9, 1, 0])
    with pytest.warns(RuntimeWarning, match=r"head\.bias .* float16 overflows: 2 of"):
        net.cast("float16")
    assert net.head.bias.data().asnumpy().tolist() == [65504, -65504, 1, 0]


def test_integer_parameters_are_untouched(net):
    net.steps = nn.Parameter("steps", shape=(1,), dtype="int64")
    net.steps.set_data([100001])
    net.cast("float16")
    np.testing.assert_array_equal(net.steps.data().asnumpy(), [100001], strict=True)


@pytest.mark.parametrize("hybridized", [False, True])
def test_input_of_another_dtype_is_an_error_that_names_both_and_the_remedy(net, x, hybridized):
    net.hybridize(hybridized)
    before = dtypes(net)
    with pytest.raises(ExplorerError, match=r"input is float16.* is float32.*astype.*cast"):
        net(x.astype("float16"))
    net(x)
    with pytest.raises(TypeError, match="input is float64"):
        net(x.astype("float64"))
    assert dtypes(net) == before


def test_the_first_layer_with_a_dtype_checks_the_input(x):
    net = nn.Sequential()
    net.add(nn.BatchNorm(), nn.Flatten(), nn.Lambda(lambda x: x * 2), nn.Dense(2))
    net.initialize()
    net.cast("float16")
    assert net(x.astype("float16")).dtype == np.float16
    with pytest.raises(ExplorerError, match="input is float32"):
        net(x)
    assert {str(p.dtype) for p in explorer.load(net, inputs=x, device="cpu").plan.values()} == {
        "float16"
    }


def test_float_indices_are_not_cast_with_their_table(ctx):
    table = nn.Embedding(5000, 1)
    table.initialize(ctx=ctx)
    table.weight.set_data(f32(np.arange(5000)[:, None] % 7))
    table.cast("bfloat16")
    assert f32(table(f32([2049, 4999]))).ravel().tolist() == [2049 % 7, 4999 % 7]


def test_set_data_never_converts(net):
    with pytest.raises(ExplorerError, match=r"float32, but the data is float16.*cast\('float16'\)"):
        net.head.bias.set_data(np.ones(4, np.float16))
    assert not net.head.bias.data().asnumpy().any()


def test_child_that_overrides_cast_keeps_its_dtype(net, x):
    class Wide(nn.Dense):
        def cast(self, dtype):
            super().cast("float32")

    net.head = Wide(2)
    net.initialize()
    net.cast("float16")
    assert net(x.astype("float16")).dtype == np.float32


@pytest.mark.parametrize("seed", range(5))
def test_block_cast_to_a_plan_computes_what_the_explorer_showed(net, x, seed, device, tmp_path):
    rng, ex = np.random.default_rng(seed), explorer.load(net, inputs=x, device=device)
    assert ex.layers == ["body.0", "body.1", "body.2", "Tanh", "Add", "head"]
    ex.plan = {path: rng.choice(DTYPES) for path in ex.layers}
    net(x)
    symbol, params = net.export(tmp_path / "m")
    imported = nn.SymbolBlock.imports(symbol, "data", params, ctx=device)
    for block in (net, imported):
        block.cast(ex.plan)
        block.hybridize()
        for _ in range(2):
            y = block(x.astype(str(ex.plan["body.0"].dtype)))
            assert y.dtype == str(ex.plan["head"].dtype)
            np.testing.assert_array_equal(y.asnumpy().astype(float), only(ex.run().outputs))
        assert explorer.load(block, inputs=x, device=device).plan == ex.plan


def test_plan_may_have_globs_and_a_typo_changes_nothing(net, x):
    with pytest.raises(ExplorerError, match="Did you mean 'head'"):
        net.cast(Plan({"*": "float16", "haed": "float32"}))
    assert set(dtypes(net).values()) == {"float32"}
    net.cast(Plan({"*": "float16", "head": "float64"}))
    assert (dtypes(net)["body.0.weight"], net(x.astype("float16")).dtype) == ("float16", np.float64)
    net.cast("float32")
    assert {str(p.dtype) for p in explorer.load(net, inputs=x, device="cpu").plan.values()} == {
        "float32"
    }


@pytest.mark.parametrize(
    "plan",
    [
        *({"*": dtype} for dtype in DTYPES),
        {"body": "bfloat16", "Add": "float16", "head": "float64"},
    ],
    ids=str,
)
def test_export_imports_with_identical_outputs(net, x, plan, ctx, tmp_path):
    net(x)
    net.cast(plan.get("*", plan))
    symbol, params = net.export(tmp_path / "m", epoch=3)
    imported = nn.SymbolBlock.imports(symbol, ["data"], params, ctx=ctx)
    x = x.astype(net.body[0].weight.dtype)
    assert dtypes(imported) == dtypes(net)
    np.testing.assert_array_equal(imported(x).asnumpy(), net(x).asnumpy(), strict=True)


def test_casting_an_imported_mixed_model_drops_its_own_casts():
    symbol, params, inputs, arrays = mxnet_export("mixed_16_32_64")
    net = nn.SymbolBlock.imports(symbol, "data", params)
    net.cast("float64")
    assert error_of(net(inputs[0].astype("float64")), arrays["output0_float64"]) < 1e-12


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.LSTMCell, nn.GRUCell, nn.RNN, nn.LSTM, nn.GRU])
def test_default_states_take_the_layers_dtype(kind, dtype, ctx):
    layer, x = kind(3), nd.ones((2, 4, 5), dtype=dtype, ctx=ctx)
    layer.initialize(ctx=ctx)
    layer.cast(dtype)
    y = layer.unroll(4, x, merge_outputs=True)[0] if hasattr(layer, "unroll") else layer(x)
    assert (y.shape, y.dtype) == ((2, 4, 3), dtype)
    assert {(state.dtype.name, state.context) for state in layer.begin_state(2)} == {(dtype, ctx)}


def test_cifar_resnet_casts_to_float16_exports_and_imports(ctx, tmp_path):
    net = zoo.get_model("cifar_resnet20_v1")
    net.load_parameters(fixture("mxnet/cifar_resnet20_v1_float32.params"), ctx=ctx)
    net.cast("float16")
    net.hybridize()
    _, _, (x,), arrays = mxnet_export("cifar_resnet20_v1_float16")
    y = net(x).asnumpy()
    assert error_of(y, arrays["output0"]) < 5e-3
    symbol, params = net.export(tmp_path / "m")
    np.testing.assert_array_equal(
        nn.SymbolBlock.imports(symbol, ["data"], params, ctx)(x), y, strict=True
    )


def test_resnet18_runs_in_float32_then_forward_and_backward_in_float64(ctx, rng):
    net = zoo.get_model("resnet18_v1", classes=4)
    net.initialize(explorer.init.Xavier(), ctx=ctx)
    net.hybridize()
    data, direction = rng.normal(size=(2, 1, 3, 32, 32))
    single = net(f32(data))
    net.cast("float64")
    x = explorer.array(data, ctx)
    x.attach_grad()
    with autograd.record(train_mode=False):
        y = net(x)
    y.backward()
    assert y.dtype == x.grad.dtype == net.output.weight.grad().dtype == np.float64
    assert error_of(single, y) < 1e-5
    slope = float((net(data + 1e-7 * direction) - net(data - 1e-7 * direction)).sum()) / 2e-7
    assert np.vdot(x.grad, direction) == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("name", ["mixed_16_32_64", "mixed_32_64", "mixed_amp"])
def test_imported_mixed_model_is_unchanged_by_an_empty_plan_and_by_its_own(name):
    symbol, params, (x,), _ = mxnet_export(name)
    net = nn.SymbolBlock.imports(symbol, "data", params)
    before = net(x).asnumpy()
    for plan in (Plan({}), explorer.load(net, inputs=x, device="cpu").plan):
        net.cast(plan)
        np.testing.assert_array_equal(net(x).asnumpy(), before, strict=True)


def test_plan_overrules_only_the_casts_of_the_layers_that_it_sets(tmp_path):
    def function(F, x):
        return F.exp(F.tanh(x.astype("float16")).astype("float32") + 12).astype("bfloat16")

    x, net = f32([0.1, 0.7]), nn.HybridLambda(function)
    before = net(x).asnumpy()
    symbol, params = net.export(tmp_path / "m")
    imported = nn.SymbolBlock.imports(symbol, "data", params)
    for plan in ({}, {"Tanh": "float16"}, explorer.load(net, inputs=x, device="cpu").plan):
        imported.cast(plan)
        np.testing.assert_array_equal(imported(x).asnumpy(), before, strict=True)
    imported.cast({"*": "float64"})
    np.testing.assert_allclose(imported(x), np.exp(np.tanh(x.astype(float)) + 12), rtol=1e-13)


def test_constants_made_without_a_dtype_follow_the_net(net, x, tmp_path):
    outer = nn.HybridSequential()
    outer.add(net, nn.HybridLambda(lambda F, y: y + F.ones((1, 4)) * 2))
    outer.cast("float16")
    outer.hybridize()
    x = x.astype("float16")
    expected = net(x).asnumpy() + np.float16(2)
    outputs = [outer(x), outer(x)]
    symbol, params = outer.export(tmp_path / "m")
    for y in (*outputs, nn.SymbolBlock.imports(symbol, "data", params, outputs[0].context)(x)):
        np.testing.assert_array_equal(y.asnumpy(), expected, strict=True)
    stated = nn.HybridLambda(lambda F, y: y + F.ones((1,), dtype="float32"))
    assert stated(x).dtype == np.float32


def test_loading_saved_dtypes_into_collected_parameters_ends_a_plan(net, x, tmp_path):
    expected = net(x).asnumpy()
    net.save_parameters(tmp_path / "m.params")
    net.cast({"*": "float16"})
    net.collect_params().load(tmp_path / "m.params", cast_dtype=True, dtype_source="saved")
    np.testing.assert_array_equal(net(x).asnumpy(), expected, strict=True)


def test_list_that_overflows_in_set_data_saturates_with_a_warning(net):
    net.cast("float16")
    with pytest.warns(RuntimeWarning, match=r"head\.bias .* overflows: 1 of"):
        net.head.bias.set_data([1e6, 0, 0, 1])
    assert net.head.bias.data().asnumpy().tolist() == [65504, 0, 0, 1]
