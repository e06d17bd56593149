"""llama.cpp's architectures: which tensors each has, and how they differ from transformers'."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY, KEY, VALUE, MIX = (f"self_attn.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = (f"mlp.{name}_proj" for name in ("gate", "up", "down"))
PRODUCTS = QUERY, KEY, VALUE, MIX, GATE, UP, DOWN
HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"

_NORMS = "input_layernorm", "post_attention_layernorm"
_FOUR_NORMS = *_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm"


@dataclass(frozen=True)
class Architecture:
    name: str  # In a GGUF file.
    norms: tuple[str, ...] = _NORMS  # Of each block.
    biased: tuple[str, ...] = ()  # The products whose biases llama.cpp adds.
    pairs_neighbours: bool = False  # Whether RoPE turns adjacent channels, not a head's halves.
    is_gemma: bool = False  # Then GELU gates, and transformers stores a norm's weights less one.
    has_head: bool = True  # Whether the output layer may be another tensor than the embedding.
    window_period: int = 0  # With sliding windows: every this many blocks, one sees all tokens.


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("llama", biased=PRODUCTS, pairs_neighbours=True),
        Architecture("qwen2", biased=(QUERY, KEY, VALUE)),
        Architecture("qwen3", (*_NORMS, *HEAD_NORMS)),
        Architecture("gemma", is_gemma=True, has_head=False),
        Architecture("gemma2", _FOUR_NORMS, is_gemma=True, has_head=False, window_period=2),
        Architecture("gemma3", (*_FOUR_NORMS, *HEAD_NORMS), is_gemma=True, window_period=6),
    )
}


@dataclass(frozen=True)
class Arrangement:
    """One model's tensors in a file. Methods take transformers' names."""

    architecture: Architecture
    blocks: int
    heads: int
    key_heads: int

    def file_names(self) -> Mapping[str, str]:
        """Return the file's name for each tensor that such a model may have, in order."""
        import gguf  # It takes a moment to import.

        own = self.architecture
        leaves = [f"{each}.weight" for each in (*own.norms, *PRODUCTS)]
        leaves += [f"{each}.bias" for each in own.biased]
        names = [f"model.layers.{block}.{leaf}" for block in range(self.blocks) for leaf in leaves]
        (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == own.name)
        table = gguf.get_tensor_name_map(kind, self.blocks)
        return {
            name: str(table.get_name(name, (".weight", ".bias")))
            for name in (TABLE, *names, "model.norm.weight", *[HEAD] * own.has_head)
        }

    def to_file(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Arrange a tensor for llama.cpp. Rows move whole, so a matrix may be packed."""
        if heads := self._paired_heads(name):
            return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        return rows + np.float32(1) if self._is_offset(name) else rows

    def from_file(self, name: str, rows: np.ndarray) -> np.ndarray:
        if heads := self._paired_heads(name):
            return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        return rows - np.float32(1) if self._is_offset(name) else rows

    def _paired_heads(self, name: str) -> int:
        module = name.rpartition(".")[0]
        if not (self.architecture.pairs_neighbours and module.endswith((QUERY, KEY))):
            return 0
        return self.heads if module.endswith(QUERY) else self.key_heads

    def _is_offset(self, name: str) -> bool:
        return self.architecture.is_gemma and name.endswith("norm.weight")
