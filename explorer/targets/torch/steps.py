"""The steps of ``explorer.apply``, and what they have to tell the user."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from explorer.errors import PlanError, listing
from explorer.formats.floats import FLOAT32, FloatFormat, format_of, widest
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.importers.checkpoints.matching import same_values
from explorer.importers.checkpoints.reader import Checkpoint, read_checkpoint
from explorer.importers.huggingface.modules.sentences import as_encoder, head_of
from explorer.importers.huggingface.modules.source import is_pretrained
from explorer.importers.huggingface.sentence_files import EMBEDDING, has_embedding, is_in_head
from explorer.importers.torch.snapshot import Snapshot, uncompiled, unwrapped
from explorer.importers.torch.state import load_state, matched
from explorer.importers.torch.tensors import Sharing, tensors_of, to_array
from explorer.plan.plan import Plan, with_kv_cache, with_refinement, with_target
from explorer.quantize.fit import fingerprint_of
from explorer.runtime.compile import compile
from explorer.runtime.fusion import ONNXRUNTIME
from explorer.storage.files import PathLike
from explorer.targets.torch.applied import Applied
from explorer.targets.torch.conversions import add_conversions, remove_conversions
from explorer.targets.torch.drift import Baseline
from explorer.targets.torch.placement import Placement, place
from explorer.targets.torch.weights import (
    Weights,
    keeping_aliases,
    retie,
    torch_dtype,
    values_in,
)

_BARE = (
    "They are operators outside any module, such as a residual add, so they may run in a wider "
    "dtype than planned"
)
_CUSTOM = "PyTorch lacks their float format: their weights are rounded to it, but nothing else"
_INPUTS = "Their inputs are not narrowed"
_DEQUANTISED = "Their narrow weights are held dequantised, so the values are right but no smaller"
_WITHOUT_PRODUCTS = (
    "activation",
    "batchnorm",
    "instancenorm",
    "normalization",
    "pooling",
    "sparse",
)
_ONE_MODULE = "They are one module under several paths, so it has the widest of their dtypes"


@contextlib.contextmanager
def applying(
    plan: Plan, given: torch.nn.Module, checkpoint: PathLike | None, inputs: Any
) -> Iterator[Applied]:
    """Apply a plan. An error here, or in the ``with`` block, puts the module back as it was."""
    whole = unwrapped(given)
    saved = None if checkpoint is None else read_checkpoint(checkpoint)
    with uncompiled(whole), as_encoder(whole, for_export=False) as module:
        before = Snapshot(module, values=saved is not None)
        try:
            yield _applied(plan, module, saved, inputs)
        except BaseException:
            before.restore()
            raise
    for parameter in whole.parameters():
        if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
            parameter.grad = None


def _applied(plan: Plan, module: torch.nn.Module, saved: Checkpoint | None, inputs: Any) -> Applied:
    remove_conversions(module)
    with keeping_aliases(module):
        rounded = retie(module)
    # A sentence-transformers model's plan and export also serve for its encoder alone.
    lacks_head = is_pretrained(module) and EMBEDDING not in module._modules
    if saved and lacks_head:
        saved = replace(saved, arrays={n: x for n, x in saved.arrays.items() if not is_in_head(n)})
    optional = EMBEDDING if head_of(module) else None
    state, notes = matched(module, saved, optional) if saved else ({}, [])
    if plan.target == ONNXRUNTIME:
        notes.append(
            "The plan's figures are for ONNX Runtime. PyTorch computes 16-bit layers in 16 bits, "
            "where they can overflow. To check that, run the plan with ex.target = None."
        )
    if plan.kv_cache:
        notes.append(
            f"The plan's {plan.kv_cache} KV cache is an option of a runtime, and is left out."
        )
    values = _float_values(module)
    graph = saved.exported if saved else None
    if graph is not None and not graph.weights.keys() >= values.keys():
        graph = None  # It is of a wrapper or a part of the module, so its names do not serve.
    if graph is not None:
        plan = _on_export(plan, graph.plan)
    own_plan = plan = with_kv_cache(
        with_target(plan, None), None
    )  # PyTorch has arithmetic of its own.
    if lacks_head and (left_out := list(filter(is_in_head, plan))):
        notes.append(f"The module is only the encoder, so {listing(left_out)} were left out.")
        own_plan = Plan({path: each for path, each in plan.items() if not is_in_head(path)})
    loaded = values | {name: state[name] for name in values.keys() & state.keys()}
    placement = place(own_plan, module, _formats(module, loaded))

    # The drift includes what the export lost, if the module still has what it was made from.
    is_original = graph is not None and not rounded and _is_source(values, graph)
    traced = graph if graph and has_embedding(graph) == bool(optional) else None
    baseline = None
    if inputs is not None and is_original:
        baseline = Baseline(module, values, inputs, traced)
    if state:
        load_state(module, state)
        # A hook of the module's may have changed them, but its dtypes may have rounded them.
        values = {
            n: x if x.dtype == loaded[n].dtype else loaded[n]
            for n, x in _float_values(module).items()
        }
    if inputs is not None and baseline is None:
        baseline = Baseline(module, values, inputs, traced)
        if saved and (saved.packed or any(x.itemsize < 4 for x in values.values())):
            notes.append(
                "The reference has the checkpoint's weights, which are already narrow, so their "
                "earlier loss is not in the drift. Apply it to the original weights to include it."
            )
    if rounded and not saved:
        notes.append(
            f"An earlier plan rounded {listing(sorted(rounded))}. That loss remains, and is not in "
            "the drift. Pass the original weights as the checkpoint to undo it."
        )

    weights = Weights(module, values, graph)
    with keeping_aliases(module):
        weights.set(plan, placement, rounded if not saved else _narrow_in(saved, values))
    if saved and (widened := _widened(saved, weights)):
        notes.append(
            f"The checkpoint has {listing(widened)} only in a narrower format than planned."
        )
    unfollowed = [*_convert(module, placement), *_departures(placement, weights)]
    unfollowed += [(path, _INPUTS) for path in _with_narrow_inputs(module, placement, graph)]
    reasons = {
        why: tuple(dict.fromkeys(p for p, r in unfollowed if r == why)) for _, why in unfollowed
    }
    drift = None if baseline is None else baseline.drift()
    notes += baseline.notes if baseline else ()
    return Applied(_summary(module, placement, saved), drift, reasons, tuple(notes))


def _on_export(plan: Plan, exported: Plan) -> Plan:
    """Return the plan as it applies to an export, whose weights are the fitted ones already."""
    own, theirs = plan.calibration.refinement, exported.calibration.refinement
    whole = exported.updated(plan)
    # A change of formats fits a layer again, except in a model that was loaded from an export.
    refits = not own.fits or any(fit.key for fit in own.fits)
    is_changed = any(
        each.weights and (each.weights, each.inputs) != (exported[p].weights, exported[p].inputs)
        for p, each in whole.items()
    )
    if own.methods and (own != theirs or (refits and is_changed)):
        raise PlanError(
            "The plan is refined, but the checkpoint is not its export. Export this plan, and "
            "pass that file."
        )
    return with_refinement(whole, theirs)


def _float_values(module: torch.nn.Module) -> dict[str, np.ndarray]:
    """Return the saved float tensors. No checkpoint could undo the rounding of the others."""
    saved = module.state_dict(keep_vars=True)
    owners = Sharing(module).owners
    return {n: to_array(x) for n, x in owners.items() if n in saved and x.is_floating_point()}


def _formats(module: torch.nn.Module, values: Mapping[str, np.ndarray]) -> dict[str, FloatFormat]:
    owners = {name: name for name in values} | {
        n: v.owner for n, v in Sharing(module).views.items()
    }
    return {n: format_of(values[o].dtype) or FLOAT32 for n, o in owners.items() if o in values}


def _is_source(values: Mapping[str, np.ndarray], exported: Graph) -> bool:
    """Whether exporting these weights would give the export's."""
    original = replace(exported, weights={**exported.weights, **values}, prequantized={})
    if (refinement := exported.plan.calibration.refinement).fits:
        return refinement.source.startswith(fingerprint_of(original.weights))
    copies = compile(exported, exported.plan).copies
    return all(
        not np.isnan(values[name]).any()
        and same_values(*(values_in(each, name, copies[name][0]) for each in (original, exported)))
        for name in values
    )


