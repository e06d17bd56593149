"""Refining: each method helps, nothing is measured on what was fitted, and exports agree."""

import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import explorer
from explorer import ExplorerError, Plan
from explorer.analysis.refinement import gathering, refiner
from explorer.formats.elements import integers
from explorer.formats.presets import PRESETS
from explorer.plan.calibration import Calibration, Refinement
from explorer.quantize.feedback import cholesky, round_with_feedback
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.spill import Spill
from tests.engine.test_any_format import quick
from tests.exports.judges import as_specified, assert_reloads, in_reference, saved
from tests.support import drift_of, f32, node, only, onnx_model

W8A8 = {"weights": "int8", "inputs": "uint8"}


def correlated(rng, count, *shape):
    """Data with a few strong directions, a mean, and one channel that is far larger."""
    size = int(np.prod(shape))
    mixing = np.random.default_rng(1).normal(size=(size, size)) * 0.8 ** np.arange(size)[:, None]
    x = (rng.normal(size=(count, size)) @ mixing + 1).reshape(count, *shape)
    x[:, 1] *= 30
    return f32(x)


def weights_of(rng, **shapes):
    def one(shape):
        return rng.normal(size=shape) / np.sqrt(np.prod(shape) / max(shape[0], 1))

    return {name: f32(one(shape)) for name, shape in shapes.items()}


def mlp(rng, width=32):
    nodes = [
        node("Gemm", "x a a_bias", "h", "/first/Gemm", transB=1),
        node("Relu", "h", "r", "relu"),
        node("MatMul", "r b", "m", "/second/MatMul"),
        node("Add", "m b_bias", "y", "/second/Add"),
    ]
    weights = weights_of(rng, a=(48, width), a_bias=(48,), b=(48, 12), b_bias=(12,))
    weights["a"][:, 1] /= 30
    return nodes, weights, (width,)


def convolutions(rng):
    nodes = [
        node("Conv", "x a", "c", "stem", pads=[1] * 4),
        node("BatchNormalization", "c gain offset mean variance", "n", "norm"),
        node("Relu", "n", "r", "relu"),
        node("Conv", "r b b_bias", "d", "grouped", group=4, strides=[2, 1]),
        node("Relu", "d", "e", "relu2"),
        node("Conv", "e c_weight", "f", "pointwise"),
        node("ConvTranspose", "f t", "y", "up", strides=[2, 2]),
    ]
    weights = weights_of(
        rng, a=(16, 3, 3, 3), b=(8, 4, 3, 3), b_bias=(8,), c_weight=(12, 8, 1, 1), t=(12, 3, 2, 2)
    )
    weights |= {name: f32(rng.uniform(0.5, 2, 16)) for name in ("offset", "mean", "variance")}
    weights["gain"] = f32(10 ** rng.uniform(-1.5, 0, 16))
    weights["a"][:, 1] /= 30
    weights["b"] /= weights["gain"].reshape(4, 1, 4, 1, 1).repeat(2, 1).reshape(8, 4, 1, 1)
    return nodes, weights, (3, 6, 6)


def attention(rng):
    """A norm whose output three products share, one of them through a Transpose."""
    nodes = [
        node("LayerNormalization", "x gain offset", "n", "norm"),
        node("MatMul", "n q", "query", "/query/MatMul"),
        node("Transpose", "k", "kt", "/key/Transpose"),
        node("MatMul", "n kt", "key", "/key/MatMul"),
        node("MatMul", "n v", "value", "/value/MatMul"),
        node("Mul", "query key", "gate", "/gate/Mul"),
        node("Add", "gate value", "y", "sum"),
    ]
    weights = weights_of(rng, q=(32, 32), k=(32, 32), v=(32, 32), offset=(32,))
    weights["gain"] = f32(10 ** rng.uniform(-1, 1, 32))
    weights |= {n: weights[n] / weights["gain"][:, None] for n in "qv"}
    weights["k"] /= weights["gain"]
    return nodes, weights, (5, 32)


MODELS = [mlp, convolutions, attention]


