"""How long a change of plan takes, as a multiple of PyTorch's plain float32 forward pass.

    make bench
    python benchmarks/speed.py --threads 1 --models MiniLM

Each time is divided by that of the forward passes just before and after it, so a machine whose
speed wanders still gives steady ratios. The first run downloads and converts the models.
"""

import argparse
import copy
import functools
import logging
import platform
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import threadpoolctl
import torch
import transformers
from onnxruntime.transformers.float16 import convert_float_to_float16

import explorer
from explorer.devices.cpu.kernels.registers import VECTOR
from explorer.importers.torch.cache import cache_folder

Inputs = dict[str, np.ndarray]
Work = Callable[[], object]

NARROW = {
    "int8 weights": {"weights": "int8"},
    "int4 weights": {"weights": "int4"},
    "int8 weights and inputs": {"weights": "int8", "inputs": "int8"},
    "float8 weights and inputs": {"weights": "float8_e4m3fn", "inputs": "float8_e4m3fn"},
}
SETTLE_SECONDS = 0.03  # For a library's idle threads to stop spinning.


def resnet() -> tuple[Any, Inputs]:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = np.random.default_rng(0).standard_normal((8, 3, 224, 224), np.float32)
    return model.eval(), {"pixel_values": images}


def minilm() -> tuple[Any, Inputs]:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
    return model.eval(), {"input_ids": ids, "attention_mask": np.ones_like(ids)}


MODELS = {"ResNet-50": resnet, "MiniLM": minilm}


def forward_pass(model: Any, inputs: Inputs, device: str, dtype: torch.dtype) -> Work:
    if (device, dtype) != ("cpu", torch.float32):
        model = copy.deepcopy(model).to(device, dtype)
    tensors = {
        name: torch.tensor(x, device=device, dtype=dtype if x.dtype.kind == "f" else None)
        for name, x in inputs.items()
    }

    @torch.inference_mode()
    def run() -> None:
        model(**tensors)
        if device == "cuda":
            torch.cuda.synchronize()

    return run


@contextmanager
def hooked(model: Any, hook: Callable[..., Any]) -> Iterator[None]:
    leaves = [module for module in model.modules() if not list(module.children())]
    handles = [leaf.register_forward_hook(hook) for leaf in leaves]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def pass_with_hooks(model: Any, forward: Work) -> Work:
    """What people write by hand: round each module's output, and compare it with the reference."""
    references: list[torch.Tensor] = []
    with hooked(model, lambda _module, _inputs, y: references.append(y.clone())):
        forward()

    def run() -> list[tuple[float, float]]:
        remaining, figures = iter(references), []

        def measure(_module: Any, _inputs: Any, y: torch.Tensor) -> torch.Tensor:
            rounded, reference = y.half().float(), next(remaining)
            drift = torch.dist(rounded, reference) / reference.norm()
            figures.append((float(drift), float(y.abs().max())))
            return rounded

        with hooked(model, measure):
            forward()
        return figures

    return run


def exported(name: str, model: Any, inputs: Inputs) -> onnx.ModelProto:
    versions = f"{torch.__version__}-{transformers.__version__}"
    path = cache_folder() / f"benchmark-{name}-{versions}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {name: torch.tensor(x) for name, x in inputs.items()}
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            torch.onnx.export(model, (), draft, kwargs=tensors, external_data=False, verbose=False)
            draft.replace(path)
    return onnx.load(path)


def onnx_runtime(model: onnx.ModelProto, inputs: Inputs, threads: int) -> Work:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return functools.partial(session.run, None, inputs)


