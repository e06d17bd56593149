"""What ``explorer.apply`` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from explorer.errors import listing


@dataclass(frozen=True, repr=False)
class Applied:
    """What ``apply`` did. Printing it says all of this."""

    summary: str
    drift: float | None  # That of PyTorch's own run, if there were inputs.
    unfollowed: Mapping[str, tuple[str, ...]]  # The layers that depart from the plan, by reason.
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [self.summary]
        if self.drift is not None:
            lines.append(f"Drift in PyTorch: {self.drift:.3g}.")
        if self.unfollowed:
            lines.append(departures(self.unfollowed))
        return "\n".join([*lines, *self.notes])


def departures(unfollowed: Mapping[str, tuple[str, ...]]) -> str:
    lines = [f"- {listing(layers)}. {reason}." for reason, layers in unfollowed.items()]
    return "\n".join(["Eager PyTorch cannot follow the plan in these layers:", *lines])
