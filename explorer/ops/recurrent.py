"""RNN, GRU and LSTM over a whole sequence. Each is one operator, so its states are not rounded."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explorer.devices import Array, namespace
from explorer.errors import UnsupportedError
from explorer.ops.products import matmul
from explorer.ops.registry import find_operator, op

States = Sequence[Array]
# From the new states' gradients to those of the step's input term and of the old states.
Backward = Callable[[States], tuple[Array, States]]

_USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_ACTIVATIONS = {
    name.lower(): name
    for name in "Elu HardSigmoid LeakyRelu Relu Sigmoid Softplus Softsign Tanh".split()
}


class _Recurrence:
    """The affine map of the hidden state, whose weights gather their gradients over the steps."""

    def __init__(self, weight: Array, bias: Array, peepholes: Array) -> None:
        self.weight, self.bias, self.peepholes = weight, bias, peepholes
        self.dpeepholes = None if peepholes is None else namespace(weight).zeros_like(peepholes)

    @functools.cached_property
    def gradients(self) -> tuple[Array, Array]:
        xp = namespace(self.weight)
        return xp.zeros_like(self.weight), xp.zeros_like(self.bias)

    def forward(self, h: Array, rows: slice = slice(None)) -> Array:
        return matmul(h, self.weight[rows].T) + self.bias[rows]

    def backward(self, dy: Array, h: Array, rows: slice = slice(None)) -> Array:
        dweight, dbias = self.gradients
        dweight[rows] += matmul(dy.T, h)
        dbias[rows] += dy.sum(0)
        return matmul(dy, self.weight[rows])

    def peep(self, total: Array, gate: int, cell: Array) -> Array:
        return total if self.peepholes is None else total + self.peepholes[gate] * cell

    def peep_backward(self, dtotal: Array, gate: int, cell: Array) -> Array:
        if self.dpeepholes is None:
            return 0
        self.dpeepholes[gate] += (dtotal * cell).sum(0)
        return dtotal * self.peepholes[gate]


@dataclass(frozen=True)
class _Activation:
    operator: Any
    attributes: dict[str, float]
    clip: float | None

    def __call__(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the result, and the function from its gradient to that of ``x``."""
        kept = x if self.clip is None else x.clip(-self.clip, self.clip)
        y = self.operator(kept, **self.attributes)

        def backward(dy: Array) -> Array:
            (dx,) = self.operator.backward(dy, y, kept, **self.attributes)
            return dx if self.clip is None else dx * (kept == x)

        return y, backward


def _rnn_step(x: Array, states: States, r: _Recurrence, *, f: Any) -> tuple[States, Backward]:
    (h,) = states
    new, through = f[0](x + r.forward(h))

    def backward(dstates: States) -> tuple[Array, States]:
        dx = through(dstates[0])
        return dx, [r.backward(dx, h)]

    return [new], backward


def _gru_step(
    x: Array, states: States, r: _Recurrence, *, f: Any, late: bool
) -> tuple[States, Backward]:
    """Take one step. The reset gate multiplies the state, or with ``late`` the recurrent term."""
    xp, (h,) = namespace(x), states
    gating, rest = slice(0, 2 * h.shape[1]), slice(2 * h.shape[1], None)
    gates, through_gates = f[0](x[:, gating] + r.forward(h, gating))
    update, reset = xp.split(gates, 2, 1)
    term = r.forward(h if late else reset * h, rest)
    candidate, through_candidate = f[1](x[:, rest] + (reset * term if late else term))

    def backward(dstates: States) -> tuple[Array, States]:
        (dnew,) = dstates
        dcandidate = through_candidate(dnew * (1 - update))
        if late:
            dreset, dh = dcandidate * term, r.backward(dcandidate * reset, h, rest)
        else:
            dproduct = r.backward(dcandidate, reset * h, rest)
            dreset, dh = dproduct * h, dproduct * reset
        dgates = through_gates(xp.concatenate([dnew * (h - candidate), dreset], 1))
        dh = dh + dnew * update + r.backward(dgates, h, gating)
        return xp.concatenate([dgates, dcandidate], 1), [dh]

    return [(1 - update) * candidate + update * h], backward


