"""A language model's greedy answer to a prompt, under a plan and in the reference."""

import functools
import itertools
import numbers
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.devices.cpu.parallel import serial_blas
from explorer.errors import InputError, UnsupportedError
from explorer.graph.graph import Graph
from explorer.importers.data.binding import bind_batches
from explorer.importers.data.conversations import are_messages, conversations_of
from explorer.importers.data.preprocessing import CausalEncoder
from explorer.importers.data.size_conditions import check_sizes, traced_inputs
from explorer.importers.input_checks import check_token_ids
from explorer.importers.models import Model
from explorer.importers.teacher_forcing import has_decoder, tokens_of
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch, Cancelled
from explorer.runtime.decoder import Decoder, Language
from explorer.runtime.generation import IDS, MASK, greedy_tokens, translating
from explorer.runtime.worker import Cancel

_ENCODER_IDS = "input_ids"


@dataclass(frozen=True, kw_only=True, repr=False)
class Generation:
    """Two answers, without the prompt. The texts are None if the model has no tokenizer."""

    text: str | None
    reference_text: str | None
    tokens: tuple[int, ...]  # With the one that ended it, if any did.
    reference_tokens: tuple[int, ...]

    @property
    def first_difference(self) -> int | None:
        """How many tokens the answers share before they part. None if they are the same."""
        pairs = itertools.zip_longest(self.tokens, self.reference_tokens)
        return next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), None)

    @property
    def verdict(self) -> str:
        if (shared := self.first_difference) is None:
            return "The answer is the reference's."
        return f"The answers part at token {shared + 1}."

    def __repr__(self) -> str:
        ours = self.tokens if self.text is None else self.text
        theirs = self.reference_tokens if self.reference_text is None else self.reference_text
        lines = [self.verdict, f"Plan:      {ours!r}", f"Reference: {theirs!r}"]
        return "\n".join(lines[: 2 if self.first_difference is None else 3])


def takes_prompts(evaluator: Evaluator) -> bool:
    """Whether a model answers tokens with tokens, as one that hears speech does not."""
    reads_text = any(port.name == _ENCODER_IDS for port in evaluator.graph.inputs)
    return evaluator.next_tokens is not None or (evaluator.generates and reads_text)


def generate(
    model: Model,
    evaluator: Evaluator,
    plan: Plan,
    prompt: object,
    count: int,
    cancelled: Cancel,
    report: Callable[[str], None],
) -> Generation:
    if not takes_prompts(evaluator):
        raise UnsupportedError(
            "generate needs a causal language model, or an encoder-decoder one such as T5. This "
            "model's inputs and outputs show neither. A causal one needs an input of three tokens."
        )
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"max_new_tokens must be a whole number of at least 1, not {count!r}.")
    tokens, limit = _tokens(model, prompt), _limit(model)
    if limit and tokens.size > limit:
        raise InputError(f"The prompt has {tokens.size:,} tokens, and the model takes {limit:,}.")
    language, start, ends = _prepared(model, evaluator, tokens)
    count = min(count, limit + 1 - start.size) if limit else count
    engine, original, longest = (
        evaluator.engine,
        evaluator.settings.original,
        start.size + count - 1,
    )

    def answer(decoder: Decoder, whose: str) -> Iterator[int]:
        chosen = greedy_tokens(decoder, start, count)
        for number in range(1, count + 1):
            if cancelled():
                raise Cancelled
            _check_length(evaluator.graph, language, start.size + number - 1)
            (token,) = next(chosen)
            report(f"{whose}, token {number}")
            yield int(token)
            if token in ends:
                return

    program = engine.worker.program_of(engine.calibrator.calibrated(plan, cancelled))
    with engine.lock, serial_blas():
        engine.worker.mark_recent(program)  # So that its rounded weights are kept.
        wide = Decoder(engine.worker.reference, language, longest)
        wide.check(1)
        uses_cache = wide.uses_cache
        if original:
            (wide := Decoder(original.program(), language, longest)).check(1)
        theirs = ours = tuple(answer(wide, "the reference"))
        if original or program is not engine.worker.reference:
            narrow = Decoder(program, language, longest)
            narrow.uses_cache = uses_cache
            ours = tuple(answer(narrow, "the plan"))
    text, reference_text = (
        model.vocabulary.text_of([token for token in each if token not in ends])
        for each in (ours, theirs)
    )
    return Generation(
        text=text, reference_text=reference_text, tokens=ours, reference_tokens=theirs
    )


