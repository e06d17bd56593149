"""Trying the methods on one weight, and keeping those that help on the held-out rows."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from explorer.formats.layout import QuantLayout
from explorer.formats.quantized import QuantFormat
from explorer.plan.calibration import BALANCE, BIAS, ROUNDING
from explorer.quantize.methods.bias import with_corrected_bias
from explorer.quantize.methods.compensation import compensated
from explorer.quantize.methods.nearest import nearest_values
from explorer.quantize.problem import UNSCALED, Candidate, Problem, Scaling
from explorer.quantize.rows import as_matrices, weight_balance
from explorer.quantize.scales import scales_of
from explorer.quantize.tensor import Draft, encode

_MARGIN = 1.02  # A further method must lower the squared error at least so much.
_CONFIDENCE = 0.97
_FEWEST_ROWS = 5  # Errors are too skewed for a t-test of fewer, and several candidates take it.


def best_candidate(
    problem: Problem,
    layout: QuantLayout | None,
    inputs: QuantFormat | None,
    scaling: Scaling,
    methods: Collection[str],
) -> Candidate:
    """Return the best of what ``methods`` allow. ``scaling`` is what balancing has proposed."""

    tried = [Candidate()]
    used: tuple[str, ...] = ()
    if scaling is not UNSCALED:
        used, is_same = (BALANCE,), layout is None or scaling.factors is None
        tried.append(
            Candidate(used, scaling, None if is_same else _balanced(problem, layout, scaling))
        )
    corrects = BIAS in methods and layout is not None
    if layout and ROUNDING in methods and problem.inputs.upper is not None:
        weight = compensated(problem, layout, scaling, centred=corrects)
        tried.append(Candidate((*used, ROUNDING), scaling, weight))
    # These come last, since each is a copy in float32.
    candidates = _with_differences(problem, layout, tried) if layout else tried
    if corrects:
        candidates += [with_corrected_bias(problem, each) for each in candidates]
    errors = {each: problem.row_errors(each, inputs) for each in candidates}
    unfitted = errors[candidates[0]]
    proven = [x for x in candidates if not x.methods or _is_lower(errors[x], unfitted)]
    best = min(proven, key=lambda x: errors[x].sum() * _MARGIN ** len(x.methods))
    return replace(best, difference=None)


def _with_differences(
    problem: Problem, layout: QuantLayout, tried: list[Candidate]
) -> list[Candidate]:
    plain = nearest_values(problem.use.weight, problem.weight, layout) - problem.weight
    found = (x.weight.values() - problem.weight if x.weight else plain for x in tried)
    return [
        replace(each, difference=as_matrices(problem.use, difference))
        for each, difference in zip(tried, found, strict=True)
    ]


def _is_lower(errors: np.ndarray, others: np.ndarray) -> bool:
    """Whether the rows' errors are lower than chance explains, by a paired t-test.

    Differences show a gain in the few rows that matter most, and ratios one that most rows share.
    """
    from scipy.special import stdtrit

    if len(errors) < _FEWEST_ROWS or not errors.sum() < others.sum():
        return False
    least = stdtrit(len(errors) - 1, _CONFIDENCE) / math.sqrt(len(errors))
    differences = others - errors
    ratios = differences / np.maximum(others + errors, np.finfo(float).tiny)
    return any(each.mean() > least * each.std(ddof=1) for each in (differences, ratios))


def _balanced(problem: Problem, layout: QuantLayout | None, scaling: Scaling) -> Draft:
    """Round a balanced weight to nearest."""
    assert layout
    assert scaling.factors is not None
    balance = weight_balance(problem.use, scaling.factors)
    values = problem.weight * problem.device.upload(balance.shaped(problem.weight.shape))
    scales = scales_of(problem.device, values, layout)
    codes = encode(values, layout, scales)
    return Draft.of(problem.use.weight, replace(layout, balance=balance), scales, codes)
