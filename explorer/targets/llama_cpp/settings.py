"""A model's configuration as llama.cpp's settings, or why llama.cpp would compute another model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import Keys

from explorer.errors import listing
from explorer.importers.checkpoints.gguf_files import architectures as parts
from explorer.importers.checkpoints.gguf_files.architectures import (
    ARCHITECTURES,
    Architecture,
    Arrangement,
)
from explorer.importers.models import Origin
from explorer.targets.llama_cpp.refusals import unwritable
from explorer.targets.llama_cpp.rope import Metadata, Rope, rope_of

Config = Mapping[str, Any]

_CLASSES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GemmaForCausalLM": "gemma",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3",
}
_SILU, _GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")
# llama.cpp takes a model of this depth for the one of 27B, which scales its scores otherwise.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3": 62}


@dataclass(frozen=True)
class Settings:
    arrangement: Arrangement
    metadata: Metadata
    rope: Rope
    tokens: int


def settings_of(origin: Origin, weights: Mapping[str, np.ndarray]) -> Settings:
    """Translate a configuration, and check that the weights are those which it describes."""
    package, kind = origin.kind.partition(".")[0], origin.kind.rpartition(".")[2]
    if package != "transformers" or kind not in _CLASSES:
        raise unwritable(
            f"it is a {kind if package == 'transformers' else origin.kind}, and only "
            f"transformers' own {listing(_CLASSES, len(_CLASSES))} can be written"
        )
    config, architecture = origin.config, ARCHITECTURES[_CLASSES[kind]]
    heads, width = config["num_attention_heads"], config["hidden_size"]
    key_heads, blocks = config["num_key_value_heads"], config["num_hidden_layers"]
    head = config.get("head_dim") or width // heads
    arrangement = Arrangement(architecture, blocks, heads, key_heads)
    _check_options(config, architecture, head)
    _check_weights(config, arrangement, head, weights)
    rope = rope_of(config["rope_parameters"], architecture.name, head)
    metadata: Metadata = {
        Keys.LLM.BLOCK_COUNT: blocks,
        Keys.LLM.CONTEXT_LENGTH: config["max_position_embeddings"],
        Keys.LLM.EMBEDDING_LENGTH: width,
        Keys.LLM.FEED_FORWARD_LENGTH: config["intermediate_size"],
        Keys.LLM.VOCAB_SIZE: config["vocab_size"],
        Keys.Attention.HEAD_COUNT: heads,
        Keys.Attention.HEAD_COUNT_KV: key_heads,
        Keys.Attention.KEY_LENGTH: head,
        Keys.Attention.VALUE_LENGTH: head,
        Keys.Attention.LAYERNORM_RMS_EPS: float(config["rms_norm_eps"]),
        **rope.metadata,
        **_windows(config, architecture, kind),
        **_caps(config, architecture),
    }
    metadata = {key.format(arch=architecture.name): value for key, value in metadata.items()}
    return Settings(arrangement, metadata, rope, config["vocab_size"])


def _check_options(config: Config, architecture: Architecture, head: int) -> None:
    name, narrow = architecture.name, config["hidden_size"] // config["num_attention_heads"]
    key = "hidden_activation" if architecture.window_period else "hidden_act"
    if config[key] not in (known := _GELU if architecture.is_gemma else _SILU):
        raise unwritable(f"its {key} is {config[key]!r}, and llama.cpp's {name} has {known[0]!r}")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise unwritable("its attention is bidirectional")
    if name == "qwen2" and head != narrow:
        raise unwritable(f"its head_dim is {head}, and llama.cpp's qwen2 needs {narrow}")
    if name in _DEPTH_OF_27B:
        scalar = narrow if config["num_hidden_layers"] == _DEPTH_OF_27B[name] else head
        if (own := config["query_pre_attn_scalar"]) != scalar:
            raise unwritable(f"its query_pre_attn_scalar is {own}, and llama.cpp takes {scalar}")


def _check_weights(
    config: Config, arrangement: Arrangement, head: int, weights: Mapping[str, np.ndarray]
) -> None:
    names, title = arrangement.file_names(), f"llama.cpp's {arrangement.architecture.name}"
    if extra := [name for name in weights if name not in names and not is_derived(name)]:
        raise unwritable(f"{title} has no place for {listing(extra, 3)}")
    needed = (name for name in names if name != parts.HEAD and not name.endswith(".bias"))
    if missing := [name for name in needed if name not in weights]:
        raise unwritable(f"it lacks {listing(missing, 3)}, which {title} needs")
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = arrangement.heads * head, arrangement.key_heads * head
    shapes: dict[tuple[str, ...], tuple[int, ...]] = {
        ("embed_tokens", "lm_head"): (config["vocab_size"], width),
        (parts.QUERY,): (queries, width),
        (parts.KEY, parts.VALUE): (keys, width),
        (parts.MIX,): (width, queries),
        (parts.GATE, parts.UP): (inner, width),
        (parts.DOWN,): (width, inner),
        parts.HEAD_NORMS: (head,),
        ("norm",): (width,),
    }
    for name in filter(weights.__contains__, names):
        module, _, leaf = name.rpartition(".")
        shape = next(shape for endings, shape in shapes.items() if module.endswith(endings))
        if (own := weights[name].shape) != (shape := shape[:1] if leaf == "bias" else shape):
            raise unwritable(f"{name} is {own}, and its configuration says {shape}")


def is_derived(name: str) -> bool:
    """Whether a tensor is a buffer that llama.cpp computes from the settings."""
    return name.endswith(("inv_freq", "embed_scale"))


def _windows(config: Config, architecture: Architecture, kind: str) -> Metadata:
    window, period = config.get("sliding_window"), architecture.window_period
    blocks = range(config["num_hidden_layers"])
    if kind == "MistralForCausalLM":
        sliding = [window is not None for _ in blocks]
    elif period or "use_sliding_window" in config:
        sliding = [each != "full_attention" for each in config["layer_types"]]
    else:
        return {}
    if period:
        # llama.cpp also aborts if there are too few blocks for one to have full attention.
        if all(sliding) or sliding != [(block + 1) % period != 0 for block in blocks]:
            raise unwritable(
                f"its layer_types differ from those of llama.cpp's {architecture.name}, which has "
                f"full attention in the last of every {period} blocks"
            )
        return {Keys.Attention.SLIDING_WINDOW: window}
    if any(sliding) and window and window < config["max_position_embeddings"]:
        raise unwritable(
            f"its sliding_window is {window}, and llama.cpp's {architecture.name} has none. For a "
            f"file with that context, set max_position_embeddings to {window} in config.json"
        )
    return {}


def _caps(config: Config, architecture: Architecture) -> Metadata:
    if not architecture.window_period:
        return {}
    scores, logits = config["attn_logit_softcapping"], config["final_logit_softcapping"]
    if architecture.name == "gemma2" and not (scores and logits):
        raise unwritable(
            "it lacks attn_logit_softcapping or final_logit_softcapping, and llama.cpp's gemma2 "
            "always has both"
        )
    if architecture.name == "gemma3" and scores:
        raise unwritable("it has attn_logit_softcapping, and llama.cpp's gemma3 has none")
    caps = {Keys.LLM.ATTN_LOGIT_SOFTCAPPING: scores, Keys.LLM.FINAL_LOGIT_SOFTCAPPING: logits}
    return {key: float(cap) for key, cap in caps.items() if cap}
