"""The KV cache's format: its error, its bytes, and its place in plans and exports."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from explorer.devices import select_device
from explorer.formats.floats import FLOAT32
from explorer.formats.kv_cache import Cached
from explorer.runtime.kv_cache import through_cache
from tests.llama_cpp import judge, models
from tests.support import drift_of

VALUES = 2 * 2 * 2 * 64  # For a token: layers, keys and values, their heads, and channels.


def rounded(x, name):
    if name in ("q8_0", "q4_0"):
        kind = gguf.GGMLQuantizationType[name.upper()]
        return gguf.dequantize(gguf.quantize(np.ascontiguousarray(x), kind), kind)
    return x.astype(getattr(ml_dtypes, name, name)).astype(np.float32)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "float8_e4m3fn", "float16"])
def test_rounding_is_the_runtimes(name, rng, device):
    x, device = rng.normal(size=(2, 3, 5, 96)).astype(np.float32), select_device(device)
    x[0, 0, 0] = 0
    y = through_cache(device, device.upload(x.mT.copy()), Cached(1, -2, name), FLOAT32)
    np.testing.assert_array_equal(device.download(y).mT, rounded(x, name))


@pytest.mark.parametrize(
    ("name", "bits"), [("bfloat16", 16), ("float8_e5m2", 8), ("q8_0", 8.5), ("q4_0", 4.5)]
)
def test_a_run_is_transformers_with_such_a_cache(name, bits, ex, module, torch):
    import transformers

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *others, **options):
            pair = (torch.tensor(rounded(x.numpy(), name)) for x in (keys, values))
            return super().update(*pair, *others, **options)

    ex.kv_cache = name
    result, ids = ex.run(), torch.tensor(ex._session.evaluator.batches[0]["input_ids"])
    with torch.no_grad():
        expected = module(ids, cache=Rounding()).logits.numpy()
        answer = module.generate(ids, cache=Rounding(), max_new_tokens=6)[0, -6:]
    error = drift_of(expected, result.reference["logits"])
    assert drift_of(result.outputs["logits"], expected) < error / 5
    assert ex.generate(models.TEXT, 6).tokens == tuple(answer.tolist())
    assert result.memory.kv_cache(1000) == 1000 * VALUES * bits / 8
    assert result.reference_memory.kv_cache(1) == 4 * VALUES


def test_llama_cpps_rotation_is_predicted(ex, tmp_path):
    ex.target, ex.kv_cache = "llama.cpp", "int4"
    path = tmp_path / "m.gguf"
    assert "-ctk q4_0 -ctv q4_0" in str(ex.export(path))
    _, logits = judge.results_of(path, models.TEXT, "-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on")
    result = ex.run()
    ours, wide = result.outputs["logits"][0], result.reference["logits"][0]
    assert drift_of(ours, wide) == pytest.approx(drift_of(logits, wide), rel=0.1)
    ex.kv_cache = None
    assert ex.run().memory.kv_cache(1) == 2 * VALUES


def test_it_is_part_of_the_plan(ex, tmp_path):
    ex.set("*_proj", "int8")
    plain = ex.run()
    ex.kv_cache = "int4"
    result, code = ex.run(), ex.code()
    assert result.kl_divergence > 10 * plain.kl_divergence
    ex.plan.save(tmp_path / "plan.json")
    batch = dict(ex._session.evaluator.batches[0])
    ex.export(tmp_path / "m.safetensors")
    assert ex.export(tmp_path / "m.onnx").drift == plain.drift
    assert explorer.load(tmp_path / "m.safetensors", inputs=batch).kv_cache == "q4_0"
    assert ex.search(["int8"], max_bytes=plain.memory.parameters).plan.kv_cache == "q4_0"
    ex.undo()
    assert ex.kv_cache is None
    ex.plan = explorer.Plan.load(tmp_path / "plan.json")
    assert ex.run().drift == result.drift
    ex.reset()
    assert ex.kv_cache is None
    exec(code, {"ex": ex})
    assert ex.plan == result.plan
    ex.target = "onnxruntime"
    assert any("cannot run a q4_0 KV cache" in note for note in ex.run().notes)
    with pytest.raises(ExplorerError, match=r"cannot be 'nvfp4'.*q8_0"):
        ex.kv_cache = "nvfp4"


def test_an_overflow_in_the_cache_is_laid_to_it(torch):
    module = models.random_model("llama")
    module.model.layers[0].self_attn.k_proj.weight.data *= 1e5
    module.model.layers[0].self_attn.q_proj.weight.data *= 1e-5
    ex = explorer.load(module, inputs={"input_ids": np.arange(5, 14)[None]}, device="cpu")
    ex.kv_cache = "float16"
    assert "float16 KV cache" in ex.run().findings[0].message
    ex.kv_cache = "bfloat16"
    assert not ex.run().findings
