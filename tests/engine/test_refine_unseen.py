"""Refining on models and data of less usual kinds, and on files that have been damaged."""

import copy
import json
import struct
import warnings

import numpy as np
import onnx
import pytest

import explorer
from explorer import ExplorerError, nn
from explorer.quantize.tails import Tails
from tests.engine.test_refine import W8A8, correlated, mlp, weights_of
from tests.exports.judges import in_runtime
from tests.support import drift_of, f32, node, only


@pytest.mark.parametrize("count", [8, 32, 100])
@pytest.mark.parametrize("seed", range(4))
def test_fixed_ranges_leave_room_for_values_that_few_samples_do_not_show(explore, seed, count):
    rng = np.random.default_rng(seed)
    nodes, weights, _ = mlp(rng)
    sizes = 10 ** rng.uniform(-0.4, 0.4, 32)
    x, seen = ({"x": f32(rng.standard_t(5, (n, 32)) * sizes)} for n in (2000, count))
    ex = explore(nodes, x, weights, calibration=seen)
    ex.set("*", **W8A8)
    before = ex.run()
    assert ex.refine().drift <= 1.05 * before.drift


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize("seed", [2, 4])
def test_a_gain_on_two_rows_is_no_evidence(explore, seed, count):
    rng = np.random.default_rng(seed)
    nodes, weights, shape = mlp(rng)
    x, seen = ({"x": correlated(rng, n, *shape)} for n in (50, count))
    ex = explore(nodes, x, weights, calibration=seen)
    ex.set("*", "int8_dynamic")
    assert "did not help" in ex.refine().notes[0]


def test_tails_predict_the_clipping_of_new_data_and_err_on_the_safe_side(rng, device):
    tails = Tails(on := explorer.devices.select_device(device))
    for _ in range(4):
        tails.add(on.upload(f32(rng.laplace(size=(50, 400)))), -1)
    ends = np.full(400, 4.0)
    exact = 2 * np.exp(-4)  # For Laplace's distribution.
    assert exact < tails.clipping(-ends, ends).mean() < 2 * exact


def test_a_batch_of_a_fixed_size_with_a_fitted_sample_is_not_measured(explore, rng):
    nodes, weights, shape = mlp(rng)
    nodes.append(node("Reshape", "y size", "z"))
    x, seen = correlated(rng, 64, *shape), correlated(rng, 96, *shape)
    seen[5], seen[50] = x[20], x[3]
    inputs, seen = ([{"x": each} for each in y.reshape(-1, 16, 32)] for y in (x, seen))
    ex = explore(nodes, inputs, weights | {"size": np.array([16, 12])}, "z", calibration=seen)
    ex.set("*", "int4")
    assert "32 of 64" in ex.refine().notes[1]


def test_sequences_are_kept_whole_where_time_comes_first(explore, rng):
    nodes, weights, _ = mlp(rng)
    nodes.append(node("CumSum", "y time", "z"))
    weights["time"] = np.array(0)

    def batch(count):
        return {"x": correlated(rng, 6 * count, 32).reshape(6, count, 32)}

    ex = explore(nodes, [batch(10) for _ in range(4)], weights, "z")
    ex.set("*", "int4")
    before, after = ex.run(), ex.refine()
    assert "on 16 samples" in after.notes[0]
    np.testing.assert_array_equal(only(after.reference), only(before.reference))


def test_a_language_model_may_have_other_outputs(explore, rng):
    nodes = [node("MatMul", "x w", "h", "mix"), node("MatMul", "h head", "y", "head")]
    weights = weights_of(rng, w=(32, 32), head=(32, 1000))
    x, seen = ({"x": correlated(rng, 4 * n, 32).reshape(n, 4, 32) / 9} for n in (10, 40))
    ex = explore(nodes, x, weights, "y h", calibration=seen)
    ex.set("*", "int4")
    before, after = ex.run(), ex.refine()
    assert "KL divergence fell" in after.notes[0]
    assert after.drift < before.drift


