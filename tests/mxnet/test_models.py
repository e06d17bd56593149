"""Whole models, from real MXNet and back to it."""

import numpy as np
import pytest

import explorer
from explorer import nn, zoo
from tests.support import error_of, f32, mxnet_export, only


@pytest.mark.parametrize(
    ("model", "side"),
    [
        ("mobilenetv2_0.25", 64),
        ("squeezenet1.1", 224),
        ("densenet121", 224),
        ("inceptionv3", 299),
        ("alexnet", 64),
    ],
)
def test_published_architecture_matches(mxnet, tmp_path, model, side):
    mxnet("publish", tmp_path / "m", model, side)
    saved = np.load(tmp_path / "m.npz")
    ex = explorer.load(tmp_path / "m-symbol.json", inputs=saved["x"], device="cpu")
    assert error_of(only(ex.run().outputs), saved["y"]) < 1e-5


@pytest.mark.parametrize("model", ["resnet18_v1", "resnet50_v1", "resnet18_v2", "resnet50_v2"])
def test_zoo_model_takes_each_kind_of_gluon_file(mxnet, tmp_path, model):
    mxnet("publish", tmp_path / "m", model, 32)
    saved = np.load(tmp_path / "m.npz")
    for name in ("m.params", "m-0000.params", "m-stripped.params"):
        net = zoo.get_model(model, classes=7)
        net.load_parameters(tmp_path / name)
        assert error_of(net(saved["x"]), saved["y"]) < 1e-5


class Tagger(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        # MXNet holds this epsilon in float32, so it is one that float32 has exactly.
        self.embedding, self.norm = nn.Embedding(9, 4), nn.LayerNorm(epsilon=2**-17)
        self.fused, self.cell = nn.GRU(3, 2, "NTC", bidirectional=True), nn.LSTMCell(5)
        self.head = nn.Dense(2, "tanh", flatten=False)

    def forward(self, ids):
        y, _ = self.cell.unroll(3, self.fused(self.norm(self.embedding(ids))), merge_outputs=True)
        return self.head(y)[:, -1] * explorer.array([2, 3], dtype=y.dtype)


def convnet():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D(), nn.Dropout(0.5))
    net.add(nn.Conv2DTranspose(2, 2, 2), nn.Flatten(), nn.Dense(3))
    return net


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("make", [convnet, Tagger])
def test_mxnet_runs_a_blocks_export_on_another_batch_size(
    run_in_mxnet, tmp_path, rng, make, dtype, limit
):
    net = make()
    net.initialize(explorer.init.Xavier())
    net.cast(dtype)
    x = (rng.integers(9, size=(5, 3)) if make is Tagger else rng.normal(size=(5, 3, 8, 8))).astype(
        dtype
    )
    net(x[:2])
    net.export(tmp_path / "m")
    (want,) = run_in_mxnet(tmp_path / "m", [x])
    assert want.dtype == dtype
    assert error_of(net(x), want) < limit


@pytest.mark.parametrize(
    "name",
    [
        "cifar_resnet20_v1_float16",
        "conv_variants",
        "lstm_tagger",
        "gru_cell",
        "mixed_amp",
        "public/det2",
    ],
)
def test_mxnet_runs_the_explorers_export_of_a_mixed_plan(run_in_mxnet, tmp_path, name):
    symbol, params, inputs, _ = mxnet_export(name)
    ex = explorer.load(symbol, params, inputs=inputs, device="cpu")
    ex.plan = {path: ["float32", "float64"][index // 2 % 2] for index, path in enumerate(ex.layers)}
    ex.export(tmp_path / "m-symbol.json")
    expected = run_in_mxnet(tmp_path / "m", [f32(x) for x in inputs])
    for got, want in zip(ex.run().outputs.values(), expected, strict=True):
        assert got.dtype == want.dtype
        assert error_of(got, want) < 1e-5


def test_mxnet_loads_float16_exports(mxnet, tmp_path):
    net, x = convnet(), np.ones((1, 3, 8, 8), np.float16)
    net.initialize()
    net.cast("float16")
    net(x)
    net.export(tmp_path / "block")
    explorer.load(net, inputs=x, device="cpu").export(tmp_path / "graph-symbol.json")
    expected = {name: p.dtype.name for name, p in net.collect_params().items()}
    assert set(expected.values()) == {"float16", "float32"}
    for stem in ("block", "graph"):
        assert mxnet("dtypes", tmp_path / stem, ["data"]) == expected
