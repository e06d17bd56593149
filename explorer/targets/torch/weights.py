"""Giving a module's weights the values and the dtypes that a plan's layers read."""

import contextlib
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from explorer.devices import CPU
from explorer.errors import PlanError
from explorer.formats.floats import FLOAT32, FloatFormat, format_of, widest
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Graph, Storage
from explorer.graph.recast import stored_as
from explorer.importers.onnx.views import View
from explorer.importers.torch.snapshot import Snapshot
from explorer.importers.torch.tensors import Sharing, tensors_of, to_tensor
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.quantize.fit import fingerprint_of
from explorer.quantize.methods.nearest import nearest
from explorer.quantize.tensor import QuantizedTensor
from explorer.runtime.compile import compile
from explorer.targets.torch.placement import Placement, is_batch_norm

_HISTORY = "_precision_explorer"  # The attribute in which a module keeps its History.
_WEIGHT = re.compile(r"\w*weight|weight_(ih|hh|hr)\w*")
UNTIED = "Their tied weights need several formats, so they were untied"
NOT_NARROWED = "Their weights were not narrowed, which needs their export as the checkpoint"
ONE_COPY = "They share one tensor with a wider layer, and read it in that layer's format"
_NEEDS_EXPORT = (
    "The plan is refined, and does not have the fitted weights of this module. Export it as "
    ".safetensors, and pass that file as the checkpoint."
)


class Held(NamedTuple):
    """The format of a weight's values, and that of the tensor which holds them."""

    storage: Storage
    dtype: FloatFormat

    def digits(self) -> tuple[bool, int]:
        if isinstance(self.storage, QuantLayout):
            return False, self.storage.format.element.mantissa_bits
        return True, self.storage.mantissa_bits


@dataclass
class History:
    """What a later plan must know of this one."""

    ties: dict[str, View] = field(default_factory=dict)
    best: dict[str, str] = field(default_factory=dict)  # For each owner, its most exact copy.
    rounded: set[str] = field(default_factory=set)


