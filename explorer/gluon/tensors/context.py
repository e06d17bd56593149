"""Gluon's ``ctx``: where a Block's arrays live."""

from collections.abc import Sequence
from dataclasses import dataclass

from explorer.devices import CPU, Device, select_device
from explorer.errors import DeviceError, InputError


@dataclass(frozen=True, repr=False)
class Context:
    device_type: str
    device_id: int = 0

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"


ContextLike = Context | str | Sequence[Context] | None


def cpu(device_id: int = 0) -> Context:
    return Context("cpu")


def gpu(device_id: int = 0) -> Context:
    return Context("gpu", device_id)


def device_for(ctx: ContextLike, default: Device = CPU) -> Device:
    if ctx is None:
        return default
    if isinstance(ctx, str):
        return select_device(ctx)
    if isinstance(ctx, list | tuple) and len(ctx) == 1:
        return device_for(ctx[0])
    if not isinstance(ctx, Context):
        raise InputError(f"ctx must be one explorer.cpu() or explorer.gpu(), not {ctx!r}.")
    if ctx.device_id:
        raise DeviceError(f"Only gpu(0) is used. Choose {ctx} with CUDA_VISIBLE_DEVICES.")
    return select_device(ctx.device_type)
