import pytest

from tests.llama_cpp import models


@pytest.fixture(scope="session")
def llama_folder(torch, tmp_path_factory):
    model = models.random_model("llama", tie_word_embeddings=False, num_hidden_layers=2)
    return models.saved(tmp_path_factory.mktemp("llama"), model, "smollm")


@pytest.fixture(scope="session")
def _llama(llama_folder):
    return models.load(llama_folder, calibration=[models.HARD[at:] for at in range(0, 80, 10)])


@pytest.fixture
def ex(_llama):
    _llama.unpin("*")
    _llama.reset()
    _llama.target = None
    return _llama


@pytest.fixture
def module(llama_folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(llama_folder)
