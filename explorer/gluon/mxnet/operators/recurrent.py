"""The fused RNN operator, and the operators on padded sequences."""

import itertools
from typing import Any

from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    refuse,
    translates,
)

# ONNX's operator, its attributes, and for each of its gates the position of that gate in MXNet.
_MODES: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "rnn_tanh": ("RNN", {}, [0]),
    "rnn_relu": ("RNN", {"activations": ["Relu"]}, [0]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
}


@translates("RNN")
def fused_rnn(
    g: Builder,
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
    """Run stacked layers. ``parameters`` holds each direction's two weights, then all biases."""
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

    widths = [g.size_of(data, 2), *[g.integers(directions * state_size)] * (num_layers - 1)]
    sizes = [
        part
        for width in widths
        for part in [g.emit("Mul", width, g.integers(rows)), rows * state_size] * directions
    ]
    sizes += [rows] * len(sizes)
    pieces = g.emit_all("Split", len(sizes), parameters, g.shape_from(*sizes))

    def arranged(first: int, *shape: int) -> Value:
        """Stack the directions of the piece at ``first``, with the gates in ONNX's order."""
        both = g.emit("Concat", *pieces[first : first + 2 * directions : 2], axis=0)
        gates = g.emit("Reshape", both, g.integers(directions, len(order), -1))
        ordered = g.emit("Gather", gates, g.integers(*order), axis=1)
        return g.emit("Reshape", ordered, g.integers(directions, *shape))

    whole = g.shape_from(num_layers * directions, g.size_of(data, 1), state_size)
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
        data = g.emit("Reshape", g.emit("Transpose", y, perm=[0, 2, 1, 3]), g.integers(0, 0, -1))
        finals.append(last)
    states = (g.emit("Concat", *each, axis=0) for each in zip(*finals, strict=True))
    return [data, *itertools.islice(states, None if state_outputs else 0)]


def _times_and_lengths(g: Builder, data: Value, lengths: Value) -> tuple[Value, Value]:
    """Return each step's number and each sample's length, shaped to broadcast over ``data``."""
    zero, one = g.integer(0), g.integer(1)
    times = g.emit("Range", zero, g.emit("Squeeze", g.size_of(data, 0)), one)
    ones = g.ones_for_axes(g.emit("Shape", data, start=2))
    return (
        g.emit("Reshape", times, g.shape_from(-1, 1, ones)),
        g.emit("Reshape", g.as_indices(lengths), g.shape_from(1, -1, ones)),
    )


def _at_times(g: Builder, data: Value, times: Value) -> Value:
    shape = g.shape_from(1, g.emit("Shape", data, start=1))
    return g.emit("GatherElements", data, g.emit("Expand", times, shape), axis=0)


@translates("SequenceMask")
def sequence_mask(
    g: Builder,
    data: Value,
    sequence_length: Value = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Value:
    if not use_sequence_length:
        return g.emit("Identity", data)
    x = g.swapped(data, 0, axis)
    within = g.emit("Less", *_times_and_lengths(g, x, sequence_length))
    return g.swapped(g.emit("Where", within, x, g.scalar(value, x)), 0, axis)


@translates("SequenceLast")
def sequence_last(
    g: Builder,
    data: Value,
    sequence_length: Value = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    if not use_sequence_length:
        return g.emit("Gather", data, g.integer(-1), axis=axis)
    x = g.swapped(data, 0, axis)
    _, lengths = _times_and_lengths(g, x, sequence_length)
    last = _at_times(g, x, g.emit("Sub", lengths, g.integers(1)))
    return g.emit("Squeeze", last, g.integers(0))


@translates("SequenceReverse")
def sequence_reverse(
    g: Builder,
    data: Value,
    sequence_length: Value = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    if axis:
        raise refuse("SequenceReverse", axis=axis)
    given = sequence_length if use_sequence_length else g.size_of(data, 0)
    times, lengths = _times_and_lengths(g, data, given)
    mirrored = g.emit("Sub", g.emit("Sub", lengths, g.integers(1)), times)
    return _at_times(g, data, g.emit("Where", g.emit("Less", times, lengths), mirrored, times))
