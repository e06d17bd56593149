"""What a target's own runtime measured of an export."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from explorer.errors import listing


@dataclass(frozen=True, kw_only=True, repr=False)
class Runtime:
    """One file's figures, with the runtime's default options, but on one thread."""

    machine: str  # The runtime's version, and the processor.
    time: float  # Seconds for the first batch: the least of several runs.
    memory: int  # Bytes by which loading and running the file raised the resident memory.
    kernels: Mapping[str, int]  # How many of each operator ran, after the runtime's optimiser.
    integer_kernels: Mapping[str, int]  # The products and adds among those that are on integers.
    float_layers: tuple[str, ...]  # Those with a product that got no integer kernel.
    drift: float = math.nan  # Over all inputs, by the same rule as a run's.
    float32: "Runtime | None" = None  # The same for the model in float32, timed in turns with it.
    # For each layer with products, its share of the time, with the operators that follow it.
    shares: Mapping[str, float] = field(default_factory=dict)

    @property
    def time_ratio(self) -> float | None:
        """Its time over that of the float32 file."""
        return self.time / self.float32.time if self.float32 else None

    def __repr__(self) -> str:
        time, memory = f"{self.time * 1e3:.3g} ms", f"{self.memory / 1e6:,.0f} MB"
        if wide := self.float32:
            time += f" ({self.time / wide.time:.2f} of float32's)"
            memory += f" ({wide.memory / 1e6:,.0f} MB in float32)"
        drift = "" if math.isnan(self.drift) else f"drifts by {self.drift:.2g}, "
        text = f"In {self.machine}, it {drift}takes {time} for the first batch, and holds {memory}."
        if self.integer_kernels:
            counts = [f"{count} {name}" for name, count in self.integer_kernels.items()]
            text += f" Its integer kernels are {', '.join(counts)}."
            if self.float_layers:
                text += f" Left in float: {listing(self.float_layers, 3)}."
        return text
