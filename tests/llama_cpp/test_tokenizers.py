"""llama.cpp gives the tokenizer's own tokens, or the export is refused."""

import json

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from explorer import ExplorerError
from tests.llama_cpp import judge, models
from tests.llama_cpp.models import HARD, TEXT, tokenizer_like


@pytest.fixture(scope="module")
def model(torch):
    return models.random_model("llama")


@pytest.fixture
def write(model, tmp_path):
    def written(tokenizer):
        models.save_tokenizer(tmp_path, tokenizer)
        return models.write_unconverted(tmp_path / "m.gguf", model, tmp_path)

    return written


@pytest.mark.parametrize("family", [*models.BYTE_LEVEL, "llama2", "gemma"])
def test_tokens_are_the_tokenizers(family, write, tmp_path):
    write(tokenizer := tokenizer_like(family))
    assert judge.tokens_of(tmp_path / "m.gguf", HARD) == tokenizer.encode(HARD).ids


def test_the_text_tells_all_byte_level_tokenizers_apart():
    found = [tokenizer_like(each).encode(HARD, None, False, False) for each in models.BYTE_LEVEL]
    assert len({tuple(each.ids) for each in found}) == len(found)


def test_a_space_after_special_tokens_is_noted(write, tmp_path):
    written = write(tokenizer := tokenizer_like("mistral"))
    text = HARD.partition("<")[0]
    assert judge.tokens_of(tmp_path / "m.gguf", text) == tokenizer.encode(text).ids
    assert "after each special token" in " ".join(written.notes)


def test_the_file_follows_tokenizer_json_where_transformers_does_not(model, write, tmp_path):
    assert len(write(tokenizer := tokenizer_like("smollm")).notes) == 1
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|finish|>"}'
    )
    written = models.write_unconverted(tmp_path / "m.gguf", model, tmp_path)
    assert judge.tokens_of(tmp_path / "m.gguf", HARD) == tokenizer.encode(HARD).ids
    assert "GPT2Tokenizer departs" in " ".join(written.notes)


def test_special_tokens_and_the_template_are_kept(write, tmp_path):
    write(tokenizer := tokenizer_like("qwen"))
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    found = {key.rpartition(".")[2]: field.contents() for key, field in fields.items()}
    assert found["chat_template"] == models.TEMPLATE
    assert [found[f"{kind}_token_id"] for kind in ("bos", "eos", "eot")] == [1, 2, 4]
    kinds = [found["token_type"][n] for n in (3, 9, tokenizer.token_to_id("<think>"), -1)]
    assert [gguf.TokenType(x).name for x in kinds] == "CONTROL NORMAL USER_DEFINED UNUSED".split()


def test_an_end_after_each_text_is_kept(write, tmp_path):
    tokenizer = tokenizer_like("gpt2")
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|finish|>", special_tokens=[("<|finish|>", 2)]
    )
    write(tokenizer)
    assert judge.results_of(tmp_path / "m.gguf", TEXT)[0] == tokenizer.encode(TEXT).ids


def _with(family, **parts):
    tokenizer = tokenizer_like(family)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def _edited(family, edit):
    spec = json.loads(tokenizer_like(family).to_str())
    edit(spec["model"])
    return Tokenizer.from_str(json.dumps(spec))


def _stripping():
    tokenizer = tokenizer_like("gpt2")
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    return tokenizer


_TWO_STARTS = processors.TemplateProcessing(
    "<|begin|> <|begin|> $A", special_tokens=[("<|begin|>", 1)]
)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: _with("gpt2", normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: _with("gpt2", pre_tokenizer=pre_tokenizers.ByteLevel()), 'prefix_space": true'),
        (lambda: _with("mistral", pre_tokenizer=pre_tokenizers.Metaspace()), 'split": true'),
        (lambda: _with("gpt2", post_processor=_TWO_STARTS), "at most one"),
        (lambda: _edited("qwen", lambda x: x.update(ignore_merges=True)), 'merges": true'),
        (lambda: _edited("gemma", lambda x: x.update(byte_fallback=False)), "byte_fallback"),
        (lambda: _edited("llama2", lambda x: x["merges"].pop(0)), "does not merge"),
        (lambda: _edited("gpt2", lambda x: x["vocab"].update(far=700)), "the model only 640"),
        (_stripping, "lstrip for <mask>"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(make, cause, write, tmp_path):
    with pytest.raises(ExplorerError, match=cause):
        write(make())
    assert not (tmp_path / "m.gguf").exists()


def test_a_missing_or_broken_tokenizer_is_refused(model, tmp_path):
    with pytest.raises(ExplorerError, match="no tokenizer in"):
        models.write_unconverted(tmp_path / "m.gguf", model, tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ExplorerError, match="cannot be read"):
        models.write_unconverted(tmp_path / "m.gguf", model, tmp_path)