@pytest.fixture
def loaded(explore, rng):
    def load(model=mlp, seen=200, unseen=100, **options):
        nodes, weights, shape = model(rng)
        inputs, calibration = ({"x": correlated(rng, n, *shape)} for n in (unseen, seen or 1))
        options = {"calibration": calibration if seen else None} | options
        return explore(nodes, inputs, weights, **options), inputs, calibration

    return load


def plain_feedback(w, hessian, scale):
    """Optimal Brain Quantisation of a vector, a value at a time, with a solve for each."""
    w, codes = w.astype(float), np.empty(len(w))
    for i in range(len(w)):
        codes[i] = np.rint(w[i] / scale[i]).clip(-8, 7)
        rest = slice(i + 1, None)
        w[rest] += np.linalg.solve(hessian[rest, rest], hessian[rest, i]) * (
            w[i] - codes[i] * scale[i]
        )
    return codes


def upper_factor(backend, hessian):
    lower = cholesky(backend.upload(f32(hessian[::-1, ::-1])))[::-1, ::-1]
    return backend.xp.triu(lower / lower.diagonal(), 1)


def positive_definite(rng, size):
    rows = rng.normal(size=(size, size)) @ rng.normal(size=(size, size))
    return rows.T @ rows / size**2 + 0.3 * np.eye(size)


def feedback_on(backend, weights, scales, *hessians):
    across, down = (x if x is None else upper_factor(backend, x) for x in (*hessians, None)[:2])
    given = backend.upload(weights.copy()), backend.upload(scales), None, across, down
    return backend.download(round_with_feedback(*given, integers(4)))


@pytest.mark.parametrize("size", [1, 64, 65, 300])
def test_cholesky_factor_is_numpys_or_none(backend, size, rng):
    matrix = f32(positive_definite(rng, size))
    got = backend.download(cholesky(backend.upload(matrix)))
    np.testing.assert_allclose(got, np.linalg.cholesky(matrix.astype(float)), atol=2e-6)
    for place in (0, size - 1):
        spoiled = matrix.copy()
        spoiled[place, place] = -1
        assert cholesky(backend.upload(spoiled)) is None


def test_rounding_along_the_inputs_is_optimal_brain_quantisation(backend, rng):
    w, h = f32(rng.normal(size=(150, 4))), positive_definite(rng, 150)
    scales = f32(rng.choice([-0.4, 0.3], w.shape))
    got = feedback_on(backend, w, scales, h)
    want = np.stack([plain_feedback(w[:, n], h, scales[:, n]) for n in range(4)], 1)
    np.testing.assert_array_equal(got, want)


def test_rounding_along_both_sides_is_that_of_their_kronecker_product(backend, rng):
    w, h, g = f32(rng.normal(size=(3, 70))), positive_definite(rng, 3), positive_definite(rng, 70)
    scales = np.full_like(w, 0.4)
    got = feedback_on(backend, w, scales, h, g)
    want = plain_feedback(w.ravel(), np.kron(h, g), scales.ravel())
    np.testing.assert_array_equal(got.ravel(), want)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "formats", [{"weights": "int4"}, W8A8, {"weights": "uint4", "inputs": "int8_dynamic"}], ids=str
)
def test_refining_helps_on_unseen_data_and_exports_hold_it(loaded, tmp_path, model, formats):
    ex, inputs, _ = loaded(model)
    ex.set("*", **formats)
    before, after = ex.run(), ex.refine()
    assert after.drift < 0.7 * before.drift
    assert ex.run().drift == after.drift
    for suffix in ("safetensors", "onnx"):
        written = ex.export(tmp_path / f"refined.{suffix}")
        assert written.bytes == after.memory.parameters
        assert_reloads(ex, written, inputs)
    (y,) = as_specified(written, inputs)
    assert drift_of(y, only(after.outputs)) < 0.2 * drift_of(y, only(after.reference))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("name", [n for n, fmt in PRESETS.items() if not fmt.per_token][::2])
