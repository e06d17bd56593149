"""A script that measures models in ONNX Runtime. It runs apart, so that a crash loses nothing.

Its arguments are a folder and the models. It reads the batches ``inputs-N.npz`` there, writes
``outputs-MODEL-N.npz``, and prints its findings as lines of JSON.
"""

import ctypes
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

# The process's own time, except where that is too coarse.
_CLOCK = time.perf_counter if sys.platform == "win32" else time.process_time
_PROFILED = 3  # Runs. The first also allocates memory.
_TURNS, _MOST_RUNS, _SECONDS = 3, 20, 0.15  # The last two limit each model's turn.


def main(folder: Path, models: list[str]) -> None:
    import onnxruntime
    from onnxruntime.datasets import get_example

    files = sorted(folder.glob("inputs-*.npz"), key=lambda file: int(file.stem.partition("-")[2]))
    _report(version=onnxruntime.__version__)
    onnxruntime.set_default_logger_severity(4)
    # The first session also starts the runtime, whose memory is not the model's.
    onnxruntime.InferenceSession(get_example("mul_1.onnx"), None, ["CPUExecutionProvider"])
    sessions = []
    for number, model in enumerate(models):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.log_severity_level = bool(files), 4
        options.intra_op_num_threads = 1  # Threads wait for each other, so any load would count.
        options.profile_file_prefix = str(folder / f"profile-{number}")
        before = _resident()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        _report(model=number, loads=True)
        if files:
            feeds = _feeds(session, files[0])
            for _ in range(_PROFILED):
                session.run(None, feeds)
            _report(model=number, nodes=_nodes(Path(session.end_profiling())))
            _report(model=number, memory=max(_resident() - before, 0))
            sessions.append((session, feeds))
    times = [[_least_time(*each) for each in sessions] for _ in range(_TURNS)]
    for number, (session, _) in enumerate(sessions):
        for batch, file in enumerate(files):
            outputs = session.run(None, _feeds(session, file))
            np.savez(folder / f"outputs-{number}-{batch}.npz", *outputs)
        _report(model=number, time=min(each[number] for each in times))


def _resident() -> int:
    """Count the bytes in use, without the heap's gaps, which the next model could fill."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return int(psutil.Process().memory_info().rss)


def _feeds(session: Any, file: Path) -> dict[str, np.ndarray]:
    with np.load(file) as saved:
        return dict(zip((each.name for each in session.get_inputs()), saved.values(), strict=True))


def _nodes(profile: Path) -> dict[str, tuple[str, float]]:
    """Return each node's operator, and its least time in microseconds."""
    nodes: dict[str, tuple[str, float]] = {}
    for event in json.loads(profile.read_bytes()):
        if (name := event["name"].removesuffix("_kernel_time")) != event["name"]:
            least = min(event["dur"], nodes.get(name, ("", math.inf))[1])
            nodes[name] = event["args"]["op_name"], least
    return nodes


def _least_time(session: Any, feeds: dict[str, np.ndarray]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
        started = _CLOCK()
        session.run(None, feeds)
        times.append(_CLOCK() - started)
    return min(times)


def _report(**facts: Any) -> None:
    print(json.dumps({"explorer": facts}), flush=True)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2:])
    except Exception as error:  # ONNX Runtime's errors have no common base.
        _report(error=str(error))
