"""Making PyTorch compute float32 in full. From Ampere on, cuDNN by default keeps ten bits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Switch off TF32, and bfloat16 in float32 products, and then restore the user's settings."""
    cudnn, onednn = torch.backends.cudnn, torch.backends.mkldnn
    operators = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    operators += [onednn.matmul, onednn.conv, onednn.rnn]
    with contextlib.ExitStack() as undo:
        for each in operators:
            undo.callback(_restore, each, each.fp32_precision)
        # PyTorch refuses to read these older switches while the operators' own contradict them.
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for each in operators:
            each.fp32_precision = "ieee"
        yield


def _restore(operator: Any, precision: str) -> None:
    """Put back an operator's precision, by inheriting it if that gives the same."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