def _lstm_step(x: Array, states: States, r: _Recurrence, *, f: Any) -> tuple[States, Backward]:
    xp, (h, c) = namespace(x), states
    to_admit, to_emit, to_forget, to_candidate = xp.split(x + r.forward(h), 4, 1)
    admit, through_admit = f[0](r.peep(to_admit, 0, c))
    forget, through_forget = f[0](r.peep(to_forget, 2, c))
    candidate, through_candidate = f[1](to_candidate)
    cell = forget * c + admit * candidate
    emit, through_emit = f[0](r.peep(to_emit, 1, cell))
    # Runtimes clip what enters the gates, but not the cell.
    squashed, through_cell = replace(f[2], clip=None)(cell)

    def backward(dstates: States) -> tuple[Array, States]:
        dh, dcell = dstates
        demit = through_emit(dh * squashed)
        dcell = dcell + through_cell(dh * emit) + r.peep_backward(demit, 1, cell)
        dadmit, dforget = through_admit(dcell * candidate), through_forget(dcell * c)
        dx = xp.concatenate([dadmit, demit, dforget, through_candidate(dcell * admit)], 1)
        dc = dcell * forget + r.peep_backward(dadmit, 0, c) + r.peep_backward(dforget, 2, c)
        return dx, [r.backward(dx, h), dc]

    return [emit * squashed, cell], backward


@dataclass
class _Direction:
    """One direction of a layer, on ``(time, batch, features)``."""

    step: Callable[[Array, States, _Recurrence], tuple[States, Backward]]
    x: Array
    weight: Array
    bias: Array
    recurrence: _Recurrence
    lengths: Array
    initial: States
    reverse: bool

    def forward(self, tape: list[Any] | None = None) -> tuple[Array, States]:
        xp, states = namespace(self.x), self.initial
        terms = matmul(self.x, self.weight.T) + self.bias
        y = xp.zeros((len(self.x), *states[0].shape), terms.dtype)
        for time in range(len(self.x))[:: -1 if self.reverse else 1]:
            new, backward = self.step(terms[time], states, self.recurrence)
            live = None if self.lengths is None else (time < self.lengths)[:, None]
            y[time] = new[0] if live is None else xp.where(live, new[0], 0)
            states = new if live is None else _chosen(live, new, states)
            if tape is not None:
                tape.append((time, live, backward))
        return y, states

    def backward(self, dy: Array, dstates: States) -> list[Array]:
        """Return the gradients of the input, both weights, the biases, states and peepholes."""
        xp = namespace(self.x)
        tape: list[Any] = []
        self.forward(tape)
        dterms = xp.zeros((*self.x.shape[:2], len(self.weight)), self.x.dtype)
        for time, live, backward in reversed(tape):
            dnew = [dstates[0] + dy[time], *dstates[1:]]
            dterms[time], dold = backward(dnew if live is None else [d * live for d in dnew])
            dstates = dold if live is None else _chosen(live, dold, dstates)
        rows = dterms.reshape(-1, len(self.weight))
        drecurrence, drecurrent_bias = self.recurrence.gradients
        return [
            matmul(dterms, self.weight),
            matmul(rows.T, self.x.reshape(len(rows), -1)),
            drecurrence,
            xp.concatenate([rows.sum(0), drecurrent_bias]),
            *dstates,
            *([] if self.recurrence.dpeepholes is None else [self.recurrence.dpeepholes.ravel()]),
        ]


