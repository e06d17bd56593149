"""A causal language model's texts and conversations, against transformers itself."""

import json
import math
import textwrap

import numpy as np
import pytest

import explorer
from explorer.importers.data.reader import read_data
from explorer.importers.data.windows import is_running_text
from explorer.importers.huggingface.processors.sidecar_files import preprocessing_beside

WORDS = "<s> </s> ? user assistant : the cat dog sat ran on a mat and then home .".split()
TEMPLATE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "<s> {% for m in messages %}{{ m.role }} : {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)
POSITIONS = 24
ASKED = [{"role": "user", "content": "the cat sat"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "a dog ran home ."}]
LONG = " ".join(np.random.default_rng(0).choice(WORDS[6:], 100))


@pytest.fixture(scope="module")
def saved(torch, tmp_path_factory):
    """The folder of a small Llama with a tied table, the model, and its tokenizer."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        initializer_range=0.3,
        tie_word_embeddings=True,
    )
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


def read(saved, inputs, labels=None):
    """The real tokens of each sample, as a model file in that folder gets them, and the notes."""
    data = read_data(inputs, labels, preprocessing_beside(saved[0] / "model.onnx"))
    pairs = (zip(x["input_ids"], x["attention_mask"], strict=True) for x in data.batches)
    return [ids[mask == 1].tolist() for each in pairs for ids, mask in each], " ".join(data.notes)


def windows_of(tokenizer, text):
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return [[0, *ids[at : at + POSITIONS - 1]] for at in range(0, len(ids), POSITIONS - 1)]


def test_perplexity_of_texts_and_windows_is_that_of_transformers(saved, torch):
    folder, model, tokenizer = saved
    texts = ["the cat sat", LONG, "a dog ran on a mat"]
    rows = [torch.tensor([row]) for text in texts for row in windows_of(tokenizer, text)]
    losses = [model(row, labels=row).loss.item() for row in rows]
    expected = math.exp(np.average(losses, weights=[row.numel() - 1 for row in rows]))

    ex = explorer.load(folder, inputs=texts, calibration=[ASKED, ANSWERED], device="cpu")
    ex.set("lm_head", "int4")
    result = ex.run()
    assert result.reference_perplexity == pytest.approx(expected, rel=1e-5)
    assert result.perplexity != pytest.approx(expected, rel=1e-4)
    assert result.samples == 7
    assert "101 tokens, was cut into 5 windows of at most 24" in result.notes[0]
    assert ex.plan["model.embed_tokens"] == ex.plan["lm_head"]


def test_messages_go_through_the_template(saved, tmp_path):
    asked, answered = (
        saved[2].apply_chat_template(each, add_generation_prompt=each is ASKED)["input_ids"]
        for each in (ASKED, ANSWERED)
    )
    assert read(saved, ANSWERED)[0] == [answered]
    assert read(saved, [ASKED, ANSWERED])[0] == [asked, answered]
    path = tmp_path / "chats.jsonl"
    path.write_text(f"{json.dumps(ASKED)}\n\n{json.dumps({'messages': ANSWERED})}\n")
    assert read(saved, [str(path)])[0] == [asked, answered]
    path.write_text("\n".join(map(json.dumps, ANSWERED)))
    assert read(saved, path)[0] == [answered]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([*ASKED, {"content": "a"}], 'Message 1 has no "role"'),
        ([ASKED, [{"role": "user"}]], 'Conversation 1, message 0, has no text as its "content"'),
        ([ASKED, []], "Conversation 1 is not a list of messages"),
        ([{"role": "system", "content": "a"}], "template does not take these.*No system role"),
        (f"{json.dumps(ASKED)}\n[{{", "Line 2 of .* is not JSON"),
        ('{"text": "a"}', "does not start with chat messages"),
    ],
)
def test_bad_messages_are_named(saved, tmp_path, inputs, message):
    if isinstance(inputs, str):
        (path := tmp_path / "chats.jsonl").write_text(inputs)
        inputs = path
    with pytest.raises(explorer.ExplorerError, match=message):
        read(saved, inputs)


def test_messages_need_a_template_and_a_causal_model(saved, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((saved[0] / name).read_bytes())
    with pytest.raises(explorer.ExplorerError, match="has no chat template"):
        read([tmp_path], ASKED)
    (tmp_path / "config.json").unlink()
    with pytest.raises(explorer.ExplorerError, match="need a causal language model"):
        read([tmp_path], ASKED)


def test_a_file_is_running_text_or_a_sample_on_each_line(saved, tmp_path):
    (path := tmp_path / "text.txt").write_text(f"{LONG}\n{LONG}\n")
    rows, notes = read(saved, path)
    assert (rows, "one running text" in notes) == (windows_of(saved[2], f"{LONG} {LONG}"), True)
    assert len(read(saved, path, labels=np.array([0, 1]))[0]) == 2

    path.write_text("the cat sat\na dog\n")
    rows, notes = read(saved, path)
    assert (list(map(len, rows)), "Each line of text.txt" in notes) == ([4, 3], True)


def test_a_fixed_length_and_a_loader_lose_no_token(saved):
    (batch,) = read_data(iter([[LONG]]), None, preprocessing_beside(saved[0] / "m.onnx")).batches
    fixed = batch.at_length(10)
    assert fixed["input_ids"].shape[1] == 10
    tokens = fixed["input_ids"][:, 1:][fixed["attention_mask"][:, 1:] == 1]
    assert " ".join(WORDS[token] for token in tokens) == LONG


@pytest.mark.parametrize(
    ("text", "is_running"),
    [
        (
            textwrap.fill("It was a dark night, and the rain fell on the roofs of the town. " * 9),
            True,
        ),
        ("def f():\n    return 1\n\n" * 3, True),
        ("What is the capital of France?\nName three colours. Be brief.\n\nWhy?\nHow?\n", False),
        ("write a short poem about the sea and the wind in winter\n" * 9, False),
    ],
    ids=["wrapped prose", "code", "prompts", "prompts in lower case"],
)
def test_running_text_is_told_from_a_list(text, is_running):
    assert is_running_text(text.split("\n")) == is_running
