"""A model's tokenizer as GGUF's metadata: its vocabulary, special tokens and chat template."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from gguf import Keys

from explorer.errors import ExplorerError, listing
from explorer.importers.huggingface.processors.files import VOCABULARIES, files_in, quiet
from explorer.importers.models import Origin
from explorer.targets.llama_cpp.refusals import unwritable
from explorer.targets.llama_cpp.rope import Metadata
from explorer.targets.llama_cpp.splitting import Spec
from explorer.targets.llama_cpp.vocabulary import vocabulary_of

_PROBE = "It's  1024 tokens, or so."


def tokenizer_metadata(origin: Origin, size: int) -> tuple[Metadata, list[str]]:
    """Return the metadata for a model with ``size`` embeddings, and notes."""
    folder = origin.folder()
    if folder is None or not files_in(folder, ("tokenizer.json", *VOCABULARIES)):
        where = f"there is no tokenizer in {folder}" if folder else "it has no tokenizer"
        raise unwritable(f"{where}. Save both with save_pretrained, and load that folder")
    tokenizer, own = _read(folder)
    spec = _with_added_tokens(json.loads(own.to_str()), tokenizer)
    metadata, notes = vocabulary_of(spec, size)
    plain = tokenizer.encode(_PROBE, add_special_tokens=False)
    if plain != own.encode(_PROBE, add_special_tokens=False).ids:
        notes.append(
            f"The file follows tokenizer.json, from which transformers' {type(tokenizer).__name__} "
            "departs for some texts. Runs take the latter's tokens."
        )
    templates = _templates(tokenizer.chat_template)
    ends, unmarked = _ends(tokenizer, origin, templates.get(Keys.Tokenizer.CHAT_TEMPLATE, ""), size)
    if unmarked:
        notes.append(
            f"The file has no field left to end an answer at {listing(unmarked)}. llama.cpp stops "
            "there only if it knows that token by its text."
        )
    numbers = {
        Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
        Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
    }
    metadata |= {key: n for key, n in numbers.items() if n is not None and n < size}
    wrapping = _wrapping(tokenizer, plain, origin, ends[Keys.Tokenizer.EOS_ID], size)
    return metadata | ends | wrapping | templates, notes


def _read(folder: Path) -> tuple[Any, Any]:
    """Return transformers' tokenizer, and that of tokenizer.json.

    transformers may replace the file's way of splitting by that of the tokenizer's class.
    """
    try:
        with quiet():
            import transformers

            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        if (file := folder / "tokenizer.json").is_file():
            own = tokenizers.Tokenizer.from_file(str(file))
            own.no_padding()
            own.no_truncation()
            return tokenizer, own
        return tokenizer, tokenizer.backend_tokenizer
    except (ExplorerError, MemoryError):
        raise
    except Exception as error:  # transformers passes on whatever its readers raise.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise unwritable(f"the tokenizer in {folder} cannot be read: {cause}") from error


def _with_added_tokens(spec: Spec, tokenizer: Any) -> Spec:
    """Include the tokens that only the tokenizer's other files add or mark as special."""
    added = {token["id"]: token for token in spec["added_tokens"]}
    options = ("content", "special", "normalized", "lstrip", "rstrip", "single_word")
    for number, token in tokenizer.added_tokens_decoder.items():
        added[number] = {"id": number} | {option: getattr(token, option) for option in options}
    return {**spec, "added_tokens": list(added.values())}


def _ends(tokenizer: Any, origin: Origin, template: str, size: int) -> tuple[Metadata, list[str]]:
    """Return the tokens that end a text, a turn and a message, and any further ones."""
    stated = tokenizer.eos_token_id, origin.generation.get("eos_token_id")
    numbers = [int(n) for each in stated if each is not None for n in np.ravel(each)]
    texts = {n: tokenizer.convert_ids_to_tokens(n) for n in numbers if 0 <= n < size}
    if not texts:
        raise unwritable("neither its tokenizer nor its configuration has an eos_token")
    end, *others = texts
    turns = [number for number, text in texts.items() if text and text in template]
    others.sort(key=lambda number: number not in turns)
    if end in turns:
        others.insert(0, end)
    keys = Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID
    return dict(zip(keys, (end, *others), strict=False)), [texts[n] for n in others[2:]]


def _wrapping(tokenizer: Any, plain: list[int], origin: Origin, end: int, size: int) -> Metadata:
    """Return what the tokenizer puts around a text, which its settings often misstate."""
    whole = tokenizer.encode(_PROBE)
    # llama.cpp would take an ordinary token for a missing one.
    stated = tokenizer.bos_token_id, origin.generation.get("bos_token_id"), end
    usual = next(n for n in stated if isinstance(n, int) and 0 <= n < size)
    for before in (whole[:0], whole[:1]):
        for after in ([], [end]):
            if whole == [*before, *plain, *after] and max(whole) < size:
                return {
                    Keys.Tokenizer.BOS_ID: before[0] if before else usual,
                    Keys.Tokenizer.ADD_BOS: bool(before),
                    Keys.Tokenizer.ADD_EOS: bool(after),
                }
    raise unwritable(
        "llama.cpp adds at most one of the model's tokens before a text and its eos_token after, "
        f"but its tokenizer makes {tokenizer.decode(whole)!r} of {_PROBE!r}"
    )


def _templates(found: str | Mapping[str, str] | None) -> Metadata:
    named = {"default": found} if isinstance(found, str) else found or {}
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in named.items()}
    metadata: Metadata = {}
    if "default" in named:
        metadata[Keys.Tokenizer.CHAT_TEMPLATE] = named.pop("default")
    if named:
        metadata[Keys.Tokenizer.CHAT_TEMPLATES] = list(named)
    return metadata | {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=n): x for n, x in named.items()}
