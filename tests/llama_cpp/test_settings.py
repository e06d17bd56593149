"""With each option of a configuration, llama.cpp computes what transformers does, or we refuse."""

import pytest

from explorer import ExplorerError
from explorer.importers.models import Model
from explorer.targets.registry import TARGETS
from tests.llama_cpp import judge, models
from tests.support import drift_of

LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LOCAL = {"rope_type": "default", "rope_theta": 50.0}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}


def _by_layer(full, sliding):
    return {"rope_parameters": {"full_attention": {**full}, "sliding_attention": {**sliding}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, torch):
    models.save_tokenizer(path := tmp_path_factory.mktemp("words"), models.tokenizer_like("gpt2"))
    return path


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 32}),
        ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": YARN}),
        ("mistral", {"sliding_window": 256, "head_dim": 128, "num_hidden_layers": 2}),
        ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": LINEAR}),
        ("qwen3", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": LINEAR}),
        ("gemma", {"head_dim": 128, "num_key_value_heads": 1}),
        ("gemma2", {"num_hidden_layers": 3, **CAPS}),
        ("gemma3_text", {"num_hidden_layers": 7, **_by_layer(LINEAR, LOCAL)}),
        ("gemma3_text", {"tie_word_embeddings": False, "final_logit_softcapping": 3.0}),
    ],
)
def test_logits_are_those_of_transformers(kind, options, folder, tmp_path, torch):
    model = models.random_model(kind, **options)
    models.write_unconverted(tmp_path / "m.gguf", model, folder)
    tokens, logits = judge.results_of(tmp_path / "m.gguf", models.TEXT)
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert drift_of(logits, expected) < 3e-3  # Its cache is float16.


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("granite", {}, "it is a GraniteForCausalLM"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "'dynamic'"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("llama", {"rope_parameters": LINEAR | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("mistral", {"sliding_window": 8}, "sliding_window is 8"),
        ("qwen2", WINDOW, "sliding_window is 8"),
        ("qwen2", {"head_dim": 32}, "head_dim is 32"),
        ("qwen2", {"rope_parameters": LLAMA3}, "'llama3'"),
        ("qwen3", {"attention_bias": True}, "no place for .*q_proj.bias"),
        ("gemma", {"tie_word_embeddings": False}, "no place for lm_head"),
        ("gemma", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma2", {"query_pre_attn_scalar": 100}, "query_pre_attn_scalar is 100"),
        ("gemma2", {"final_logit_softcapping": None}, "always has both"),
        ("gemma3_text", {"layer_types": ["full_attention"] * 6}, "layer_types"),
        ("gemma2", {"num_hidden_layers": 1}, "layer_types"),
        ("gemma3_text", _by_layer(LINEAR, LINEAR), "sliding windows"),
        ("gemma3_text", CAPS, "attn_logit_softcapping"),
    ],
)
def test_an_option_that_llama_cpp_lacks_is_refused(kind, options, cause, folder, tmp_path):
    with pytest.raises(ExplorerError, match=cause):
        models.write_unconverted(tmp_path / "m.gguf", models.random_model(kind, **options), folder)
    assert not list(tmp_path.iterdir())


def test_weights_that_are_not_the_configurations_are_refused(folder, tmp_path):
    model = models.random_model("llama")
    model.config.intermediate_size = 256
    with pytest.raises(ExplorerError, match=r"is \(512, 256\), and its configuration says"):
        models.write_unconverted(tmp_path / "m.gguf", model, folder)


def check_module(model, folder):
    from explorer.importers.huggingface.modules.source import PretrainedSource
    from explorer.importers.torch.tensors import to_array

    model.name_or_path = str(folder)
    tensors = (*model.named_parameters(), *model.named_buffers())
    graph = models.graph_of({name: to_array(x) for name, x in tensors})
    origin = PretrainedSource(model)._origin()
    TARGETS["llama.cpp"].check_model(Model(graph, "module", origin=origin))


@pytest.mark.parametrize("kind", ["mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"])
def test_a_module_may_have_been_cast(kind, folder):
    check_module(models.random_model(kind).half(), folder)


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (lambda x, nn: setattr(x.model.layers[0].mlp, "act_fn", nn.ReLU()), "act_fn is ReLU"),
        (lambda x, _: x.lm_head.register_forward_hook(lambda *_: None), "with other code"),
        (lambda x, _: setattr(x.config, "rms_norm_eps", 0.1), "eps=0.001"),
        (lambda x, _: x.config.rope_parameters.update(LINEAR), "inv_freq does not follow"),
    ],
)
def test_an_altered_module_is_refused(alter, cause, folder, torch):
    alter(model := models.random_model("llama"), torch.nn)
    with pytest.raises(ExplorerError, match=cause):
        check_module(model, folder)
