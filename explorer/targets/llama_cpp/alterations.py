"""Refusing a user's module that is no longer what its configuration describes.

Runs follow the module, but llama.cpp sees only the configuration.
"""

import copy
from collections.abc import Mapping

import numpy as np
import torch
import transformers

from explorer.importers.huggingface.processors.files import quiet
from explorer.importers.models import Origin
from explorer.importers.torch.outline import outline_of
from explorer.targets.llama_cpp.refusals import unwritable

_ROTARY = "model.rotary_emb"


def check_unaltered(origin: Origin, weights: Mapping[str, np.ndarray]) -> None:
    assert origin.outline is not None
    kind = getattr(transformers, origin.kind.rpartition(".")[2])
    with quiet():
        config = kind.config_class.from_dict(copy.deepcopy(dict(origin.config)))
        with torch.device("meta"):
            fresh = kind(config)
        rotary = type(fresh.get_submodule(_ROTARY))(config)
    expected = outline_of(fresh)
    for path in {**expected, **origin.outline}:
        own, wanted = (each.get(path, "absent") for each in (origin.outline, expected))
        if own != wanted:
            raise unwritable(f"{path or 'it'} is {own}, and by its configuration {wanted}")
    for name, frequencies in rotary.named_buffers(_ROTARY):
        # The module may have been cast to 16 bits.
        if name in weights and not np.allclose(
            weights[name].astype(np.float32), frequencies.numpy(), rtol=1e-2, atol=1e-7
        ):
            raise unwritable(f"{name} does not follow from its configuration's rope_parameters")
