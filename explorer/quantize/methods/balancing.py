"""Moving an activation's large channels into the weights, and choosing its range.

This is SmoothQuant (Xiao et al. 2023), and between convolutions channel equalisation (Nagel et al.
2019). The strength is measured for each activation.
"""

import functools
from collections.abc import Sequence

import numpy as np

from explorer.devices import Array
from explorer.formats.balance import FACTOR_DTYPE
from explorer.formats.layout import QuantLayout
from explorer.formats.quantized import QuantFormat
from explorer.quantize.methods.compensation import input_feedback
from explorer.quantize.problem import UNSCALED, Candidate, Problem, Scaling
from explorer.quantize.rows import as_matrices, weight_balance
from explorer.quantize.scales import fake_quantize

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 0.9, 1)
_WIDER, _NARROWER = (1.2, 1.4, 1.8, 2.5), (0.85, 0.7, 0.55, 0.4, 0.25)  # Than the range seen.
_LARGEST_FACTOR = 2**8
_WORTHWHILE = 0.95  # Of the error. Factors cost bytes, and a runtime may have to apply them.


def best_scaling(
    problems: Sequence[Problem],
    weights: QuantFormat | None,
    inputs: QuantFormat,
    *,
    compensates: bool,
) -> Scaling:
    """Choose one scaling for the products that share an activation, so that it can be folded."""
    costs = [_input_costs(each, compensates) for each in problems] if weights else []

    @functools.cache
    def of_inputs(scaling: Scaling) -> float:
        return sum(each.error(Candidate(scaling=scaling), inputs) for each in problems)

    @functools.cache
    def total(scaling: Scaling) -> float:
        pairs = zip(problems, costs, strict=False)
        own = (_weight_error(each, weights, scaling, cost) for each, cost in pairs if weights)
        return of_inputs(scaling) + sum(own)

    def with_room(scaling: Scaling) -> float:
        """Predict the total if the range is widened as far as pays, without trying that."""

        def clipping(reach: float) -> float:
            return sum(each.clipping(inputs, Scaling(scaling.factors, reach)) for each in problems)

        rounding, power = of_inputs(scaling) - clipping(1), 2 * inputs.element.is_integer
        least = min(rounding * reach**power + clipping(reach) for reach in (1, *_WIDER))
        return total(scaling) - of_inputs(scaling) + least

    def with_best_reach(scaling: Scaling) -> tuple[float, Scaling]:
        others = [
            Scaling(scaling.factors, reach) for reach in (_WIDER + _NARROWER) * inputs.is_static
        ]
        errors = {each: of_inputs(each) for each in (scaling, *others)}
        chosen = min(errors, key=errors.__getitem__)
        return total(scaling) - errors[scaling] + errors[chosen], chosen

    sizes, norms = _channel_sizes(problems)
    strongest = min((Scaling(_factors(sizes, norms, each)) for each in _STRENGTHS), key=with_room)
    (plain, unbalanced), (error, balanced) = map(with_best_reach, (UNSCALED, strongest))
    return balanced if error < _WORTHWHILE * plain else unbalanced


def _channel_sizes(problems: Sequence[Problem]) -> tuple[np.ndarray, np.ndarray]:
    """Return how large each channel is in the activation, and in the weights."""
    low, high = problems[0].extremes
    sizes = np.maximum(-low, high).astype(np.float64)
    squares = sum(each.channel_costs for each in problems)
    # A channel that is quiet in this data may not be so in other data.
    return tuple(x / (x.mean() or 1) + 0.05 for x in (sizes, np.sqrt(squares)))  # type: ignore[return-value]


def _factors(sizes: np.ndarray, norms: np.ndarray, strength: float) -> np.ndarray:
    exponents = strength * np.log(sizes) - (1 - strength) * np.log(norms)
    factors = np.exp(exponents - exponents.mean()).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return np.asarray(factors.astype(FACTOR_DTYPE), np.float32)


def _input_costs(problem: Problem, compensates: bool) -> np.ndarray:
    """Return what a weight's squared error costs for each (group, input)."""
    hessian, centred = problem.inputs, problem.has_bias
    if not compensates or hessian.upper is None:
        return hessian.diagonal
    groups = range(problem.use.groups)
    return np.stack([input_feedback(hessian, g, centred=centred).remainder for g in groups])


def _weight_error(problem: Problem, fmt: QuantFormat, scaling: Scaling, costs: np.ndarray) -> float:
    """Predict a balanced weight's error from how coarse its steps are, without fitting it."""
    use, weight, device = problem.use, problem.weight, problem.device
    factors: Array = np.float32(1)
    if scaling.factors is not None:
        factors = device.upload(weight_balance(use, scaling.factors).shaped(weight.shape))
    layout = QuantLayout.of_weight(fmt.for_inputs, use.axes)
    errors = fake_quantize(device, weight * factors, layout) / factors - weight
    columns = problem.column_sums(problem.output_shares, device.xp.square(as_matrices(use, errors)))
    return float((columns * costs).sum(dtype=np.float64))
