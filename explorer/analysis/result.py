"""What a run found."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.analysis import layer_table
from explorer.analysis.diagnostics.findings import Finding
from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.analysis.memory import Memory
from explorer.plan.plan import Plan
from explorer.runtime.inference import Inference
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    plan: Plan
    drift: float  # Of the worst float output, over all batches. NaN if it is unmeasured.
    output_drifts: Mapping[str, float]  # Of each output that it takes account of.
    unmeasured: tuple[str, ...]  # Layers that the plan changes, though no sample shows the effect.
    outputs: dict[str, np.ndarray]  # For the first batch, with 16-bit values as float32.
    reference: dict[str, np.ndarray]
    agreement: float | None  # How often the top class is the reference's; None without classes.
    accuracy: float | None  # None without labels.
    reference_accuracy: float | None
    kl_divergence: float | None  # From the reference, in nats a position; None without scores.
    cosine: float | None  # The mean for an embedding's vectors; None without one.
    metric: float | None  # The mean of the user's own; None without one.
    reference_metric: float | None
    measured: Mapping[str, str]  # The output that "agreement", "kl_divergence" or "cosine" is of.
    layers: Mapping[str, LayerResult]
    memory: Memory
    reference_memory: Memory
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]  # What a reader must know to trust the figures.
    seconds: float  # That this run took, statistics included. It is no inference time.
    recomputed: int  # How many layers this run computed; the rest were cached.
    device: str  # The library and the hardware.
    _inference: Callable[[], Inference | None]

    @property
    def inference(self) -> Inference | None:
        """On a GPU, the plan's own ``peak_bytes`` and ``seconds``, measured on first use."""
        return self._inference()

    def to_dataframe(self) -> Any:
        """Return the layers as a pandas DataFrame, indexed by path."""
        return layer_table.as_dataframe(self.layers)

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the layers as CSV. An apostrophe goes before a name that would be a formula.

        Replacing a file that is not an earlier table of layers needs ``overwrite``.
        """
        destination = Destination(path, layer_table.LAYER_TABLE, overwrite)
        destination.check()  # Measuring the layers' own errors takes a while.
        destination.write(layer_table.as_csv(self.layers).encode("utf-8-sig", "replace"))

    def __repr__(self) -> str:
        agreement = "" if self.agreement is None else f", top-1 agreement {self.agreement:.1%}"
        share = self.memory.parameters / (self.reference_memory.parameters or 1)
        return (
            f"<Result: drift {format_drift(self.drift)}{agreement}, parameters "
            f"{format_bytes(self.memory.parameters)} ({share:.0%} of the reference)>"
        )


def format_drift(drift: float, digits: int = 2) -> str:
    return "unmeasured" if math.isnan(drift) else f"{drift:.{digits}g}"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
