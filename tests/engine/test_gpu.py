"""What the GPU path promises beyond the right values."""

import importlib.util
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

import explorer
from explorer import devices, nn
from explorer.app.cli import main
from explorer.app.terminal import selfcheck
from explorer.devices.base import StatsRequest
from explorer.devices.statistics import COLUMNS, Statistics
from explorer.formats.floats import FLOAT16, FLOAT32, parse_format
from explorer.formats.presets import PRESETS
from explorer.ops import find_operator
from explorer.ops.calling import compute
from explorer.ui.summary import cards_of
from tests.support import constant, f32, node


@pytest.fixture
def counts(device):
    """The emulator's count of the work that a GPU would have been given."""
    if device != "gpu" or "cupy_on_host" not in sys.modules:
        pytest.skip("work is counted only under cupy-on-host, with --device gpu")
    return sys.modules["cupy_on_host"].counts


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rerun_stays_on_the_device_and_multiplies_in_16_bits(explore, counts, dtype, rng):
    nodes = [node("Conv", "x k", "a"), node("MatMul", "a w", "b"), node("MatMul", "b b", "y")]
    weights = {"k": f32(rng.normal(size=(4, 3, 3, 3))), "w": f32(rng.normal(size=(6, 6)))}
    ex = explore(nodes, {"x": f32(rng.normal(size=(2, 3, 8, 8)))}, weights)
    ex.set("*", dtype)
    counts.clear()
    result = ex.run()
    assert [key for key in counts if key.startswith("gemm")] == [f"gemm_flops_{dtype}"]
    assert (counts["bytes_to_device"], counts["copies_to_host"]) == (0, 2)
    assert 0 < result.drift < 0.02
    assert result.device.startswith("GPU (CuPy on ")


def small_resnet(rng):
    """As PyTorch exports it, with a bias of zeros that is made from a shape."""
    weights = {name: f32(rng.normal(size=(4, 4, 3, 3)) / 6) for name in ("k0", "k1", "k2")}
    weights |= {"v": f32(rng.uniform(1, 2, 4)), "w": f32(rng.normal(size=(4, 4)))}
    nodes = [constant("zero", 0), node("Shape", "k0", "n", end=1), node("Expand", "zero n", "b")]
    for i, source in enumerate(("x", "r0", "r1")):
        nodes += [
            node("Conv", f"{source} k{i} b", f"c{i}", pads=[1] * 4),
            node("BatchNormalization", f"c{i} v v v v", f"n{i}"),
            node("Relu", f"n{i}", f"r{i}"),
        ]
    nodes += [
        node("Add", "r0 r2", "sum"),
        node("MaxPool", "sum", "pooled", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "pooled", "mean"),
        node("Flatten", "mean", "flat"),
        node("Gemm", "flat w v", "y", transB=1),
    ]
    return nodes, {"x": f32(rng.normal(size=(2, 4, 6, 6)))}, weights


def small_transformer(rng):
    """Attention is there three times: spelled out, as one operator, and by Einsum."""
    weights = {"table": f32(rng.normal(size=(20, 8))), "w": f32(rng.normal(size=(8, 8)) / 3)}
    weights["v"] = f32(rng.uniform(1, 2, 8))
    nodes = [
        constant("heads", [0, 0, 2, 4], np.int64),
        constant("joined", [0, 0, 8], np.int64),
        node("Gather", "table ids", "e"),
        node("LayerNormalization", "e v v", "n"),
        node("MatMul", "n w", "p"),
        node("Reshape", "p heads", "h"),
        node("Transpose", "h", "q", perm=[0, 2, 1, 3]),
        node("Transpose", "h", "k", perm=[0, 2, 3, 1]),
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares q", "a"),
        node("Attention", "a a a", "b"),
        node("Einsum", "shares b", "c", equation="bhqk,bhkd->bqhd"),
        node("Reshape", "c joined", "d"),
        node("Add", "d e", "sum"),
        node("Gelu", "sum", "y"),
    ]
    return nodes, {"ids": rng.integers(20, size=(2, 5))}, weights


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model", [small_resnet, small_transformer])
def test_rerun_takes_few_launches_and_copies(counts, explore, model, dtype, rng):
    nodes, inputs, weights = model(rng)
    ex = explore(nodes, inputs, weights, opset=23)
    ex.set("*", dtype)
    ex.set(ex.layers[0], "float32")
    ex.run()
    ex.set(ex.layers[0], dtype)
    counts.clear()
    result = ex.run()
    assert result.recomputed == len(ex.layers)
    assert [key for key in counts if key.startswith("gemm")] == [f"gemm_flops_{dtype}"]
    assert (counts["copies_to_device"], counts["copies_to_host"]) == (0, 2)
    assert counts["kernel_launches"] <= 3 * len(ex.layers)
    assert 0 < result.drift < 0.05


