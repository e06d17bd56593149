"""Block and HybridBlock: trees of layers that own their Parameters."""

import contextlib
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from explorer.errors import InputError, ModelError, OptionError, listing
from explorer.formats.floats import parse_format
from explorer.gluon.blocks.casting import cast_parameter, cast_to_plan, unknown_entries
from explorer.gluon.mxnet.writer import block_destinations, write_export
from explorer.gluon.nd.namespace import F
from explorer.gluon.nd.tensor import DISPATCHER, Tensor
from explorer.gluon.parameters.parameter import Parameter
from explorer.gluon.parameters.parameter_dict import OwnParameters, ParameterDict
from explorer.gluon.scope import BlockPlan, NameScope
from explorer.gluon.state import STATE
from explorer.gluon.symbols.interpreter import interpret
from explorer.gluon.symbols.tracer import Tracer, leaves, nested_like
from explorer.gluon.symbols.tracing import built_in_axes, trace
from explorer.gluon.tensors.base import InputCheck
from explorer.gluon.tensors.context import ContextLike
from explorer.graph.naming import join
from explorer.plan.plan import Plan
from explorer.storage.files import PathLike

_CACHED_GRAPHS = 8  # For inputs of as many different shapes.

_WRONG_ARGUMENTS = re.compile(r"\S*forward\(\) (takes|missing|got multiple)")


