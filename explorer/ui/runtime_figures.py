"""What a target's runtime measured of a plan, as the figures of a job's outcome."""

import math

from explorer.analysis.result import format_bytes
from explorer.errors import listing
from explorer.targets.measurement import Runtime
from explorer.ui.appearance import format_drift
from explorer.ui.state import State
from explorer.ui.summary import Card

_NAMED_LAYERS = 4


def figures_of(runtime: Runtime | None, drift: float) -> State | None:
    """Return its figures beside float32's, and beside the ``drift`` of the run."""
    if runtime is None:
        return None
    cards, wide = [], runtime.float32
    if not math.isnan(runtime.drift):
        predicted = f"{format_drift(drift)} in the run"
        cards.append(Card("drift", "Drift there", format_drift(runtime.drift), predicted))
    time = f"{runtime.time_ratio:.2f} × float32's {_milliseconds(wide.time)}" if wide else ""
    memory = f"{format_bytes(wide.memory)} in float32" if wide else ""
    kernels, left = runtime.integer_kernels, runtime.float_layers
    counts = ", ".join(f"{count} {name}" for name, count in kernels.items())
    named = listing(left, _NAMED_LAYERS) if left else ""
    cards += [
        Card("time", "Time for the first batch", _milliseconds(runtime.time), time),
        Card("memory", "Resident memory", format_bytes(runtime.memory), memory),
        Card("kernels", "Integer kernels", str(sum(kernels.values())), counts),
        Card("float", "Layers left in float", str(len(left)), named),
    ]
    return {"machine": runtime.machine, "cards": [card._asdict() for card in cards]}


def without_figures(message: str, runtime: Runtime | None) -> str:
    """Take out the sentences that say the same as the figures."""
    if runtime is None:
        return message
    return message.replace(f"\n{runtime!r}", "").replace(f" {runtime!r}", "")


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"
