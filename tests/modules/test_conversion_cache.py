"""A cached conversion is used only while it is still that of the model."""

import numpy as np
import pytest

import explorer
from explorer.importers.torch.adapter import Adapter
from tests.modules.support import matching, module_of
from tests.support import error_of

IDS = np.array([[0, 5, 7, 2]])


@pytest.fixture
def check(torch, conversions, tmp_path, monkeypatch):
    """Save a model over the last, compare its folder with it, and count the conversions."""
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path / "cache"))

    def checked(model):
        model.eval().save_pretrained(tmp_path / "model")
        ex = explorer.load(tmp_path / "model", inputs=IDS, device="cpu")
        assert error_of(ex.run().outputs["logits"], model(torch.tensor(IDS)).logits.detach()) < 1e-5
        return len(conversions)

    return checked


def tiny(**settings):
    """An embedding, a norm and a head, which convert quickly."""
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 0}
    config = transformers.BertConfig(tie_word_embeddings=True, **sizes, **settings)
    return transformers.BertForMaskedLM(config)


def test_folder_is_converted_again_for_new_settings_or_ties_but_not_new_weights(check, torch):
    assert [check(tiny()), check(tiny())] == [1, 1]
    # This changes the outputs by less than the check against PyTorch would notice.
    model = tiny(hidden_act="gelu_new")
    assert check(model) == 2
    model.cls.predictions.decoder.weight = torch.nn.Parameter(torch.randn(9, 8))
    assert check(model) == 3


def test_conversion_of_another_branch_is_made_again(conversions, monkeypatch):
    # A pretrained model's key, like this one, says nothing of the operators that it calls.
    monkeypatch.setattr("explorer.importers.torch.reader.fingerprint", lambda *_: "a configuration")
    module = module_of(lambda self, x: x * 2 if x.shape[1] > 4 else x * 3)
    for length, count in ((6, 1), (3, 2), (6, 2), (3, 2)):
        matching(module, np.ones((2, length), "f4"))
        assert len(conversions) == count


def test_damaged_conversion_is_made_again(conversions, tmp_path, monkeypatch):
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path))
    module, x = module_of(lambda self, x: x * 2), np.ones((2, 3), "f4")
    matching(module, x)
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    matching(module, x)
    assert len(conversions) == 2


def test_folder_is_checked_again_for_new_weights_or_data_and_else_runs_no_module(
    torch, tmp_path, monkeypatch
):
    runs, attempt = [], Adapter._attempt
    monkeypatch.setattr(Adapter, "_attempt", lambda *a, **k: runs.append(1) or attempt(*a, **k))

    def runs_of_loading(ids):
        runs.clear()
        explorer.load(tmp_path, inputs=ids, device="cpu")
        return len(runs)

    tiny().save_pretrained(tmp_path)
    assert runs_of_loading(IDS) > runs_of_loading(IDS) == 0
    assert runs_of_loading(IDS + 1) > 0
    with pytest.raises(explorer.ExplorerError, match="token id 9"):
        runs_of_loading(IDS + 2)
    tiny().save_pretrained(tmp_path)
    assert runs_of_loading(IDS) > 0


def test_users_module_is_checked_at_every_load(torch):
    module = module_of(lambda self, x: x.relu() if x.shape[1] < self.short else x * 1, short=0)
    batches = [-np.ones((2, length), "f4") for length in (5, 12)]
    explorer.load(module, inputs=batches, device="cpu")
    module.short = 8
    with pytest.raises(explorer.ExplorerError, match="differs from the module"):
        explorer.load(module, inputs=batches, device="cpu")
