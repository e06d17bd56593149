"""Giving a text encoder the output ``sentence_embedding``, as sentence-transformers computes it.

The modules that follow the encoder become its child, so the encoder's layers keep their names.
"""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from explorer.importers.data.binding import is_instance
from explorer.importers.huggingface.modules.pooling import Pooling, module_from
from explorer.importers.huggingface.processors.files import Folder
from explorer.importers.huggingface.processors.texts import TextSettings, Tokenizer
from explorer.importers.huggingface.sentence_files import (
    EMBEDDING,
    MODULES,
    TOKENS,
    class_name,
    default_prompt,
    encoder_settings,
    model_settings,
    modules_in,
    unfollowed,
)
from explorer.importers.torch.adapter import flattened

_USUAL_ENCODER = {"transformer_task": "feature-extraction", "module_output_name": TOKENS}
_HIDDEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}


class Head(nn.Module):
    """The modules after the encoder. Each takes a dict of features, and returns one."""

    def __init__(self, modules: Iterable[nn.Module], texts: TextSettings, size: int | None) -> None:
        super().__init__()
        self.texts, self.size, self.training = texts, size, False
        self.prompt_length = 0  # In tokens.
        counts: Counter[str] = Counter()
        for module in modules:
            name = type(module).__name__.lower()
            self.add_module(f"{name}_{counts[name]}" if counts[name] else name, module)
            counts[name] += 1
        if not counts["pooling"]:
            raise unfollowed("It has no Pooling module")

    def forward(self, features: dict[str, Any]) -> torch.Tensor:
        if self.prompt_length:
            features["prompt_length"] = self.prompt_length
        for module in self.children():
            features = module(features)
        return features[EMBEDDING] if self.size is None else features[EMBEDDING][:, : self.size]

    def extra_repr(self) -> str:
        return f"size={self.size}, prompt_length={self.prompt_length}"


def head_of(model: nn.Module) -> Head | None:
    head = model._modules.get(EMBEDDING)
    return head if isinstance(head, Head) else None


def is_sentence_model(model: object) -> bool:
    return is_instance(model, "sentence_transformers", "SentenceTransformer")


def read_head(folder: Path) -> tuple[Path, Head | None]:
    """Return the folder of a saved model's encoder, and what follows that, if anything does."""
    settings = model_settings(folder)
    # A CrossEncoder is an ordinary classifier.
    if not (folder / MODULES).is_file() or settings.get("model_type") == "CrossEncoder":
        return folder, None
    (first, path), *others = modules_in(folder / MODULES)
    encoder = encoder_settings(folder / path)
    _check_encoder(first, encoder)
    texts = TextSettings(
        encoder.get("max_seq_length"),
        default_prompt(folder),
        bool(encoder.get("do_lower_case")),
    )
    modules = []
    for kind, place in others:
        if (module := module_from(kind, folder / place)) is None:
            raise unfollowed(f"Its module {kind} is not supported")
        modules.append(module)
    return folder / path, Head(modules, texts, settings.get("truncate_dim"))


@contextlib.contextmanager
def as_encoder(model: Any, *, for_export: bool) -> Iterator[Any]:
    """Yield a SentenceTransformer's encoder, with its head for a while, or any other module."""
    if not is_sentence_model(model):
        yield model
        return
    first, *others = model.children()
    _check_encoder(class_name(_full_name(first)), vars(first))
    if for_export:  # The same pooling gives the same graph as the model's folder does.
        others = [
            Pooling(each.get_config_dict()) if class_name(_full_name(each)) == "Pooling" else each
            for each in others
        ]
    prompt = model.prompts.get(model.default_prompt_name) or ""
    texts = TextSettings(model.max_seq_length, prompt, tokenizer=model.tokenizer)
    with attach(first.auto_model, Head(others, texts, model.truncate_dim)):
        yield first.auto_model


def attach(model: Any, head: Head) -> contextlib.ExitStack:
    """Add the head to a model of transformers, and its output. Closing the result undoes that."""
    signature, states = inspect.signature(model.forward), list[torch.Tensor]()

    def keep(_encoder: nn.Module, _args: Any, outputs: Any) -> None:
        states[:] = [outputs[0]]

    def embed(_model: nn.Module, args: Any, kwargs: Any, outputs: Any) -> dict[str, torch.Tensor]:
        features = {**signature.bind(*args, **kwargs).arguments, TOKENS: states.pop()}
        if features.get("attention_mask") is None:
            features["attention_mask"] = torch.ones_like(features[TOKENS][..., 0], dtype=torch.long)
        return {**dict(flattened(outputs, "")), EMBEDDING: head(features)}

    if head.texts.prompt:
        folder = Folder(lambda: Path(model.name_or_path))
        head.prompt_length = Tokenizer(folder, head.texts).prompt_length()
    undo = contextlib.ExitStack()
    undo.enter_context(model.base_model.register_forward_hook(keep))
    undo.enter_context(model.register_forward_hook(embed, with_kwargs=True))
    model.add_module(EMBEDDING, head)
    undo.callback(delattr, model, EMBEDDING)
    return undo


def _check_encoder(kind: str, settings: Mapping[str, Any]) -> None:
    if kind != "Transformer":
        raise unfollowed(f"Its first module is a {kind}, not a Transformer")
    modalities = settings.get("modality_config") or {"text": _HIDDEN_STATES}
    unusual = [name for name, usual in _USUAL_ENCODER.items() if settings.get(name, usual) != usual]
    unusual += ["modality_config"] * (modalities != {"text": _HIDDEN_STATES})
    unusual += [name for name in ("processing_kwargs", "query_expansion") if settings.get(name)]
    if unusual:
        raise unfollowed(f"Its Transformer has {unusual[0]} = {settings[unusual[0]]!r}")


def _full_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
