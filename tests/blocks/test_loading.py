import numpy as np
import pytest

import explorer
from explorer import ExplorerError, nn, zoo
from explorer.importers.checkpoints.reader import read_checkpoint
from tests.support import error_of, f32, fixture, mxnet_export, only


def values(net):
    return {name: p.data().asnumpy() for name, p in net.collect_params().items()}


def two_layers(**options):
    net = nn.HybridSequential()
    with net.name_scope():
        net.add(nn.Dense(3, in_units=2), nn.Dense(options.get("units", 2), in_units=3))
    net.initialize()
    return net


def test_dense_is_saved_cast_and_loaded_as_in_mxnet(ctx, tmp_path):
    arrays, net = np.load(fixture("mxnet/dense.npz")), nn.Dense(10, in_units=10)
    net.load_parameters(fixture("mxnet/dense_float32.params"), ctx=ctx)
    assert error_of(net(arrays["input0"]), arrays["output0"]) < 1e-5
    net.save_parameters(tmp_path / "single.params")
    net.cast("float16")
    with pytest.raises(ExplorerError, match=r"'weight' is float16.* as float32.*cast_dtype=True"):
        net.load_parameters(tmp_path / "single.params", dtype_source="saved")
    net.load_parameters(tmp_path / "single.params", cast_dtype=True)
    net.save_parameters(tmp_path / "half.params")
    assert (tmp_path / "half.params").read_bytes() == fixture(
        "mxnet/dense_float16.params"
    ).read_bytes()
    net.load_parameters(tmp_path / "single.params", cast_dtype=True, dtype_source="saved")
    np.testing.assert_array_equal(net.weight.data().asnumpy(), arrays["weight"], strict=True)
    assert net.weight.data().context == ctx


@pytest.mark.parametrize("name", ["float32.params", "float32-0000.params", "float16.params"])
def test_zoo_model_takes_structural_and_prefixed_names(name):
    net, dtype = zoo.get_model("cifar_resnet20_v1"), name[:7]
    net.load_parameters(
        fixture(f"mxnet/cifar_resnet20_v1_{name}"), cast_dtype=True, dtype_source="saved"
    )
    _, _, inputs, arrays = mxnet_export(f"cifar_resnet20_v1_{dtype}")
    assert error_of(net(*inputs), arrays["output0"]) < {"float32": 1e-5, "float16": 5e-3}[dtype]


def test_export_of_an_explored_symbol_loads_into_the_zoo_model(tmp_path):
    symbol, params, inputs, _ = mxnet_export("cifar_resnet20_v1_float32")
    ex = explorer.load(symbol, params, inputs=inputs, device="cpu")
    ex.set("*", "bfloat16")
    net = zoo.get_model("cifar_resnet20_v1")
    net.load_parameters(
        ex.export(tmp_path / "m.safetensors"), cast_dtype=True, dtype_source="saved"
    )
    np.testing.assert_array_equal(f32(net(inputs[0].astype("bfloat16"))), only(ex.run().outputs))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("rnn_cell", lambda: nn.RNNCell(6)),
        ("lstm_cell", lambda: nn.LSTMCell(6)),
        ("gru_cell", lambda: nn.GRUCell(6)),
        ("lstm_fused", lambda: nn.LSTM(6, num_layers=2, bidirectional=True)),
    ],
)
def test_recurrent_layers_match_mxnet(name, layer, ctx):
    net, (_, _, (x, *states), arrays) = layer(), mxnet_export(name)
    net.load_parameters(fixture(f"mxnet/{name}.params"), ctx=ctx)
    y, last = net(x, states) if "fused" in name else net.unroll(4, x, states, merge_outputs=True)
    for index, got in enumerate([y, *last]):
        assert error_of(got, arrays[f"output{index}"]) < 1e-5


def test_failed_load_lists_every_fault_and_changes_nothing(tmp_path):
    other = two_layers(units=5)
    other.extra = nn.Dense(1, in_units=1)
    other.initialize()
    parameters = other.collect_params()
    del parameters["0.bias"]
    parameters.save(tmp_path / "m.params")
    net = two_layers()
    before = values(net)
    with pytest.raises(
        ExplorerError, match=r"Missing: 0\.bias.*model: extra\.weight.*1\.weight is \(5, 3\)"
    ):
        net.load_parameters(tmp_path / "m.params")
    with pytest.raises(ExplorerError, match="another shape"):
        net.load_parameters(tmp_path / "m.params", allow_missing=True, ignore_extra=True)
    np.testing.assert_equal(values(net), before)