@pytest.mark.parametrize("narrow", ["int8", "float8_e4m3fn", "int4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("model", [small_resnet, small_transformer])
def test_narrow_rerun_takes_three_launches_a_node(counts, explore, model, narrow, rng):
    nodes, inputs, weights = model(rng)
    ex = explore(nodes, inputs, weights, opset=23)
    ex.set("*", "float16", weights=narrow, inputs=narrow)
    # The first run finds every weight's scales, which a change of dtype must not find again.
    ex.set(ex.layers[0], "bfloat16", weights=narrow)
    ex.run()
    ex.set(ex.layers[0], "float16", weights=narrow, inputs=narrow)
    counts.clear()
    assert ex.run().recomputed == len(ex.layers)
    assert (counts["copies_to_device"], counts["copies_to_host"]) == (0, 2)
    assert counts["kernel_launches"] <= 3 * len(nodes)


@pytest.mark.parametrize(
    ("op", "shapes", "launches"),
    [
        ("Gemm", [(3, 4), (4, 5), (5,)], 1),
        ("Conv", [(2, 3, 5, 5), (4, 3, 3, 3), (4,)], 2),
        ("Softmax", [(3, 40)], 1),
        ("LayerNormalization", [(3, 40), (40,), (40,)], 1),
        ("Add", [(3, 40), (40,)], 1),
        ("Flatten", [(3, 4, 5)], 0),
    ],
)
def test_operator_is_rounded_and_measured_in_its_own_kernel(counts, backend, op, shapes, launches):
    """Besides cuBLAS, only a convolution's gather takes another."""
    inputs = [backend.upload(np.ones(shape, np.float16)) for shape in shapes]
    operator, probe = find_operator(op), StatsRequest(backend.statistics_table(1)[0])
    counts.clear()
    (y,) = compute(operator, inputs, {}, 1, backend, verify=False, fuse=True)
    if not operator.moves:
        backend.round(y, parse_format("float16"), probe=probe)
    assert counts["kernel_launches"] == launches


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_inputs_are_multiplied_in_16_bits(counts, backend, rng, op, gates, dtype):
    shapes, fmt = [(5, 2, 7), (2, gates * 3, 7), (2, gates * 3, 3)], parse_format(dtype)
    arrays = [rng.normal(size=shape).astype(fmt.dtype) for shape in shapes]
    operator, attributes = find_operator(op), {"direction": "bidirectional"}
    counts.clear()
    got = compute(operator, list(map(backend.upload, arrays)), attributes, 2, backend, verify=False)
    rows = 2 * 5 * 2 * 2 * gates * 3
    assert (counts[f"gemm_flops_{dtype}"], counts["gemm_flops_float32"]) == (rows * 7, rows * 3)
    exact = operator(*(x.astype(np.float64) for x in arrays), **attributes)
    for y, want in zip(got, exact, strict=False):
        np.testing.assert_allclose(backend.download(y), want, atol=1e-5)


@pytest.fixture
def cupy(backend):
    if backend.name != "gpu":
        pytest.skip("it needs --device gpu")
    return backend.xp


def test_float32_products_ignore_a_request_for_tf32(cupy, backend):
    from cupy_backends.cuda.libs import cublas

    handle, x = cupy.cuda.device.get_cublas_handle(), np.full((64, 64), 1 + 2**-20, np.float32)
    mode, tf32 = cublas.getMathMode(handle), 3
    cublas.setMathMode(handle, tf32)
    try:
        y = backend.matmul(backend.upload(x), backend.upload(np.eye(64, dtype=np.float32)))
    finally:
        cublas.setMathMode(handle, mode)
    np.testing.assert_array_equal(backend.download(y), x)


def test_a_library_without_room_gets_the_pools_and_then_sheds_the_cache(cupy):
    from cupy_backends.cuda.libs import cublas

    from explorer.devices.cuda.launch import call_cuda

    pool = cupy.get_default_memory_pool()
    cupy.empty(pool.total_bytes() + 1, np.uint8)  # It lies idle in the pool afterwards.

    def call(most_held, status=3):
        if pool.total_bytes() > most_held:
            raise cublas.CUBLASError(status)
        return "done"

    assert call_cuda(call, pool.total_bytes() - 1) == "done"
    with pytest.raises(MemoryError, match="ALLOC_FAILED"):
        call_cuda(call, -1)
    with pytest.raises(cublas.CUBLASError, match="INVALID_VALUE"):
        call_cuda(call, -1, 7)


@pytest.mark.parametrize(("shape", "block"), [((11, 333, 1), 150), ((2, 333, 3), 150)])
def test_long_blocks_are_scaled_and_counted_by_whole_warps(backend, rng, shape, block):
    x = f32(rng.normal(size=shape))
    element = PRESETS["int8"].element
    absmax = np.maximum.reduceat(np.abs(x), range(0, shape[1], block), 1)
    found = backend.block_absmax(backend.upload(x), block)
    np.testing.assert_array_equal(backend.download(found), absmax)

    row, scales = backend.statistics_table(1)[0], backend.upload(np.full(absmax.shape, 2.0**-7))
    backend.quantize(backend.upload(x), scales, block, element, probe=StatsRequest(row))
    steps, measured = np.rint(x * 2**7), Statistics.from_row(backend.download(row))
    clipped = (steps > 127) | (steps < element.lowest)
    assert (measured.absmax, measured.overflows) == (absmax.max(), clipped.sum())


def test_inference_is_measured_for_the_plan_alone(explore, device):
    nodes = [node("MatMul", "x w", "a"), node("Relu", "a", "y")]
    ex = explore(nodes, {"x": np.ones((16, 256), "f4")}, {"w": np.ones((256, 64), "f4")})
    if device == "cpu":
        assert ex.run().inference is None
        assert "pool" not in [card.key for card in cards_of(ex.run())]
        return
    wide = ex.run().inference
    ex.set("*", "float16")
    narrow = ex.run().inference
    x, w, a = 16 * 256, 256 * 64, 16 * 64
    assert wide.peak_bytes == 4 * (x + w + 2 * a)
    # The input arrives in float32 and is converted, and the product accumulates in float32.
    assert narrow.peak_bytes == 4 * x + 2 * (x + w) + (4 + 2) * a
    assert narrow.seconds >= 0
    assert ex.run().inference is narrow
    assert {card.key: card.value for card in cards_of(ex.run())}["pool"] == "63.5 kB"


def test_selfcheck_passes_on_a_gpu_and_says_so_if_there_is_none(device, capsys):
    if device == "gpu":
        assert main(["selfcheck", "--samples", "1"]) == 0
        assert "nvfp4" in capsys.readouterr().out
    elif devices.select_device("auto").name == "cpu":
        assert main(["selfcheck"]) == 2
        assert "Cannot use a GPU" in capsys.readouterr().err


def test_selfcheck_fails_on_a_device_that_rounds_wrongly(monkeypatch, capsys):
    class Truncating(type(devices.CPU)):
        def round(self, x, fmt, **options):
            return (super().round(x, FLOAT32).view("i4") & -(2**13)).view("f4")

    monkeypatch.setattr(selfcheck, "select_device", lambda _: Truncating())
    monkeypatch.setattr(selfcheck, "_demo", lambda _: ())
    assert main(["selfcheck", "--samples", "1"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 5


def test_selfcheck_fails_on_tf32_and_on_a_race(monkeypatch, capsys):
    class Hasty(type(devices.CPU)):
        noise = itertools.count()

        def matmul(self, a, b):
            return super().matmul(super().round(a, FLOAT16), b)

        def round(self, x, fmt, probe=None, **options):
            y = super().round(x, fmt, probe=probe, **options)
            if probe:
                probe.row[COLUMNS["squared_error"]] *= 1 + next(self.noise) * 1e-15
            return y

    monkeypatch.setattr(selfcheck, "select_device", lambda _: Hasty())
    monkeypatch.setattr(selfcheck, "_demo", lambda _: ())
    assert main(["selfcheck", "--samples", "1"]) == 1
    failed = re.findall(r"FAILED +(\w+ of \S+)", capsys.readouterr().out)
    assert failed == ["products of float32", "statistics of 65,537"]


def test_arrays_are_held_as_the_device_holds_them(backend):
    for fmt in map(parse_format, ("float16", "bfloat16")):
        held = backend.round(backend.upload(np.ones(3, "f4")), fmt)
        assert held.dtype == (fmt.dtype if backend.name == "gpu" else np.float32)


def test_auto_takes_a_gpu_if_one_answers(device):
    net = nn.Dense(2, in_units=2)
    net.initialize()
    try:
        available = devices.select_device("gpu").name
    except explorer.ExplorerError:
        available = "cpu"
    assert explorer.load(net).device == available
    assert device == "cpu" or available == "gpu"


def refusal(setup):
    code = f"""{setup}
import explorer
try:
    explorer.demo(device="gpu")
except explorer.ExplorerError as error:
    print(error)
"""
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_without_cupy_the_error_says_what_to_install():
    message = refusal("import sys; sys.modules['cupy'] = None")
    assert "CuPy is not installed" in message
    assert re.search(r"pip install \S*cuda1[23]", message)


def test_without_a_driver_or_a_device_the_error_says_which():
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")
    message = refusal("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert "no NVIDIA driver" in message or "sees no device" in message


def test_engine_imports_and_runs_without_widgets_plots_or_cupy():
    code = """
import sys
import explorer
from explorer import *
assert not {"cupy", "torch", "onnx", "numba"} & sys.modules.keys()
explorer.demo(device="cpu").run()
print(sorted({"ipywidgets", "anywidget", "matplotlib", "IPython", "cupy"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
