"""The fused RNN operator, and the operators on padded sequences."""

import itertools
from typing import Any

import numpy as np

from explorer.gluon.mxnet.operators.layers import swapped
from explorer.gluon.mxnet.operators.registry import (
    Value,
    as_indices,
    integers,
    ones_for_axes,
    refuse,
    scalar,
    shape_from,
    size_of,
    translates,
)
from explorer.graph.builder import Emitter

# ONNX's operator, its attributes, and for each of its gates the position of that gate in MXNet.
_MODES: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "rnn_tanh": ("RNN", {}, [0]),
    "rnn_relu": ("RNN", {"activations": ["Relu"]}, [0]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
}


@translates("RNN")
def fused_rnn(
    g: Emitter,
    data: Value,
    parameters: Value,
    state: Value,
    state_cell: Value = None,
    *,
    state_size: int,
    num_layers: int,
    mode: str,
    bidirectional: bool = False,
    p: float = 0,
    state_outputs: bool = False,
    projection_size: None = None,
    lstm_state_clip_min: None = None,
    lstm_state_clip_max: None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> list[Value]:
    """``parameters`` holds each layer's and direction's two weights, and then their biases."""
    clips = lstm_state_clip_min is not None or lstm_state_clip_max is not None
    if mode not in _MODES or projection_size or clips or use_sequence_length:
        raise refuse(
            "RNN",
            mode=mode,
            projection_size=projection_size,
            state_clipping=clips,
            use_sequence_length=use_sequence_length,
        )
    op, attributes, order = _MODES[mode]
    directions = 2 if bidirectional else 1
    if "activations" in attributes:
        attributes = {"activations": attributes["activations"] * directions}
    rows = len(order) * state_size

    widths = [size_of(g, data, 2), *[integers(g, directions * state_size)] * (num_layers - 1)]
    sizes = [
        part
        for width in widths
        for part in [g.emit("Mul", width, integers(g, rows)), rows * state_size] * directions
    ]
    sizes += [rows] * len(sizes)
    pieces = g.emit_all("Split", len(sizes), parameters, shape_from(g, *sizes))

    def arranged(first: int, *shape: int) -> Value:
        """Stack the directions of the piece at ``first``, with the gates in ONNX's order."""
        both = g.emit("Concat", *pieces[first : first + 2 * directions : 2], axis=0)
        gates = g.emit("Reshape", both, integers(g, directions, len(order), -1))
        ordered = g.emit("Gather", gates, integers(g, *order), axis=1)
        return g.emit("Reshape", ordered, integers(g, directions, *shape))

    whole = shape_from(g, num_layers * directions, size_of(g, data, 1), state_size)
    initial = [
        g.emit_all("Split", num_layers, g.emit("Expand", each, whole), axis=0)
        for each in (state, state_cell)[: 2 if mode == "lstm" else 1]
    ]
    finals = []
    for layer in range(num_layers):
        weights, biases = (2 * directions * (layer + skip) for skip in (0, num_layers))
        y, *last = g.emit_all(
            op,
            1 + len(initial),
            data,
            arranged(weights, rows, -1),
            arranged(weights + 1, rows, -1),
            g.emit("Concat", arranged(biases, rows), arranged(biases + 1, rows), axis=1),
            None,
            *(each[layer] for each in initial),
            hidden_size=state_size,
            direction="bidirectional" if bidirectional else "forward",
            **attributes,
        )
        data = g.emit("Reshape", g.emit("Transpose", y, perm=[0, 2, 1, 3]), integers(g, 0, 0, -1))
        finals.append(last)
    states = (g.emit("Concat", *each, axis=0) for each in zip(*finals, strict=True))
    return [data, *itertools.islice(states, None if state_outputs else 0)]


def _times_and_lengths(g: Emitter, data: Value, lengths: Value) -> tuple[Value, Value]:
    """Return each step's number and each sample's length, shaped to broadcast over ``data``."""
    zero, one = (g.constant(np.array(value, np.int64)) for value in (0, 1))
    times = g.emit("Range", zero, g.emit("Squeeze", size_of(g, data, 0)), one)
    ones = ones_for_axes(g, g.emit("Shape", data, start=2))
    return (
        g.emit("Reshape", times, shape_from(g, -1, 1, ones)),
        g.emit("Reshape", as_indices(g, lengths), shape_from(g, 1, -1, ones)),
    )


def _at_times(g: Emitter, data: Value, times: Value) -> Value:
    shape = shape_from(g, 1, g.emit("Shape", data, start=1))
    return g.emit("GatherElements", data, g.emit("Expand", times, shape), axis=0)


@translates("SequenceMask")
def sequence_mask(
    g: Emitter,
    data: Value,
    sequence_length: Value = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Value:
    if not use_sequence_length:
        return g.emit("Identity", data)
    x = swapped(g, data, 0, axis)
    within = g.emit("Less", *_times_and_lengths(g, x, sequence_length))
    return swapped(g, g.emit("Where", within, x, scalar(g, value, x)), 0, axis)


@translates("SequenceLast")
def sequence_last(
    g: Emitter,
    data: Value,
    sequence_length: Value = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    if not use_sequence_length:
        return g.emit("Gather", data, g.constant(np.array(-1, np.int64)), axis=axis)
    x = swapped(g, data, 0, axis)
    _, lengths = _times_and_lengths(g, x, sequence_length)
    last = _at_times(g, x, g.emit("Sub", lengths, integers(g, 1)))
    return g.emit("Squeeze", last, integers(g, 0))


@translates("SequenceReverse")
def sequence_reverse(
    g: Emitter,
    data: Value,
    sequence_length: Value = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    if axis:
        raise refuse("SequenceReverse", axis=axis)
    given = sequence_length if use_sequence_length else size_of(g, data, 0)
    times, lengths = _times_and_lengths(g, data, given)
    mirrored = g.emit("Sub", g.emit("Sub", lengths, integers(g, 1)), times)
    return _at_times(g, data, g.emit("Where", g.emit("Less", times, lengths), mirrored, times))
