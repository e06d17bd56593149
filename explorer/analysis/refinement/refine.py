"""``Explorer.refine``: fitting a plan, and keeping that only if the whole model gains."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.refinement.refiner import Refiner
from explorer.analysis.refinement.sites import sites_of
from explorer.analysis.result import Result
from explorer.errors import PlanError
from explorer.plan.calibration import BALANCE, BIAS, METHODS, ROUNDING, Refinement
from explorer.plan.plan import Plan, with_refinement
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.compile import compile
from explorer.runtime.worker import Cancel

# If all methods together do not help the model, each of the later ones is tried alone.
_ATTEMPTS = (METHODS, (ROUNDING,), (BALANCE,))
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
    plain = engine.calibrator.calibrated(with_refinement(plan, Refinement()))
    compiled = compile(evaluator.graph, plain)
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
        fits = [fit for fit in refined.calibration.refinement.fits if fit.methods]
        tried.append({method for fit in fits for method in fit.methods})
        if not fits:
            continue
        report("checking")
        before, after = _held_out_errors(evaluator, refiner, (plain, refined), cancelled)
        if after < _MARGIN * before:
            counts = Counter(method for fit in fits for method in fit.methods)
            done = ", ".join(f"{counts[m]} {_DESCRIPTIONS[m]}" for m in METHODS if counts[m])
            name, power = ("drift", 1) if refiner.gatherer.is_drift else ("KL divergence", 2)
            return _told(
                evaluator.run(refined, cancelled),
                True,
                f"Refined {len(fits)} weights on {data.count(held_out=False)} samples: {done}. On "
                f"{checked}, the {name} fell from {before**power:.2g} to {after**power:.2g}.",
            )
    message = f"Refining did not help on the {checked}, so the weights are rounded to nearest."
    return _told(evaluator.run(plain, cancelled), False, message)


def _told(result: Result, helped: bool, message: str) -> Refined:
    return Refined(replace(result, notes=(message, *result.notes)), helped, message)


def _held_out_errors(
    evaluator: Evaluator, refiner: Refiner, plans: Sequence[Plan], cancelled: Cancel
) -> list[float]:
    gatherer, engine = refiner.gatherer, evaluator.engine
    objective, totals = gatherer.objective, list[list[object]]([] for _ in plans)
    with engine.lock:
        programs = [engine.program(plan) for plan in plans]
        for program in programs:
            engine.worker.mark_recent(program)  # So that their weights' copies are kept.
        for number, piece in enumerate(refiner.data.pieces):
            if piece.is_held_out:
                reference = gatherer.expected(number)
                for program, found in zip(programs, totals, strict=True):
                    if cancelled():
                        raise Cancelled
                    run = gatherer.run(program, piece.feeds)
                    found.append(objective.reduce(gatherer.outputs(number, run, reference)))
    errors = [objective.error(objective.combine(each)) for each in totals]
    return [math.inf if math.isnan(each) else each for each in errors]
