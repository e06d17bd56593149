"""Recurrent cells, which take one step at a time."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from explorer.errors import InputError
from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.layers.activations import activated, checked_activation
from explorer.gluon.layers.basic import check_positive
from explorer.gluon.nd.namespace import F
from explorer.gluon.nd.tensor import Tensor


class Recurrent(HybridBlock):
    """What cells and fused layers share: their parameters' layout and their states."""

    _gates: ClassVar[int]
    _states: ClassVar[int] = 1
    _hidden_size: int

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        raise NotImplementedError

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Tensor] | None = None, **options: Any
    ) -> list[Tensor]:
        """Return states of zeros, by default in the layer's dtype and on its device."""
        weight = next(iter(self.params.values()))
        options = {"dtype": weight.dtype, "ctx": weight.list_ctx()[0]} | options
        # States for a batch of unknown size have one row, which broadcasts.
        return [
            (func or F.zeros)(shape=info["shape"], **options)
            for info in self.state_info(batch_size or 1)
        ]

    def _add_parameters(
        self, stem: str, input_size: int, initializers: Sequence[object], dtype: object
    ) -> None:
        rows = self._gates * self._hidden_size
        shapes = {
            "i2h_weight": (rows, input_size),
            "h2h_weight": (rows, self._hidden_size),
            "i2h_bias": (rows,),
            "h2h_bias": (rows,),
        }
        for (name, shape), init in zip(shapes.items(), initializers, strict=True):
            options = {"shape": shape, "init": init, "dtype": dtype, "allow_deferred_init": True}
            setattr(self, stem + name, self.params.get(stem + name, **options))

    def _zeros_for(self, x: Tensor, sizes: dict[int, int], dtype: np.dtype[Any]) -> list[Tensor]:
        """Return default states with the batch size of ``x``, whatever that is in a later run."""
        for axis in sizes:
            x = F.slice_axis(x, axis, 0, 1)
        zeros = F.broadcast_axis(F.zeros_like(x).astype(dtype), tuple(sizes), tuple(sizes.values()))
        return [zeros] * self._states


class _Cell(Recurrent):
    def __init__(
        self,
        hidden_size: int,
        i2h_weight_initializer: object = None,
        h2h_weight_initializer: object = None,
        i2h_bias_initializer: object = "zeros",
        h2h_bias_initializer: object = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Any = None,
        **unknown: Any,
    ) -> None:
        super().__init__(prefix, params, **unknown)
        check_positive(hidden_size=hidden_size)
        self._hidden_size = hidden_size
        weights = i2h_weight_initializer, h2h_weight_initializer
        biases = i2h_bias_initializer, h2h_bias_initializer
        self._add_parameters("", input_size, (*weights, *biases), "float32")

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return [{"shape": (batch_size, self._hidden_size), "__layout__": "NC"}] * self._states

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: Sequence[Any] | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> tuple[Any, list[Tensor]]:
        """Run ``length`` steps of a tensor or a list, and return the outputs and the last states.

        The outputs are a list unless ``merge_outputs``. With ``valid_length``, each sample's
        outputs are zero after its end, and its states are those at its end.
        """
        if layout not in ("NTC", "TNC"):
            raise InputError(f"layout must be 'NTC' or 'TNC', not {layout!r}.")
        axis = layout.index("T")
        with self._calling((inputs, begin_state, valid_length)) as (sequence, states, lengths):
            given = sequence._shape[axis] if isinstance(sequence, Tensor) else len(sequence)
            if given != length:
                raise InputError(f"unroll was told {length} steps, but the inputs have {given}.")
            outputs, history = [], []
            for x in _steps(sequence, length, axis):
                y, states = self(x, states)
                outputs.append(y)
                history.append(states)
            if lengths is not None:
                padded = {"sequence_length": lengths, "use_sequence_length": True}
                states = [
                    F.SequenceLast(F.stack(*each), **padded) for each in zip(*history, strict=True)
                ]
                masked = F.SequenceMask(F.stack(*outputs, axis=axis), axis=axis, **padded)
                return masked if merge_outputs else _steps(masked, length, axis), states
            return F.stack(*outputs, axis=axis) if merge_outputs else outputs, states

    def hybrid_forward(
        self, F: Any, x: Tensor, states: Sequence[Tensor] | None = None, **parameters: Tensor
    ) -> Any:
        def term(source: Tensor, name: str) -> Tensor:
            weight, bias = parameters[f"{name}_weight"], parameters[f"{name}_bias"]
            return F.FullyConnected(
                source, weight, bias, num_hidden=self._gates * self._hidden_size
            )

        i2h = term(x, "i2h")
        if states is None:
            states = self._zeros_for(i2h, {1: self._hidden_size}, i2h.dtype)
        if isinstance(states, Tensor) or len(states) != self._states:
            raise InputError(f"{type(self).__name__} takes a list of {self._states} states.")
        new = self._step(i2h, term(states[0], "h2h"), states)
        return new[0], new

    def _step(self, i2h: Tensor, h2h: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def _alias(self) -> str:
        return type(self).__name__.lower().removesuffix("cell")


class RNNCell(_Cell):
    """``h = activation(i2h(x) + h2h(h))``"""

    _gates = 1

    def __init__(
        self, hidden_size: int, activation: str = "tanh", *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(hidden_size, *args, **kwargs)
        self._activation = checked_activation(activation)

    def _step(self, i2h: Tensor, h2h: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [activated(i2h + h2h, self._activation)]


class LSTMCell(_Cell):
    """An LSTM step, with states ``[h, c]`` and gates in the order input, forget, cell, output."""

    _gates, _states = 4, 2

    def __init__(
        self,
        *args: Any,
        activation: str = "tanh",
        recurrent_activation: str = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._activation, self._gating = map(checked_activation, (activation, recurrent_activation))

    def _step(self, i2h: Tensor, h2h: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        in_gate, forget, candidate, out_gate = F.split(i2h + h2h, 4)
        kept = activated(forget, self._gating) * states[1]
        cell = kept + activated(in_gate, self._gating) * activated(candidate, self._activation)
        return [activated(out_gate, self._gating) * activated(cell, self._activation), cell]


class GRUCell(_Cell):
    """A GRU step, with gates in the order reset, update, new. Reset scales ``h2h``'s bias too."""

    _gates = 3

    def _step(self, i2h: Tensor, h2h: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
            F.split(term, 3) for term in (i2h, h2h)
        )
        update = F.sigmoid(x_update + h_update)
        new = F.tanh(x_new + F.sigmoid(x_reset + h_reset) * h_new)
        return [(1 - update) * new + update * states[0]]


def _steps(sequence: Any, length: int, axis: int) -> list[Tensor]:
    if not isinstance(sequence, Tensor):
        return list(sequence)
    steps = F.split(sequence, length, axis, squeeze_axis=True)
    return steps if length > 1 else [steps]
