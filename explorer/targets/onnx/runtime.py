"""Running exports in ONNX Runtime's CPU provider, with its default options."""

import contextlib
import json
import platform
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from explorer.formats.floats import BFLOAT16
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.ops.narrow import upcast_dtype
from explorer.targets.measurement import Runtime
from explorer.targets.onnx import runtime_process
from explorer.targets.onnx.model import Draft

Outputs = Mapping[str, np.ndarray]

_TIMEOUT = 600  # Seconds.
_INTEGER_PRODUCTS = frozenset(
    """ConvInteger DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits QAttention
    QGemm QLinearConv QLinearMatMul""".split()
)


@dataclass
class Attempt:
    """What came of running some files. The outputs can be read while it is open."""

    folder: Path
    graph: Graph
    loads: bool = False  # The first file.
    error: str = ""
    runtimes: list[Runtime] = field(default_factory=list)  # For each file, or for none.

    def outputs(self, file: int, batch: int) -> Outputs:
        with np.load(self.folder / f"outputs-{file}-{batch}.npz") as saved:
            return dict(zip((x.name for x in self.graph.outputs), saved.values(), strict=True))


@contextlib.contextmanager
def running(files: Mapping[Path, Draft], batches: Sequence[Outputs]) -> Iterator[Attempt]:
    """Run exports of one model on some batches, and time them in turns on the first."""
    graph = next(iter(files.values())).compiled.graph
    dtypes = [port.dtype for port in (*graph.inputs, *graph.outputs)]
    can_feed = all(dtype != BFLOAT16.dtype and upcast_dtype(dtype) == dtype for dtype in dtypes)
    with tempfile.TemporaryDirectory() as folder:
        attempt = Attempt(Path(folder), graph)
        for number, batch in enumerate(batches if can_feed else ()):
            with np.errstate(over="ignore"):
                feeds = [batch[port.name].astype(port.dtype) for port in graph.inputs]
            np.savez(attempt.folder / f"inputs-{number}.npz", *feeds)
        lines, failure = _run_script(folder, list(files))
        facts: dict[int | None, dict[str, Any]] = {}
        for each in (json.loads(x)["explorer"] for x in lines if x.startswith('{"explorer"')):
            facts.setdefault(each.get("model"), {}).update(each)
        general = facts.get(None, {})
        attempt.loads = 0 in facts
        attempt.error = failure
        if "error" in general:
            attempt.error = _gist(general["error"], next(iter(files))) or "it gave no reason"
        if can_feed and not attempt.error:
            machine = f"ONNX Runtime {general['version']} on {_processor()}"
            attempt.runtimes = [
                _runtime(machine, facts[i], x) for i, x in enumerate(files.values())
            ]
        yield attempt


def _runtime(machine: str, facts: Mapping[str, Any], draft: Draft) -> Runtime:
    graph = draft.compiled.graph
    products = Counter(graph.nodes[index].layer for index in operands_of(graph).activations)
    owners, fused, times = _owners(draft, products), Counter[str](), Counter[str]()
    for name, (op, microseconds) in facts["nodes"].items():
        # The optimiser names what it makes after a node or a tensor that it replaces.
        prefixes = (name[:length] for length in range(len(name), 0, -1))
        if layer := next(filter(None, map(owners.get, prefixes)), None):
            fused[layer] += op in _INTEGER_PRODUCTS
            times[layer] += microseconds
    kernels = dict(Counter(op for op, _ in facts["nodes"].values()).most_common())
    return Runtime(
        machine=machine,
        time=facts["time"],
        memory=facts["memory"],
        kernels=kernels,
        integer_kernels={
            op: count for op, count in kernels.items() if op in {*_INTEGER_PRODUCTS, "QLinearAdd"}
        },
        float_layers=tuple(
            str(path) for path, count in products.items() if fused[str(path)] < count
        ),
        shares={path: each / (times.total() or 1) for path, each in times.items()},
    )


def _owners(draft: Draft, products: Mapping[str | None, int]) -> dict[str, str]:
    """Give the names of nodes and tensors to their layer with products, or to the latest before."""
    owners, owner = dict[str, str](), next(iter(products), None)
    for node in draft.model.graph.node:
        layer = node.name[1:].rpartition("/")[0]
        if owner := (layer if layer in products else owner):
            owners.update(dict.fromkeys((node.name, *node.output), owner))
    return owners


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = named[1] if named else platform.processor() or platform.machine()
    return f"one core of {name}"


def _run_script(folder: str, paths: Sequence[Path]) -> tuple[list[str], str]:
    """Run ``runtime_process``. Return its lines, and why it stopped if it did not finish."""
    command = [sys.executable, "-P", runtime_process.__file__, folder, *map(str, paths)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"it had not finished after {_TIMEOUT} s"
    except OSError as error:
        output, failure = b"", f"its process could not start ({error.strerror})"
    else:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        stopped = f"its process ended with status {done.returncode} {last}".strip()
        output, failure = done.stdout, stopped if done.returncode else ""
    return output.decode(errors="replace").splitlines(), failure


def _gist(error: str, path: Path) -> str:
    """Leave out the error's code, the scratch file, and places in ONNX Runtime's own source."""
    error = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", error)
    error = error.replace(f"Load model from {path} failed:", "")
    error = re.sub(r"\S*onnxruntime\S*\.(cc|h):\d+ (.*?\)( const)? )?", "", error)
    return " ".join(error.split())[:300].rstrip(".")
