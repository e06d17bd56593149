"""What a run found."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from explorer.analysis import layer_table
from explorer.analysis.diagnostics.findings import Finding
from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.analysis.first_outputs import FirstOutputs
from explorer.analysis.memory import Memory
from explorer.objectives.samplewise import Losses
from explorer.plan.plan import Plan
from explorer.runtime.inference import Inference
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike

_TAIL = 0.05
_WIDE_DRIFT, _WIDE_ACCURACY = 1.5, 0.02  # A range is shown from this ratio, or difference, on.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    plan: Plan
    samples: int  # How many inputs the figures are of.
    drift: float  # Of the worst float output, over all batches. NaN if it is unmeasured.
    output_drifts: Mapping[str, float]  # Of each output that it takes account of.
    unmeasured: tuple[str, ...]  # Layers that the plan changes, though no sample shows the effect.
    agreement: float | None  # How often the top class is the reference's; None without classes.
    accuracy: float | None  # None without labels.
    reference_accuracy: float | None
    kl_divergence: float | None  # From the reference, in nats a position; None without scores.
    # These three are None unless it is a causal language model.
    kl_p99: float | None  # The 99th percentile of the positions' KL divergences.
    perplexity: float | None  # Of each input token that follows another, without padding.
    reference_perplexity: float | None
    cosine: float | None  # The mean for an embedding's vectors; None without one.
    metric: float | None  # The mean of the user's own; None without one.
    reference_metric: float | None
    measured: Mapping[str, str]  # The output that "agreement", "kl_divergence" or "cosine" is of.
    memory: Memory
    reference_memory: Memory
    findings: tuple[Finding, ...]
    seconds: float  # That this run took, statistics included. It is no inference time.
    recomputed: int  # How many layers this run computed; the rest were cached.
    device: str  # The library and the hardware.
    _inference: Callable[[], Inference | None]
    _layers: Callable[[], Mapping[str, LayerResult]]
    _notes: Callable[[], tuple[str, ...]]
    _outputs: FirstOutputs
    _reference: FirstOutputs
    _drifts: Sequence[Losses]  # Of each batch.
    _labels: int  # How many the accuracy is of.

    @property
    def layers(self) -> Mapping[str, LayerResult]:
        return self._layers()

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What a reader must know to trust the figures."""
        return self._notes()

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """Those of the first batch, with 16-bit values as float32."""
        return self._outputs.all

    @property
    def reference(self) -> dict[str, np.ndarray]:
        return self._reference.all

    @functools.cached_property
    def drift_range(self) -> tuple[float, float] | None:
        """Where the drift of many more such inputs lies, with 90% confidence. None without any."""
        losses = Losses.joined(self._drifts) if self._drifts else Losses()
        if losses.count < 2 or not (0 < self.drift < math.inf and 0 < losses.value < math.inf):
            return None
        low, high = (self.drift * x(_TAIL) / losses.value for x in (losses.lower, losses.upper))
        return min(low, self.drift), max(high, self.drift)

    @property
    def accuracy_range(self) -> tuple[float, float] | None:
        """The same for the accuracy, as Wilson's interval."""
        if self.accuracy is None:
            return None
        share, spread = self.accuracy, statistics.NormalDist().inv_cdf(_TAIL) ** 2 / self._labels
        half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + x) / (1 + spread) for x in (-half, half))
        return max(low, 0), min(high, 1)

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
        headline = f"drift {format_drift(self.drift)}{in_brackets(drift_doubt(self))}{agreement}"
        if language := language_figures(self):
            headline = (
                f"KL {language.kl} (99th percentile {language.kl_p99}), top-token agreement "
                f"{language.agreement}, perplexity {language.perplexity} (reference "
                f"{language.reference_perplexity})"
            )
        return (
            f"<Result: {headline}, parameters "
            f"{format_bytes(self.memory.parameters)} ({share:.0%} of the reference)>"
        )


def with_first_note(result: Result, note: str) -> Result:
    return replace(result, _notes=lambda: (note, *result.notes))


class Partial(NamedTuple):
    """The figures of the batches that a run has done so far."""

    done: int
    batches: int
    drift: float
    kl_divergence: float | None
    agreement: float | None


class LanguageFigures(NamedTuple):
    """The headline of a causal language model, as text."""

    kl: str
    kl_p99: str
    agreement: str
    perplexity: str
    reference_perplexity: str


def language_figures(result: Result) -> LanguageFigures | None:
    """Return None for any other model, and for a run that is unmeasured."""
    kl, tail, agreement = result.kl_divergence, result.kl_p99, result.agreement
    ours, theirs = result.perplexity, result.reference_perplexity
    if kl is None or tail is None or agreement is None or ours is None or theirs is None:
        return None
    if math.isnan(result.drift):
        return None
    shown = (f"{x:.2f}" if x < 1e6 else f"{x:.3g}" for x in (ours, theirs))
    return LanguageFigures(f"{kl:.3g}", f"{tail:.3g}", format_share(agreement), *shown)


def drift_doubt(result: Result) -> str:
    """Return the drift's range in words, if it is wide."""
    low, high = result.drift_range or (1, 1)
    return f"{low:.2g} to {high:.2g}" if high > _WIDE_DRIFT * low else ""


def accuracy_doubt(result: Result) -> str:
    low, high = result.accuracy_range or (0, 0)
    return f"{low:.0%} to {high:.0%}" if high - low > _WIDE_ACCURACY else ""


def in_brackets(doubt: str) -> str:
    return doubt and f" (likely {doubt})"


def format_drift(drift: float, digits: int = 2) -> str:
    return "unmeasured" if math.isnan(drift) else f"{drift:.{digits}g}"


def format_share(share: float) -> str:
    """Format a share, rounding nothing up to 100%."""
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
