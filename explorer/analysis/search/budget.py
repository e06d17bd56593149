"""What a plan must meet."""

import math
import numbers
from dataclasses import dataclass, fields

from explorer.analysis.result import Result, format_bytes
from explorer.errors import InputError
from explorer.objectives.samplewise import ACCURACY_DROP, DRIFT, KL, METRIC_DROP

TITLES = {
    DRIFT: "drift",
    KL: "KL divergence",
    ACCURACY_DROP: "drop in accuracy",
    METRIC_DROP: "drop in the metric",
}


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_drift: float | None = None
    max_kl: float | None = None
    max_accuracy_drop: float | None = None
    max_metric_drop: float | None = None
    max_bytes: float | None = None

    def __post_init__(self) -> None:
        given = self._given()
        for name, value in given.items():
            if (
                isinstance(value, bool)
                or not isinstance(value, numbers.Real)
                or not 0 <= value < math.inf
            ):
                raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
        if (self.max_accuracy_drop or 0) >= 1:
            raise InputError("max_accuracy_drop is a share of the samples: 0.01 for one point.")

    @property
    def limits(self) -> dict[str, float]:
        """The limits on errors, by their measures."""
        return {n.removeprefix("max_"): x for n, x in self._given().items() if n != "max_bytes"}

    def check_searchable(self) -> None:
        given = self._given()
        if not given or (self.max_bytes is not None and len(given) > 1):
            raise InputError(
                "Give either max_bytes, or any of max_drift, max_kl, max_accuracy_drop and "
                "max_metric_drop."
            )

    def check_measurable(self, reference: Result, labels: str) -> None:
        if self.max_kl is not None and reference.kl_divergence is None:
            raise InputError("max_kl needs an output of class or token scores. Use max_drift.")
        if self.max_accuracy_drop is not None and reference.accuracy is None:
            raise InputError(f"max_accuracy_drop needs labels. Pass them as {labels}.")
        if self.max_metric_drop is not None and reference.metric is None:
            raise InputError("max_metric_drop needs a metric. Pass it to load, as metric=.")

    def holds(self, result: Result) -> bool:
        # A drop is a difference of two means, which must not fail by their last bits.
        return is_measured(result) and all(
            spent <= limit + 1e-12 * ("drop" in name)
            for name, spent, limit in self._spending(result)
        )

    def __str__(self) -> str:
        return " and ".join(
            f"{name} of {format_bytes(value) if name == 'max_bytes' else format(value, 'g')}"
            for name, value in self._given().items()
        )

    def _given(self) -> dict[str, float]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def _spending(self, result: Result) -> list[tuple[str, float, float]]:
        spent = {
            "max_drift": result.drift,
            "max_kl": result.kl_divergence or 0,
            "max_accuracy_drop": (result.reference_accuracy or 0) - (result.accuracy or 0),
            "max_metric_drop": (result.reference_metric or 0) - (result.metric or 0),
            "max_bytes": result.memory.parameters,
        }
        return [(name, spent[name], limit) for name, limit in self._given().items()]


def is_measured(result: Result) -> bool:
    """Whether the data shows the effect of every format in a result's plan."""
    return not (math.isnan(result.drift) or result.unmeasured)
