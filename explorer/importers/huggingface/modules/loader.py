"""Loading a Hugging Face folder with every weight as it was saved, in the class that it fits."""

import contextlib
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from explorer.errors import ExplorerError, ModelError, UnsupportedError, listing
from explorer.formats.floats import format_of
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.huggingface.processors.files import quiet
from explorer.importers.torch.state import is_retired

_PRETRAINING = ("MODEL", "MODEL_FOR_PRETRAINING", "MODEL_FOR_MASKED_LM", "MODEL_FOR_CAUSAL_LM")
_OWN_MODULE = "load the model yourself and pass the torch.nn.Module"


@dataclass
class Pretrained:
    module: Any
    saved: dict[str, np.ndarray]  # The checkpoint, under its own names.
    missing: list[str]  # Weights that the module has, and the checkpoint lacks.
    unused: list[str]  # The reverse.
    # What stands in for masked inputs in training. The graph must not read it.
    blank: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def load_pretrained(folder: Path, name: str, *, encodes: bool = False) -> Pretrained:
    """Load a model without running any code of its own. ``name`` is for messages.

    If it only ``encodes`` texts, any head or decoder may be left out.
    """
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            return _Loader(folder, name).load(encodes)
    except ExplorerError:
        raise
    except Exception as error:  # transformers passes on whatever its readers raise.
        raise ModelError(f"Cannot load the model {name}: {' '.join(str(error).split())}") from error


