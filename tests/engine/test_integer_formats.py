"""Integers of every width: their searched scales, zero points, sizes, and use as inputs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import explorer
from explorer import ExplorerError, Plan, Precision
from tests import formats_reference as reference
from tests.engine.test_any_format import quick
from tests.exports.judges import as_specified, assert_reloads, in_runtime
from tests.support import drift_of, f32, node, only

NAMES = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]


def linear(explore, w, x=None, **options):
    """With the identity as its input, the output is the transposed weight."""
    x = f32(np.eye(w.shape[1])) if x is None else x
    return explore([node("Gemm", "x w", "y", "fc", transB=1)], {"x": x}, {"w": w}, **options)


def codes_of(name):
    bits = int(name[-1])
    return (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def least_errors(groups, name):
    """By trying thousands of scales, and every zero point."""
    low, high = codes_of(name)
    signs = (1,) if name[0] == "u" else (1, -1)
    factors = np.concatenate([sign * np.geomspace(0.08, 3, 900) for sign in signs])
    scales = np.float16(abs(groups).max(1)[:, None] / high * factors).astype(float)[..., None]
    best = np.inf
    for zero in range(high + 1) if name[0] == "u" else [0]:
        rounded = np.rint(groups[:, None] / scales).clip(low - zero, high - zero) * scales
        best = np.minimum(best, ((rounded - groups[:, None]) ** 2).sum(2).min(1))
    return best


@pytest.mark.parametrize("name", ["int2", "int3", "int4", "int5", "uint2", "uint3", "uint4"])
def test_groups_come_near_the_least_error_of_any_scale(explore, rng, name):
    w = f32(rng.standard_t(5, (12, 64)))
    ex = linear(explore, w)
    ex.set("*", name)
    errors = ((only(ex.run().outputs).T - w) ** 2).reshape(-1, 32).sum(1)
    assert errors.sum() <= 1.03 * least_errors(w.reshape(-1, 32), name).sum()


def test_no_group_of_int4_is_worse_than_under_the_usual_formulas(explore, rng):
    w = f32(rng.normal(size=(40, 32)) * 10.0 ** rng.uniform(-2, 3, (40, 1)))
    ex = linear(explore, w)
    ex.set("*", "int4")
    ours = ((only(ex.run().outputs).T - w) ** 2).sum(1)
    extremes = np.take_along_axis(w, abs(w).argmax(1)[:, None], 1)
    for scales in (np.float16(extremes / -8), np.float16(abs(extremes) / 7)):
        theirs = ((np.rint(w / scales).clip(-8, 7) * f32(scales) - w) ** 2).sum(1)
        assert (ours <= theirs * 1.0001).all()


@quick(30)
@given(st.sampled_from(NAMES), st.sampled_from([7, 32, "channel"]), st.integers(1, 80))
def test_the_file_decodes_by_hand_to_what_the_run_used(explore, tmp_path, name, size, width):
    w, bits = f32(np.random.default_rng(width).normal(0.3, 1, (5, width))), int(name[-1])
    ex = linear(explore, w)
    ex.set("*", name, group_size=size)
    with safe_open(ex.export(tmp_path / "m.safetensors"), "np") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def unpacked(key, shape):
        stream = int.from_bytes(tensors[key].tobytes(), "little")
        codes = np.reshape([stream >> bits * i & 2**bits - 1 for i in range(np.prod(shape))], shape)
        return codes if name[0] == "u" else codes - (codes >> bits - 1 << bits)

    scales = tensors["w_scale"]
    assert scales.dtype == (np.float32 if size == "channel" else np.float16)
    group = np.arange(width) // (width if size == "channel" else size)
    zeros = unpacked("w_zero_point", scales.shape)[:, group] if name[0] == "u" else 0
    values = f32(unpacked("w", w.shape) - zeros) * f32(scales)[:, group]
    np.testing.assert_array_equal(only(ex.run().outputs).T, values)
    assert ex.run().memory.parameters == sum(each.nbytes for each in tensors.values())
    assert drift_of(values, w) < 2.0 ** (1 - bits)


@pytest.mark.parametrize(
    ("name", "bits"),
    [("int4", 4.5), ("uint4", 4.625), ("int3", 3.5), ("int8_g32", 8.5), ("int4_channel", 4.125)],
)
def test_bits_for_each_weight(explore, rng, name, bits):
    ex = linear(explore, f32(rng.normal(size=(16, 256))))
    ex.set("*", name)
    assert ex.run().memory.parameters * 8 / (16 * 256) == bits


@pytest.mark.parametrize("name", ["int4", "uint4", "int3_channel"])
def test_zeros_constants_and_extreme_sizes_stay_finite(explore, name):
    w = f32([[0] * 4, [0.5] * 4, [-3] * 4, [1e-30, 0, 0, 0], [3e38, -3e38, 1, 0], [1e-5] * 4])
    ex = linear(explore, w)
    ex.set("*", name)
    got = only(ex.run().outputs).T
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got[[0, 1, 2, 5]], w[[0, 1, 2, 5]], rtol=0.01)


def test_group_size_goes_to_what_has_groups_and_else_to_the_weights():
    def names(*formats, **size):
        precision = Precision("float32", *formats, **size)
        return str(precision.weights), str(precision.inputs)

    assert names("int8", "int4", group_size=8) == ("int8", "int4_g8")
    assert names("int8", "uint8", group_size=8) == ("int8_g8", "uint8")
    assert names("uint4_g8", None, group_size=-1) == ("uint4_channel", "None")
    assert names("int8_g8", None, group_size="channel") == ("int8", "None")
    assert Precision("int8_dynamic") == Precision(weights="int8", inputs="int8_dynamic")


def test_uint8_inputs_take_their_range_from_the_calibration_data(explore, rng, tmp_path):
    x, seen = (f32(rng.gamma(2, size=(n, 6)) - 1) for n in (50, 9))
    ex = linear(explore, f32(np.eye(6)), x, calibration={"x": seen})
    ex.set("*", inputs="uint8")
    want = reference.with_zero_point(x, seen.min(), seen.max())
    np.testing.assert_array_equal(only(ex.run().outputs), want)
    assert ex.run().layers["fc"].clipped == (abs(want - x) > (seen.max() - seen.min()) / 510).sum()
    ex.plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == ex.plan
    ex.set("*", inputs="int8")
    assert ex.plan.calibration.ranges == {"fc": (abs(seen).max(),)}


@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn"])
def test_dynamic_inputs_have_a_scale_for_each_token_or_image(explore, rng, name):
    x = f32(rng.normal(size=(3, 4, 5)) * 10.0 ** rng.uniform(-3, 3, (3, 4, 1)))
    for op, w, axes in (("MatMul", np.eye(5), 2), ("Conv", np.eye(4)[..., None], (1, 2))):
        ex = explore([node(op, "x w", "y")], {"x": x}, {"w": f32(w)})
        ex.set("*", inputs=f"{name}_dynamic")
        want = reference.fixed(x, name, abs(x).max(axes, keepdims=True))
        np.testing.assert_array_equal(only(ex.run().outputs), want)
        assert not ex.plan.calibration.ranges


def test_groups_of_inputs_are_scaled_by_formula_since_a_runtime_cannot_search(explore, rng):
    x = f32(rng.normal(size=(6, 32)))
    ex = linear(explore, f32(np.eye(32)), x)
    ex.set("*", inputs="int4")
    np.testing.assert_array_equal(only(ex.run().outputs), reference.narrowed(x, "int4_absmax"))
    ex.set("*", inputs="uint4")
    want = reference.with_zero_point(x, x.min(1, keepdims=True), x.max(1, keepdims=True), 15)
    np.testing.assert_array_equal(only(ex.run().outputs), want)


def test_mx_with_the_scale_rounded_up_clips_nothing(explore, rng):
    ex = linear(explore, f32(rng.normal(size=(64, 64))))
    results = {}
    for name in ("mxfp8", "mxfp8_ceil"):
        ex.set("*", name)
        results[name] = ex.run()
    assert results["mxfp8"].layers["fc"].clipped > 0 == results["mxfp8_ceil"].layers["fc"].clipped
    assert results["mxfp8_ceil"].drift < 0.95 * results["mxfp8"].drift


@pytest.mark.parametrize("entry", ["int4", "i4_g8", {"dtype": "float32", "weights": "INT4"}])
def test_a_plan_of_version_1_keeps_its_int4(explore, rng, tmp_path, entry):
    w, path = f32(rng.normal(size=(4, 40))), tmp_path / "plan.json"
    plan = {"format": "precision-explorer-plan", "version": 1, "layers": {"*": entry}}
    path.write_text(json.dumps(plan))
    ex = linear(explore, w)
    ex.plan = explorer.Plan.load(path)
    want = reference.narrowed(w, "int4_absmax_g8" if entry == "i4_g8" else "int4_absmax")
    np.testing.assert_array_equal(only(ex.run().outputs).T, want)
    path.write_text(json.dumps(plan | {"version": 3}))
    with pytest.raises(ExplorerError, match="Upgrade"):
        explorer.Plan.load(path)


@quick(20)
@given(st.sampled_from(NAMES), st.sampled_from([5, "channel"]), st.integers(1, 40))
def test_onnx_runtime_reads_every_width_from_a_file_of_its_size(
    explore, tmp_path, name, size, width
):
    w, inputs = (
        f32(np.random.default_rng(width).normal(0.3, 1, (3, width))),
        {"x": f32(np.eye(width))},
    )
    ex = linear(explore, w)
    ex.set("*", name, group_size=size)
    written = ex.export(tmp_path / "m.onnx")
    np.testing.assert_array_equal(as_specified(written, inputs)[0], only(ex.run().outputs))
    assert drift_of(in_runtime(written, inputs)[0], only(ex.run().outputs)) < 1e-3
    assert any("widens" in note for note in written.notes) == (name[-1] not in "48")
    assert_reloads(ex, written, inputs)
