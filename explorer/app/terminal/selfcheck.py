"""``explorer selfcheck``: the GPU against the CPU, on the demo in every format."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from explorer.app.demo import DATA
from explorer.app.loading import load
from explorer.devices import CPU, Device, select_device
from explorer.devices.base import StatsRequest
from explorer.devices.fusion import POINTWISE, ROWWISE, Formula
from explorer.devices.statistics import Statistics
from explorer.errors import InputError, listing
from explorer.formats.elements import integers
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS, FloatFormat
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.layout import QuantLayout
from explorer.formats.presets import PRESETS
from explorer.plan.precision import Precision
from explorer.quantize.feedback import cholesky, round_with_feedback
from explorer.quantize.methods.nearest import nearest
from explorer.storage.numpy_files import read_npz

_NOISE = 1e-5  # What the order of float32 sums can change.
_MOST_FLIPS = 0.05  # Without the feedback, a fifth of the codes would differ.
_VALUES_PER_SAMPLE, _REPEATS = 2**16 + 1, 10
_DTYPES = (*FORMATS, FloatFormat(exponent_bits=5, mantissa_bits=6))


class _Check(NamedTuple):
    subject: str
    detail: str
    passed: bool


def add_selfcheck(commands: Any) -> None:
    purpose = "compare the GPU with the CPU, on the demo in every format"
    status = "The status is 1 if they disagree, and 2 if there is no GPU."
    parser = commands.add_parser("selfcheck", help=purpose, description=purpose, epilog=status)
    parser.add_argument("--samples", type=int, default=64, help="how many of the demo's images")
    parser.set_defaults(run=_run)


def _run(given: argparse.Namespace) -> int:
    if given.samples < 1:
        raise InputError(f"--samples must be 1 or more, not {given.samples}.")
    gpu, failures = select_device("gpu"), 0
    print(f"{gpu.label} against the {CPU.label}")
    for checks in (
        _rounding(gpu),
        _kernels(gpu),
        _products(gpu),
        _scores(gpu),
        _fitting(gpu),
        _statistics(gpu, given.samples),
        _demo(given.samples),
    ):
        for subject, detail, passed in checks:
            print(f"{'ok' if passed else 'FAILED':<8}{subject:<33} {detail}", flush=True)
            failures += not passed
    print(f"{failures} failed. Use device='cpu' here." if failures else "The devices agree.")
    return int(failures > 0)


def _rounding(gpu: Device) -> Iterator[_Check]:
    x = np.frombuffer(np.random.default_rng(0).bytes(2**16), np.float32)
    x = x[~np.isnan(x)]
    for fmt in (each for each in _DTYPES if not each.holds(FLOAT32)):
        ours, theirs = (d.download(d.round(d.upload(x), fmt)).view(np.int32) for d in (gpu, CPU))
        count = int((ours != theirs).sum())
        yield _Check(f"rounding to {fmt}", f"{count} of {x.size} values differ", not count)


def _kernels(gpu: Device) -> Iterator[_Check]:
    """Compare the fused kernels, most of which the demo never runs."""
    rng, differences = np.random.default_rng(0), dict[str, float]()
    for name, length in [*((name, 99) for name in (*POINTWISE, *ROWWISE)), ("softmax", 3000)]:
        shapes = [(9, length), *[(length,)] * (2 if name in ROWWISE else 3)]
        operands = [
            rng.uniform(0.1, 3, shape).astype(fmt.dtype)
            for shape, fmt in zip(shapes, (FLOAT16, BFLOAT16, FLOAT32, FLOAT32), strict=False)
        ]
        ours, theirs = (
            d.download(d.round(Formula.of(name, *map(d.upload, operands), constant=0.5), FLOAT32))
            for d in (gpu, CPU)
        )
        differences[name] = max(differences.get(name, 0.0), _difference(ours, theirs))
    worst = max(differences, key=differences.__getitem__)
    detail = f"the worst, {worst}, differs by {differences[worst]:.1e}"
    yield _Check(f"{len(differences)} fused kernels", detail, differences[worst] <= _NOISE)


def _products(gpu: Device) -> Iterator[_Check]:
    """Compare products with float64 in each layout. TF32 or a 16-bit sum is off by 1e-4."""
    rng = np.random.default_rng(0)
    for fmt in (FLOAT32, FLOAT16, BFLOAT16):
        differences = []
        for batch, size in itertools.product(((), (3,)), (67, 256)):
            shapes = (*batch, size, size), (size, size), (*batch, size, size)
            a, *others = (rng.normal(size=shape).astype(fmt.dtype) for shape in shapes)
            for b, axes in itertools.product(others, ((-1, -1), (-1, -2))):
                ours = gpu.matmul(gpu.upload(b).swapaxes(*axes), gpu.upload(a))
                exact = b.astype(FLOAT64.dtype).swapaxes(*axes) @ a.astype(FLOAT64.dtype)
                differences.append(_difference(gpu.download(ours), exact))
        detail = f"the worst differs from float64 by {max(differences):.1e}"
        yield _Check(f"products of {fmt}", detail, max(differences) <= _NOISE)


def _scores(gpu: Device) -> Iterator[_Check]:
    y, reference = np.random.default_rng(0).standard_normal((2, 5, 3001), np.float32)
    ours, theirs = (d.compare_scores(d.upload(y), d.upload(reference), -np.inf) for d in (gpu, CPU))
    worst = max(map(_difference, ours.T, theirs.T))
    yield _Check("figures of logits", f"the worst differs by {worst:.1e}", worst <= _NOISE)


def _fitting(gpu: Device) -> Iterator[_Check]:
    rng = np.random.default_rng(0)
    weight = rng.standard_t(4, (12, 256)).astype(np.float32)
    formats = [x for x in (PRESETS | GGUF_TYPES).values() if x.super_block or x.scale.is_searched]
    differing = []
    for fmt in formats:
        layout = QuantLayout.of_weight(fmt, (1,))
        ours, theirs = (nearest("w", weight, layout, d.upload(weight)) for d in (gpu, CPU))
        if not np.array_equal(ours.dequantized(), theirs.dequantized()):
            differing.append(fmt.name)
    yield _Check(f"scales of {len(formats)} formats", listing(differing) or "alike", not differing)

    weight = rng.standard_normal((150, 70), np.float32)
    samples = (rng.standard_normal((400, size), np.float32) for size in weight.shape)
    hessians = [x.T @ x for x in samples]

    def rounded(device: Device) -> np.ndarray:
        across, down = (cholesky(device.upload(each)) for each in hessians)
        if across is None or down is None:
            return np.full_like(weight, np.nan)
        uppers = (device.xp.triu(x.T / x.diagonal(), 1) for x in (across, down))
        given = device.upload(weight.copy()), device.upload(np.full_like(weight, 0.4)), None
        return device.download(round_with_feedback(*given, next(uppers), next(uppers), integers(4)))

    # A value near a tie may round the other way, and then moves some that follow it.
    share = float(np.mean(rounded(gpu) != rounded(CPU)))
    yield _Check("rounding with feedback", f"{share:.1%} of the codes differ", share <= _MOST_FLIPS)


def _statistics(gpu: Device, samples: int) -> Iterator[_Check]:
    """Repeat a measurement, in which a race between a kernel's blocks would show."""
    rng, shape = np.random.default_rng(0), (samples, _VALUES_PER_SAMPLE)
    reference = rng.standard_normal(shape, np.float32) * 10 ** rng.uniform(-9, 5, shape[1])

    def measured(device: Device, runs: int) -> list[Statistics]:
        x, table = device.upload(reference.astype(np.float32)), device.statistics_table(runs)
        for row in table:
            device.round(x, FLOAT16, saturate=True, probe=StatsRequest(row, x))
        return [Statistics.from_row(row) for row in device.download(table).tolist()]

    ours, (theirs,) = measured(gpu, _REPEATS), measured(CPU, 1)
    counted = {(each.absmax, each.overflows, each.underflows) for each in (*ours, theirs)}
    apart = abs(ours[0].drift / theirs.drift - 1)
    detail = f"{ours.count(ours[0])} of {_REPEATS} runs alike, drift {apart:.1e} apart"
    passed = len(set(ours)) == len(counted) == 1 and apart <= _NOISE
    yield _Check(f"statistics of {reference.size:,} values", detail, passed)