def _narrow_in(saved: Checkpoint, values: Mapping[str, np.ndarray]) -> set[str]:
    return {*saved.packed, *(name for name, x in values.items() if x.itemsize < 4)}


def _widened(saved: Checkpoint, weights: Weights) -> list[str]:
    planned = {name: held.storage for name, held in weights.held.items()}
    return [
        name
        for name, fmt in saved.packed.items()
        if isinstance(planned.get(name), FloatFormat) and str(planned[name]) != fmt
    ]


def _convert(module: torch.nn.Module, placement: Placement) -> list[tuple[str, str]]:
    """Add the conversions, and return the layers that they cannot give their own dtype."""

    def by_module(formats: Mapping[str, FloatFormat]) -> dict[torch.nn.Module, FloatFormat]:
        found: dict[torch.nn.Module, FloatFormat] = {}
        for path, fmt in formats.items():
            each = module.get_submodule(path)
            found[each] = widest((fmt, found.get(each, fmt)))
        return found

    planned = {path: precision.dtype for path, precision in placement.modules.items()}
    layers, containers = by_module(planned), by_module(placement.containers())
    dtypes = {x.dtype for x in tensors_of(module).values() if x.is_floating_point()}
    if {*dtypes, *map(torch_dtype, (*layers.values(), *containers.values()))} != {torch.float32}:
        add_conversions(
            module,
            *({m: torch_dtype(fmt) for m, fmt in each.items()} for each in (layers, containers)),
        )
    return [
        (p, _ONE_MODULE) for p, fmt in planned.items() if layers[module.get_submodule(p)] is not fmt
    ]