def _chosen(live: Array, new: States, old: States) -> States:
    return [namespace(live).where(live, a, b) for a, b in zip(new, old, strict=True)]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[_Activation]:
    """Look up the activations, and give the alphas and betas in order to those that take one."""
    unused, found = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        operator = find_operator(_ACTIVATIONS.get(name.lower(), ""))
        if operator is None:
            raise UnsupportedError(f"the activation {name} is not supported")
        takes = operator.forward.__kwdefaults__ or {}
        given = {key: unused[key].pop(0) for key in takes if unused[key]}
        found.append(_Activation(operator, given, clip))
    return found


def _directions(
    name: str,
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[_Direction]:
    xp, usual = namespace(x), _USUAL_ACTIVATIONS[name]
    if input_forget or (peepholes is not None and name != "LSTM"):
        raise UnsupportedError("input_forget, and peepholes outside an LSTM, are not supported")
    chosen = _activations(activations or usual, activation_alpha, activation_beta, clip)
    chosen *= len(w) if len(chosen) == len(usual) else 1
    steps: dict[str, Any] = {
        "RNN": _rnn_step,
        "GRU": functools.partial(_gru_step, late=bool(linear_before_reset)),
        "LSTM": _lstm_step,
    }
    x, h, c = (each.swapaxes(0, 1) if layout and each is not None else each for each in (x, h, c))
    zeros = xp.zeros((len(w), x.shape[1], r.shape[2]), r.dtype)
    states = [zeros if each is None else each for each in (h, c)[: 1 + (name == "LSTM")]]
    if any(state.shape != zeros.shape for state in states):
        raise ValueError(f"each state must have the shape {zeros.shape}")
    bias, recurrent_bias = xp.split(
        xp.zeros((len(w), 2 * w.shape[1]), r.dtype) if b is None else b, 2, 1
    )
    return [
        _Direction(
            step=functools.partial(steps[name], f=chosen[index * len(usual) :]),
            x=x,
            weight=w[index],
            bias=bias[index],
            recurrence=_Recurrence(
                r[index],
                recurrent_bias[index],
                None if peepholes is None else peepholes[index].reshape(3, -1),
            ),
            lengths=lengths,
            initial=[state[index] for state in states],
            reverse=index == 1 or direction == "reverse",
        )
        for index in range(len(w))
    ]


def _register(name: str, outputs: int) -> None:
    directions = functools.partial(_directions, name)

    @op(
        name,
        since=7,
        returns=(0,) * outputs,
        indices=(4,),
        operands=(0, 1),
        signature_of=directions,
    )
    def forward(*inputs: Array, layout: int = 0, **attributes: Any) -> tuple[Array, ...]:
        xp = namespace(inputs[0])
        runs = [each.forward() for each in directions(*inputs, layout=layout, **attributes)]
        y = xp.stack([y for y, _ in runs], 1)
        finals = [xp.stack(each, layout) for each in zip(*(s for _, s in runs), strict=True)]
        return (y.transpose(2, 0, 1, 3) if layout else y, *finals)

    @forward.gradient
    def _(dy: Any, y: Any, *inputs: Array, layout: int, **attributes: Any) -> tuple[Array, ...]:
        xp = namespace(inputs[0])
        dsequence = dy[0].transpose(1, 2, 0, 3) if layout else dy[0]
        dfinals = [each.swapaxes(0, layout) for each in dy[1:]]
        parts = []
        for index, each in enumerate(directions(*inputs, layout=layout, **attributes)):
            dstates = [final[index] for final in dfinals]
            dstates += [xp.zeros_like(state) for state in each.initial[len(dstates) :]]
            parts.append(each.backward(dsequence[:, index], dstates))
        dx, dw, dr, db, *dinitial = (xp.stack(each) for each in zip(*parts, strict=True))
        dinitial = [*(each.swapaxes(0, layout) for each in dinitial[:2]), *dinitial[2:]]
        return dx.sum(0).swapaxes(0, layout), dw, dr, db, None, *dinitial


_register("RNN", 2)
_register("GRU", 2)
_register("LSTM", 3)
