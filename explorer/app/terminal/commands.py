"""``explorer check``, ``search``, ``refine`` and ``export``: the notebook's jobs in a terminal."""

import argparse
import contextlib
import functools
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.app import exporting
from explorer.app.explorer import Explorer
from explorer.app.loading import load
from explorer.app.terminal import verdict
from explorer.app.terminal.wording import reworded
from explorer.errors import ExplorerError, InputError
from explorer.gluon.mxnet.writer import SUFFIX
from explorer.plan.plan import PLAN_FILE, Plan, with_target
from explorer.plan.precision import Precision
from explorer.quiet import stdout_to
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike, as_path
from explorer.targets.registry import SUFFIXES, TARGETS, target_of, writes_folder
from explorer.targets.safetensors import Safetensors

_LIMITS = ("max_drift", "max_kl", "max_accuracy_drop", "max_bytes")
_STATUS = "The status is 1 over the budget, and 2 for an error."
_DATA = ("inputs", "labels", "calibration", "reference")
_READ = ("model", "checkpoint", *_DATA, "validate", "validate_labels")
_LOADING = (*_DATA, "outputs", "target", "revision", "device")

Outcome = tuple[str, int]  # What to print, and the exit status.
Command = Callable[[argparse.Namespace], Outcome]


def add_commands(commands: Any) -> None:
    """Add the commands. Each sets ``run``, which takes the arguments and returns the status."""

    def add(name: str, run: Command, purpose: str) -> Any:
        parser = commands.add_parser(name, help=purpose, description=purpose, epilog=_STATUS)
        parser.set_defaults(run=functools.partial(_run, run))
        _add_common(parser)
        return parser

    add("check", _check, "run a plan, and print its verdict and findings")
    search = add("search", _search, "find the best plan within a budget")
    search.add_argument(
        "--output", "-o", required=True, help="the plan's file, or the model's as for export"
    )
    search.add_argument("--formats", nargs="+", metavar="FORMAT", help="by default, the target's")
    search.add_argument(
        "--pinned", nargs="+", default=(), metavar="LAYER", help="keep as in --plan"
    )
    search.add_argument(
        "--minimize",
        choices=("bytes", "time"),
        default="bytes",
        help="time needs a runtime as the target",
    )
    search.add_argument("--validate", help="other inputs, which certify the plan")
    search.add_argument("--validate-labels", help="their labels")
    refine = add("refine", _refine, "fit a plan to the calibration data, and write the result")
    refine.add_argument(
        "--output", "-o", required=True, help=".safetensors or .onnx, or .json for the plan alone"
    )
    export = add("export", _export, "write the model in a plan's formats, if it meets the budget")
    export.add_argument(
        "--output", "-o", required=True, help=".safetensors, .onnx, .gguf, -symbol.json or a folder"
    )


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model file, or a Hugging Face id or folder")
    parser.add_argument("checkpoint", nargs="?", help="its weights, if they are elsewhere")
    parser.add_argument(
        "--inputs", help="a file of arrays or texts, or a folder of images or sounds"
    )
    parser.add_argument("--labels", help="a .npy, text or CSV file")
    parser.add_argument("--calibration", help="other inputs, for ranges and for refining")
    parser.add_argument("--reference", help="float32, float64 or the original model")
    parser.add_argument("--outputs", nargs="+", metavar="NAME", help="the outputs that matter")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hugging Face id")
    parser.add_argument("--device", default="auto", help="auto, cpu or gpu")
    parser.add_argument("--plan", help="a plan's JSON file; the default is the model as it is")
    parser.add_argument(
        "--target", choices=TARGETS, help="what the model is for; the default is the plan's"
    )
    parser.add_argument("--weights", metavar="FORMAT", help="for all layers, after --plan")
    parser.add_argument("--activations", metavar="FORMAT", help="the same for their inputs")
    parser.add_argument("--kv-cache", metavar="FORMAT", help="of a language model, such as q8_0")
    parser.add_argument(
        "--refine", action="store_true", help="fit the plan to the calibration data"
    )
    parser.add_argument("--max-drift", type=float)
    parser.add_argument("--max-kl", type=float, help="in nats a position")
    parser.add_argument("--max-accuracy-drop", type=float, help="0.01 for one point")
    parser.add_argument("--max-bytes", type=float, help="of parameters, such as 25e6")
    parser.add_argument("--report", help="also write an HTML report")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that are not earlier outputs"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _run(command: Command, given: argparse.Namespace) -> int:
    try:
        # What a library prints must not land in the JSON.
        with stdout_to(2), contextlib.redirect_stdout(sys.stderr):
            said, status = command(given)
    except ExplorerError:
        raise
    except Exception:  # Python's own status would be 1, and read as a plan over its budget.
        traceback.print_exc()
        return 2
    print(said)
    return status