def test_factors_are_not_folded_into_a_scale_that_a_batch_norm_ignores(rng, tmp_path, device):
    net = nn.HybridSequential()
    net.add(nn.BatchNorm(scale=False, in_channels=32), nn.Dense(12, in_units=32))
    net.initialize()
    x, seen = correlated(rng, 40, 32), correlated(rng, 200, 32)
    ex = explorer.load(net, inputs=x, calibration=seen, device=device)
    ex.set("*", weights="int8", inputs="int8_dynamic")
    result = ex.refine()
    assert any("balance" in layer.refined for layer in result.layers.values())
    written = ex.export(tmp_path / "m.onnx")
    (y,) = in_runtime(written, {onnx.load(written).graph.input[0].name: x})
    assert drift_of(y, only(result.outputs)) < 0.2 * result.drift


@pytest.fixture
def exported(explore, rng, tmp_path):
    nodes, weights, shape = mlp(rng)
    x, seen = ({"x": correlated(rng, n, *shape)} for n in (9, 200))
    ex = explore(nodes, x, weights, calibration=seen)
    ex.set("*", **W8A8)
    assert "balance" in ex.refine().layers["first"].refined
    return ex.export(tmp_path / "m.safetensors").paths[0], x


def test_an_export_serves_a_trace_of_its_model_with_other_nodes(rng, tmp_path, device):
    class Net(nn.HybridBlock):
        flattens = False

        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(12, in_units=32)

        def forward(self, x):
            return self.dense(x.reshape((-1, 32)) if self.flattens else x)

    net, x = Net(), correlated(rng, 9, 32)
    net.initialize()
    ex = explorer.load(net, inputs=x, calibration=correlated(rng, 200, 32), device=device)
    ex.set("*", weights="int8", inputs="int8_dynamic")
    assert "balance" in ex.refine().layers["dense"].refined
    path, net.flattens = ex.export(tmp_path / "m.safetensors"), True
    again = explorer.load(net, path, inputs=x.reshape(9, 4, 8), device=device)
    np.testing.assert_equal(again.run().outputs, ex.run().outputs)


@pytest.mark.parametrize(
    "damage",
    [
        lambda fit: fit.update(methods=[]),
        lambda fit: fit["operands"][0].update(slot=7),
        lambda fit: fit["operands"][1].update(format="x"),
        lambda fit: fit["operands"][1]["input"].update(range=[]),
        lambda fit: fit["operands"][1]["input"]["balance"].update(axis=0),
        lambda fit: fit["operands"][1]["input"]["balance"].update(groups=2),
    ],
)
def test_a_fit_that_does_not_suit_its_file_is_refused(exported, tmp_path, damage):
    content = exported[0].read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(content[8:end])
    refined = json.loads(header["__metadata__"]["precision_explorer.refined"])
    damage(refined["fits"][0])
    header["__metadata__"]["precision_explorer.refined"] = json.dumps(refined)
    text = json.dumps(header).encode()
    (tmp_path / "bad.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + content[end:])
    with pytest.raises(ExplorerError, match="is corrupt"):
        explorer.load(tmp_path / "bad.safetensors", inputs=exported[1])


def test_apply_takes_the_very_weights_of_a_refined_export(rng, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    x, seen = (torch.from_numpy(correlated(rng, n, 32)) for n in (9, 200))
    ex = explorer.load(module, inputs=x, calibration=seen, device="cpu")
    ex.set("*", weights="int4", inputs="int8_dynamic")
    assert "balance" in ex.refine().layers["0"].refined
    path, plan = ex.export(tmp_path / "m.safetensors"), ex.plan
    direct, loaded = copy.deepcopy(module), copy.deepcopy(module)
    with warnings.catch_warnings(action="ignore"):
        explorer.apply(plan, direct)
        explorer.apply(plan, loaded, path)
    torch.testing.assert_close(loaded.state_dict(), direct.state_dict(), rtol=0, atol=0)
    ex.set("2", "int3")
    with pytest.raises(ExplorerError, match="not its export"):
        explorer.apply(ex.plan, module, path)
