"""Running an export in ONNX Runtime's CPU provider, and describing how it behaved."""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from explorer.graph.graph import Graph
from explorer.targets.onnx import runtime_process
from explorer.targets.onnx.distance import distance

Outputs = Mapping[str, np.ndarray]

_TIMEOUT = 600  # Seconds.
_NOISE = 1e-4  # Sums in another order differ by less.
# Session options that undo what the optimiser changes, each with the operator that calls for it.
# Its products with narrow weights round the activations to 8 bits too, and its int8 products
# saturate on some x86 processors.
_OPTIONS = {
    "session.qdq_matmulnbits_accuracy_level": "DequantizeLinear",
    "session.x64quantprecision": "QuantizeLinear",
    "session.qdq_matmulnbits_accuracy_level and session.x64quantprecision": "QuantizeLinear",
}


@dataclass
class Attempt:
    loads: bool = False
    error: str = ""
    distance: float | None = None  # From the run's outputs.
    drift: float = 0  # From the reference, by the run's own rule.

    def drifts_more_than(self, drift: float) -> bool:
        return self.drift > 2 * drift + _NOISE

    def is_worse_than(self, other: "Attempt") -> bool:
        """Drift counts too, since large values can hide the ruin of small ones from a distance."""
        is_further = (self.distance or 0) > max(_NOISE, 2 * (other.distance or 0))
        return bool(self.error) or is_further or self.drifts_more_than(other.drift)


@dataclass(frozen=True)
class RuntimeCheck:
    plain: Attempt  # With the optimiser off.
    optimised: Attempt
    remedy: str | None  # If the optimiser does harm.
    drift: float  # Of the run, on the same batch.
    uncompared: int  # How many outputs depend on random draws.


def _repeatable_outputs(graph: Graph) -> list[str]:
    """Return the names of the outputs that depend on no random operator."""
    random: set[str] = set()
    for unit in graph.units:
        draws = any(graph.nodes[index].operator.draws for index in unit.nodes)
        if draws or not random.isdisjoint(unit.inputs):
            random.update(unit.outputs)
    return [port.name for port in graph.outputs if port.tensor not in random]


def try_in_runtime(
    path: Path,
    graph: Graph,
    feeds: Sequence[np.ndarray] | None,
    expected: Outputs,
    drift_of: Callable[[Outputs], float],
    operators: Collection[str],
) -> RuntimeCheck | None:
    """Run a file and compare the outputs that are not random. None without ONNX Runtime."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    compared = {name: expected[name] for name in _repeatable_outputs(graph)}

    def measure(arrays: Iterable[np.ndarray]) -> tuple[float | None, float]:
        found = {name: y for name, y in zip(expected, arrays, strict=True) if name in compared}
        if not found:
            return None, 0
        fits = all(y.shape == compared[name].shape for name, y in found.items())
        return distance([*compared.values()], [*found.values()]), drift_of(
            found
        ) if fits else np.inf

    with tempfile.TemporaryDirectory() as folder:
        if feeds is not None:
            np.savez(Path(folder, "inputs.npz"), *feeds)
        attempt, remedy = partial(_attempts, path, folder, measure), None
        plain, optimised = attempt(["plain", "optimised"]).values()
        if not plain.error and optimised.is_worse_than(plain):
            remedy = "Set graph_optimization_level to ORT_DISABLE_ALL"
            options = [mode for mode, operator in _OPTIONS.items() if operator in operators]
            for mode, found in (attempt(options) if options else {}).items():
                if found.distance is not None and not found.is_worse_than(plain):
                    remedy = f"Set {mode} to '1' with add_session_config_entry"
                    break
    return RuntimeCheck(plain, optimised, remedy, drift_of(compared), len(expected) - len(compared))


def _attempts(
    path: Path, folder: str, measure: Callable[..., tuple[float | None, float]], modes: list[str]
) -> dict[str, Attempt]:
    attempts = {mode: Attempt() for mode in modes}
    lines, failure = _run_script(path, folder, modes)
    for facts in (json.loads(line) for line in lines if line.startswith('{"mode"')):
        attempt = attempts[facts["mode"]]
        attempt.loads |= facts.get("loads", False)
        attempt.error = _gist(facts.get("error", ""), path)
    for mode, attempt in attempts.items():
        if (file := Path(folder, f"{mode}.npz")).exists() and not attempt.error:
            with np.load(file) as saved:
                attempt.distance, attempt.drift = measure(saved.values())
        else:
            attempt.error = attempt.error or failure
    return attempts


def describe(check: RuntimeCheck | None, *, has_float16: bool) -> list[str]:
    if check is None:
        return ["ONNX Runtime is not installed, so whether it loads there is not known."]
    plain, optimised, name = check.plain, check.optimised, "ONNX Runtime's CPU provider"
    if not plain.loads:
        return [f"It does not load in {name}: {plain.error}."]
    notes = [f"It loads in {name}."]
    if plain.error:
        notes.append(f"It failed on the first batch there: {plain.error}.")
    elif plain.distance is not None:
        notes.append(
            f"With the optimiser off, its outputs for the first batch are {_off(plain.distance)}."
        )
        if plain.distance > _NOISE or plain.drifts_more_than(check.drift):
            notes[-1] += _drifts(plain, check)
    if check.uncompared and not plain.error:
        which = "its outputs" if plain.distance is None else f"{check.uncompared} of its outputs"
        notes.append(f"It draws its own random numbers there, so {which} could not be compared.")
    if check.remedy and optimised.distance is None:
        notes.append(f"With the default optimiser it fails: {optimised.error}. {check.remedy}.")
    elif check.remedy and optimised.distance is not None:
        drifts = _drifts(optimised, check) if optimised.drifts_more_than(plain.drift) else ""
        notes.append(
            f"The default optimiser changes the arithmetic: they are then "
            f"{_off(optimised.distance)}.{drifts} {check.remedy} to prevent that."
        )
    if has_float16:
        notes.append(
            "That provider computes most float16 operators in float32, which hides rounding and "
            "overflow that a GPU would show."
        )
    return notes


def _drifts(attempt: Attempt, check: RuntimeCheck) -> str:
    if np.isnan([attempt.drift, check.drift]).any():
        return ""
    return f" They drift by {attempt.drift:.2g} there and by {check.drift:.2g} here."


def _off(distance: float) -> str:
    if np.isfinite(distance):
        return f"{distance:.2g} from this run's"
    return "unlike this run's in shape, NaNs or infinities"


def _run_script(path: Path, folder: str, modes: list[str]) -> tuple[list[str], str]:
    """Run ``runtime_process``. Return its lines, and why it stopped if it did not finish."""
    command = [sys.executable, "-P", runtime_process.__file__, str(path), folder, *modes]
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
