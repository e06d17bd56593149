"""A Block's Parameters by name."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from explorer.errors import ModelError
from explorer.gluon.nd.tensor import array
from explorer.gluon.parameters.initializers import Constant
from explorer.gluon.parameters.loading import load_into
from explorer.gluon.parameters.parameter import Parameter
from explorer.gluon.tensors.context import ContextLike
from explorer.importers.checkpoints.mxnet import save_params
from explorer.importers.checkpoints.reader import Checkpoint, read_checkpoint
from explorer.plan.plan import Plan
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike, as_path
from explorer.storage.safetensors import WEIGHTS, write_tensors


class ParameterDict(dict[str, Parameter]):
    """Parameters by their structural names, such as ``features.0.weight``."""

    def __init__(
        self, prefix: str = "", take_plan: Callable[[Plan | None], None] | None = None
    ) -> None:
        super().__init__()
        self.prefix = prefix
        self._take_plan = take_plan  # Gives a checkpoint's plan to the Block that holds them.

    def initialize(
        self,
        init: object = None,
        ctx: ContextLike = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """Initialize each Parameter, with ``init`` for weights that have no initializer."""
        for parameter in self.values():
            parameter.initialize(None, ctx, init, force_reinit)

    def zero_grad(self) -> None:
        for parameter in self.values():
            parameter.zero_grad()

    def reset_ctx(self, ctx: ContextLike) -> None:
        for parameter in self.values():
            parameter.reset_ctx(ctx)

    def setattr(self, name: str, value: object) -> None:
        for parameter in self.values():
            setattr(parameter, name, value)

    def save(self, filename: PathLike, strip_prefix: str = "", *, overwrite: bool = False) -> None:
        """Write a ``.params`` file, or safetensors if the name ends so.

        With ``strip_prefix``, names are Gluon's prefixed ones, less that prefix.
        """
        names = {name: name for name in self}
        if strip_prefix and not all(name.startswith(strip_prefix) for name in self):
            names = {name: parameter.name for name, parameter in self.items()}
        if stray := [name for name in names.values() if not name.startswith(strip_prefix)]:
            raise ModelError(f"Cannot strip {strip_prefix!r} from {stray[0]!r}.")
        arrays: dict[str, np.ndarray] = {
            names[name].removeprefix(strip_prefix): parameter.data().asnumpy()
            for name, parameter in self.items()
        }
        if as_path(filename).suffix.lower() == ".safetensors":
            write_tensors(Destination(filename, WEIGHTS, overwrite), arrays)
        else:
            save_params(filename, arrays, overwrite=overwrite)

    def load(
        self,
        filename: PathLike | Checkpoint,
        ctx: ContextLike = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """As ``Block.load_parameters``, with ``restore_prefix`` put before the file's names."""
        checkpoint = filename if isinstance(filename, Checkpoint) else read_checkpoint(filename)
        options = allow_missing, ignore_extra, restore_prefix, cast_dtype, dtype_source
        load_into(self, checkpoint, ctx, *options, block_prefix=self.prefix)
        if self._take_plan and cast_dtype and dtype_source == "saved":
            self._take_plan(checkpoint.plan)


class OwnParameters(ParameterDict):
    """``block.params``: those that a Block holds itself, where ``get`` makes a new one."""

    def __init__(self, prefix: str, shared: Mapping[str, Parameter] | None = None) -> None:
        if not isinstance(shared, Mapping | None):
            raise ModelError(f"params must be another Block's collect_params(), not {shared!r}.")
        # As in Gluon, a Block that shares takes over the prefix of the parameters too.
        super().__init__(getattr(shared, "prefix", prefix))
        self._by_path = dict(shared or {})
        self._by_name = {parameter.name: parameter for parameter in self._by_path.values()}

    def of_child(self, prefix: str) -> "OwnParameters":
        """Return those of a Block that is made in the ``name_scope``, which shares by name."""
        child = OwnParameters(self.prefix + prefix)
        child._by_name = self._by_name
        return child

    def get(self, name: str, **options: Any) -> Parameter:  # type: ignore[override]
        shared = self._by_path.get(name) or self._by_name.get(self.prefix + name)
        if found := super().get(name, shared):
            if options.get("shape") is not None:
                found.shape = options["shape"]
            self[name] = found
        else:
            self[name] = Parameter(self.prefix + name, **options)
        return self[name]

    def get_constant(self, name: str, value: Any) -> Parameter:
        values = array(value).asnumpy()
        return self.get(
            name,
            shape=values.shape,
            dtype=values.dtype,
            init=Constant(values),
            differentiable=False,
        )