def _check_length(graph: Graph, language: Language, length: int) -> None:
    """Refuse a sequence for which the module would take a branch that the graph lacks."""
    tokens = np.zeros((1, length), np.int64)
    batch = {**language.fixed, language.input: tokens, **language.companions(tokens)}
    check_sizes(batch, traced_inputs(graph), " of the prompt with its answer so far")


def _encoder(model: Model) -> CausalEncoder | None:
    encoder = model.vocabulary.encoder
    return encoder if encoder and encoder.is_present else None


def _limit(model: Model) -> int | None:
    """Return how many tokens the model takes, if it says."""
    if encoder := _encoder(model):
        return encoder.limit
    config = model.origin.config if model.origin else {}
    return config.get("max_position_embeddings") or config.get("n_positions")


def _tokens(model: Model, prompt: Any) -> np.ndarray:
    """Return a prompt as a batch of one sequence."""
    is_chat = isinstance(prompt, list | tuple) and are_messages(prompt)
    if is_chat or isinstance(prompt, str):
        if (encoder := _encoder(model)) is None:
            raise InputError("The model has no tokenizer, so the prompt must be token ids.")
        first, *others = conversations_of(prompt) if is_chat else [prompt]
        if others:
            raise InputError(f"generate takes one conversation, not {len(prompt)}.")
        return np.array([encoder.tokens_of(first)])
    try:
        tokens = np.array(
            prompt if isinstance(prompt, list | tuple) else np.asarray(prompt), ndmin=2
        )
    except (TypeError, ValueError):
        tokens = np.empty(0)
    if tokens.dtype.kind not in "iu" or not tokens.size or tokens.shape != (1, tokens.size):
        raise InputError("The prompt must be one text, one list of chat messages, or token ids.")
    if tokens.min() < 0:
        raise InputError(f"The prompt has the negative token id {tokens.min()}.")
    return tokens.astype(np.int64)


def _prepared(
    model: Model, evaluator: Evaluator, prompt: np.ndarray
) -> tuple[Language, np.ndarray, Collection[int]]:
    """Return how the model takes tokens, those that it continues, and those that end an answer."""
    graph = evaluator.graph
    if has_decoder(graph):
        start, ends = tokens_of(graph)
        ports = [port for port in traced_inputs(graph) if port.name not in (IDS, MASK)]
        given = {port.name: np.ones_like(prompt) for port in ports} | {_ENCODER_IDS: prompt}
        (batch,) = bind_batches([given], ports)
        return translating(batch), np.array([[start]]), ends
    assert evaluator.next_tokens
    companions = functools.partial(_companions, evaluator)
    check_token_ids(graph, [{evaluator.next_tokens.input: prompt, **companions(prompt)}])
    own = model.origin.generation.get("eos_token_id") if model.origin else None
    if own is None:
        own = encoder.ends if (encoder := _encoder(model)) else []
    return Language(*evaluator.next_tokens, companions, {}), prompt, np.ravel(own).tolist()


def _companions(evaluator: Evaluator, tokens: np.ndarray) -> Batch:
    """Continue the other inputs as in the data: a mask stays the same, and positions count."""
    assert evaluator.next_tokens
    (name, output), found = evaluator.next_tokens, {}
    batch = max(evaluator.batches, key=lambda each: each[name].shape[1])
    tensor = next(port.tensor for port in evaluator.graph.outputs if port.name == output)
    real = evaluator.padding.real_positions(batch, tensor, batch[name].shape)
    real = np.ones(batch[name].shape, bool) if real is None else real
    row = real.sum(1).argmax()
    for other, x in batch.items():
        if x.shape != real.shape:
            found[other] = x
        elif other != name:
            values = x[row, real[row]].astype(np.int64)
            if len(steps := np.unique(np.diff(values))) != 1:
                raise UnsupportedError(f"Cannot tell what the input {other!r} is for a new token.")
            found[other] = values[0] + steps[0] * np.arange(tokens.shape[1])[None]
    return found