def _demo(samples: int) -> Iterator[_Check]:
    images = read_npz(DATA / "digits.npz")["images"][:samples]
    both = [load(DATA / "digits.safetensors", inputs=images, device=d) for d in ("gpu", "cpu")]
    precisions = {str(fmt): Precision(fmt) for fmt in _DTYPES}
    for name, fmt in PRESETS.items():
        weights = fmt.element.name if fmt.per_token else fmt
        precisions[f"{name} weights and inputs"] = Precision(FLOAT32, weights, fmt)
    for subject, precision in precisions.items():
        for ex in both:
            ex.set("*", precision)
        ours, theirs = (ex.run() for ex in both)
        apart = max(_difference(y, theirs.outputs[name]) for name, y in ours.outputs.items())
        # Two correct runs differ by about as much as either differs from the reference.
        passed = (
            apart <= 2 * theirs.drift + _NOISE
            and theirs.drift / 2 - _NOISE <= ours.drift <= 2 * theirs.drift + _NOISE
        )
        detail = f"drift {ours.drift:.2e} against {theirs.drift:.2e}, outputs {apart:.1e} apart"
        yield _Check(subject, detail, passed)


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    difference = np.linalg.norm(ours.astype(np.float64) - theirs) / np.linalg.norm(theirs)
    return float(np.nan_to_num(difference, nan=np.inf, posinf=np.inf))
