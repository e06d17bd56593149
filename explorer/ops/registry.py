"""What the engine must know about an operator, and the table of them all."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

OPSET = 29  # The ONNX opset in which traced and translated graphs are written.

Function = Callable[..., Any]
Attributes = Mapping[str, Any]


@dataclass(kw_only=True, eq=False)
class Operator:
    """A function whose arguments are ONNX's inputs, then its attributes as keywords.

    Floats arrive as float32 or float64, and the engine rounds what is returned. Tuples of
    integers below are positions among the inputs.
    """

    name: str
    forward: Function
    since: int = 1
    # The dtype of each output: that of an input, a fixed one, or either by the attributes.
    returns: tuple[int | type | Callable[[Attributes], Any], ...] = (0,)
    variadic: bool = False  # Any number of outputs, which arrives as the keyword `count`.
    counts_outputs: bool = False  # Gets `count` too, to skip an output that few nodes want.
    moves: bool = False  # Only moves data. It gets its inputs as the device stores them.
    # It gathers tensors into a sequence, or passes them out of a branch or a loop: never a layer.
    joins: bool = False
    opens: bool = False  # An If or a Loop: the nodes of its region follow it.
    views: bool = False  # Its output is the memory of its first input.
    restrides: bool = False  # It returns views of its input, and reads none of its values.
    # A Cast: it makes no layer, and may return its input itself, for the engine to round a copy.
    converts: bool = False
    product: bool = False  # Gets its inputs as the device stores them, for 16-bit products.
    operands: tuple[int, ...] = ()  # As `product`, but for these inputs alone.
    decides: bool = False  # Makes a choice from floats, which are rounded even if it is an index.
    draws: bool = False  # Random: it gets the keyword `stream`, and is never a constant.
    indices: tuple[int, ...] = ()  # Never rounded.
    sizes: tuple[int, ...] = ()  # Never rounded, and passed as NumPy arrays on any device.
    shapes: tuple[int, ...] = ()  # Only their shape is read.
    fills: tuple[int, ...] = ()  # Take the format of the data, and have no say in it.
    wide: tuple[int, ...] = ()  # At least float32 in any layer.
    wide_outputs: tuple[int, ...] = ()
    signature_of: Function | None = None  # Names the attributes that `forward` only passes on.
    backward: Function | None = None
    data_backward: Function | None = None
    verify: Function | None = None
    fused: Function | None = None

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return self.forward(*inputs, **attributes)

    def gradient(self, backward: Function) -> Function:
        """Register ``backward(dy, y, *inputs, **attributes)``, giving each input's gradient.

        If it can have several outputs, ``dy`` and ``y`` are tuples. Inputs without a gradient
        get None, or nothing at the end. The engine sums a gradient over broadcast axes.
        It names only the attributes that it needs, and takes their defaults from ``forward``.
        """
        self.backward = self._with_attributes(backward)
        return backward

    def data_gradient(self, backward: Function) -> Function:
        """Register a quicker ``backward``, for when only the first input's gradient is wanted."""
        self.data_backward = self._with_attributes(backward)
        return backward

    def check(self, verify: Function) -> Function:
        """Register a test of the inputs' values, which is skipped in reruns: it waits for a GPU."""
        self.verify = verify
        return verify

    def fusion(self, fused: Function) -> Function:
        """Register a fused version, which gives the first output through the device's kernels.

        ``fused`` takes the arguments of ``forward``, as floats of at most 32 bits that are neither
        empty nor widened. Their values may be yet to come: see ``Device.queued``. It returns a
        Formula, an array if it only moves data, or None to leave the work to ``forward``.
        """
        self.fused = self._with_attributes(fused)
        return fused

    def _with_attributes(self, function: Function) -> Function:
        """Wrap a function so that it gets the attributes it names, with ``forward``'s defaults."""
        spec = inspect.getfullargspec(function)
        defaults = getattr(self.forward, "__kwdefaults__", None) or {}
        own = {name: defaults[name] for name in spec.kwonlyargs if name in defaults}
        bound, names = functools.partial(function, **own), {*spec.args, *spec.kwonlyargs}
        if spec.varkw:
            return bound
        return lambda *xs, **given: bound(*xs, **{k: v for k, v in given.items() if k in names})

    def reads_values(self, slot: int) -> bool:
        """Whether an input is data, as opposed to an index, a size or a shape."""
        return slot not in self.indices and slot not in self.sizes and slot not in self.shapes

    @property
    def has_several_outputs(self) -> bool:
        return self.variadic or len(self.returns) > 1

    def output_dtype(
        self, index: int, inputs: Sequence[np.dtype[Any] | None], attributes: Attributes
    ) -> np.dtype[Any]:
        rule = self.returns[0 if self.variadic else index]
        found = rule if isinstance(rule, int | type) else rule(attributes)
        return np.dtype(inputs[found] if isinstance(found, int) else found)

    def objection(self, inputs: int, outputs: int, attributes: Attributes) -> str | None:
        """Say why a node of this form cannot be run, if it cannot."""
        if outputs > len(self.returns) and not self.variadic:
            return f"with {outputs} outputs"
        keywords = (*attributes, "count") if self.variadic else tuple(attributes)
        return call_objection(self.signature_of or self.forward, inputs, keywords)


@functools.lru_cache(maxsize=1024)
def call_objection(function: Function, positional: int, keywords: tuple[str, ...]) -> str | None:
    """Say why a function cannot take so many inputs with these attributes, if it cannot."""
    try:
        inspect.signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return f"({error})".replace("keyword argument", "attribute")
    return None


_OPERATORS: dict[str, list[Operator]] = {}


def op(name: str, **traits: Any) -> Callable[[Function], Operator]:
    """Register a function as the ONNX operator ``name``. See Operator for the traits."""

    def register(forward: Function) -> Operator:
        operator = Operator(name=name, forward=forward, **traits)
        versions = _OPERATORS.setdefault(name, [])
        versions.append(operator)
        versions.sort(key=lambda version: -version.since)
        return operator

    return register


@functools.cache
def find_operator(name: str, opset: int = OPSET) -> Operator | None:
    """Return the newest version of an operator at or below ``opset``."""
    return next((found for found in _OPERATORS.get(name, ()) if found.since <= opset), None)
