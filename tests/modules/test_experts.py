"""Mixtures of experts, against transformers' own routing."""

import math

import numpy as np
import pytest

import explorer
from explorer.importers.torch.experts import dense_experts
from tests.support import error_of

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "GptOss": {"num_local_experts": 4, "head_dim": 8},  # Transposed, with biases.
}


def mixture(torch, family):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, **FAMILIES[family])
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    model.set_experts_implementation("eager")
    return model.requires_grad_(False)


@pytest.mark.parametrize("family", FAMILIES)
def test_dense_form_equals_the_routed_one_and_is_taken_back(torch, family):
    model, ids = mixture(torch, family), torch.arange(14).reshape(2, 7)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.normal_()
    expected = model(ids).logits
    with dense_experts(model) as has_experts:
        assert has_experts
        assert error_of(model(ids).logits, expected) < 1e-5
    assert not any("forward" in vars(each) for each in model.modules())


def test_mixture_loads_with_a_layer_for_each_stack(torch, tmp_path, rng):
    model = mixture(torch, "Qwen3Moe").bfloat16()
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype="float32", experts_implementation="eager")
    mask = (np.arange(9) < np.array([[9], [4], [6]])).astype(np.int64)
    batch = {"input_ids": rng.integers(40, size=mask.shape), "attention_mask": mask}
    given = {name: torch.tensor(x) for name, x in batch.items()}
    expected = model(**given, labels=torch.tensor(np.where(mask, batch["input_ids"], -100)))

    ex = explorer.load(tmp_path, inputs=batch, device="cpu")
    loaded = ex.run()
    assert (
        error_of(loaded.reference["logits"][mask == 1], expected.logits.detach()[mask == 1]) < 1e-5
    )
    assert loaded.reference_perplexity == pytest.approx(math.exp(expected.loss.item()), rel=1e-5)
    assert loaded.memory.parameters == 2 * model.num_parameters() + 4 * 4  # With 4 frequencies.

    ex.set("*.experts", "int8")
    narrow, stem = ex.run(), "model.layers.0.mlp.experts"
    # A byte for each value, and a float32 scale for each row of each expert.
    sizes = [narrow.layers[f"{stem}.{name}"].bytes for name in ("MatMul", "MatMul_1")]
    assert sizes == [4 * 16 * (16 + 4), 4 * 16 * (8 + 4)]
    assert loaded.kl_divergence < narrow.kl_divergence < 0.01
