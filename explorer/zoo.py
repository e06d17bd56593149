"""Gluon's ResNets, with its parameter names, so that its checkpoints load into them."""

import functools
from collections.abc import Callable
from typing import Any

from explorer.errors import InputError, UnsupportedError, did_you_mean
from explorer.gluon.blocks.block import HybridBlock
from explorer.gluon.tensors.context import ContextLike
from explorer.gluon.zoo.resnet import DEPTHS, CIFARResNetV1, CIFARResNetV2, ResNetV1, ResNetV2

__all__ = ["get_model", "get_model_list"]

_MODELS: dict[str, Callable[..., HybridBlock]] = {
    f"{family}{depth}_v{version}": functools.partial(model, depth)
    for family, depths, models in (
        ("resnet", DEPTHS, (ResNetV1, ResNetV2)),
        ("cifar_resnet", (20, 56, 110), (CIFARResNetV1, CIFARResNetV2)),
    )
    for version, model in enumerate(models, 1)
    for depth in depths
}


def get_model(
    name: str, *, pretrained: bool = False, ctx: ContextLike = None, **options: Any
) -> HybridBlock:
    """Return a model without values. Options are ``classes``, ``prefix`` and ``thumbnail``."""
    key = str(name).lower()
    if key not in _MODELS:
        hint = did_you_mean(key, _MODELS) or " See zoo.get_model_list()."
        raise InputError(f"There is no model {name!r}.{hint}")
    if pretrained:
        raise UnsupportedError("The zoo downloads no weights. Call load_parameters with your file.")
    model = _MODELS[key](**options)
    model.reset_ctx(ctx)
    return model


def get_model_list() -> list[str]:
    return list(_MODELS)