def convert_and_rerun(model: onnx.ModelProto, inputs: Inputs, threads: int) -> Work:
    """A toggle with ONNX Runtime's own converter: all float16, but for one node."""
    middle = model.graph.node[len(model.graph.node) // 2].name

    def run() -> None:
        converted = convert_float_to_float16(model, keep_io_types=True, node_block_list=[middle])
        onnx_runtime(converted, inputs, threads)()

    return run


class Stopwatch:
    """Collects each row's times as multiples of the baseline's."""

    def __init__(self, baseline: Work, clock: Callable[[], float]) -> None:
        self.ratios: dict[str, list[float]] = defaultdict(list)
        self._baseline, self._clock = baseline, clock
        baseline()
        self.baselines = [self._seconds(baseline)]

    def time(self, row: str, work: Work) -> None:
        seconds = self._seconds(work)
        self.baselines.append(self._seconds(self._baseline))
        self.ratios[row].append(seconds / statistics.mean(self.baselines[-2:]))

    def time_briefly(self, row: str, work: Work) -> None:
        """For work so short that the latest baseline still stands."""
        self.ratios[row].append(self._seconds(work) / self.baselines[-1])

    def _seconds(self, work: Work) -> float:
        time.sleep(SETTLE_SECONDS)
        started = self._clock()
        work()
        return self._clock() - started


def whole_pass(ex: explorer.Explorer, dtype: str, **narrow: str) -> Work:
    """Return a run that finds the reference cached and nothing of its own, not even weights."""
    ex.reset()
    ex._evaluator.forget_plans()
    ex.set("*", dtype, **narrow)
    return ex.run


def first_figures(model: Any, inputs: Inputs, device: str, toggles: int) -> float:
    """Return how soon a toggle has partial figures, as a share of its time for 8 batches."""
    ex, shares, times = explorer.load(model, inputs=[inputs] * 8, device=device), [], []
    whole_pass(ex, "float16")()
    for position in range(toggles):
        ex.set(ex.layers[int((position + 0.5) / toggles * len(ex.layers))], "bfloat16")
        times[:] = [time.perf_counter()]
        ex._evaluator.run(ex.plan, watch=lambda _: times.append(time.perf_counter()))
        shares.append((times[1] - times[0]) / (time.perf_counter() - times[0]))
        ex.undo()
    return statistics.mean(shares)


def measure(name: str, device: str, options: argparse.Namespace) -> dict[str, str]:
    model, inputs = MODELS[name]()
    ex = explorer.load(model, inputs=inputs, device=device)
    on_cpu = device == "cpu"
    dtype = torch.float32 if on_cpu else torch.float16
    forward = forward_pass(model, inputs, "cpu" if on_cpu else "cuda", dtype)
    peers = {}
    if on_cpu and not options.no_peers:
        graph = exported(name, model, inputs)
        peers["PyTorch, with hooks that round and compare"] = pass_with_hooks(model, forward)
        peers["ONNX Runtime, float32 inference"] = onnx_runtime(graph, inputs, options.threads)
        peers["ONNX Runtime, converting to float16 and running"] = convert_and_rerun(
            graph, inputs, options.threads
        )
    formats = {} if options.no_narrow else NARROW
    for warm_up in peers.values():
        warm_up()
    # These compile the kernels, and calibrate the ranges of narrow inputs.
    whole_pass(ex, "bfloat16")()
    for narrow in ({}, *formats.values()):
        whole_pass(ex, "float16", **narrow)()

    clock = time.process_time if options.cpu_time and on_cpu else time.perf_counter
    watch = Stopwatch(forward, clock)
    for _ in range(options.rounds):
        watch.time("Whole float16 pass", whole_pass(ex, "float16"))
        for row, narrow in formats.items():
            watch.time(f"Whole pass with {row}", whole_pass(ex, "float16", **narrow))
        for row, peer in peers.items():
            watch.time(row, peer)
    figures = {row: statistics.median(ratios) for row, ratios in watch.ratios.items()}

    whole_pass(ex, "float16")()
    watch.ratios.clear()
    for position in range(options.toggles):
        # The middle of each equal stretch of the model.
        layer = ex.layers[int((position + 0.5) / options.toggles * len(ex.layers))]
        ex.set(layer, "bfloat16")
        watch.time("One toggle", ex.run)
        ex.undo()
        watch.time_briefly("Back to a plan seen before", ex.run)
    figures |= {row: statistics.mean(ratios) for row, ratios in watch.ratios.items()}
    ex.close()
    row = "First figures of 8 batches, as a share of the toggle"
    figures[row] = first_figures(model, inputs, device, 3)

    column = {row: f"{ratio:.{2 if ratio > 0.1 else 3}f}" for row, ratio in figures.items()}
    unit = f"PyTorch's {str(dtype).removeprefix('torch.')} forward pass"
    return {unit: f"1 ({statistics.median(watch.baselines) * 1000:.0f} ms)", **column}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def machine() -> str:
    """Name the processor, and the kernels that PyTorch, OpenBLAS and the engine chose for it."""
    blas = threadpoolctl.ThreadpoolController().select(internal_api="openblas").info()
    kernels = [
        f"PyTorch {torch.backends.cpu.get_cpu_capability()}",
        *{f"OpenBLAS {each['architecture']}" for each in blas},
        f"ours {32 * VECTOR} bits",
    ]
    return f"{processor()}, {torch.get_num_threads()} threads ({', '.join(kernels)})"


def print_table(corner: str, columns: dict[str, dict[str, str]]) -> None:
    print(f"\n| {corner} | {' | '.join(columns)} |")
    print(f"|{' --- |' * (len(columns) + 1)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="whole passes, for a median")
    parser.add_argument("--toggles", type=int, default=12, help="layers toggled, for a mean")
    parser.add_argument("--no-peers", action="store_true", help="skip hooks and ONNX Runtime")
    parser.add_argument("--no-narrow", action="store_true", help="skip int8, int4 and float8")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    threadpoolctl.threadpool_limits(options.threads)  # The engine takes as many as BLAS has.

    corners = {"cpu": machine()}
    if (has_gpu := explorer.demo().device == "gpu") and torch.cuda.is_available():
        corners["gpu"] = torch.cuda.get_device_name()
    elif has_gpu:
        print("The GPU is left out, since this build of PyTorch has no CUDA.")
    for device, corner in corners.items():
        print_table(corner, {name: measure(name, device, options) for name in options.models})
    libraries = (np, torch, onnxruntime)
    print("\n" + ", ".join(f"{each.__name__} {each.__version__}" for each in libraries))


if __name__ == "__main__":
    main()
