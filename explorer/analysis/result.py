"""What a run found."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from explorer.analysis import layer_table
from explorer.analysis.diagnostics.findings import Finding
from explorer.analysis.memory import Memory
from explorer.formats.floats import FloatFormat
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.runtime.inference import Inference
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike


@dataclass(frozen=True, kw_only=True)
class LayerResult:
    kind: str  # Its operators.
    dtype: FloatFormat
    precision: Precision
    effective: Precision  # The same, without the narrow formats that have no effect on it.
    shape: tuple[int, ...]  # Of its output, for the first batch.
    bytes: int  # Of its parameters.
    output_bytes: int  # For the first batch.
    drift: float  # Of its worst output, with the error that it inherits.
    inherited: float  # The worst drift among the outputs of other layers that it reads.
    headroom: float  # How many times larger its values could be. Below 1, they do not fit.
    absmax: float  # The largest magnitude that any of its operators gives, before rounding.
    overflows: int  # Values that became infinite here.
    clipped: int  # Values that its formats for weights and inputs clipped.
    nans: int  # NaNs in its outputs, inherited or not.
    # False if no sample got there in both this run and the reference. The drift is then NaN.
    measured: bool = True
    _own: Callable[[], float] = field(repr=False, compare=False)

    @property
    def own(self) -> float:
        """The error that it adds itself: its drift when it is fed the reference's values.

        It is measured on first use, for all layers whose formats are new.
        """
        return self._own()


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
