"""What a run found about one layer."""

from collections.abc import Callable
from dataclasses import dataclass, field

from explorer.formats.floats import FloatFormat
from explorer.plan.precision import Precision


@dataclass(frozen=True, kw_only=True)
class LayerResult:
    kind: str  # Its operators.
    dtype: FloatFormat
    precision: Precision
    effective: Precision  # The same, without the narrow formats that have no effect on it.
    refined: tuple[str, ...] = ()  # The methods of refining that it kept: balance, gptq and bias.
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
