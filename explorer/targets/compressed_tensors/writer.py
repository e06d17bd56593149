"""Writing a model of transformers with its configuration and tokenizer, as compressed-tensors."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from explorer.errors import UnsupportedError, listing
from explorer.formats.floats import FloatFormat, widest
from explorer.formats.quantized import QuantFormat
from explorer.graph.graph import Graph
from explorer.graph.recast import stored_as
from explorer.importers.models import Origin
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.storage.destinations import Destination
from explorer.storage.files import read_bytes
from explorer.targets.alterations import alteration, blank_model
from explorer.targets.base import Written
from explorer.targets.compressed_tensors import folder, schemes

_NOTE = (
    "transformers loads it with from_pretrained, if the package compressed-tensors is installed. "
    "It keeps to vLLM's documented limits, but vLLM itself was not run."
)
_NO_TOKENIZER = "The model has no tokenizer's files, so save one into the folder."


def saved_names(origin: Origin, graph: Graph) -> tuple[list[str], list[str]]:
    """Return the tensors that a checkpoint needs, and the Linear modules. Refuse other models."""
    package, kind = origin.kind.partition(".")[0], origin.kind.rpartition(".")[2]
    if package != "transformers" or not hasattr(transformers, kind):
        raise _unwritable(f"{origin.kind} is not one of transformers' own classes")
    if origin.config.get("quantization_config"):
        raise _unwritable("it is quantised already. Load the original")
    if origin.outline is not None and (reason := alteration(origin, graph.weights)):
        raise _unwritable(reason)
    blank = blank_model(origin)
    state, own = blank.state_dict(), dict([*blank.named_parameters(), *blank.named_buffers()])
    # A user's module may have been untied, and one that was loaded may have two tables.
    names = [name for name in state if name in own or name in graph.weights]
    if missing := [name for name in names if name not in graph.weights]:
        raise _unwritable(f"its graph lacks {listing(missing, 3)}")
    if misfits := [n for n in names if n not in own or graph.weights[n].shape != state[n].shape]:
        raise _unwritable(f"its configuration does not describe {listing(misfits, 3)}")
    if stacks := [name for name in names if "experts" in name and state[name].ndim == 3]:
        raise _unwritable(f"runtimes expect the experts of {stacks[0]} in tensors of their own")
    return names, [path for path, x in blank.named_modules() if isinstance(x, torch.nn.Linear)]


def write_folder(places: Sequence[Destination], compiled: CompiledPlan, origin: Origin) -> Written:
    graph, (names, linears) = compiled.graph, saved_names(origin, compiled.graph)
    tensors, entries = dict[str, np.ndarray](), dict[str, dict[str, Any]]()
    groups: dict[tuple[QuantFormat, QuantFormat | None], list[str]] = {}
    dtypes = [graph.plan[path].dtype for path in linears if path in graph.plan]
    for name in names:
        storage, *_ = compiled.copies.get(name, [None])
        if storage is None:
            tensors[name] = graph.weights[name]
        elif isinstance(storage, FloatFormat):
            tensors[name] = stored_as(graph, name, storage)
        elif (path := name.removesuffix(".weight")) not in linears or storage.balance:
            raise _unwritable(f"{path} is no plain Linear. Leave it in its dtype")
        else:
            inputs = graph.plan[path].inputs
            own = schemes.tensors_of(compiled.fitted[name, storage], inputs)
            tensors |= {f"{path}.{key}": x for key, x in own.items()}
            codes, *others = (f"{path}.{key}" for key in own)
            entries[codes] = {"format": storage.name, "scales": others}
            groups.setdefault((storage.format, inputs), []).append(path)
    _check_loading(
        origin, [name.rpartition(".")[0] for name in tensors if name.endswith(".weight_packed")]
    )
    config = blank_model(origin).config.to_diff_dict()
    config |= {"architectures": [origin.kind.rpartition(".")[2]], "dtype": widest(dtypes).name}
    if groups:
        config["quantization_config"] = _quantization_config(groups, linears)
    files = {folder.CONFIG: _as_json(config), **_generation(origin), **_tokenizer(origin)}
    notes = [_NOTE] + [_NO_TOKENIZER] * files.keys().isdisjoint(folder.TOKENIZER)
    return Written(folder.write(places, tensors, files), tensors, notes, entries)


def _check_loading(origin: Origin, packed: Sequence[str]) -> None:
    """transformers initialises each module as it loads, and some classes then read ``weight``."""
    blank = blank_model(origin)
    for path in packed:
        del blank.get_submodule(path).weight
    try:
        blank.initialize_weights()
    except AttributeError as error:
        raise _unwritable(
            f"transformers cannot load a {type(blank).__name__} with packed integer weights. Use "
            "float8_e4m3fn, or int8 weights with int8_dynamic inputs"
        ) from error


def _quantization_config(
    groups: dict[tuple[QuantFormat, QuantFormat | None], list[str]], linears: Sequence[str]
) -> dict[str, Any]:
    found = [{"targets": paths, **schemes.scheme_of(*formats)} for formats, paths in groups.items()]
    formats, narrowed = {each["format"] for each in found}, set().union(*groups.values())
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",  # Without it, transformers loads random weights.
        "config_groups": {f"group_{number}": each for number, each in enumerate(found)},
        "ignore": [path for path in linears if path not in narrowed],
    }


def _generation(origin: Origin) -> dict[str, bytes]:
    if "model_type" in origin.generation:  # It does not generate, and has only its configuration.
        return {}
    settings = transformers.GenerationConfig.from_dict(dict(origin.generation))
    return {folder.GENERATION: settings.to_json_string().encode()}


def _tokenizer(origin: Origin) -> dict[str, bytes]:
    if (source := origin.folder()) is None:
        return {}
    return {
        name: read_bytes(source / name) for name in folder.TOKENIZER if (source / name).is_file()
    }


def _as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _unwritable(reason: str) -> UnsupportedError:
    return UnsupportedError(f"This model cannot be written as compressed-tensors: {reason}.")