def _departures(placement: Placement, weights: Weights) -> list[tuple[str, str]]:
    layers = placement.modules | placement.operators
    is_wide = len({precision.dtype for precision in layers.values()}) == 1 and all(
        precision.dtype.bits >= 32 for precision in layers.values()
    )
    narrow = (name for name, held in weights.held.items() if isinstance(held.storage, QuantLayout))
    return [
        *((path, _BARE) for path in placement.operators if not is_wide),
        *((path, _CUSTOM) for path, each in layers.items() if not each.dtype.is_native),
        *((name.rpartition(".")[0] or name, _DEQUANTISED) for name in narrow),
        *weights.unfollowed,
    ]


def _with_narrow_inputs(
    module: torch.nn.Module, placement: Placement, graph: Graph | None
) -> list[str]:
    """Leave out the layers that are known to have no product, and so ignore the format."""
    paths = [p for p, each in (placement.modules | placement.operators).items() if each.inputs]
    if graph is not None:
        idle = graph.layers.keys() - operands_of(graph).counts.keys()
    else:
        kinds = {path: type(module.get_submodule(path)) for path in placement.modules}
        idle = {path for path, kind in kinds.items() if _has_no_product(kind)}
    return [path for path in paths if path not in idle]


def _has_no_product(kind: type) -> bool:
    family = kind.__module__.removeprefix("torch.nn.modules.")
    return family in _WITHOUT_PRODUCTS and kind is not torch.nn.MultiheadAttention


def _summary(module: torch.nn.Module, placement: Placement, saved: Checkpoint | None) -> str:
    counts = Counter(placement.modules.values()).most_common()
    layers = ", ".join(f"{count} {precision}" for precision, count in counts) or "no modules"
    source = f", with the weights of {saved.path}" if saved else ""
    return f"Applied to {type(module).__name__}{source}: {layers}."
