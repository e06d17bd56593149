"""Rounding in which each value makes up for the errors of those before it.

Along the inputs this is GPTQ (Frantar et al. 2022), with rows weighted by their gradients as in
GuidedQuant (Kim et al. 2025). Along the outputs it is YAQA (Tseng et al. 2025).
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.formats.elements import Element
from explorer.formats.layout import QuantLayout
from explorer.quantize import gguf_fitting
from explorer.quantize.feedback import cholesky, round_with_feedback
from explorer.quantize.pairs import with_fitting_pairs
from explorer.quantize.problem import Problem, Scaling
from explorer.quantize.rows import as_matrices, as_weight, weight_balance
from explorer.quantize.scales import best_scales, scales_of
from explorer.quantize.statistics import Hessian
from explorer.quantize.tensor import Draft, holder_of

_FLOOR = 0.01  # Of the diagonal's mean, added so that dead channels leave no Hessian singular.
# Correlations that few rows show are mostly chance. To weaken them, the diagonal grows by this
# factor times the root of the channels for each row.
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.3, 1.2


class Feedback(NamedTuple):
    order: np.ndarray  # The channels that matter most come first, and so get most made up for.
    upper: Array  # How much of each one's error goes to each later one. It is on the device.
    remainder: np.ndarray  # What each channel's error costs once later ones have made up for it.


def compensated(problem: Problem, layout: QuantLayout, scaling: Scaling, *, centred: bool) -> Draft:
    """Fit a weight. With ``centred``, the rows' mean is left for a bias to correct."""
    use, weight, hessian = problem.use, problem.weight, problem.inputs
    device, factors = problem.device, np.ones_like(hessian.diagonal)
    if scaling.factors is not None:
        layout = replace(layout, balance=(balance := weight_balance(use, scaling.factors)))
        weight = weight * device.upload(balance.shaped(weight.shape))
        factors = problem.per_input(scaling.factors)[:, 0]
    energies = hessian.diagonal / factors**2
    importance = _importance(problem, energies / energies.mean() + np.float32(_FLOOR), weight.shape)
    rounding = functools.partial(_rounded, problem, layout.format.element, factors, centred)
    if layout.format.super_block:
        return gguf_fitting.draft(use.weight, weight, layout, importance, rounding)
    if layout.format.scale.is_searched:
        scales = best_scales(weight, layout, importance)
    else:
        scales = scales_of(device, weight, layout)
    if layout.format.is_scaled:
        codes = rounding(weight, *scales.per_value(device, layout, weight.shape))
    else:
        codes = rounding(weight, device.xp.ones_like(weight))
    codes = with_fitting_pairs(codes, layout) if layout.paired else codes
    return Draft.of(use.weight, layout, scales, codes)


def _rounded(
    problem: Problem,
    element: Element,
    factors: np.ndarray,
    centred: bool,
    weight: Array,
    steps: Array,
    zeros: Array | None = None,
) -> Array:
    use, hessian, device = problem.use, problem.inputs, problem.device
    matrices = [x if x is None else as_matrices(use, x) for x in (weight, steps, zeros)]
    codes = device.xp.empty(as_matrices(use, weight).shape, holder_of(element))
    for group in range(use.groups):
        across = input_feedback(hessian, group, factors[group], centred=centred)
        down = None
        if problem.outputs and problem.outputs.upper is not None:
            down = _feedback(problem.outputs, group, _OUTPUT_DAMPING)
        outputs = slice(None) if down is None else device.upload(down.order)
        inputs, back = map(device.upload, (across.order, np.argsort(across.order)))
        arranged = (x if x is None else _arranged(x[group], outputs, inputs) for x in matrices)
        values, sizes, points = arranged
        found = round_with_feedback(
            values, sizes, points, across.upper, down and down.upper, element
        )
        codes[group, outputs] = found.astype(codes.dtype)[back].T
    return as_weight(use, codes, weight.shape)


def input_feedback(
    hessian: Hessian, group: int, factors: np.ndarray | None = None, *, centred: bool
) -> Feedback:
    return _feedback(hessian, group, _INPUT_DAMPING, factors, centred)


def _feedback(
    hessian: Hessian,
    group: int,
    damping: float,
    factors: np.ndarray | None = None,
    centred: bool = False,
) -> Feedback:
    """Factor a damped Hessian as U D Uᵀ, with U upper triangular."""
    device = device_of(hessian.upper)
    xp, upload = device.xp, device.upload
    own, mean = hessian.diagonal[group], hessian.mean[group] * math.sqrt(hessian.weight[group])
    diagonal = np.maximum(own - mean * mean, 0) if centred else own
    extra = damping * math.sqrt(len(own) / max(hessian.rows[group], 1)) * diagonal
    # Taking the mean away leaves float32's errors behind.
    extra += np.float32(1e-5) * own + (_FLOOR * diagonal.mean() or 1)
    backwards = np.argsort(diagonal if factors is None else diagonal / factors**2, kind="stable")
    places = upload(backwards)
    matrix = hessian.whole(group)[places].take(places, 1)
    if centred:
        matrix -= (column := upload(mean[backwards])[:, None]) * column.T
    while True:
        xp.fill_diagonal(matrix, upload((diagonal + extra)[backwards]))
        if (lower := cholesky(matrix)) is not None:
            break
        extra *= 10
    order, roots = backwards[::-1], lower.diagonal()[::-1].copy()
    upper = lower[::-1, ::-1] / roots
    if factors is not None:
        upper *= (ordered := upload(factors[order])) / ordered[:, None]
    xp.fill_diagonal(upper, 0)
    return Feedback(order, upper, np.square(device.download(roots))[np.argsort(order)])


def _importance(problem: Problem, energies: np.ndarray, shape: tuple[int, ...]) -> Array:
    """Return the energy of the input that each weight meets, ready to broadcast."""
    use, placed = problem.use, problem.device.upload(energies)
    if use.groups == 1 and not use.summed_first:
        return placed.reshape(shape[1:])
    outputs = problem.output_shares.shape[1]
    return as_weight(use, placed[:, None].repeat(outputs, 1), shape)


def _arranged(matrix: Array, outputs: Array | slice, inputs: Array) -> Array:
    """Return a copy of (outputs, inputs) as (inputs, outputs), both in the order of rounding."""
    return namespace(matrix).ascontiguousarray(matrix[outputs].T[inputs])
