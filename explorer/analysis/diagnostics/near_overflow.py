"""The warning for a run that only its own rounding kept within range."""

from collections.abc import Mapping, Sequence

from explorer.analysis.diagnostics.findings import Finding
from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.errors import listing


def near_overflow(layers: Mapping[str, LayerResult], findings: Sequence[Finding]) -> str | None:
    """Return a warning if a headroom is below 1 and no finding says so."""
    if any(not each.harmless for each in findings) or any(
        layer.overflows for layer in layers.values()
    ):
        return None
    explained = {path for each in findings for path in (each.layer, *each.others)}
    paths = [path for path in layers if layers[path].headroom < 1 and path not in explained]
    if not paths:
        return None
    return (
        f"The reference's values do not fit the dtype of {listing(paths, 3)}. This run's differ "
        "and happen to fit, but other inputs may overflow: use Fix."
    )
