"""PyTorch's own exporter turns a module into ONNX, which is kept here without its weights."""

import contextlib
import io
import json
import logging
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from explorer.errors import ExplorerError, UnsupportedError
from explorer.importers.onnx.torch_export import without_weights
from explorer.importers.torch.adapter import PREFIX, Adapter, Arrays, first_line
from explorer.importers.torch.draws import TRANSLATIONS
from explorer.importers.torch.guards import Axes, assumptions
from explorer.importers.torch.stand_ins import standing_in
from explorer.importers.torch.tensors import Sharing

_OPSET = 20  # From 23 on, attention becomes one operator, and its softmax is no longer a layer.


class ConversionError(UnsupportedError):
    """A failure that a trace at other sizes may not have."""


@dataclass(frozen=True)
class Conversion:
    onnx: bytes  # What the module holds by name is left for it to supply.
    axes: Axes
    conditions: list[str]

    def to_bytes(self) -> bytes:
        return json.dumps([self.axes, self.conditions]).encode() + b"\n" + self.onnx

    @classmethod
    def from_bytes(cls, content: bytes) -> "Conversion":
        sizes, _, onnx = content.partition(b"\n")
        return cls(onnx, *json.loads(sizes))


def convert(
    adapter: Adapter,
    example: Arrays,
    free_axes: Mapping[str, Collection[int]],
    output_names: Sequence[str],
    repeats: Mapping[str, str],
) -> Conversion:
    """Trace a module, without the blocks that ``repeats`` gives an earlier one for."""
    names, sharing = adapter.call.names, Sharing(adapter.module)
    axes = tuple(dict.fromkeys(free_axes[name], torch.export.Dim.AUTO) for name in names)
    try:
        with _quiet(), torch.no_grad(), standing_in(adapter.module, repeats):
            program = torch.onnx.export(
                adapter,
                adapter.tensors(example),
                dynamo=True,
                dynamic_shapes=(axes,),
                opset_version=_OPSET,
                custom_translation_table=TRANSLATIONS,
                # The optimiser renames weights, and folds BatchNorm into them.
                optimize=False,
                verbose=False,
            )
            assert program is not None
            assert program.exported_program is not None
            onnx = without_weights(
                program.model, PREFIX, sharing.owners, sharing.view_of, names, output_names
            )
    except ExplorerError:
        raise
    except Exception as error:  # The exporter passes on whatever the module or it raises.
        raise _refusal(adapter.module, error) from error
    finally:
        adapter.snapshot.restore()
        # PyTorch keeps its last trace alive through this, which can outweigh the checkpoint.
        getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
    shapes = [example[name].shape for name in names]
    return Conversion(onnx, *assumptions(program.exported_program, shapes))


def _refusal(module: torch.nn.Module, error: BaseException) -> UnsupportedError:
    while error.__cause__:
        error = error.__cause__
    machinery = [*Path(torch.__file__).parent.parent.glob("onnx*"), Path(torch.__file__).parent]
    machinery.append(Path(__file__).parents[2])
    frames = [
        f" (in {frame.name}, {Path(frame.filename).name}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, machinery))
    ]
    start = f"PyTorch cannot export {type(module).__name__} as a graph{''.join(frames[-1:])}"
    if isinstance(error, GuardOnDataDependentSymNode) or "got FakeTensor" in str(error):
        return UnsupportedError(
            f"{start}: its code branches on a tensor's values, or takes a size from them. Use "
            "masks or torch.where there, or explore the submodules one at a time."
        )
    return ConversionError(f"{start}: {first_line(error).rstrip('.')}.")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's warnings about its internals, which no user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