def test_any_weight_format_is_refined_in_any_dtype(loaded, tmp_path, name, dtype):
    ex, inputs, _ = loaded()
    ex.set("*", dtype, weights=name)
    if name == "tf32" and dtype == "float16":
        with pytest.raises(ExplorerError, match="nothing to refine"):
            ex.refine()
        return
    before, after = ex.run(), ex.refine()
    assert after.drift < 0.85 * before.drift
    assert after.memory.parameters == before.memory.parameters
    assert_reloads(ex, ex.export(tmp_path / "m.safetensors"), inputs)


@pytest.mark.parametrize(("model", "left"), [(mlp, 1), (convolutions, 1), (attention, 0)])
def test_an_onnx_export_folds_the_factors_into_neighbours(loaded, tmp_path, model, left):
    ex, _, _ = loaded(model)
    ex.set("*", **W8A8)
    assert sum("balance" in each.refined for each in ex.refine().layers.values()) > 1
    graph = saved(ex.export(tmp_path / "m.onnx")).graph
    computed = {"x"}
    for each in graph.node:
        computed.update(each.output if computed.intersection(each.input) else ())
    assert sum(each.op_type == "Div" and each.input[0] in computed for each in graph.node) == left


def test_a_balanced_float16_layer_is_exported_as_it_ran(loaded, tmp_path):
    ex, inputs, _ = loaded(convolutions, unseen=4)
    ex.set("*", "float16", **W8A8)
    result = ex.refine()
    (y,) = in_reference(ex.export(tmp_path / "m.onnx"), inputs)
    assert drift_of(y, only(result.outputs)) < 0.6 * result.drift


def test_a_corrected_bias_removes_the_mean_error(loaded):
    ex, _, _ = loaded(unseen=400)
    ex.set("second", "int3")
    ex.plan = Plan(ex.plan, calibration=refined_by("bias"))
    result = ex.run()
    errors = only(result.outputs) - only(result.reference)
    assert result.layers["second"].refined == ("bias",)
    assert abs(errors.mean(0)).max() < 0.3 * errors.std()


def refined_by(*methods):
    return Calibration(refinement=Refinement(methods))


@quick(40)
@given(st.integers(0, 1000), st.sampled_from([4, 9, 40]), st.sampled_from(["int8", "int3"]))
def test_white_noise_that_teaches_nothing_does_no_harm(explore, seed, count, name):
    rng = np.random.default_rng(seed)
    x, seen = ({"x": f32(rng.normal(size=(n, 64)))} for n in (300, count))
    ex = explore([node("MatMul", "x w", "y")], x, weights_of(rng, w=(64, 64)), calibration=seen)
    ex.set("*", name)
    before = ex.run()
    assert ex.refine().drift <= 1.02 * before.drift


def test_without_calibration_the_figures_are_of_the_other_half(loaded):
    ex, inputs, _ = loaded(seen=0, labels=np.arange(100) % 12)
    ex.set("*", "int4")
    whole, result = ex.run(), ex.refine()
    assert "50 of 100 inputs" in result.notes[1]
    np.testing.assert_allclose(only(result.reference), only(whole.reference)[::2], atol=1e-4)
    hits = only(result.outputs).argmax(1) == (np.arange(100) % 12)[::2]
    assert result.accuracy == hits.mean()
    assert all(change.sample % 2 == 0 for change in ex.changes(50))
    assert max(change.sample for change in ex.changes(50)) == 98
    ex.undo()
    assert ex.run() is whole
    assert len(inputs["x"]) == len(only(whole.outputs))


def test_samples_that_the_calibration_data_repeats_are_not_measured(explore, rng):
    nodes, weights, shape = mlp(rng)
    x = correlated(rng, 140, *shape)
    for seen, count in ((x[:100], 50), (x[70:], 70), (x[100:], 100)):
        ex = explore(nodes, {"x": x[:100]}, weights, calibration={"x": seen[::-1]})
        ex.set("*", "int3")
        assert len(only(ex.refine().outputs)) == count


