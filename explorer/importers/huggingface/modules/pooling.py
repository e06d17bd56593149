"""The modules that sentence-transformers saves after an encoder, without that library.

They have its names for their parameters, and like its own they pass on a dict of features.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from explorer.errors import ExplorerError, ModelError, UnsupportedError
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.huggingface.sentence_files import EMBEDDING, TOKENS, pooling_modes
from explorer.importers.torch.state import matched
from explorer.importers.torch.tensors import to_tensor
from explorer.storage.text_files import read_json_object

Features = dict[str, Any]
Config = Mapping[str, Any]


class Pooling(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.modes = pooling_modes(config)
        self.includes_prompt = config.get("include_prompt", True)

    def forward(self, features: Features) -> Features:
        mask = (features["attention_mask"] != 0).long()
        places = mask.cumsum(1) * mask  # From 1, whichever side the padding is on.
        if not self.includes_prompt:
            places = places * (places > features.get("prompt_length", 0))
        pooled = [_pooled(mode, features[TOKENS], places) for mode in self.modes]
        return {**features, EMBEDDING: torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0]}

    def extra_repr(self) -> str:
        return f"{self.modes}, includes_prompt={self.includes_prompt}"


def _pooled(mode: str, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Pool tokens in one mode. ``places`` numbers those that count, and is 0 for the others."""
    counts = (places > 0).long()
    if mode in ("cls", "lasttoken"):
        index = (counts if mode == "cls" else places).argmax(1)[:, None, None]
        return tokens.gather(1, index.expand(-1, 1, tokens.shape[2]))[:, 0]
    if mode == "max":
        return tokens.masked_fill(counts[..., None] == 0, -torch.inf).amax(1)
    weights = (places if mode == "weightedmean" else counts)[..., None]
    # It is bounded as an integer, since the library's 1e-9 is zero in float16.
    total = weights.sum(1).clamp(min=1).float()
    total = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    wide = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    return (wide * (weights / total[:, None])).sum(1).to(tokens.dtype)


class _Step(nn.Module):
    """Replaces one feature by a function of it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.source = config.get("module_input_name") or EMBEDDING
        self.target = config.get("module_output_name") or self.source

    def forward(self, features: Features) -> Features:
        return {**features, self.target: self.compute(features[self.source])}

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def extra_repr(self) -> str:
        return f"{self.source} to {self.target}"


class Dropout(_Step):
    """It does nothing in inference."""


class Normalize(_Step):
    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(x, dim=-1)


class LayerNorm(_Step):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.norm = nn.LayerNorm(config["dimension"])

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x)


class Dense(_Step):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        sizes = config["in_features"], config["out_features"]
        path = config.get("activation_function", "torch.nn.Tanh")
        kind = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UnsupportedError(f"The activation {path} of a Dense module is not PyTorch's.")
        self.activation_function = kind()
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.has_residual = bool(config.get("use_residual"))
        if self.has_residual and sizes[0] != sizes[1]:
            self.residual = nn.Linear(*sizes, bias=False)

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        y = self.activation_function(self.linear(x))
        if not self.has_residual:
            return y
        return y + (self.residual(x) if hasattr(self, "residual") else x)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, has_residual={self.has_residual}"


_KINDS = {kind.__name__: kind for kind in (Pooling, Dense, Dropout, LayerNorm, Normalize)}


def module_from(name: str, folder: Path) -> nn.Module | None:
    """Read a module from its folder, with its weights as saved. Return None for an unknown one."""
    if (kind := _KINDS.get(name)) is None:
        return None
    file = folder / "config.json"
    config = read_json_object(file) if kind is not Normalize or file.is_file() else {}
    try:
        with torch.device("meta"):
            module = kind(config).eval()
    except ExplorerError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ModelError(f"{file} does not describe a {name} module: {error!r}.") from error
    if module.state_dict():
        arrays, _ = matched(module, read_checkpoint(folder))
        module.load_state_dict({n: to_tensor(x) for n, x in arrays.items()}, assign=True)
    return module
