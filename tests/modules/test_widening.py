"""A 16-bit model is checked in float32 without a float32 copy, against PyTorch's own float()."""

import copy
import functools
import gc

import numpy as np
import pytest

import explorer
from tests.support import error_of


@pytest.fixture
def widening(torch, monkeypatch):
    from explorer.importers.torch import widening

    monkeypatch.setattr(widening, "SMALLEST_DEFERRED", 64)
    return widening


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_way_of_reading_a_weight_gives_float32s_bits(torch, widening, dtype):
    from explorer.importers.huggingface.modules.mapped_weights import take_weights

    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = torch.nn.Embedding(9, 8), torch.nn.LSTM(8, 8)
            self.experts = torch.nn.Parameter(torch.randn(3, 8, 16))
            self.halved, self.bits = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

        def forward(self, ids):
            self.halved.weight[2:].div_(2)
            x = self.halved(self.lstm(self.table(ids))[0]) @ self.experts[1, :, 1::2].T
            x = x + (self.bits.weight.view(torch.int32) >> 23).sum(0)
            x = x + self.table.weight.T.contiguous()[0, :8] + self.experts[0].T.reshape(-1)[:8]
            return x @ torch.cat([self.table.weight.data, self.experts[2].T]).T

    module, ids = Odd().to(getattr(torch, dtype)), torch.arange(6).reshape(3, 2)
    plain = copy.deepcopy(module).float()
    take_weights(module, {})
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            want = plain(ids)
            with widening.widening(module):
                assert torch.equal(module(ids), want)
    assert not module.experts.any()  # Its own memory was never written to.
    assert not module.table.weight.any()


@pytest.fixture
def saved(torch, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "model")
    return transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")


def test_a_16_bit_folder_is_held_to_float32s_tolerance(torch, widening, saved, monkeypatch):
    from explorer.importers.torch import checking

    folder, ids = saved.name_or_path, np.arange(10).reshape(2, 5)

    def check(ex, dtype):
        assert str(ex.plan["lm_head"].dtype) == dtype
        want = saved(torch.tensor(ids)).logits.detach().numpy()
        assert error_of(ex.run().reference["logits"], want) < 1e-5

    check(explorer.load(folder, inputs=ids, device="cpu"), "bfloat16")
    for weight in saved.parameters():
        weight.data *= 1.3
    torch.save(saved.state_dict(), path := f"{folder}.pt")
    check(explorer.load(folder, path, inputs=ids, device="cpu"), "float32")

    run = checking.run_reference
    monkeypatch.setattr(checking, "run_reference", lambda *a: [y * 1.002 for y in run(*a)])
    with pytest.raises(explorer.ExplorerError, match=r"is off by 0\.002"):
        explorer.load(folder, inputs=ids + 1, device="cpu")  # The others' check is remembered.


def test_a_16_bit_folder_may_have_saved_buffers(torch, widening, tmp_path, rng):
    import transformers

    kind = transformers.ResNetForImageClassification
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model, x = kind(config), rng.standard_normal((2, 3, 16, 16), np.float32)
    model(torch.tensor(x))  # It moves the running statistics.
    model.half().save_pretrained(tmp_path)
    want = model.float().eval()(torch.tensor(x)).logits.detach().numpy()
    result = explorer.load(tmp_path, inputs=x, device="cpu").run()
    assert error_of(result.reference["logits"], want) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_folder_whose_forward_rescales_its_weights(torch, widening, saved, monkeypatch, dtype):
    """RWKV does so in its first pass, and notes in an attribute that it has."""
    kind, ids = type(saved), np.arange(10).reshape(2, 5)
    forward, folder = kind.forward, f"{saved.name_or_path}-{dtype}"

    @functools.wraps(forward)
    def rescaling(self, *args, **kwargs):
        if not getattr(self, "is_rescaled", False):
            with torch.no_grad():
                self.model.layers[0].mlp.down_proj.weight.mul_(16)
            self.is_rescaled = True
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", rescaling)
    monkeypatch.setenv("EXPLORER_CACHE", f"{saved.name_or_path}-conversions")
    copy.deepcopy(saved).to(getattr(torch, dtype)).save_pretrained(folder)
    got = explorer.load(folder, inputs=ids, device="cpu").run().reference["logits"]
    assert error_of(got, saved(torch.tensor(ids)).logits.detach().numpy()) < 1e-5


def test_a_conversion_leaves_no_trace_in_memory(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path))

    def traced():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is torch.fx.Node]

    before = traced()
    explorer.load(torch.nn.Linear(3, 2), inputs=np.ones((2, 3), "f4"), device="cpu")
    assert set(traced()) <= set(before)