def _writes_plan(given: argparse.Namespace) -> bool:
    name = getattr(given, "output", "").lower()
    is_plan = name.endswith(".json") and not name.endswith(SUFFIX)
    if given.command == "search":
        return is_plan or not (name.endswith(SUFFIXES) or writes_folder(given.aim))
    return given.command == "refine" and is_plan


def _writes_model(given: argparse.Namespace) -> bool:
    return given.command != "check" and not _writes_plan(given)


def _check_distinct(given: argparse.Namespace) -> None:
    """Refuse a plan, a report or a search's model at a path that has another use."""
    uses = [(name, getattr(given, name, None)) for name in _READ]
    if _writes_plan(given) or given.command == "search":
        _check_unused("output", given.output, uses)
    uses += [(name, getattr(given, name, None)) for name in ("plan", "output")]
    if _writes_model(given):
        uses += [("output", path) for path in exporting.export_paths(given.output, given.aim)]
    if given.report is not None:
        _check_unused("report", given.report, uses)


def _check_unused(option: str, path: str, uses: list[tuple[str, Any]]) -> None:
    for name, other in uses:
        if other and os.path.realpath(as_path(other)) == os.path.realpath(as_path(path)):
            raise InputError(
                f"--{option} would replace {path}, which is also given as the "
                f"{name.replace('_', ' ')}. Choose another file."
            )


def _check_destinations(given: argparse.Namespace, loaded: Sequence[PathLike] = ()) -> None:
    """Refuse now what could not be written, since after a search that would lose its plan."""
    sources = [*filter(None, (getattr(given, name, None) for name in _READ)), *loaded]
    if _writes_plan(given):
        Destination(given.output, PLAN_FILE, given.overwrite, sources).check()
    elif _writes_model(given):
        exporting.check_export(given.output, given.aim, given.overwrite, sources)
    if given.report is not None:
        exporting.report_destination(given.report, given.overwrite, sources).check()


def _check(given: argparse.Namespace) -> Outcome:
    budget = _budget(given)
    # Even a budget without limits is not met by a plan that the inputs do not measure.
    ex = _loaded(given, budget)
    return _conclude(given, ex, budget or Budget(), _refined(given, ex))