def test_a_toggle_refits_its_layer_alone_and_as_a_fresh_start_would(loaded, tmp_path, device):
    ex, inputs, calibration = loaded(attention)
    ex.set("*", **W8A8)
    ex.refine()
    with mock.patch.object(refiner, "best_candidate", side_effect=refiner.best_candidate) as fit:
        ex.set("value", "int4")
        toggled = ex.run()
        ex.undo()
        ex.run()
    assert [call.args[0].use.weight for call in fit.call_args_list] == ["v"]
    assert "gptq" in toggled.layers["value"].refined
    assert toggled.layers["gate"].refined == ()
    toggled.plan.save(tmp_path / "plan.json")
    other = {"x": inputs["x"][:7]}
    fresh = explorer.load(
        tmp_path / "model.onnx", inputs=other, calibration=calibration, device=device
    )
    fresh.plan = Plan.load(tmp_path / "plan.json")
    assert fresh.plan == toggled.plan
    np.testing.assert_allclose(only(fresh.run().outputs), only(toggled.outputs)[:7], atol=1e-4)


def test_a_plan_is_fitted_again_to_the_data_of_the_explorer_that_gets_it(loaded, tmp_path, device):
    ex, inputs, calibration = loaded()
    ex.set("*", "int4")
    first = ex.refine()
    less = {"x": calibration["x"][:120]}
    other = explorer.load(tmp_path / "model.onnx", inputs=inputs, calibration=less, device=device)
    other.plan = ex.plan
    second = other.run()
    assert second.drift != first.drift
    other.reset()
    exec(ex.code(), {"ex": other})
    assert other.run().drift == second.drift


def test_an_export_opens_with_one_input_and_can_be_toggled(loaded, tmp_path, device):
    ex, inputs, _ = loaded()
    ex.set("*", **W8A8)
    result, one = ex.refine(), {"x": inputs["x"][:1]}
    written = ex.export(tmp_path / "m.safetensors")
    again = explorer.load(written, inputs=one, reference=tmp_path / "model.onnx", device=device)
    assert again.run().layers["first"].refined == result.layers["first"].refined != ()
    again.set("*", "float32")
    assert again.run().drift < 2 * result.drift
    assert_reloads(again, again.export(tmp_path / "wide.safetensors"), one)


@pytest.mark.parametrize(("seen", "unseen", "message"), [(3, 50, "has 3"), (0, 7, "half of")])
def test_too_little_data_is_refused_and_changes_nothing(loaded, seen, unseen, message):
    ex, _, _ = loaded(seen=seen, unseen=unseen)
    ex.set("*", "int4")
    plan = ex.plan
    with pytest.raises(ExplorerError, match=f"at least 4 different samples.*{message}"):
        ex.refine()
    with pytest.raises(ExplorerError, match="at least 4"):
        ex.plan = Plan(plan, calibration=refined_by("gptq"))
    assert ex.plan == plan


def test_random_inputs_and_bad_calibration_data_are_named(loaded, tmp_path):
    with pytest.raises(ExplorerError, match="In the calibration data"):
        loaded(calibration={"z": f32([[1]])})
    ex = explorer.load(explorer.demo().export(tmp_path / "demo.safetensors"))
    ex.set("*", "int4")
    with pytest.raises(ExplorerError, match="inputs are random"):
        ex.refine()


def test_dead_channels_and_repeated_channels_are_ordinary(explore, rng):
    nodes, weights, shape = mlp(rng)
    x = correlated(rng, 260, *shape)
    x[:, 5:12], x[:, 12:20], x[:, 20] = 0, x[:, :1], 7
    weights["a_bias"][:20] = -1e4
    ex = explore(nodes, {"x": x[:60]}, weights, calibration={"x": x[60:]})
    ex.set("*", weights="int4", inputs="uint8")
    before = ex.run()
    assert ex.refine().drift < 0.7 * before.drift


