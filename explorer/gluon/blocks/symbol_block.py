"""An exported symbol as a Block."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from explorer.errors import InputError, listing
from explorer.formats.floats import FloatFormat, format_of
from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.blocks.file_casts import casts_under_plan
from explorer.gluon.calls.conversions import CASTS, accept
from explorer.gluon.mxnet.operators.registry import parse_dtype
from explorer.gluon.mxnet.places import places_of
from explorer.gluon.mxnet.reader import input_dtype, unwrapped
from explorer.gluon.mxnet.reader import input_names as check_checkpoint
from explorer.gluon.mxnet.symbol import Symbol, SymbolNode, read_symbol
from explorer.gluon.nd.tensor import DISPATCHER, Tensor
from explorer.gluon.parameters.parameter import Parameter
from explorer.gluon.scope import BlockPlan, Scope
from explorer.gluon.state import STATE
from explorer.gluon.symbols.interpreter import interpret
from explorer.gluon.symbols.tracer import leaves
from explorer.gluon.tensors.context import ContextLike
from explorer.graph.naming import join
from explorer.importers.checkpoints.mxnet import DTYPES
from explorer.importers.checkpoints.reader import Checkpoint, read_checkpoint
from explorer.plan.patterns import containers_of
from explorer.storage.files import PathLike, existing_file


class SymbolBlock(HybridBlock):
    """A Block that runs a symbol, made by ``imports``. ``cast`` overrules its float Casts."""

    def __init__(
        self, symbol: Symbol, input_names: Sequence[str], dtypes: Mapping[str, object] = {}
    ) -> None:
        if not isinstance(symbol, Symbol):
            raise InputError(
                "There is no mx.sym here. Make a SymbolBlock with "
                "SymbolBlock.imports(symbol_file, input_names, param_file)."
            )
        super().__init__(prefix="")
        self._symbol, self._input_names = symbol, list(input_names)
        self._paths = {i: place.module or place.name for i, place in places_of(symbol).items()}
        self._containers = {above for path in self._paths.values() for above in containers_of(path)}
        self._casts: dict[int, FloatFormat | None] = {}  # Those overruled. None drops one.
        self._dtype: np.dtype[Any] | None = None
        of_batch_norms = {
            symbol.nodes[source].name: position
            for index in self._paths
            if symbol.nodes[index].translation.name == "BatchNorm"
            for position, (source, _) in enumerate(symbol.nodes[index].inputs[1:])
        }
        for name, variable in symbol.variables.items():
            if name not in input_names:
                hinted = DTYPES.get(variable.attributes.get("__dtype__", 0), np.float32)
                self.params[name] = Parameter(
                    name,
                    shape=variable.attributes.get("__shape__") or None,
                    dtype=dtypes.get(name, hinted),
                    allow_deferred_init=True,
                    differentiable=of_batch_norms.get(name, 0) < 2,
                )
                self.params[name]._at_least_float32 = name in of_batch_norms
        blanks = {name: np.empty(0, parameter.dtype) for name, parameter in self.params.items()}
        self._saved_dtypes = {
            name: blanks[name].dtype if name in blanks else input_dtype(symbol, name, blanks)
            for name in symbol.variables
        }

    @classmethod
    def imports(
        cls,
        symbol_file: PathLike,
        input_names: str | Sequence[str],
        param_file: PathLike | None = None,
        ctx: ContextLike = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> Self:
        """Load what ``export`` wrote. Each parameter takes the dtype that it was saved in."""
        symbol = read_symbol(existing_file(symbol_file))
        names = [input_names] if isinstance(input_names, str) else list(input_names)
        if unknown := [n for n in names if n not in symbol.variables and n not in symbol.unused]:
            raise InputError(
                f"{symbol_file} has no input {unknown[0]!r}. Its variables are "
                f"{listing(symbol.variables)}."
            )
        if param_file is None:
            block = cls(symbol, names)
        else:
            saved = unwrapped(read_checkpoint(param_file), symbol.variables)
            if not allow_missing and not ignore_extra:
                check_checkpoint(symbol, saved.arrays, saved.path)
            arrays = {name: x for name, x in saved.arrays.items() if name not in symbol.unused}
            block = cls(symbol, names, {name: array.dtype for name, array in arrays.items()})
            saved = Checkpoint(saved.path, arrays, notes=saved.notes)
            block.collect_params().load(saved, ctx, allow_missing, ignore_extra)
        block.reset_ctx(ctx)
        return block

    def forward(self, *args: Any) -> Any:
        inputs = leaves(args)
        if len(inputs) != len(self._input_names):
            raise InputError(
                f"The Block takes {listing(self._input_names)}, not {len(inputs)} arrays."
            )
        variables = {name: parameter._tensor for name, parameter in self.params.items()}
        variables.update(zip(self._input_names, inputs, strict=True))
        outputs = interpret(self._symbol, variables, self._run_node)
        return outputs[0] if len(outputs) == 1 else outputs

    def _run_node(self, index: int, node: SymbolNode, inputs: list[Tensor]) -> list[Tensor]:
        op, attributes = node.op, dict(node.attributes)
        gives_floats = format_of(parse_dtype(attributes.get("dtype") or "float32"))
        is_filled = node.translation.name in ("_zeros", "_ones", "_full")
        if is_filled and gives_floats and self._dtype is not None:
            attributes["dtype"] = self._dtype.name
        with STATE.calling(self, self._plan_at(index), self._paths[index]):
            if index not in self._casts or not gives_floats:
                return DISPATCHER.apply(op, inputs, attributes)
            if fmt := self._casts[index]:
                return [x.astype(fmt) for x in inputs]
            if not all(format_of(x.dtype) for x in inputs):
                return DISPATCHER.apply(op, inputs, attributes)
            if self._block_plan:
                # The file converted this input itself, and the layer that reads it now does.
                accept(inputs)
            return inputs

    def _plan_at(self, index: int) -> BlockPlan | None:
        if self._block_plan is None:
            return None
        inner = self._paths[index]
        path = join(self._block_plan.path, inner) if inner else self._block_plan.path
        return replace(
            self._block_plan, path=path, is_leaf=bool(inner) and inner not in self._containers
        )

    def _own_parameters_by_layer(self) -> dict[str, list[Parameter]]:
        layers: dict[str, list[Parameter]] = {"": []}
        for index, path in self._paths.items():
            read = (self._symbol.nodes[i].name for i, _ in self._symbol.nodes[index].inputs)
            layers.setdefault(path, []).extend(self.params[n] for n in read if n in self.params)
        return layers

    def _on_cast(self, dtype: np.dtype[Any] | None) -> None:
        self._dtype = dtype
        if dtype is not None:
            nodes = self._symbol.nodes
            self._casts = {i: None for i in self._paths if nodes[i].translation.name in CASTS}
            return
        counts: Counter[tuple[int, str]] = Counter()

        def next_format(index: int, layer: str) -> FloatFormat | None:
            return Scope(self, self._plan_at(index), counts=counts).next_format(layer)

        self._casts = self._casts | casts_under_plan(self._symbol, self._saved_dtypes, next_format)
