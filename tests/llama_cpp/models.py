"""Small random language models, and tokenizers of each family's design."""

import itertools

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

import explorer
from explorer.graph.graph import Graph
from explorer.importers.models import Origin
from explorer.plan.plan import Plan
from explorer.runtime.compile import compile
from explorer.targets.llama_cpp.writer import write_gguf
from explorer.targets.registry import TARGETS

SIZE = 640  # Of the embedding, which is padded beyond the tokenizer.
TEXT = "It's 2024, and they'VE sold  12345 naïve cafés in 東京: we'll see.\n\n  So, hello there!"
HARD = (
    f"{TEXT}\tx=f(a[10],b)/3.5;   \r\n//Über ½ ٣٤ Привет 🙂‍↔️ camelCase  7 "
    "<|turn|>user\nthe<think> and <|stop|> the  end "
)
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}<|stop|>{% endfor %}"
SPECIAL = ["<|unknown|>", "<|begin|>", "<|finish|>", "<|turn|>", "<|stop|>"]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _bytes(use_regex):
    return splitters.ByteLevel(add_prefix_space=False, use_regex=use_regex)


def _by(pattern):
    return splitters.Sequence([splitters.Split(Regex(pattern), "isolated"), _bytes(False)])


_ESCAPE = normalizers.Replace(" ", "▁")
_LLAMA3 = _by(_WORDS + r"|\p{N}{1,3}|" + _REST)
# The normaliser, the pre-tokenizer, whether whole words skip merges, and whether it adds a BOS.
BYTE_LEVEL = {
    "gpt2": (None, _bytes(True), False, False),
    "smollm": (None, splitters.Sequence([splitters.Digits(True), _bytes(True)]), False, False),
    "qwen": (normalizers.NFC(), _by(_WORDS + r"|\p{N}|" + _REST), False, False),
    "llama3": (None, _LLAMA3, True, True),
    "llama3 by merges": (None, _LLAMA3, False, False),
    "tekken": (None, _by(_TEKKEN), True, True),
}
PIECES = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), _ESCAPE]), None, False, True),
    "mistral": (None, splitters.Metaspace(prepend_scheme="first", split=False), False, True),
    "gemma": (_ESCAPE, splitters.Split(" ", "merged_with_previous"), False, True),
}


def _byte_model(skips_merges):
    """Its merges are all pairs of neighbours in the text, so any wrong split shows."""
    ((text, _),) = _bytes(False).pre_tokenize_str(HARD)
    merges = list(dict.fromkeys(itertools.pairwise(text)))
    merges = [merges[at] for at in np.random.default_rng(0).permutation(len(merges))]
    tokens = [*SPECIAL, *sorted(splitters.ByteLevel.alphabet()), *map("".join, merges), "Ġhello"]
    return models.BPE({x: n for n, x in enumerate(tokens)}, merges, ignore_merges=skips_merges)


def _piece_model():
    """As when SentencePiece's is converted, any two pieces that make a token are a merge."""
    text, rng = TEXT.replace(" ", "▁"), np.random.default_rng(0)
    runs = [text[at : at + length] for length in (2, 3) for at in range(len(text))]
    pieces = dict.fromkeys([*text, *map(str, rng.permutation(runs)), "▁▁▁"])
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in cuts if pair[0] in pieces and pair[1] in pieces]
    numbers = {token: number for number, token in enumerate(tokens)}
    return models.BPE(numbers, merges, unk_token=SPECIAL[0], byte_fallback=True, fuse_unk=True)


def tokenizer_like(family):
    normalizer, splitter, skips_merges, adds_bos = (BYTE_LEVEL | PIECES)[family]
    tokenizer = Tokenizer(_piece_model() if family in PIECES else _byte_model(skips_merges))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_special_tokens(SPECIAL)
    added = ["<think>", *["▁▁", "▁▁▁"] * (family == "gemma")]
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in added])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|begin|> $A", special_tokens=[("<|begin|>", 1)]
        )
    return tokenizer


def save_tokenizer(folder, tokenizer):
    import transformers

    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|begin|>",
        eos_token="<|finish|>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def random_model(kind, **options):
    """Every weight matters to its logits, and its rows are wide enough for K-quants."""
    import torch
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    sizes |= {"vocab_size": SIZE, "max_position_embeddings": 256, "rms_norm_eps": 1e-3}
    sizes |= {"bos_token_id": 1, "eos_token_id": [2, 4], "pad_token_id": None}
    if kind in ("gemma2", "gemma3_text"):
        sizes |= {"query_pre_attn_scalar": 64, "sliding_window": 8}
        sizes["num_hidden_layers"] = 2 if kind == "gemma2" else 6  # Up to one with full attention.
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_factor = name.endswith("norm.weight") and not kind.startswith("gemma")
        spread = 0.3 if weight.ndim == 1 else weight.shape[1] ** -0.5
        weight.data.normal_(float(is_factor), spread, generator=generator)
    return model.eval()


def saved(folder, model, family):
    model.save_pretrained(folder)
    save_tokenizer(folder, tokenizer_like(family))
    return folder


def graph_of(weights):
    return Graph(nodes=(), inputs=(), outputs=(), weights=weights, constants={}, plan=Plan({}))


def write_unconverted(path, model, folder):
    """Write a module's float32 weights without making its graph, which takes seconds."""
    graph = graph_of({name: x.detach().numpy() for name, x in model.named_parameters()})
    kind = f"{type(model).__module__}.{type(model).__name__}"
    settings = model.config.to_dict(), model.generation_config.to_dict()
    (destination,) = TARGETS["llama.cpp"].destinations(path, graph)
    origin = Origin("random", kind, *settings, lambda: folder)
    return write_gguf(destination, compile(graph, graph.plan), origin, 0.0)


def load(folder, checkpoint=None, **options):
    return explorer.load(folder, checkpoint, inputs=[TEXT], device="cpu", **options)
