"""Measuring long rows of logits on their device, so that only a few numbers for each leave it."""

import math

import numpy as np

from explorer.devices import device_of
from explorer.devices.statistics import ScoreRows, Statistics
from explorer.objectives.parts import WHOLE, Layout, Part, Parts
from explorer.runtime.runner import Outputs

_FEWEST_CLASSES = 32  # Shorter rows are hardly longer than their figures.
_CENTRED = Part(centred=True)


def score_rows(outputs: Outputs, name: str, layout: Layout) -> ScoreRows | None:
    """Return the figures of an output, in the shape of its leading axes.

    None means that its values must be read: it is something else, or has NaN or infinity.
    """
    if name not in outputs.shared:
        outputs.shared[name] = _measured(outputs, name, layout)
    found: ScoreRows | None = outputs.shared[name]
    return found


def _measured(outputs: Outputs, name: str, layout: Layout) -> ScoreRows | None:
    y, reference = outputs.run.resident[name], outputs.reference.resident[name]
    device, shape = device_of(y, reference), reference.shape
    if not layout.has_scores or layout.pieces or y.shape != shape or y.size < device.fuses_from:
        return None
    has_rows = layout.description.axis == len(shape) - 1 > (layout.real is not None)
    if not has_rows or shape[-1] < _FEWEST_CLASSES or max(y.itemsize, reference.itemsize) > 4:
        return None
    y, reference = (device.upload(x).reshape(-1, shape[-1]) for x in (y, reference))
    table = device.compare_scores(y, reference, -math.inf if layout.floor is None else layout.floor)
    if not np.isfinite(table).all():
        return None
    rows = ScoreRows(*table.T.reshape(-1, *shape[:-1]))
    return rows._replace(
        divergence=np.maximum(rows.divergence, 0),
        top=rows.top.astype(np.intp),
        reference_top=rows.reference_top.astype(np.intp),
    )


def sums_by_sample(rows: ScoreRows, real: np.ndarray | None) -> dict[Part, np.ndarray]:
    """Return what ``Layout.by_sample`` does."""
    sums = np.stack(rows[:4])
    if real is not None:
        sums[:, ~real] = 0
    sums = sums.reshape(4, sums.shape[1], -1).sum(2)
    return {WHOLE: sums[:2], _CENTRED: sums[2:]}


def parts_of(rows: ScoreRows, real: np.ndarray | None) -> Parts:
    """Return the sums of ``Layout.compare``."""
    sums = {part: each.sum(1).tolist() for part, each in sums_by_sample(rows, real).items()}
    return {
        part: Statistics(squared_error=error, squared_reference=norm, scale=1)
        for part, (error, norm) in sums.items()
    }