def test_allow_missing_and_ignore_extra_load_the_rest(tmp_path):
    np.savez(tmp_path / "m.npz", **{"1.bias": f32([7, 8]), "stray": f32([1])})
    net = two_layers()
    expected = values(net) | {"1.bias": f32([7, 8])}
    for options in ({"allow_missing": True}, {"ignore_extra": True}):
        with pytest.raises(ExplorerError):
            net.load_parameters(tmp_path / "m.npz", **options)
    net.collect_params().load(tmp_path / "m.npz", allow_missing=True, ignore_extra=True)
    np.testing.assert_equal(values(net), expected)


def test_prefix_is_stripped_and_restored(tmp_path):
    source, net = two_layers(), two_layers()
    source.collect_params().save(tmp_path / "old.params", strip_prefix=source.prefix)
    assert "dense1_weight" in read_checkpoint(tmp_path / "old.params").arrays
    net.collect_params().load(tmp_path / "old.params", restore_prefix=net.prefix)
    np.testing.assert_equal(values(net), values(source))

    net = two_layers()
    source[1].save_parameters(tmp_path / "last.params")
    net.collect_params().load(tmp_path / "last.params", restore_prefix="1.", allow_missing=True)
    np.testing.assert_array_equal(net[1].weight.data(), source[1].weight.data())


def test_prefixed_names_load_into_layers_made_outside_a_name_scope():
    net = nn.Sequential()
    net.add(nn.Dense(128, "relu"), nn.Dense(64, "relu"), nn.Dense(10))
    _, params, inputs, arrays = mxnet_export("public/mnist_mlp")
    net.load_parameters(params)
    assert error_of(net(*inputs), arrays["output0"]) < 1e-5


def test_part_of_a_file_is_not_matched_by_counts_that_have_shifted(tmp_path):
    source, net = nn.Sequential(), nn.Sequential()
    source.add(nn.Dense(2, in_units=2), shifted := nn.Dense(2, in_units=2))
    source.initialize()
    # As in a process that made one Dense more: its first has the name of the file's second.
    net.add(nn.Dense(2, in_units=2, prefix=shifted.prefix), nn.Dense(2), nn.Dense(2))
    np.savez(tmp_path / "m.npz", **{p.name: p.data() for p in source.collect_params().values()})
    with pytest.raises(ExplorerError, match="cannot be matched safely"):
        net.load_parameters(tmp_path / "m.npz", allow_missing=True, ignore_extra=True)


def test_shared_parameter_needs_only_one_of_its_names(tmp_path):
    def tied():
        net = nn.Sequential()
        net.add(first := nn.Dense(2, in_units=2), nn.Dense(2, params=first.params))
        net.initialize()
        return net

    source, net = tied(), tied()
    source.save_parameters(tmp_path / "m.params", deduplicate=True)
    assert list(read_checkpoint(tmp_path / "m.params").arrays) == ["0.weight", "0.bias"]
    net.load_parameters(tmp_path / "m.params")
    np.testing.assert_equal(values(net), values(source))


class MindSporeNet(nn.Block):
    def __init__(self):
        super().__init__()
        self.conv1, self.flatten, self.fc = nn.Conv2D(6, 8), nn.Flatten(), nn.Dense(10)

    def forward(self, x):
        return self.fc(self.flatten(self.conv1(x)))


@pytest.mark.parametrize(
    ("saved", "dtype", "limit"),
    [
        ("float32", "float32", 1e-5),
        ("float32", "float64", 1e-5),
        ("float32", "float16", 5e-3),
        ("float16", "float16", 5e-3),
        ("float16_crc", "float16", 5e-3),
    ],
)
def test_mindspore_network_matches_and_casts(saved, dtype, limit, ctx):
    net, arrays = MindSporeNet(), np.load(fixture(f"mindspore/conv_dense_{saved[:7]}.npz"))
    net.load_parameters(
        fixture(f"mindspore/conv_dense_{saved}.ckpt"), ctx, cast_dtype=True, dtype_source="saved"
    )
    for name, got in values(net).items():
        np.testing.assert_array_equal(got, arrays[name], strict=True)
    net.cast(dtype)
    y = net(arrays["input0"].astype(dtype))
    assert y.dtype == dtype
    assert error_of(y, arrays["output0"]) < limit


def test_mindspore_dtypes_are_read_exactly():
    got = read_checkpoint(fixture("mindspore/all_dtypes.ckpt")).arrays
    assert got.pop("epoch") == 3
    want = dict(np.load(fixture("mindspore/all_dtypes.npz")))
    assert got.keys() == want.keys()
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda b: b[:999], "truncated"), (lambda b: b[:99] + b"?" + b[100:], "checksum")],
)
def test_damaged_mindspore_file_is_refused(tmp_path, damage, cause):
    (tmp_path / "m.ckpt").write_bytes(
        damage(fixture("mindspore/conv_dense_float16_crc.ckpt").read_bytes())
    )
    with pytest.raises(ExplorerError, match=cause):
        MindSporeNet().load_parameters(tmp_path / "m.ckpt")