def test_a_tied_table_stays_one_tensor(explore, rng, tmp_path):
    nodes = [
        node("Gather", "table ids", "e", "/embed/Gather"),
        node("MatMul", "e w", "h", "mix"),
        node("Transpose", "table", "t", "/head/Transpose"),
        node("MatMul", "h t", "y", "/head/MatMul"),
    ]
    weights = weights_of(rng, table=(1000, 32), w=(32, 32))
    weights["w"] *= f32(3 * 0.8 ** np.arange(32))[:, None]
    ids, seen = ({"ids": rng.integers(0, 1000, (n, 8))} for n in (20, 60))
    ex = explore(nodes, ids, weights, calibration=seen)
    ex.set("*", "int4")
    before, after = ex.run(), ex.refine()
    assert "KL divergence fell" in after.notes[0]
    assert after.kl_divergence < 0.75 * before.kl_divergence
    assert after.memory.parameters == before.memory.parameters
    assert after.layers["embed"].refined == after.layers["head"].refined == ("gptq",)
    assert_reloads(ex, ex.export(tmp_path / "m.onnx"), ids)


def test_batches_of_a_fixed_size_are_kept_whole(explore, rng):
    nodes, weights, shape = mlp(rng)
    nodes.append(node("Reshape", "y size", "z"))
    batches = [{"x": correlated(rng, 16, *shape)} for _ in range(12)]
    ex = explore(nodes, batches, weights | {"size": np.array([16, 12])}, "z")
    ex.set("*", "int4")
    before, after = ex.run(), ex.refine()
    assert after.drift < 0.7 * before.drift
    assert "96 of 192" in after.notes[1]


def deep(rng, depth=24, width=128):
    nodes = []
    for i in range(depth):
        nodes += [node("MatMul", f"x{i} w{i}", f"m{i}"), node("Add", f"m{i} x{i}", f"x{i + 1}")]
    weights = {f"w{i}": f32(rng.normal(size=(width, width)) / width) for i in range(depth)}
    return nodes, weights, f"x{depth}"


def test_fits_do_not_depend_on_the_stages_or_on_what_is_kept_between_them(
    explore, rng, monkeypatch
):
    nodes, weights, last = deep(rng, 6, 32)
    x, seen = ({"x0": correlated(rng, n, 32)} for n in (9, 150))

    def outputs():
        ex = explore(nodes, x, weights, last, calibration=seen)
        ex.set("*", "int3")
        return only(ex.refine().outputs).tobytes()

    at_once = outputs()
    monkeypatch.setattr(gathering, "_STAGE_BYTES", (1, 2**30))
    assert outputs() == at_once
    monkeypatch.setattr(Spill, "put", lambda *_: None)
    assert outputs() == at_once


def test_memory_holds_neither_all_hessians_nor_more_for_more_data(tmp_path, rng, monkeypatch):
    # Each core would have working memory of its own.
    monkeypatch.setattr(
        explorer.devices.CPU, "for_each", lambda work, tasks: list(map(work, tasks))
    )
    nodes, weights, last = deep(rng, 32, 512)
    x = {"x0": correlated(rng, 4, 512)}
    onnx.save(onnx_model(nodes, x, weights, last), tmp_path / "m.onnx")

    warm = explorer.demo(device="cpu")  # Kernels are compiled on first use.
    warm.set("*", "int4")
    warm.refine()

    def peak(count):
        seen = {"x0": correlated(rng, count, 512)}
        ex = explorer.load(
            tmp_path / "m.onnx", inputs=x, calibration=seen, device="cpu", cache_bytes=0
        )
        ex.set("*", "int4")
        ex.plan = Plan(ex.plan, calibration=refined_by("gptq"))
        tracemalloc.start()
        try:
            assert len(ex.plan.calibration.refinement.fits) == 32
            fits, most = tracemalloc.get_traced_memory()
            return most - fits
        finally:
            tracemalloc.stop()

    few, many = peak(160), peak(1280)
    assert many < 1.35 * few
    assert many < 32 * 2 * 512 * 512 * 4 / 2  # Each layer has two.


def test_cancelling_leaves_the_plan_as_it_was(loaded):
    ex, _, _ = loaded()
    ex.set("*", "int4")
    plan, reports = ex.plan, []
    with pytest.raises(Cancelled):
        ex._session.refine(reports.append, lambda: len(reports) > 1)
    assert ex.plan == plan
    assert ex.refine().plan == ex.plan != plan
