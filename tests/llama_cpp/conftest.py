import pytest

from tests.llama_cpp import models


@pytest.fixture(scope="session")
def llama_folder(torch, tmp_path_factory):
    """Like SmolLM: tied, in bfloat16, and with some rows that K-quants do not fit."""
    model = models.random_model("llama", tie_word_embeddings=True, intermediate_size=288)
    return models.saved(tmp_path_factory.mktemp("llama"), model.to(torch.bfloat16), "smollm")


@pytest.fixture(scope="session")
def _llama(llama_folder):
    return models.load(llama_folder, calibration=[models.HARD[at:] for at in range(0, 80, 10)])


@pytest.fixture
def ex(_llama):
    _llama.reset()
    _llama.target = "llama.cpp"
    return _llama
