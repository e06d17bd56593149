"""Rotary position embeddings and their scaling, as llama.cpp's settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gguf import Keys

from explorer.targets.llama_cpp.refusals import unwritable

Metadata = dict[str, Any]  # The type of a value decides its type in the file.

# llama.cpp has these values, or derives them as transformers does where they are None.
_FIXED_IN_YARN = {
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}
_SCALINGS = {
    "llama": ("linear", "llama3", "yarn"),
    "qwen2": ("linear", "yarn"),
    "qwen3": ("linear", "yarn"),
    "gemma3": ("linear",),
}


class Rope(NamedTuple):
    metadata: Metadata
    divisors: np.ndarray | None = None  # Of each frequency, where no setting can say the scaling.


def rope_of(parameters: Mapping[str, Any], architecture: str, head: int) -> Rope:
    """Translate transformers' ``rope_parameters``, for heads of ``head`` channels."""
    metadata: Metadata = {Keys.Rope.DIMENSION_COUNT: head}
    if architecture == "gemma3":
        local, parameters = parameters["sliding_attention"], parameters["full_attention"]
        _scaling(local, (), "the sliding windows of llama.cpp's gemma3")
        metadata[Keys.Rope.FREQ_BASE_SWA] = float(local["rope_theta"])
    kind = _scaling(parameters, _SCALINGS.get(architecture, ()), f"llama.cpp's {architecture}")
    metadata[Keys.Rope.FREQ_BASE] = float(parameters["rope_theta"])
    if kind == "llama3":
        return Rope(metadata, _llama3_divisors(parameters, head))
    if kind != "default":
        if parameters.get("factor") is None:
            raise unwritable(f"its {kind} RoPE states no factor")
        metadata[Keys.Rope.SCALING_TYPE] = kind
        metadata[Keys.Rope.SCALING_FACTOR] = float(parameters["factor"])
    if kind == "yarn":
        for key, fixed in _FIXED_IN_YARN.items():
            if parameters.get(key, fixed) != fixed:
                raise unwritable(f"its yarn RoPE sets {key} to {parameters[key]}")
        metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = parameters["original_max_position_embeddings"]
    return Rope(metadata)


def _scaling(parameters: Mapping[str, Any], known: tuple[str, ...], title: str) -> str:
    if (kind := parameters.get("rope_type", "default")) not in ("default", *known):
        raise unwritable(f"its rope_type is {kind!r}, which cannot be written for {title}")
    if (share := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise unwritable(f"its partial_rotary_factor is {share}")
    return kind


def _llama3_divisors(parameters: Mapping[str, Any], head: int) -> np.ndarray:
    """Slow waves are stretched by the factor, quick ones are kept, and those between are mixed."""
    frequencies = float(parameters["rope_theta"]) ** -(np.arange(0, head, 2) / head)
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    bounds = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return (1 / np.interp(turns, bounds, (1 / parameters["factor"], 1))).astype(np.float32)
