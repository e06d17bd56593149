"""``explorer.apply``: a plan and its checkpoint, back on the PyTorch module."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from explorer.errors import InputError
from explorer.importers.data.binding import is_instance
from explorer.plan.plan import Plan
from explorer.storage.files import PathLike
from explorer.targets.torch.applied import Applied, departures


def apply(
    plan: Mapping[str, object] | PathLike,
    module: Any,
    checkpoint: PathLike | None = None,
    *,
    inputs: Any = None,
) -> Applied:
    """Give a PyTorch module a plan's dtypes and the conversions between them, in place.

    It replaces any plan that was applied before. If it fails, the module is as it was. The parts
    of the plan that eager PyTorch cannot follow are in the result, and in a warning.

    Args:
        plan: A Plan, a dict of patterns, or the path of a saved plan.
        module: The ``torch.nn.Module`` that was explored, or another of its kind.
        checkpoint: Weights to load first, such as the plan's ``.safetensors`` export.
        inputs: Data in any form that ``load`` takes, on which to measure PyTorch's drift.
    """
    if not is_instance(module, "torch", "Module"):
        raise InputError(
            f"apply takes a plan and then a torch.nn.Module, not {type(module).__name__}. For "
            "other models, assign the plan to Explorer.plan."
        )
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    from explorer.targets.torch.steps import applying

    with applying(
        plan if isinstance(plan, Plan) else Plan(plan), module, checkpoint, inputs
    ) as done:
        # If warnings are errors, this is one more failure that must change nothing.
        if done.unfollowed:
            warnings.warn(departures(done.unfollowed), stacklevel=2)
    return done
