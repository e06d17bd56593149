"""A tokenizer's tokens and merges, as llama.cpp's vocabulary."""

from collections.abc import Collection, Mapping, Sequence

from gguf import Keys, TokenType

from explorer.errors import listing
from explorer.targets.llama_cpp.refusals import unwritable
from explorer.targets.llama_cpp.rope import Metadata
from explorer.targets.llama_cpp.splitting import SPACE, Spec, splitting_of

Merges = Sequence[Sequence[str]]

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def vocabulary_of(spec: Spec, size: int) -> tuple[Metadata, list[str]]:
    """Return the metadata for a model with ``size`` embeddings, and notes."""
    splitting, model = splitting_of(spec), spec["model"]
    added = {token["id"]: token for token in spec["added_tokens"] if token["id"] < size}
    for option in ("lstrip", "rstrip", "single_word"):
        if marked := [token["content"] for token in added.values() if token[option]]:
            raise unwritable(f"its tokenizer sets {option} for {listing(marked, 3)}")
    texts = {number: text for text, number in model["vocab"].items()}
    if max(texts) >= size:
        raise unwritable(f"its tokenizer has {max(texts) + 1} tokens, and the model only {size}")
    notes = list(splitting.notes)
    if beyond := [token["content"] for token in spec["added_tokens"] if token["id"] >= size]:
        notes.append(f"The model has no embedding for {listing(beyond, 3)}, so it is left out.")

    # A table is often padded beyond the tokenizer's last token.
    tokens = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    types = [TokenType.NORMAL if number in texts else TokenType.UNUSED for number in range(size)]
    for number, token in added.items():
        tokens[number] = token["content"]
        types[number] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    if not merges:
        raise unwritable("its tokenizer has no merges")
    if splitting.name:
        metadata: Metadata = {
            Keys.Tokenizer.MODEL: "gpt2",
            Keys.Tokenizer.PRE: splitting.name,
            Keys.Tokenizer.MERGES: [" ".join(pair) for pair in merges],
        }
    else:
        _check_bytes(model)
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        metadata = {
            Keys.Tokenizer.MODEL: "llama",
            Keys.Tokenizer.PRE: "default",
            Keys.Tokenizer.SCORES: [-float(ranks.get(text, len(merges))) for text in tokens],
            Keys.Tokenizer.ADD_PREFIX: splitting.adds_space,
        }
        normal = {
            text for text, kind in zip(tokens, types, strict=True) if kind is TokenType.NORMAL
        }
        _check_merges(normal, merges)
        _as_pieces(tokens, types, ranks, model.get("unk_token"))
    if len(set(tokens)) < size:
        raise unwritable("two tokens of its tokenizer have the same text")
    return metadata | {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: types}, notes


def _check_bytes(model: Spec) -> None:
    """llama.cpp spells an unknown character in bytes, and aborts if one has no token."""
    known = model["vocab"]
    spelt = (text in known or (n < 128 and chr(n) in known) for n, text in enumerate(_BYTES))
    if not (model.get("byte_fallback") and all(spelt)):
        raise unwritable("its tokenizer has no byte_fallback with a token for every byte")


def _check_merges(tokens: Collection[str], merges: Merges) -> None:
    """llama.cpp joins any two pieces that make a token, so all such pairs must be merges."""
    pairs = set(map(tuple, merges))
    for token in tokens:
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in tokens and right in tokens and (left, right) not in pairs:
                raise unwritable(
                    f"its tokenizer does not merge {left!r} and {right!r} into its token "
                    f"{token!r}, as SentencePiece and llama.cpp would"
                )


def _as_pieces(
    tokens: list[str], types: list[TokenType], ranks: Mapping[str, int], unknown: str | None
) -> None:
    """Give SentencePiece's own kinds of token their types."""
    bytes_ = set(_BYTES)
    for number, text in enumerate(tokens):
        if text in bytes_:
            types[number] = TokenType.BYTE
        elif text == unknown:
            types[number] = TokenType.UNKNOWN
        elif types[number] is TokenType.USER_DEFINED and SPACE in text:
            # llama.cpp matches and prints such a token as it is, with no regard for spaces.
            if text in ranks:
                types[number] = TokenType.NORMAL
            else:
                tokens[number] = text.replace(SPACE, " ")