class Weights:
    """Sets a module's weights from ``values``, those of the float tensors that own their memory.

    ``graph`` is an export that has them. Without one, a layer's class tells how they are read.
    """

    def __init__(
        self, root: nn.Module, values: Mapping[str, np.ndarray], graph: Graph | None
    ) -> None:
        self.unfollowed: list[tuple[str, str]] = []  # Each a layer and a reason.
        self.held: dict[str, Held] = {}
        self._root, self._values, self._graph = root, values, graph
        self._views = Sharing(root).views
        self._fitted: dict[tuple[str, QuantLayout], QuantizedTensor] = {}

    def set(self, plan: Plan, placement: Placement, rounded: Collection[str]) -> None:
        """Give each weight its format. ``rounded`` names those that had lost digits already."""
        self.held = self._wanted(plan, placement)
        if self._graph is None and plan.calibration.refinement.methods:
            rounded = {*rounded, *self._take_fits(plan)}
        history, tensors = History(self._views, rounded=set(rounded)), tensors_of(self._root)
        wholes: dict[tuple[str, Held], torch.Tensor] = {}
        copies: dict[int, dict[Held, torch.Tensor]] = {}  # What takes each old tensor's place.
        for name, held in sorted(self.held.items(), key=lambda x: x[1].digits(), reverse=True):
            view, old = self._view(name), tensors[name]
            if (view.owner, held) not in wholes:
                wholes[view.owner, held] = self._tensor(view.owner, held, tensors[view.owner])
            data = viewed(wholes[view.owner, held], view)
            if id(old) not in copies:
                old.data, copies[id(old)] = data, {held: old}
            elif held not in copies[id(old)]:
                is_parameter = isinstance(old, nn.Parameter)
                copies[id(old)][held] = (
                    nn.Parameter(data, old.requires_grad) if is_parameter else data
                )
            if (new := copies[id(old)][held]) is not old:
                setattr(*self._slot(name), new)
            if view.is_whole:
                history.best.setdefault(view.owner, name)
            if not _keeps(held.storage, self._values[view.owner]):
                history.rounded.add(name)
            if held != self.held[view.owner]:
                pair = (view.owner, name)
                self.unfollowed += [(each.rpartition(".")[0] or each, UNTIED) for each in pair]
        vars(self._root)[_HISTORY] = history

    def _take_fits(self, plan: Plan) -> Collection[str]:
        """Use the weights that a refined plan has in memory. Return the biases that it corrects."""
        held = {(self._view(name).owner, each.storage) for name, each in self.held.items()}
        narrow = {(name, x.format) for name, x in held if isinstance(x, QuantLayout)}
        names, biases = {name for name, _ in narrow}, dict[str, np.ndarray]()
        fits = [fit for fit in plan.calibration.refinement.fits if fit.name in names]
        for fit in fits:
            is_same = fit.origin == fingerprint_of({fit.name: self._values[fit.name]})
            if not is_same or not fit.biases.keys() <= self._values.keys():
                raise PlanError(_NEEDS_EXPORT)
            if (fit.name, next(iter(fit.formats.values()))) in narrow:
                biases |= fit.biases
                if fit.weight:
                    self._fitted[fit.name, fit.weight.layout.unrefined] = fit.weight
        made = {(fit.name, next(iter(fit.formats.values()))) for fit in fits}
        if narrow and (not fits or any(name in dict(made) for name, _ in narrow - made)):
            raise PlanError(_NEEDS_EXPORT)
        self._values = {**self._values, **biases}
        return biases

    def _view(self, name: str) -> View:
        return self._views.get(name, View(name))

    def _slot(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._root.get_submodule(path), attribute

    def _tensor(self, owner: str, held: Held, like: torch.Tensor) -> torch.Tensor:
        values = self._values[owner]
        if self._graph is not None and owner in self._graph.weights:
            values = values_in(self._graph, owner, held.storage)
        elif isinstance(held.storage, QuantLayout):
            fitted = self._fitted.get((owner, held.storage))
            values = (fitted or nearest(owner, values, held.storage)).dequantized()
        if format_of(values.dtype) is not held.dtype:
            values = CPU.round(values, held.dtype, saturate=True)
        return torch.empty_like(like, dtype=torch_dtype(held.dtype)).copy_(to_tensor(values))

    def _wanted(self, plan: Plan, placement: Placement) -> dict[str, Held]:
        reads, containers = self._reads(plan), placement.containers()
        names = [name for name in tensors_of(self._root) if self._view(name).owner in self._values]
        by_slot: dict[tuple[nn.Module, str], dict[str, Held]] = {self._slot(n): {} for n in names}
        for name in names:
            view, path, slot = self._view(name), name.rpartition(".")[0], self._slot(name)
            readers = reads.setdefault(view.owner, {})
            if self._graph is None and (precision := _precision_at(path, placement, containers)):
                readers[path] = by_slot[slot][path] = self._by_class(slot[0], name, view, precision)
            elif self._graph is not None:
                by_slot[slot] |= {p: x for p, x in readers.items() if _is_at(p, path, placement)}
        wanted = {}
        for name in names:
            owner = self._view(name).owner
            loaded = format_of(self._values[owner].dtype) or FLOAT32
            # What no layer of its own reads goes with those that do, or stays as it is.
            readers = by_slot[self._slot(name)] or reads[owner]
            wanted[name] = max(readers.values(), key=Held.digits, default=Held(loaded, loaded))
        made = {(self._view(name).owner, held) for name, held in wanted.items()}
        for owner, readers in reads.items():
            self.unfollowed += [(p, ONE_COPY) for p, x in readers.items() if (owner, x) not in made]
        return wanted

    def _reads(self, plan: Plan) -> dict[str, dict[str, Held]]:
        """For each weight of the export, the layers that read it, and how."""
        reads: dict[str, dict[str, Held]] = {}
        if self._graph is not None:
            for node, step in zip(self._graph.nodes, compile(self._graph, plan).steps, strict=True):
                for slot, (name, fmt) in enumerate(zip(node.inputs, step.reads, strict=True)):
                    if name in self._values and fmt and node.layer is not None:
                        reads.setdefault(name, {})[node.layer] = Held(
                            step.storage(slot) or fmt, fmt
                        )
        return reads

    def _by_class(self, module: nn.Module, name: str, view: View, precision: Precision) -> Held:
        dtype = widest((precision.dtype, FLOAT32)) if is_batch_norm(module) else precision.dtype
        rank, fmt = self._values[view.owner].ndim, precision.weights
        if fmt is None or rank < 2:
            return Held(dtype, dtype)
        axes = _summed_axes(module, name, rank) if view.is_whole else None
        if axes is None:
            self.unfollowed.append((name.rpartition(".")[0] or name, NOT_NARROWED))
        if not axes:
            return Held(dtype, dtype)
        return Held(QuantLayout.of_weight(fmt, axes), dtype)


@contextlib.contextmanager
def keeping_aliases(root: nn.Module) -> Iterator[None]:
    """Make plain attributes that are views of a weight follow it to its new memory."""
    sharing, registered = Sharing(root), set(map(id, tensors_of(root).values()))
    aliases = [
        (x, owner, x.storage_offset() - owner.storage_offset())
        for x in Snapshot(root, values=False).tensors()
        if id(x) not in registered and (owner := sharing.holder_of(x)) is not None
    ]
    yield
    for x, owner, offset in aliases:
        x.data = owner.data.as_strided(x.shape, x.stride(), owner.storage_offset() + offset)


def retie(root: nn.Module) -> set[str]:
    """Tie again what an earlier plan untied, and return the names of those that it rounded."""
    rounded = set()
    for path, module in root.named_modules():
        history: History = vars(module).pop(_HISTORY, None) or History()
        rounded |= {f"{path}.{name}".lstrip(".") for name in history.rounded}
        tensors = tensors_of(module) if history.ties else {}
        for owner, best in history.best.items():
            if owner != best and tensors.keys() >= {owner, best}:
                tensors[owner].data = tensors[best].data
        for name, view in history.ties.items():
            if tensors.keys() >= {name, view.owner}:
                tensors[name].data = viewed(tensors[view.owner].data, view)
    return rounded


def values_in(graph: Graph, name: str, storage: Storage) -> np.ndarray:
    if isinstance(storage, QuantLayout):
        fitted = graph.prequantized.get((name, storage))
        return (fitted or nearest(name, graph.stored[name], storage)).dequantized()
    return stored_as(graph, name, storage)


def viewed(owner: torch.Tensor, view: View) -> torch.Tensor:
    x = owner.view(-1) if view.flatten else owner
    x = x if view.bounds is None else x[tuple(slice(*pair) for pair in view.bounds)]
    x = x if view.shape is None else x.view(view.shape)
    return x if view.axes is None else x.permute(view.axes)


def torch_dtype(fmt: FloatFormat) -> torch.dtype:
    """Return a format's dtype, which for a custom format is the one that holds it."""
    return getattr(torch, fmt.dtype.name)


def _keeps(storage: Storage, values: np.ndarray) -> bool:
    return isinstance(storage, FloatFormat) and storage.holds(format_of(values.dtype) or FLOAT32)


def _is_at(layer: str, path: str, placement: Placement) -> bool:
    """Whether a layer is the module at a path, takes it in, or is one of its operators."""
    if layer in placement.modules:
        return f"{path}.".startswith(f"{layer}.")
    return path in (layer, layer.rpartition(".")[0])


def _precision_at(
    path: str, placement: Placement, containers: Mapping[str, FloatFormat]
) -> Precision | None:
    if path in containers:
        own = (x for layer, x in placement.operators.items() if layer.rpartition(".")[0] == path)
        return Precision(containers[path], next((x.weights for x in own if x.weights), None))
    return placement.modules.get(path) or placement.modules.get(path.rpartition(".")[0])


def _summed_axes(module: nn.Module, name: str, rank: int) -> tuple[int, ...] | None:
    """Return the axes that a weight's product sums over, or None if the class does not tell."""
    forward, attribute = type(module).forward, name.rpartition(".")[2]
    # GPT-2's Linear, with a transposed weight. Only a module that has one has imported it.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.ConvTranspose1d)
    for kinds, kept in (
        ((nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention), 0),
        ((nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell), 0),
        ((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, conv1d), 1),
        ((nn.LayerNorm, nn.RMSNorm), None),
    ):
        if any(forward is kind.forward for kind in kinds):
            is_operand = kept is not None and _WEIGHT.fullmatch(attribute)
            # A depthwise transposed convolution sums over no input channels.
            is_depthwise = kept == 1 and 1 < getattr(module, "groups", 1) == len(module.weight)
            axes = range(2 if is_depthwise else 0, rank)
            return tuple(axis for axis in axes if axis != kept and is_operand)
    return None