class _Loader:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self._stated = (self._config.architectures or [""])[0]
        self._saved: dict[str, np.ndarray] = {}
        with contextlib.suppress(ExplorerError):  # transformers reads more kinds of file.
            self._saved = read_checkpoint(folder).arrays

    def load(self, encodes: bool) -> Pretrained:
        kind = getattr(transformers, self._stated, None)
        if kind is None and self._stated and getattr(self._config, "auto_map", None):
            raise UnsupportedError(
                f"{self._name} is a {self._stated}, whose code is in its repository and is never "
                f"run. If you trust it, {_OWN_MODULE}."
            )
        bare = self._classes("MODEL_FOR_TEXT_ENCODING") if encodes else []
        bare = bare or self._classes("MODEL")
        if encodes and self._config.is_encoder_decoder:
            kind = None
        first = self._as(kind or (bare[0] if bare else transformers.AutoModel))
        if encodes:
            found = self._as(bare[0]) if first.missing else first
            fits = self._fits(found, any_head=True)
        elif (kind or not self._stated) and self._fits(first):
            found, fits = first, True
        else:
            found, fits = self._best_fit() or first, False
            if fits := found is not first:
                stated = f"says {self._stated}" if self._stated else "names no class"
                found.notes.append(
                    f"config.json {stated}. The model was loaded as {type(found.module).__name__}, "
                    "which its weights fit."
                )
        if not fits:
            raise self._misfit(first)
        if found.unused:
            found.notes.append(
                f"{type(found.module).__name__} does not use the checkpoint's "
                f"{listing(found.unused, 4)}."
            )
        return found

    def _as(self, kind: Any) -> Pretrained:
        module, report = kind.from_pretrained(
            self._folder,
            dtype=_holding(self._saved),
            output_loading_info=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # They are reported below, with their names.
        )
        if getattr(module, "is_quantized", False):
            raise UnsupportedError(
                f"{self._name} is quantised already, as its config.json says. Load the model that "
                "it was made from."
            )
        missing = {*report["missing_keys"], *self._unreported(module)}
        missing -= _drop_absent_poolers(module, missing)
        blank = [name for name in missing if "mask" in name.rpartition(".")[2]]
        for name in blank:
            module.get_parameter_or_buffer(name).data.zero_()
        missing = missing.difference(blank) | {
            f"{name} of shape {tuple(own)} (it has {tuple(saved)})"
            for name, saved, own in report["mismatched_keys"]
        }
        unused = filter(self._is_learned, report["unexpected_keys"])
        return Pretrained(module, self._saved, sorted(missing), sorted(unused), blank)

    def _unreported(self, module: Any) -> Iterator[str]:
        """Yield the absent parameters that a class keeps quiet about, such as an untied head."""
        ignored = module._keys_to_ignore_on_load_missing or ()
        names: dict[int, list[str]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter.requires_grad:
                names.setdefault(id(parameter), []).append(name)
        endings = {tuple(name.split(".")[-2:]) for name in self._saved}
        for aliases in names.values() if self._saved else ():
            if endings.isdisjoint(tuple(name.split(".")[-2:]) for name in aliases):
                yield from (n for n in aliases if any(re.search(each, n) for each in ignored))

    def _is_learned(self, name: str) -> bool:
        """Tell a weight from the masks, counters and positions that older versions saved."""
        if is_retired(name) or "mask" in name.rpartition(".")[2]:
            return False
        x = self._saved.get(name)
        if x is None:
            return True
        is_marker = x.size == 1 and not name.endswith(("weight", "bias"))
        is_mask = x.ndim > 2 and bool(((x == 0) | (x == 1)).all())
        return format_of(x.dtype) is not None and not (is_marker or is_mask)

    def _fits(self, loaded: Pretrained, *, any_head: bool = False) -> bool:
        """Whether no weight is missing, and only parts that served in pre-training are unused."""
        module = loaded.module
        if loaded.missing or not loaded.unused:
            return not loaded.missing
        prefix = f"{module.base_model_prefix}."
        unused = {name.removeprefix(prefix) for name in loaded.unused}
        if any_head:
            unused = {n for n in unused if n.partition(".")[0] in module.base_model._modules}
        elif type(module) in self._classes("MODEL"):
            return False  # They may be its only head.
        for kind in self._classes(*_PRETRAINING) if unused else ():
            with contextlib.suppress(Exception), torch.device("meta"):
                unused -= {name.removeprefix(prefix) for name in kind(self._config).state_dict()}
        return not unused

    def _best_fit(self) -> Pretrained | None:
        """Try each class of the model's family, since transformers renames weights as it loads."""
        tables = [n.removesuffix("_MAPPING_NAMES") for n in vars(modeling_auto)]
        ranks: dict[Any, tuple[object, ...]] = {}
        for kind in self._classes(*tables):
            with contextlib.suppress(Exception):  # Not every class takes every configuration.
                if self._fits(loaded := self._as(kind)):
                    ranks[kind] = self._rank(loaded)
        best = [kind for kind, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1:
            raise ModelError(
                f"The config.json of {self._name} does not name a class that its weights fit. They "
                f"fit {listing(kind.__name__ for kind in best)}: put the right one in its "
                f"'architectures', or {_OWN_MODULE}."
            )
        return self._as(best[0]) if best else None

    def _rank(self, loaded: Pretrained) -> tuple[object, ...]:
        """Rank a class that fits, by task, unused weights, prefix and causality. Least is best."""
        module, kind = loaded.module, type(loaded.module)
        task = re.search(r"For[A-Z]\w+$", self._stated)

        def has_prefix(names: Collection[str]) -> bool:
            return any(name.startswith(f"{module.base_model_prefix}.") for name in names)

        is_causal = kind in self._classes("MODEL_FOR_CAUSAL_LM")
        return (
            not (task and kind.__name__.endswith(task[0])),
            len(loaded.unused),
            has_prefix(module.state_dict()) != has_prefix(self._saved),
            is_causal != getattr(self._config, "is_decoder", is_causal),
        )

    def _classes(self, *tables: str) -> list[Any]:
        """Return the classes of the model's family in some of the tables behind ``AutoModel``."""
        names: list[str] = []
        for table in tables:
            found = getattr(modeling_auto, f"{table}_MAPPING_NAMES", {})
            entry = found.get(self._config.model_type, ())
            names += [entry] if isinstance(entry, str) else entry
        return [getattr(transformers, name) for name in dict.fromkeys(names)]

    def _misfit(self, loaded: Pretrained) -> ModelError:
        faults = []
        if loaded.missing:
            faults.append(f"lacks {listing(loaded.missing)}, which would be left random")
        if loaded.unused:
            faults.append(f"has {listing(loaded.unused)}, which would be dropped")
        return ModelError(
            f"As a {type(loaded.module).__name__}, the checkpoint of {self._name} "
            f"{', and '.join(faults)}. No other class of transformers fits it. Correct its "
            f"config.json, or {_OWN_MODULE}."
        )


def _holding(saved: Mapping[str, np.ndarray]) -> torch.dtype:
    """Return the narrowest dtype that holds every saved weight. A config's may be narrower."""
    names = {x.dtype.name for x in saved.values() if format_of(x.dtype)}
    if len(names) == 1 and names <= {"float16", "bfloat16"}:
        return getattr(torch, names.pop())
    return torch.float64 if "float64" in names else torch.float32


def _drop_absent_poolers(model: Any, missing: Collection[str]) -> set[str]:
    """Remove each optional pooler that was not saved and that no head reads. Return its names."""
    dropped = set()
    for path, owner in list(model.named_modules()):
        stem = f"{path}.pooler.".removeprefix(".")
        absent = {name for name in missing if name.startswith(stem)}
        is_read = owner is not model and not model.config.is_encoder_decoder
        if absent and not is_read and "add_pooling_layer" in _parameters(owner):
            owner.pooler = None
            dropped |= absent
    return dropped


def _parameters(module: torch.nn.Module) -> Collection[str]:
    return inspect.signature(type(module).__init__).parameters