def _search(given: argparse.Namespace) -> Outcome:
    budget = Budget(**_limits(given))
    budget.check_searchable()
    ex = _loaded(given, budget)
    if _writes_model(given):
        _aim_at_output(given, ex)
    names = "pinned", "minimize", "validate", "validate_labels", "refine"
    options = {name: getattr(given, name) for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The verdict has them.
        found = ex.search(given.formats, **_limits(given), **options)
    ex.plan = found.plan
    text, written = _write(given, ex) if found.met else ("Nothing was written.", {"written": []})
    details = {
        "within_budget": found.met,
        "runs": found.runs,
        "drifts": {part: verdict.number(drift) for part, drift in found.drifts.items()},
        "estimates": {name: verdict.number(each) for name, each in found.estimates.items()},
        "bounds": {name: verdict.number(each) for name, each in found.bounds.items()},
        "notes": list(
            dict.fromkeys([*found.result.notes, *found.notes, *written.get("notes", ())])
        ),
        "runtime": verdict.runtime_as_json(found.runtime),
        "written": written["written"],
    }
    text = f"{found!r}\n{text}"
    # With validation data, a plan can hold on the inputs and still not meet the budget.
    return _conclude(given, ex, budget if found.met else None, text, details)


def _aim_at_output(given: argparse.Namespace, ex: Explorer) -> None:
    """Keep a search to what its file can hold, since a refusal afterwards would lose the plan."""
    target = target_of(given.output, ex.target)
    if isinstance(target, Safetensors):
        return
    if given.target not in (None, target.name):
        suffix = TARGETS[given.target].suffix
        remedy = f"End it in {suffix}, or" if suffix else "Name a folder, or end it"
        raise InputError(
            f"{given.output} is no file for the target {given.target}. {remedy} in .json for the "
            "plan alone."
        )
    ex.target = target.name


def _refine(given: argparse.Namespace) -> Outcome:
    given.refine = True
    return _export(given)


def _export(given: argparse.Namespace) -> Outcome:
    budget = _budget(given)
    ex = _loaded(given, budget)
    said = _refined(given, ex)
    if budget is not None and not budget.holds(ex.run()):
        return _conclude(given, ex, budget, f"{said}Nothing was written.", {"written": []})
    text, details = _write(given, ex)
    return _conclude(given, ex, budget, said + text, details)


def _write(given: argparse.Namespace, ex: Explorer) -> tuple[str, dict[str, Any]]:
    """Write the plan or the model, and return what to say of it as text and as JSON."""
    if _writes_plan(given):
        ex.plan.save(given.output, overwrite=given.overwrite)
        return f"Wrote {given.output}.", {"written": [given.output]}
    written = ex.export(given.output, overwrite=given.overwrite)
    return repr(written), {
        "written": list(map(str, written.paths)),
        "notes": list(written.notes),
        "runtime": verdict.runtime_as_json(written.runtime),
    }


def _refined(given: argparse.Namespace, ex: Explorer) -> str:
    """Refine the plan if that was asked for, and return a line on what changed."""
    return f"{ex.refine().notes[0]}\n" if given.refine else ""


def _limits(given: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _LIMITS if (value := getattr(given, name)) is not None}


def _budget(given: argparse.Namespace) -> Budget | None:
    return Budget(**limits) if (limits := _limits(given)) else None


def _loaded(given: argparse.Namespace, budget: Budget | None) -> Explorer:
    plan = None if given.plan is None else Plan.load(given.plan)
    given.aim = given.target or (None if plan is None else plan.target)
    _check_distinct(given)
    _check_destinations(given)
    options = {name: value for name in _LOADING if (value := getattr(given, name)) is not None}
    ex = load(given.model, given.checkpoint, **options)
    # Only now are external data, shards and the like known.
    _check_destinations(given, ex._session.model.sources)
    if plan is not None:
        ex.plan = with_target(plan, given.aim)
    if given.weights or given.activations:
        change, graph = Precision(None, given.weights, given.activations), ex._session.model.graph
        layers = TARGETS[ex.target].narrowable(graph) if ex.target else ex.layers
        ex._session.editor.change(lambda now: now.updated(dict.fromkeys(layers, change)))
    if given.kv_cache:
        ex.kv_cache = given.kv_cache
    if budget is not None:
        session = ex._session
        budget.check_measurable(session.run(session.evaluator.reference_plan), "--labels")
    return ex


def _conclude(
    given: argparse.Namespace,
    ex: Explorer,
    budget: Budget | None,
    text: str = "",
    details: dict[str, Any] | None = None,
) -> Outcome:
    result: Result = ex.run()
    if given.report is not None:
        ex.report(given.report, overwrite=given.overwrite)
    document = verdict.as_json(result, budget) | (details or {})
    document["notes"] = list(map(reworded, document["notes"]))
    said = reworded(f"{verdict.as_text(result, budget)}\n{text}".rstrip())
    said = json.dumps(document, indent=2, allow_nan=False) if given.json else said
    return said, 0 if document["within_budget"] else 1