class Block:
    """A layer or a model. A Block or Parameter that is assigned to an attribute becomes its own.

    Subclasses write ``forward``. Calling a Block takes Tensors, or arrays of NumPy or CuPy.
    """

    _revision: ClassVar[int] = 0  # Counts changes to any Block, each of which drops cached graphs.

    def __init__(
        self, prefix: str | None = None, params: ParameterDict | None = None, **unknown: Any
    ) -> None:
        if unknown:
            raise OptionError(f"{type(self).__name__} has no option {listing(unknown)}.")
        self._children: dict[str, Block] = {}
        self._attributes: dict[str, Parameter] = {}
        self._has_own_scope = prefix != ""
        scope = STATE.names
        prefix = scope.prefix_for(self._alias(), prefix)
        if params is None and scope.child_params:
            self._params: OwnParameters = scope.child_params(prefix.removeprefix(scope.prefix))
        else:
            self._params = OwnParameters(prefix, params)
        self._names = NameScope(prefix, self._params.of_child)
        self._block_plan: BlockPlan | None = None
        self._last_call: Any = None  # Its arguments, with blanks for the arrays.

    @property
    def prefix(self) -> str:
        return self._names.prefix

    @property
    def name(self) -> str:
        return self.prefix.removesuffix("_") or self._alias()

    @property
    def params(self) -> OwnParameters:
        return self._params

    def name_scope(self) -> contextlib.AbstractContextManager[None]:
        """Put this Block's prefix before the names of Blocks made inside, as Gluon does."""
        return STATE.using(names=self._names) if self._has_own_scope else contextlib.nullcontext()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ModelError(f"{type(self).__name__} defines neither forward nor hybrid_forward.")

    def register_child(self, block: "Block", name: str | None = None) -> None:
        if not isinstance(block, Block):
            raise ModelError(f"A child must be a Block, not {block!r}.")
        name = str(len(self._children)) if name is None else name
        self._children[name] = block
        self._share_with(name)
        Block._revision += 1

    def collect_params(self, select: str | None = None) -> ParameterDict:
        """Return every Parameter by its structural name.

        ``select`` is a regular expression for the start of that name, or of the prefixed one.
        """
        try:
            pattern = re.compile(select or "")
        except (re.error, TypeError) as error:
            raise InputError(
                f"select takes a regular expression such as '.*weight', not {select!r}: {error}."
            ) from error
        collected = ParameterDict(self._params.prefix, self._follow_plan)
        for path, block in self._walk_blocks():
            for key, parameter in block._own_parameters().items():
                name = join(path, key)
                # The longest is the one from the outermost Block.
                parameter._path = max(parameter._path, name, key=len)
                if pattern.match(name) or pattern.match(parameter.name):
                    collected[name] = parameter
        return collected

    def initialize(
        self,
        init: object = None,
        ctx: ContextLike = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        self.collect_params().initialize(init, ctx, verbose, force_reinit)

    def cast(self, dtype: object) -> None:
        """Convert every float parameter, or give each layer the dtype that a Plan has for it.

        BatchNorm's parameters stay float32 under a 16-bit dtype. A layer without parameters
        follows its input, unless a Plan says otherwise.
        """
        self.collect_params()  # So that a warning can give the structural name.
        if isinstance(dtype, Plan | dict):
            plan = Plan(dtype) if isinstance(dtype, dict) else dtype
            cast_to_plan(self._parameters_by_layer(), plan)
            self._follow_plan(plan)
            return
        fmt = parse_format(dtype)
        # Through each child's own method, which a subclass may override to keep its dtype.
        for child in self._children.values():
            child.cast(fmt.name)
        for parameter in self._own_parameters().values():
            cast_parameter(parameter, fmt)
        self._block_plan = None
        self._on_cast(fmt.dtype)
        Block._revision += 1

    def hybridize(self, active: bool = True, **options: Any) -> None:
        """Make each HybridBlock replay a cached graph. Gluon's options have no effect here."""
        for child in self._children.values():
            child.hybridize(active)

    def zero_grad(self) -> None:
        self.collect_params().zero_grad()

    def reset_ctx(self, ctx: ContextLike) -> None:
        self.collect_params().reset_ctx(ctx)

    def apply(self, function: Callable[["Block"], object]) -> Self:
        for child in self._children.values():
            child.apply(function)
        function(self)
        return self

    def save_parameters(
        self, filename: PathLike, deduplicate: bool = False, *, overwrite: bool = False
    ) -> None:
        parameters = self.collect_params()
        if deduplicate:
            firsts = {id(parameter): name for name, parameter in reversed(parameters.items())}
            for name in parameters.keys() - firsts.values():
                del parameters[name]
        parameters.save(filename, overwrite=overwrite)

    def load_parameters(
        self,
        filename: PathLike,
        ctx: ContextLike = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Load a ``.params``, ``.safetensors``, ``.npz``, PyTorch or MindSpore checkpoint.

        A dtype that differs is an error, unless ``cast_dtype`` is set. Then ``dtype_source``
        says which is kept: the Block's (``"current"``) or the file's (``"saved"``).
        A load that fails changes nothing.
        """
        parameters = self.collect_params()
        parameters.load(filename, ctx, allow_missing, ignore_extra, "", cast_dtype, dtype_source)

    def export(
        self,
        path: PathLike,
        epoch: int = 0,
        remove_amp_cast: bool = True,
        *,
        overwrite: bool = False,
    ) -> tuple[str, str]:
        """Write ``path-symbol.json`` and ``path-0000.params``, and return their names.

        The graph is traced on inputs like those of the latest call, in the current dtypes.
        """
        if self._last_call is None:
            raise ModelError("Call the Block on one batch before exporting it, to trace its graph.")
        tracer = trace(self, *self._last_call)
        if axes := built_in_axes(self, tracer, self._last_call):
            shapes = listing(x.shape for x in leaves(self._last_call))
            warnings.warn(
                f"The Block builds the size of its input along axis {listing(axes)} into its "
                f"graph, so the export holds only for {shapes}. "
                "Use operators such as mean and reshape_like instead of reading shape.",
                stacklevel=2,
            )
        arrays = {name: tensor.asnumpy() for name, tensor in tracer.variables.items()}
        destinations = block_destinations(path, epoch, overwrite)
        write_export(destinations, tracer.symbol, arrays)
        return str(destinations[0].path), str(destinations[1].path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._calling((args, kwargs)) as (tensors, named):
            if STATE.tracer is None:
                call = tensors, named
                blanks = (np.broadcast_to(np.zeros((), x.dtype), x._shape) for x in leaves(call))
                self._last_call = nested_like(call, blanks)
            try:
                return self._run(*tensors, **named)
            except TypeError as error:
                if not _WRONG_ARGUMENTS.match(str(error)):
                    raise
                count = f"{len(args)} input{'s' * (len(args) != 1)}"
                raise OptionError(f"{type(self).__name__} cannot take {count}: {error}.") from error

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, Block | Parameter) and "_children" not in vars(self):
            raise ModelError(
                f"Call super().__init__() in {type(self).__name__} before setting {name}."
            )
        if name in vars(self).get("_children", ()) and not isinstance(value, Block):
            del self._children[name]
            Block._revision += 1
        if isinstance(value, Block):
            self.register_child(value, name)
        elif isinstance(value, Parameter):
            self._attributes[name] = value
            Block._revision += 1
        elif name in vars(self).get("_attributes", ()):
            del self._attributes[name]
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._children.items()]
        inside = (
            "\n" + textwrap.indent("\n".join(lines), "  ") + "\n" if lines else self._describe()
        )
        return f"{type(self).__name__}({inside})"

    def _describe(self) -> str:
        return ", ".join(
            f"{name} {p.shape} {p.dtype}" for name, p in self._own_parameters().items()
        )

    def _alias(self) -> str:
        return type(self).__name__.lower()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if STATE.tracer:
            # Only a HybridBlock promises to call the same operators each time.
            STATE.tracer.replayable = False
        return self.forward(*args, **kwargs)

    @contextlib.contextmanager
    def _calling(self, arguments: Any) -> Iterator[Any]:
        """Yield the arguments as Tensors. From outside any Block, their dtypes will be checked."""
        tensors = [DISPATCHER.as_tensor(x) for x in leaves(arguments)]
        if STATE.scope is None:
            tensors = [x.copy() for x in tensors]
            for position, x in enumerate(tensors):
                x._checks, x._weights = (InputCheck(position),), None
        with STATE.calling(self, self._block_plan):
            yield nested_like(arguments, tensors)

    def _walk_blocks(self, path: str = "") -> Iterator[tuple[str, "Block"]]:
        yield path, self
        for name, child in self._children.items():
            yield from child._walk_blocks(join(path, name))

    def _own_parameters(self) -> dict[str, Parameter]:
        held = set(map(id, self._attributes.values()))
        return self._attributes | {k: p for k, p in self._params.items() if id(p) not in held}

    def _own_parameters_by_layer(self) -> dict[str, list[Parameter]]:
        """Return the parameters at each path within this Block, children aside."""
        return {"": list(self._own_parameters().values())}

    def _on_cast(self, dtype: np.dtype[Any] | None) -> None:
        """Called after a cast to ``dtype``, or with None after a cast to a Plan."""

    def _parameters_by_layer(self) -> dict[str, list[Parameter]]:
        return {
            join(path, inner) if inner else path: parameters
            for path, block in self._walk_blocks()
            for inner, parameters in block._own_parameters_by_layer().items()
        }

    def _follow_plan(self, plan: Plan | None) -> None:
        """Make each operator compute in the plan's dtype. Without a plan that fits, stop that."""
        plan = None if plan is None or unknown_entries(self._parameters_by_layer(), plan) else plan
        for path, block in reversed(list(self._walk_blocks())):
            block._block_plan = None if plan is None else BlockPlan(plan, path, not block._children)
            for parameter in block._own_parameters().values():
                parameter._follows_plan = plan is not None
            if plan is not None:
                block._on_cast(None)
        Block._revision += 1

    def _share_with(self, name: str) -> None:
        """Give a new child the parameters that ``params=`` has under the child's path.

        This serves children made outside a ``name_scope``, whose prefixed names cannot match.
        """
        child, start = self._children[name], f"{name}."
        shared = self.params._by_path.items()
        given = {path.removeprefix(start): p for path, p in shared if path.startswith(start)}
        if not given or child.params._by_name:
            return
        child.params._by_path = given
        for key, own in child._own_parameters().items():
            # One that has been initialised belongs to a Block that was in use before.
            if key in given and not own._has_data and not own._is_deferred:
                if own.shape is not None:
                    given[key].shape = own.shape
                child.params.update({k: given[key] for k, p in child.params.items() if p is own})
                for attribute in [k for k, p in child._attributes.items() if p is own]:
                    setattr(child, attribute, given[key])
        for inner in child._children:
            child._share_with(inner)


class HybridBlock(Block):
    """A Block whose graph can be cached.

    Subclasses write ``forward``, or ``hybrid_forward(self, F, x, **parameters)``.
    """

    _graphs: dict[tuple[object, ...], Tracer] | None = None  # A cache, once it is hybridized.

    def hybridize(self, active: bool = True, **options: Any) -> None:
        self._graphs = {} if active else None
        super().hybridize(active)

    def hybrid_forward(self, F: Any, *args: Any, **parameters: Any) -> Any:
        return super().forward()

    def infer_shape(self, *args: Any) -> None:
        """Override it to set the shape of a deferred parameter that no operator can work out."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters = {name: parameter._tensor for name, parameter in self._attributes.items()}
        return self.hybrid_forward(F, *args, **kwargs, **parameters)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if any(parameter._is_deferred for parameter in self._attributes.values()):
            self.infer_shape(*args)
            for parameter in self._attributes.values():
                if parameter._shape_is_known:
                    parameter._finish()
        if self._graphs is None or STATE.tracer or kwargs:
            return self.forward(*args, **kwargs)

        inputs: list[Tensor] = leaves(args)
        kinds = ((x._shape, x.dtype.name, x.context, bool(x._checks), x._untyped) for x in inputs)
        key = (
            Block._revision,
            STATE.training,
            STATE.recording,
            repr(nested_like(args, kinds)),
            tuple((p.dtype, p._device.name) for p in self.collect_params().values()),
        )
        tracer = self._graphs.get(key)
        if tracer is None:
            tracer = Tracer(self)
            result = tracer.run(self.forward, args)
            kept = [(old, graph) for old, graph in self._graphs.items() if old[0] == key[0]]
            self._graphs = dict([*kept, (key, tracer)][-_CACHED_GRAPHS:])
            return result
        if not tracer.replayable:
            return self.forward(*args)
        variables = tracer.variables | dict(zip(tracer.inputs, inputs, strict=True))
        # The graph has its Casts, so a plan has nothing to add.
        with STATE.calling(self, None):
            return nested_like(tracer.structure, interpret(tracer.symbol, variables))
