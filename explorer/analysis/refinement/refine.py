"""``Explorer.refine``: fitting a plan, and keeping that only if the whole model gains."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.refinement.refiner import Refiner
from explorer.analysis.refinement.sites import sites_of
from explorer.analysis.result import Result, with_first_note
from explorer.errors import PlanError
from explorer.objectives.base import Objective
from explorer.plan.calibration import BALANCE, BIAS, METHODS, ROUNDING, Refinement
from explorer.plan.plan import Plan, with_refinement
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.compile import compile_formats
from explorer.runtime.worker import Cancel

# If all methods together do not help the model, each of the later ones is tried alone.
_ATTEMPTS = (METHODS, (ROUNDING,), (BALANCE,))
_FEW = 16  # Held-out samples.
_MARGIN = 0.98  # A smaller gain may be chance.
_DESCRIPTIONS = {
    BALANCE: "balanced",
    ROUNDING: "rounded with compensation",
    BIAS: "biases corrected",
}


@dataclass(frozen=True)
class Refined:
    result: Result  # With `message` as its first note.
    helped: bool
    message: str


def refine(
    evaluator: Evaluator,
    refiner: Refiner,
    plan: Plan,
    cancelled: Cancel,
    report: Callable[[str], None],
) -> Refined:
    engine = evaluator.engine
    # What came fitted with an export stays so.
    is_refined = engine.calibrator.needs_fitting(plan)
    plain = engine.calibrator.calibrated(
        with_refinement(plan, Refinement()) if is_refined else plan
    )
    compiled = compile_formats(evaluator.graph, plain)
    if not any(step.narrows for step in compiled.steps):
        raise PlanError(
            "The plan has no narrow format for weights or inputs, so there is nothing to refine. "
            'Set one first, as in ex.set("*", "int4").'
        )
    if not any(sites_of(compiled)):
        return _told(
            evaluator.run(plan, cancelled),
            False,
            "Nothing was refined: the narrow weights came fitted from an export, or belong to no "
            "matrix product, convolution or embedding that can be refined.",
        )
    data = refiner.data
    checked = f"{data.count(held_out=True)} calibration samples that were held out of the fitting"
    tried: list[set[str]] = []
    for methods in _ATTEMPTS:
        if tried and not tried[0] > set(methods):
            continue
        refined = engine.calibrator.calibrated(
            with_refinement(plain, Refinement(methods)),
            cancelled,
            lambda share: report(f"{share:.0%}"),
        )
        fits = [fit for fit in refined.calibration.refinement.fits if fit.methods and fit.key]
        tried.append({method for fit in fits for method in fit.methods})
        if not fits:
            continue
        report("checking")
        (before, *old), (after, *new) = _held_out_errors(
            evaluator, refiner, (plain, refined), cancelled
        )
        if after < _MARGIN * before and all(map(operator.le, new, old)):
            counts = Counter(method for fit in fits for method in fit.methods)
            done = ", ".join(f"{counts[m]} {_DESCRIPTIONS[m]}" for m in METHODS if counts[m])
            name, power = ("drift", 1) if refiner.gatherer.is_drift else ("KL divergence", 2)
            return _told(
                evaluator.run(refined, cancelled),
                True,
                f"Refined {len(fits)} weights on {data.count(held_out=False)} samples: {done}. On "
                f"{checked}, the {name} fell from {before**power:.2g} to {after**power:.2g}.",
            )
    message = f"Refining did not help on the {checked}, so the weights stay as they were."
    if data.count(held_out=True) < _FEW:
        message += " More calibration data may let it."
    return _told(evaluator.run(plain, cancelled), False, message)


def _told(result: Result, helped: bool, message: str) -> Refined:
    return Refined(with_first_note(result, message), helped, message)


def _held_out_errors(
    evaluator: Evaluator, refiner: Refiner, plans: Sequence[Plan], cancelled: Cancel
) -> list[list[float]]:
    """Return each plan's objective, and then the drift if that covers further outputs."""
    gatherer, engine = refiner.gatherer, evaluator.engine
    objectives: list[Objective[Any]] = [gatherer.objective]
    if len(gatherer.objective.ports) < len(gatherer.drift.ports):
        objectives.append(gatherer.drift)
    totals = [[list[object]() for _ in objectives] for _ in plans]
    with engine.lock:
        programs = [engine.program(plan) for plan in plans]
        for program in programs:
            engine.worker.mark_recent(program)  # So that their weights' copies are kept.
        for number, piece in enumerate(refiner.data.pieces):
            if piece.is_held_out:
                reference = gatherer.expected(number)
                for program, own in zip(programs, totals, strict=True):
                    if cancelled():
                        raise Cancelled
                    outputs = gatherer.outputs(
                        number, gatherer.run(program, piece.feeds), reference
                    )
                    for objective, found in zip(objectives, own, strict=True):
                        found.append(objective.reduce(outputs))
    errors = [
        [x.error(x.combine(found)) for x, found in zip(objectives, own, strict=True)]
        for own in totals
    ]
    return [[math.inf if math.isnan(each) else each for each in own] for own in errors]
