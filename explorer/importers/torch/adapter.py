"""A module as a function from named arrays to named arrays, which leaves the module as it was."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from explorer.errors import InputError, ModelError
from explorer.importers.torch.cache import Record
from explorer.importers.torch.draws import SeededDraws
from explorer.importers.torch.snapshot import Snapshot
from explorer.importers.torch.tensors import to_array, to_tensor
from explorer.importers.torch.tf32 import without_tf32
from explorer.importers.torch.widening import widening
from explorer.quantize.fit import fingerprint_of

PREFIX = "module"  # Of each path inside an Adapter.
Arrays = Mapping[str, np.ndarray]
Batches = list[dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Call:
    """How a batch reaches ``forward``."""

    names: Sequence[str]
    by_name: bool
    absent: Sequence[int] = ()  # The positions that get None.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dtypes: Mapping[str, torch.dtype] = dataclasses.field(default_factory=dict)  # Else as given.


class Adapter(torch.nn.Module):
    """Takes tensors by position and returns a flat tuple, which is all that an export can hold.

    Each run starts from the ``snapshot``, whatever the one before it changed.
    """

    def __init__(
        self, module: torch.nn.Module, call: Call, snapshot: Snapshot, record: Record | None = None
    ) -> None:
        super().__init__()
        self.module, self.call, self.snapshot = module, call, snapshot
        self.record = record or Record()  # The batches that it took, with its outputs' names.
        self._first: dict[str, dict[str, np.ndarray]] = {}  # A trial's outputs, for the check.
        self.training = False  # Not eval(), which would reach the user's module.

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._outputs(tensors).values())

    def run(self, batch: Arrays, *, one_seed: bool = False) -> dict[str, np.ndarray]:
        """Return the outputs by name. Random draws are seeded: see ``SeededDraws``."""
        if one_seed and self._first and (known := self._first.pop(fingerprint_of(batch), None)):
            return known
        outputs, error, _ = self._attempt(batch, one_seed)
        if error is not None:
            given = ", ".join(f"{name} {x.dtype} {x.shape}" for name, x in batch.items())
            raise InputError(
                f"{type(self.module).__name__} cannot take {given}: "
                f"{first_line(error).rstrip('.')}."
            ) from error
        if not outputs:
            raise ModelError(f"{type(self.module).__name__} returns no tensors.")
        return outputs

    def output_names(self, batch: Arrays) -> list[str]:
        """Run the module, unless it is known to take this very batch."""
        if not (names := self.record.get(key := self._key(batch))):
            self.record.put(key, names := list(self.run(batch)))
        return list(names)

    def steps_before_failing(self, batch: Arrays) -> int | None:
        """Count the PyTorch calls before the module fails, or return None if it does not."""
        if self.record.get(key := self._key(batch)):
            return None
        outputs, error, steps = self._attempt(batch, one_seed=True)
        if outputs:
            self._first = self._first or {key[1]: outputs}
            self.record.put(key, list(outputs))
        return None if error is None else steps

    def takes(self, batch: Arrays) -> bool:
        return self.steps_before_failing(batch) is None

    def tensors(self, batch: Arrays) -> tuple[torch.Tensor, ...]:
        device = next(self.module.parameters(), torch.empty(0)).device
        return tuple(
            to_tensor(batch[name]).to(device, self.call.dtypes.get(name))
            for name in self.call.names
        )

    def _key(self, batch: Arrays) -> tuple[Call, str]:
        return self.call, fingerprint_of(batch)

    def _attempt(
        self, batch: Arrays, one_seed: bool
    ) -> tuple[dict[str, np.ndarray], Exception | None, int]:
        tensors = self.tensors(batch)
        watch = _Watch(self.module, dict(zip(self.call.names, tensors, strict=True)))
        try:
            with (
                torch.no_grad(),
                without_tf32(),
                SeededDraws(one_seed=one_seed),
                widening(self.module),
                self.snapshot.saving_before_writes(),
                watch,
            ):
                outputs = self._outputs(tensors)
        except Exception as error:  # The module's own code can raise anything.
            return {}, error, watch.steps
        else:
            # An output may be a buffer, which is about to be put back.
            return {name: to_array(y).copy() for name, y in outputs.items()}, None, watch.steps
        finally:
            self.snapshot.restore()

    def _outputs(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        call = self.call
        arguments: list[torch.Tensor | None] = [] if call.by_name else list(tensors)
        for position in call.absent:
            arguments.insert(position, None)
        named = dict(zip(call.names, tensors, strict=True)) if call.by_name else {}
        return dict(flattened(self.module(*arguments, **named, **call.options), ""))


class _Watch(TorchFunctionMode):
    """Counts the calls that succeed, and names a stray id, which PyTorch does not."""

    def __init__(self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.steps, self._module, self._inputs = 0, module, inputs

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.embedding and args[0].dtype in (
            torch.int32,
            torch.int64,
        ):
            self.steps += 1
            self._check_ids(*args[:2])
        result = function(*args, **(kwargs or {}))
        self.steps += 1
        return result

    def _check_ids(self, ids: torch.Tensor, table: torch.Tensor) -> None:
        """Refuse an id outside the table. On a GPU, the lookup would break the CUDA context."""
        if not (stray := ids[(ids < 0) | (ids >= len(table))]).numel():
            return
        owner = next((n for n, p in self._module.named_parameters() if p is table), "an embedding")
        for name, x in self._inputs.items():
            if x.numel() == ids.numel() and bool((x.flatten() == ids.flatten()).all()):
                raise IndexError(
                    f"The token id {stray[0]} in {name} is out of range for {len(table)} tokens, "
                    f"the rows of {owner}"
                )
        raise IndexError(
            f"It looks up row {stray[0]} of {owner}, which has {len(table)}. An id is out of "
            "range, or a sequence is too long"
        )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def flattened(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name or "output", value
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flattened(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from flattened(item, f"{name}.{position}" if name else f"output{position}")
