"""A deployed model's weights as the tensors of a GGUF file."""

import math
from typing import NamedTuple

import numpy as np

from explorer.errors import UnsupportedError, listing
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.graph.graph import Storage
from explorer.graph.recast import stored_as
from explorer.importers.checkpoints.gguf_files.architectures import HEAD, TABLE
from explorer.quantize.gguf_packing import packed
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.targets.llama_cpp.settings import Settings, is_derived


class Tensor(NamedTuple):
    format: str
    shape: tuple[int, ...]
    data: np.ndarray  # Floats, or a row of bytes for each row of a block type.


def tensors_of(compiled: CompiledPlan, settings: Settings) -> dict[str, Tensor]:
    """Return the tensors by their names in the file."""
    arrangement, held = settings.arrangement, _held(compiled)
    names = arrangement.file_names()
    if HEAD in held and HEAD not in names:
        table, head = held[TABLE][1].name, held[HEAD][1].name
        raise UnsupportedError(
            f"llama.cpp's {arrangement.architecture.name} has one tensor for the embedding and "
            f"lm_head, and the plan has them in {table} and {head}. Give both the same format."
        )
    tensors = {}
    for name, file_name in names.items():
        if name in held:
            tensor = _tensor(compiled, *held[name])
            tensors[file_name] = tensor._replace(data=arrangement.to_file(name, tensor.data))
    if (divisors := settings.rope.divisors) is not None:
        tensors["rope_freqs.weight"] = Tensor(FLOAT32.name, divisors.shape, divisors)
    return tensors


def rounding_notes(compiled: CompiledPlan) -> list[str]:
    """Name the buffers that the run rounded, and that llama.cpp computes for itself."""
    graph, rounded = compiled.graph, []
    for name in filter(is_derived, graph.weights):
        for fmt in compiled.copies[name]:
            if not isinstance(fmt, FloatFormat) or fmt.bits >= FLOAT32.bits:
                continue
            values = stored_as(graph, name, fmt).astype(np.float64)
            # The embedding's factor is exact if the width is a square.
            if values.ndim or float(values) != math.sqrt(graph.weights[TABLE].shape[1]):
                rounded.append(f"{name} in {fmt}")
    note = f"The run held {listing(rounded)}, which llama.cpp computes in float32."
    return [note] * bool(rounded)


def _held(compiled: CompiledPlan) -> dict[str, tuple[str, Storage]]:
    """Return each tensor's weight and format. A tied table in two formats gives two tensors."""
    graph = compiled.graph
    held = {name: (name, copies[0]) for name, copies in compiled.copies.items()}
    if HEAD not in held:
        for node, step in zip(graph.nodes, compiled.steps, strict=True):
            if TABLE in node.value_inputs() and (fmt := step.storage(node.inputs.index(TABLE))):
                held[TABLE if node.op == "Gather" else HEAD] = TABLE, fmt
        if held.get(HEAD) == held[TABLE]:
            del held[HEAD]
    needed = {(name, each) for name, copies in compiled.copies.items() for each in copies}
    if lost := sorted(name for name, _ in needed - {*held.values()} if not is_derived(name)):
        raise UnsupportedError(
            f"llama.cpp holds a weight in one format, and the plan reads {listing(lost)} in more."
        )
    return held


def _tensor(compiled: CompiledPlan, name: str, storage: Storage) -> Tensor:
    shape = compiled.graph.weights[name].shape
    if not isinstance(storage, FloatFormat):
        return Tensor(storage.name, shape, packed(compiled.fitted[name, storage]))
    values = stored_as(compiled.graph, name, storage)
    if len(shape) == 1:  # llama.cpp's kernels take norms and biases only in float32.
        return Tensor(FLOAT32.name, shape, values.astype(np.float32))
    return Tensor(storage.name, shape, values)
