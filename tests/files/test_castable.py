"""The castable checkpoint."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import explorer
from explorer import ExplorerError, nn
from tests.support import DATA, f32, node, only


class Residual(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(3, 3, padding=1), nn.BatchNorm()
        self.act, self.head = nn.Activation("tanh"), nn.Dense(4)

    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        return self.head(y * y + y)


PLAN = {
    "conv": "float16",
    "norm": "bfloat16",
    "act": "float64",
    "Mul": "float16",
    "head": "bfloat16",
}


@pytest.fixture
def x(rng):
    return f32(rng.normal(size=(2, 3, 4, 4)))


@pytest.fixture
def ex(x, device):
    net = Residual()
    net.initialize(explorer.init.Xavier())
    ex = explorer.load(net, inputs=x, device=device)
    ex.plan = PLAN
    return ex


@pytest.fixture
def path(ex, tmp_path):
    return ex.export(tmp_path / "m.safetensors").paths[0]


def test_safetensors_library_finds_each_tensor_in_its_layers_dtype(ex, path):
    tensors = safetensors.numpy.load_file(path)
    assert {name: array.dtype.name for name, array in tensors.items()} == {
        **dict.fromkeys(["conv.weight", "conv.bias"], "float16"),
        **{f"norm.{name}": "float32" for name in ("gamma", "beta", "running_mean", "running_var")},
        **dict.fromkeys(["head.weight", "head.bias"], "bfloat16"),
    }
    assert sum(array.nbytes for array in tensors.values()) == ex.run().memory.parameters
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata["precision_explorer.version"] == "2"
    assert json.loads(metadata["precision_explorer.plan"])["layers"]["act"] == "float64"


def test_it_reloads_alone_with_its_plan_and_can_be_cast_again(ex, path, x, device, tmp_path):
    again = explorer.load(path, inputs=x, device=device)
    assert again.plan == ex.plan
    np.testing.assert_array_equal(only(again.run().outputs), only(ex.run().outputs), strict=True)
    assert f"drift of {ex.run().drift:.2g}" in again.run().notes[0]

    again.set("*", "float16")
    third = explorer.load(again.export(tmp_path / "n.safetensors"), inputs=x, device=device)
    assert third.plan == again.plan
    np.testing.assert_array_equal(only(third.run().outputs), only(again.run().outputs))


def test_block_that_takes_the_saved_dtypes_computes_the_same_bits(ex, path, x, ctx):
    net = Residual()
    net.load_parameters(path, ctx=ctx, cast_dtype=True, dtype_source="saved")
    assert net.head.weight.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(f32(net(x.astype("float16"))), only(ex.run().outputs))
    assert explorer.load(Residual(), path, inputs=x).plan == ex.plan


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_block_of_any_dtype_can_keep_its_own(path, x, dtype):
    net = Residual()
    net.cast(dtype)
    net.load_parameters(path, cast_dtype=True)
    want = safetensors.numpy.load_file(path)["conv.weight"].astype("f4").astype(dtype)
    np.testing.assert_array_equal(net.conv.weight.data().asnumpy(), want, strict=True)
    assert net(x.astype(dtype)).dtype == dtype


def test_without_cast_dtype_a_mismatch_names_the_parameter_both_dtypes_and_the_remedy(path):
    with pytest.raises(
        ExplorerError, match=r"'(conv|head)\.\w+' is float32.*as b?float16.*cast_dtype=True"
    ):
        Residual().load_parameters(path)


def test_shared_weight_integers_and_transposed_memory_are_stored_faithfully(explore, tmp_path, rng):
    weights = {
        "w": f32(rng.normal(size=(3, 2))).T,
        "steps": np.array([100000]),
        "big": f32([1e6, 1, 1]),
    }
    nodes = [node("MatMul", "x w", "a"), node("MatMul", "x w", "b"), node("Mul", "b big", "c")]
    x = {"x": f32([[0.1, 0.2]])}
    ex = explore(nodes, x, weights, "a c")
    ex.plan = {"MatMul": "bfloat16", "MatMul_1": "float16", "Mul": "float16"}
    tensors = safetensors.numpy.load_file(ex.export(tmp_path / "m.safetensors"))
    expected = {
        "w": weights["w"].astype(np.float16),
        "w@bfloat16": weights["w"].astype(ml_dtypes.bfloat16),
        "steps": weights["steps"],
        "big": np.float16([65504, 1, 1]),
    }
    assert tensors.keys() == expected.keys()
    for name, want in expected.items():
        np.testing.assert_array_equal(tensors[name], want, strict=True)
    again = explorer.load(tmp_path / "m.safetensors", inputs=x, device=ex.device)
    np.testing.assert_equal(again.run().outputs, ex.run().outputs)
    assert again.run().memory == ex.run().memory
    again.set("*", "float16")
    assert again.run().memory.parameters == 2 * 6 + 8 + 2 * 3


@pytest.mark.parametrize("fault", ["disk full", "bad write", "interrupt"])
def test_failed_export_leaves_the_earlier_file_whole(ex, path, monkeypatch, fault):
    before, save_file = path.read_bytes(), safetensors.numpy.save_file

    def failing(tensors, scratch, metadata):
        save_file({name: np.ones_like(array) for name, array in tensors.items()}, scratch, metadata)
        if fault != "bad write":
            raise (
                OSError(28, "No space left on device")
                if fault == "disk full"
                else KeyboardInterrupt
            )

    monkeypatch.setattr(safetensors.numpy, "save_file", failing)
    ex.set("*", "float16")
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else ExplorerError):
        ex.export(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_export_over_its_own_source_needs_overwrite(path, x):
    again = explorer.load(path, inputs=x)
    again.set("*", "float16")
    with pytest.raises(ExplorerError, match="overwrite=True"):
        again.export(path)
    again.export(path, overwrite=True)
    assert explorer.load(path, inputs=x).plan == again.plan


@pytest.mark.parametrize(
    ("name", "cause"),
    [("m.bin", "End it in"), ("no/m.safetensors", "no folder"), ("\0.safetensors", "null")],
)
def test_export_to_a_bad_path_names_the_cause(ex, tmp_path, name, cause):
    with pytest.raises(ExplorerError, match=cause):
        ex.export(tmp_path / name)


def test_graph_that_mxnet_cannot_express_is_refused_by_operator(explore, tmp_path):
    with pytest.raises(ExplorerError, match="Mish"):
        explore([node("Mish", "x", "y")], {"x": f32([1])}).export(tmp_path / "m-symbol.json")


def test_newer_format_version_is_refused(path):
    path.write_bytes(path.read_bytes().replace(b'explorer.version":"2"', b'explorer.version":"9"'))
    with pytest.raises(ExplorerError, match=r"version 9.*Upgrade"):
        explorer.load(path)


def test_checkpoint_of_version_1_opens(device):
    saved = np.load(DATA / "castable-v1.npz")
    ex = explorer.load(DATA / "castable-v1.safetensors", inputs=saved["x"], device=device)
    assert {path: str(p.dtype) for path, p in ex.plan.items()} == PLAN | {"Add": "float32"}
    np.testing.assert_allclose(only(ex.run().outputs), saved["y"], rtol=2**-7)
