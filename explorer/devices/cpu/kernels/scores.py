"""All that is measured of a row of logits, while it is in the cache. Sums are in float64."""

import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import at, helper, inlined, kernel, prefetch
from explorer.devices.cpu.kernels.elementary import LOWEST_EXPONENT, exp_of_doubles
from explorer.devices.cpu.kernels.lanes import (
    WIDTH,
    doubles,
    fused,
    larger,
    largest,
    load,
    splat,
    total,
    where,
)
from explorer.devices.cpu.kernels.work_counter import claim

_AHEAD = 1024


@inlined
def _line(values: Any, start: int, length: int, spare: Any) -> Any:
    """Load WIDTH scores. Beyond the row's end they are minus infinity."""
    if start + WIDTH <= length:
        return load(at(values, start))
    for lane in range(WIDTH):
        spare[lane] = values[start + lane] if start + lane < length else -np.inf
    return load(spare)


@helper
def _first(values: Any, length: int, peak: Any) -> int:
    start = 0
    while start + WIDTH < length and largest(load(at(values, start))) < peak:
        start += WIDTH
    while start + 1 < length and values[start] < peak:
        start += 1
    return start


@helper
def _compare_row(y: Any, reference: Any, length: int, floor: Any, spare: Any, row: Any) -> None:
    our_peaks = their_peaks = splat(np.float32(-np.inf))
    none = counts = errors = sums = splat(0.0)
    for start in range(0, length, WIDTH):
        ours, theirs = _line(y, start, length, spare), _line(reference, start, length, spare)
        prefetch(at(y, start + _AHEAD))
        prefetch(at(reference, start + _AHEAD))
        our_peaks, their_peaks = larger(our_peaks, ours), larger(their_peaks, theirs)
        counted = theirs > floor
        counts = counts + where(counted, splat(1.0), none)
        errors = errors + where(counted, doubles(ours) - doubles(theirs), none)
        sums = sums + where(counted, doubles(theirs), none)
    our_peak, their_peak, count = largest(our_peaks), largest(their_peaks), total(counts)
    mean_error, mean = total(errors) / max(count, 1), total(sums) / max(count, 1)

    errors = squares = excesses = masses = gaps = none
    for start in range(0, length, WIDTH):
        ours, theirs = _line(y, start, length, spare), _line(reference, start, length, spare)
        error = where(theirs > floor, doubles(ours) - doubles(theirs) - mean_error, none)
        centred = where(theirs > floor, doubles(theirs) - mean, none)
        errors, squares = fused(error, error, errors), fused(centred, centred, squares)
        log_q, log_p = doubles(ours) - our_peak, doubles(theirs) - their_peak
        p = exp_of_doubles(log_p)
        # The difference of the two totals is summed by itself, which keeps a small divergence.
        excesses, masses = excesses + (exp_of_doubles(log_q) - p), masses + p
        gaps = fused(p, where(log_p < LOWEST_EXPONENT, none, log_p - log_q), gaps)
    mass, excess = total(masses), total(excesses)
    row[2], row[3] = total(errors), total(squares)
    row[0], row[1] = row[2] + count * mean_error**2, row[3] + count * mean**2
    if count < length and floor == -np.inf:
        row[1] = np.inf
    row[4] = total(gaps) / mass + math.log1p(excess / mass)
    row[5] = our_peak + math.log(mass + excess)
    row[6], row[7] = _first(y, length, our_peak), _first(reference, length, their_peak)


@kernel
def compare(y: Any, reference: Any, floor: float, found: Any, each: int, counter: Any) -> None:
    """Fill a row of ``found`` for each, as ScoreRows has them. A part is ``each`` rows."""
    length, spare = y.shape[1], np.empty(WIDTH, np.float32)
    part = claim(counter)
    while part >= 0:
        for row in range(part * each, min((part + 1) * each, len(y))):
            ours, theirs = at(y, row * length), at(reference, row * length)
            target = at(found, row * found.shape[1])
            _compare_row(ours, theirs, length, np.float32(floor), at(spare, 0), target)
        part = claim(counter)
