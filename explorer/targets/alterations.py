"""Whether a user's module is still what its configuration describes.

Runs follow the module, but a runtime that reads an export sees only the configuration.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from explorer.importers.huggingface.processors.files import quiet
from explorer.importers.models import Origin
from explorer.importers.torch.outline import outline_of


def blank_model(origin: Origin) -> Any:
    """Return the module that the configuration describes, without values."""
    kind = getattr(transformers, origin.kind.rpartition(".")[2])
    with quiet(), torch.device("meta"):
        return kind(kind.config_class.from_dict(copy.deepcopy(dict(origin.config))))


def alteration(origin: Origin, weights: Mapping[str, np.ndarray]) -> str | None:
    """Say how it differs, if it does."""
    assert origin.outline is not None
    fresh = blank_model(origin)
    expected = outline_of(fresh)
    for path in {**expected, **origin.outline}:
        own, wanted = (each.get(path, "absent") for each in (origin.outline, expected))
        if own != wanted:
            return f"{path or 'it'} is {own}, and by its configuration {wanted}"
    for path, module in fresh.named_modules():
        if path.endswith("rotary_emb") and hasattr(module, "config"):
            with quiet():
                rotary = type(module)(module.config)
            for name, frequencies in rotary.named_buffers(path):
                # The module may have been cast to 16 bits.
                if name in weights and not np.allclose(
                    weights[name].astype(np.float32), frequencies.numpy(), rtol=1e-2, atol=1e-7
                ):
                    return f"{name} does not follow from its configuration's rope_parameters"
    return None
