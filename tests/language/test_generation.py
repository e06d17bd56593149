"""Greedy answers are those of transformers, and take one token's work for each token."""

import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from explorer.runtime.decoder import Decoder
from tests.app.support import run_job, shown
from tests.llama_cpp import models
from tests.modules.support import module_of

IDS = np.random.default_rng(0).integers(5, 90, (2, 6))


def greedy(module, tokens, count):
    import torch

    ids = torch.tensor([list(tokens)])
    found = module.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return tuple(found[0, 1 if module.config.is_encoder_decoder else len(tokens) :].tolist())


@pytest.fixture
def cached(monkeypatch):
    """Whether each decoder that was checked kept its cache."""
    found, check = [], Decoder.check
    monkeypatch.setattr(Decoder, "check", lambda s, n: check(s, n) or found.append(s.uses_cache))
    return found


def small(kind):
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "gpt2":
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 24, "vocab_size": 100}
        config = transformers.GPT2Config(initializer_range=0.3, eos_token_id=0, **sizes)
        return transformers.GPT2LMHeadModel(config).eval()
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=100, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config).eval()
        for name, weight in model.named_parameters():
            weight.data *= 0.2 if "shared" in name else 3 if weight.ndim == 2 else 1
        return model
    return models.random_model(kind, tie_word_embeddings=False)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "t5"])
def test_answers_equal_transformers(kind, torch, cached, device):
    module = small(kind)
    inputs = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
    ex = explorer.load(module, inputs=inputs, device=device)
    for prompt in (IDS[0], IDS[1, :1]):
        made = ex.generate(prompt, 16)
        assert made.tokens == made.reference_tokens == greedy(module, prompt, 16)
        assert (made.first_difference, made.text) == (None, None)
    assert len(set(made.tokens)) > 2
    assert all(cached)
    if kind == "gpt2":  # It stops where its positions end.
        assert ex.generate(IDS[0], 99).tokens == greedy(module, IDS[0], 19)
        with pytest.raises(ExplorerError, match="25 tokens, and the model takes 24"):
            ex.generate([5] * 25)


def test_texts_chats_and_long_prompts(ex, module, llama_folder, cached):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_folder)
    messages = [{"role": "user", "content": "hello"}]
    for prompt, text in [(models.HARD + models.TEXT,) * 2, (messages, "<|turn|>hello<|stop|>")]:
        expected = greedy(module, tokenizer(text).input_ids, 8)
        made = ex.generate(prompt, 8)
        assert made.tokens == expected
        assert made.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert cached == [True, True]


@pytest.mark.filterwarnings("ignore:Eager PyTorch cannot follow")
def test_a_plans_answer_is_that_of_its_weights(ex, module, torch):
    ex.set("*", "int2")
    made = ex.generate(IDS[0], 12)
    assert made.reference_tokens == greedy(module, IDS[0], 12)
    explorer.apply(ex.plan, module)
    assert made.tokens == greedy(module, IDS[0], 12) != made.reference_tokens
    shared = made.first_difference
    assert made.tokens[:shared] == made.reference_tokens[:shared]
    assert made.tokens[shared] != made.reference_tokens[shared]


def test_an_answer_ends_with_its_end_token(torch):
    module = small("gpt2")
    whole = greedy(module, IDS[0], 8)
    module.generation_config.eos_token_id = [99, whole[3]]
    made = explorer.load(module, inputs={"input_ids": IDS}, device="cpu").generate(IDS[0], 8)
    assert made.tokens == whole[: whole.index(whole[3]) + 1]


def test_a_model_that_mixes_tokens_outside_attention_goes_without_the_cache(torch, cached):
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(100, 16), torch.nn.Linear(16, 100)

        def forward(self, ids):
            x = self.table(ids).cumsum(1).sin()
            later = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool()
            return self.head((x @ x.mT).masked_fill(later, -1e9).softmax(-1) @ x)

    torch.manual_seed(0)
    module, tokens = Summing(), IDS[0].tolist()
    for _ in range(6):
        tokens.append(int(module(torch.tensor([tokens]))[0, -1].argmax()))
    made = explorer.load(module, inputs=IDS, device="cpu").generate(IDS[0], 6)
    assert (made.tokens, cached) == (tuple(tokens[6:]), [False])


def test_an_answer_is_refused_beyond_the_lengths_that_were_traced(torch):
    def forward(self, ids):
        x = self.table(ids).cumsum(1)
        return self.head(x.sin() if ids.shape[1] > 8 else x)

    module = module_of(forward, table=torch.nn.Embedding(100, 8), head=torch.nn.Linear(8, 100))
    ex = explorer.load(module, inputs=IDS, device="cpu")
    assert len(ex.generate(IDS[0], 3).tokens) == 3
    with pytest.raises(ExplorerError, match=r"ids.shape\[1\] <= 8"):
        ex.generate(IDS[0], 4)


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ("", 4, "no tokens"),
        (["a", "b"], 4, "one text"),
        (IDS, 4, "one text"),
        ([[{"role": "user", "content": "a"}]] * 2, 4, "one conversation"),
        ([5, 9999], 4, "9999"),
        ([5, -1], 4, "negative"),
        ("a", 0, "max_new_tokens"),
        ("a", 1.5, "max_new_tokens"),
    ],
)
def test_bad_prompts_are_named(prompt, count, message, ex):
    with pytest.raises(ExplorerError, match=message):
        ex.generate(prompt, count)


def test_other_models_have_no_answers_and_no_cache():
    ex = explorer.demo(device="cpu")
    with pytest.raises(ExplorerError, match="causal language model"):
        ex.generate("a")
    with pytest.raises(ExplorerError, match="no KV cache"):
        ex.kv_cache = "q8_0"
    assert ex.run().memory.kv_cache(100) == 0


def test_the_widget_shows_where_the_answers_part(ex):
    ex.set("*", "int3")
    made = ex.generate("hello", 12)
    assert shown(ex).structure["takes_prompts"]
    outcome = run_job(ex, "generate", prompt="hello", tokens=12, is_chat=False)["generate"]
    texts = outcome["answers"]
    assert texts["shared"] + texts["plan"] == made.text
    assert texts["shared"] + texts["reference"] == made.reference_text
    assert texts["plan"][0] != texts["reference"][0]
    assert outcome["message"] == f"The answers part at token {made.first_difference + 1}."
    ex.close()


def test_plots_and_sensitivities_are_of_the_kl_divergence(ex):
    layer = "model.layers.0.mlp.up_proj"
    alone = ex.sensitivity(["int4"], exact=True)[layer, "int4"]
    ex.set(layer, "int4")
    kl = ex.run().kl_divergence
    assert alone == pytest.approx(kl)
    assert kl in [point["error"] for point in shown(ex).frontier["tried"]]
    found = ex.search(["int8", "int4"], max_bytes=0.2 * ex.run().reference_memory.parameters)
    point = next(each for each in found.frontier if each.plan == found.plan)
    assert point.kl == pytest.approx(found.result.kl_divergence)
    assert "KL divergence" in ex.plot("frontier").texts[0].get_text()
    ex.close()
