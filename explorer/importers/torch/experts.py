"""Hugging Face's mixtures of experts, in a form that can be traced.

transformers gives each expert just its own tokens, whose number depends on the data. Here each gets
all rows, with zeros for the tokens of others, so that those reach no range and cannot overflow.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

NOTE = (
    "Every expert is computed for every token, with zeros for those that are routed elsewhere. The "
    "outputs are the model's, but the peak of activations is larger than with routing."
)
# What transformers' `use_experts_implementation` gives a module.
_MARKS = ("_apply_gate", "has_gate", "has_bias", "is_transposed", "down_proj")


@contextlib.contextmanager
def dense_experts(module: torch.nn.Module) -> Iterator[bool]:
    """Replace the forward of each stack of experts for a while. Yield whether there are any."""
    stacks = list(filter(_is_stack, module.modules()))
    try:
        for each in stacks:
            vars(each)["forward"] = types.MethodType(_forward, each)
        yield bool(stacks)
    finally:
        for each in stacks:
            vars(each).pop("forward", None)


def _is_stack(module: torch.nn.Module) -> bool:
    """Whether it has the layout for which transformers itself swaps the forward, and no more."""
    is_unusual = any(
        getattr(module, x, False) for x in ("has_post_expert_norm", "_is_expert_parallel")
    )
    is_own = "forward" in vars(module) or not hasattr(type(module).forward, "__wrapped__")
    return all(hasattr(module, name) for name in _MARKS) and not (is_unusual or is_own)


def _forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """``(tokens, width)`` to the same, from ``(tokens, k)`` experts and their shares."""
    numbers = torch.arange(len(self.down_proj), device=top_k_index.device)
    chosen = top_k_index == numbers[:, None, None]  # (experts, tokens, k)
    shares = torch.where(chosen, top_k_weights, 0).sum(-1, keepdim=True)
    x = torch.where(chosen.any(-1, keepdim=True), hidden_states, 0)
    if self.has_gate:
        x = self._apply_gate(_projected(self, "gate_up_proj", x))
    else:
        x = self.act_fn(_projected(self, "up_proj", x))
    return (_projected(self, "down_proj", x) * shares).sum(0).to(hidden_states.dtype)


def _projected(stack: Any, name: str, x: torch.Tensor) -> torch.Tensor:
    weight = getattr(stack, name)
    # The product reads the weight as it is stored, and so is the one layer that holds it.
    y = x @ weight if stack.is_transposed else (weight @ x.transpose(1, 2)).transpose(1, 2)
    return y + getattr(stack, f"{name}_bias")[:, None] if stack.has_bias else y
