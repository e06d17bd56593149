"""Scoring the next token with a KV cache, on a graph that was made for whole sequences.

Only the nodes that depend on the tokens' values run at each step, and on the new tokens alone. What
they read of positions and masks is cut from a run on a long sequence, and their sizes come from a
run on a short one. An attention's keys and values are joined to those before. Whether all that
holds for a model is found by experiment.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from explorer.devices import Array, namespace
from explorer.errors import ExplorerError
from explorer.graph.attention import attentions_of, following
from explorer.graph.graph import Graph
from explorer.runtime.batch_pass import Batch
from explorer.runtime.program import Program

_CHUNK = 128  # Tokens of a prompt at a time, since each has a score for the whole vocabulary.
_TRIAL = 1, 0, 2, 1, 2
_TOLERANCE = 2e-4  # Of the scores' spread.


class Language(NamedTuple):
    """How a model takes a sequence. The names are those of its inputs and outputs."""

    input: str
    output: str
    companions: Callable[[np.ndarray], Batch]  # What goes with some tokens, as a mask does.
    fixed: Batch  # Those of an encoder.


class Decoder:
    """Follows one batch of sequences, which grow to at most ``longest`` tokens."""

    def __init__(self, program: Program, language: Language, longest: int) -> None:
        graph = program.graph
        self._program, self._language, self._longest = program, language, longest
        self._tensors = {port.name: port.tensor for port in graph.inputs}
        self._logits = next(x.tensor for x in graph.outputs if x.name == language.output)
        self._steps = _Steps(graph, self._tensors[language.input], self._logits)
        self.uses_cache = bool(self._steps.joins) and not any(x.within for x in graph.nodes)
        self._known = {self._tensors[name]: x for name, x in language.fixed.items()}
        if self._known:  # An encoder runs once.
            self._known |= self._run(self._known, _read_from(graph, set(self._known)))
        self._by_length: dict[int, dict[str, Array]] = {}
        self._cache: dict[int, Array] = {}
        self._done = self._room = 0

    def check(self, samples: int) -> None:
        """Give up the cache unless it gives what whole sequences do. The plan must be float32's."""
        tokens = np.tile(_TRIAL[: self._longest], (samples, 1))
        try:
            if self.uses_cache and tokens.shape[1] > 2:
                whole = self._uncached(tokens)
                *_, cached = (self.scores(tokens[:, :n]) for n in range(2, tokens.shape[1] + 1))
                with np.errstate(invalid="ignore"):
                    errors = namespace(whole).where(cached == whole, 0, abs(cached - whole))
                    self.uses_cache = bool(errors.max() <= _TOLERANCE * whole.std())
            else:
                self.uses_cache = False
        except (ExplorerError, ValueError):  # It takes only some lengths, or has them built in.
            self.uses_cache = False
        self._cache, self._done = {}, 0

    def scores(self, tokens: np.ndarray) -> Array:
        """Return the scores that follow each sequence, which extends that of the call before."""
        if not self.uses_cache:
            return self._uncached(tokens)
        with self._program.executor.device.reporting_shortage():
            for start in range(self._done, tokens.shape[1], _CHUNK):
                logits = self._advance(tokens[:, start : start + _CHUNK])
        return self._last(logits)

    def _uncached(self, tokens: np.ndarray) -> Array:
        return self._last(self._run(self._feeds(tokens), [self._logits])[self._logits])

    def _advance(self, new: np.ndarray) -> Array:
        executor, steps = self._program.executor, self._steps
        start, stop = self._done, self._done + new.shape[1]
        if stop > self._room:
            self._by_length.pop(self._room, None)
            self._room = min(self._longest, 2 * stop + _CHUNK)
        short, long = (self._at(len(new), length) for length in (new.shape[1], self._room))
        tensor = self._tensors[self._language.input]
        values = {tensor: executor.device.upload(self._feeds(new)[tensor])}
        for index in steps.nodes:
            node, given = executor.graph.nodes[index], {}
            for slot, name in enumerate(node.inputs):
                if name in values:
                    given[name] = values[name]
                elif name in short and node.operator.reads_values(slot):
                    has_keys = index in steps.on_scores
                    given[name] = _cut(long[name], short[name], start, stop, has_keys)
                elif name in short:
                    given[name] = short[name]
            if axis := steps.joins.get(index):
                parts = [self._cache[index]] if start else []
                joined = executor.device.xp.concatenate([*parts, given[node.inputs[1]]], axis)
                given[node.inputs[1]] = self._cache[index] = joined
            outputs = executor.run_node(self._program.compiled, index, given, verify=False)
            values.update(zip(node.outputs, outputs, strict=True))
            for name in steps.releases.get(index, ()):
                del values[name]
        self._done = stop
        return values[self._logits]

    def _at(self, samples: int, length: int) -> dict[str, Array]:
        """Return what the steps read that does not depend on which tokens a sequence has."""
        if length not in self._by_length:
            feeds = self._feeds(np.zeros((samples, length), np.int64))
            self._by_length[length] = self._run(feeds, self._steps.operands)
        return self._by_length[length]

    def _feeds(self, tokens: np.ndarray) -> dict[str, Array]:
        batch = {self._language.input: tokens, **self._language.companions(tokens)}
        ports = (port for port in self._program.graph.inputs if port.name in batch)
        return self._known | {x.tensor: batch[x.name].astype(x.dtype) for x in ports}

    def _run(self, feeds: Mapping[str, Array], wanted: list[str]) -> dict[str, Array]:
        found = self._program.executor.run(self._program.compiled, feeds, wanted)
        return dict(zip(wanted, found, strict=True))

    def _last(self, logits: Array) -> Array:
        return self._program.executor.device.widen(logits[:, -1].copy())


class _Steps:
    """The nodes between the tokens and the scores."""

    def __init__(self, graph: Graph, tokens: str, logits: str) -> None:
        varying, needed = following(graph, {tokens}), {logits}
        self.nodes: list[int] = []
        self.releases: dict[int, set[str]] = {}
        for index, node in reversed(list(enumerate(graph.nodes))):
            if node.outputs[0] in varying and not needed.isdisjoint(node.outputs):
                self.nodes.append(index)
                self.releases[index] = varying.intersection(node.inputs) - needed
                needed.update(node.inputs)
        self.nodes.reverse()
        self.operands = sorted(needed - varying - graph.stored.keys() - {""})
        attentions = [
            each
            for each in attentions_of(graph)
            if each.between and graph.nodes[each.scoring].inputs[1] in varying
        ]
        self.on_scores = frozenset[int]().union(*(each.between for each in attentions))
        # The axis of the tokens in each product's second operand.
        self.joins = {i: -3 - axis for each in attentions for i, _, axis in each.operands}


def _read_from(graph: Graph, inputs: set[str]) -> list[str]:
    """Return what follows from some inputs alone, and is read by what does not."""
    others, found = {port.tensor for port in graph.inputs} - inputs, set[str]()
    for unit in graph.units:
        if not others.isdisjoint(unit.inputs):
            found |= unit.inputs - others
            others.update(unit.outputs)
    return sorted(found - graph.stored.keys())


def _cut(long: Array, short: Array, start: int, stop: int, has_keys: bool) -> Array:
    """Return the part of a long sequence's tensor that is for some of its positions."""
    if long.shape == short.shape:
        return long
    pairs = zip(long.shape, short.shape, strict=True)
    parts = [slice(None) if a == b else slice(start, stop) for a, b in pairs]
    if has_keys and long.shape[-1] != short.shape[-1]:
        parts[-1] = slice(stop)
    return long[tuple(parts)].copy()
