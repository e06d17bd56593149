"""Recurrent layers that run a whole sequence as one operator."""

from collections.abc import Sequence
from typing import Any

from explorer.errors import InputError
from explorer.gluon.layers.basic import check_positive
from explorer.gluon.layers.cells import Recurrent
from explorer.gluon.nd.namespace import F
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.state import STATE


class _Fused(Recurrent):
    """``layer(x)`` gives the outputs, and ``layer(x, states)`` the outputs and the last states."""

    _mode: str

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: object = None,
        h2h_weight_initializer: object = None,
        i2h_bias_initializer: object = "zeros",
        h2h_bias_initializer: object = "zeros",
        dtype: object = "float32",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(hidden_size=hidden_size, num_layers=num_layers)
        if layout not in ("TNC", "NTC"):
            raise InputError(f"layout must be 'TNC' or 'NTC', not {layout!r}.")
        self._hidden_size, self._num_layers = hidden_size, num_layers
        self._layout, self._dropout = layout, dropout
        self._sides = "lr" if bidirectional else "l"
        weights = i2h_weight_initializer, h2h_weight_initializer
        initializers = *weights, i2h_bias_initializer, h2h_bias_initializer
        for layer in range(num_layers):
            width = hidden_size * len(self._sides) if layer else input_size
            for side in self._sides:
                self._add_parameters(f"{side}{layer}_", width, initializers, dtype)

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        shape = self._num_layers * len(self._sides), batch_size, self._hidden_size
        return [{"shape": shape, "__layout__": "LNC"}] * self._states

    def infer_shape(self, x: Tensor, *_: Any) -> None:
        for side in self._sides:
            self.params[f"{side}0_i2h_weight"].shape = 0, x._shape[-1]

    def forward(self, x: Tensor, states: Tensor | Sequence[Tensor] | None = None) -> Any:
        width = self.params["l0_i2h_weight"].data()._shape[1]
        if x.ndim != 3 or x._shape[2] != width:
            raise InputError(f"{self.name} takes {self._layout} with C = {width}, not {x._shape}.")
        x = x.swapaxes(0, 1) if self._layout == "NTC" else x
        count = self._num_layers * len(self._sides)
        if states is None:
            dtype = self.params["l0_i2h_weight"].dtype
            initial = self._zeros_for(x, {0: count, 2: self._hidden_size}, dtype)
        else:
            initial = [states] if isinstance(states, Tensor) else list(states)
        expected = [info["shape"] for info in self.state_info(x._shape[1])]
        if [state._shape for state in initial] != expected:
            raise InputError(f"{self.name} takes states of shapes {expected}.")

        if self._dropout and STATE.training:
            x, finals = self._layer_by_layer(x, initial)
        else:
            x, *finals = self._layers_at_once(x, initial, range(self._num_layers))
        x = x.swapaxes(0, 1) if self._layout == "NTC" else x
        return x if states is None else (x, finals)

    def _layers_at_once(self, x: Tensor, states: Sequence[Tensor], layers: range) -> list[Tensor]:
        flat = [
            self.params[f"{side}{layer}_{source}_{kind}"].data().reshape(-1)
            for kind in ("weight", "bias")
            for layer in layers
            for side in self._sides
            for source in ("i2h", "h2h")
        ]
        return F.RNN(
            x,
            F.concat(*flat, dim=0),
            *states,
            state_size=self._hidden_size,
            num_layers=len(layers),
            bidirectional=len(self._sides) > 1,
            mode=self._mode,
            state_outputs=True,
        )

    def _layer_by_layer(self, x: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        finals, sides = [], len(self._sides)
        for layer in range(self._num_layers):
            own = [state[layer * sides : (layer + 1) * sides] for state in states]
            x = F.Dropout(x, p=self._dropout) if layer else x
            x, *last = self._layers_at_once(x, own, range(layer, layer + 1))
            finals.append(last)
        return x, [F.concat(*each, dim=0) for each in zip(*finals, strict=True)]


class RNN(_Fused):
    _gates = 1

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        activation: str = "relu",
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        **kwargs: Any,
    ) -> None:
        if activation not in ("relu", "tanh"):
            raise InputError(f"activation must be 'relu' or 'tanh', not {activation!r}.")
        self._mode = f"rnn_{activation}"
        super().__init__(hidden_size, num_layers, layout, dropout, bidirectional, **kwargs)


class LSTM(_Fused):
    _mode, _gates, _states = "lstm", 4, 2


class GRU(_Fused):
    _mode, _gates = "gru", 3
