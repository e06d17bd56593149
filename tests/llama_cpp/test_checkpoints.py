"""A GGUF file as the checkpoint of its original model."""

import gguf
import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from explorer.importers.checkpoints.reader import read_checkpoint
from tests.llama_cpp import judge, models
from tests.support import drift_of


def tensors_in(summary):
    tensors = gguf.GGUFReader(summary.paths[0]).tensors
    return {each.name: (each.tensor_type, each.data.tobytes()) for each in tensors}


@pytest.mark.parametrize("head", ["q5_k", "iq4_xs", "float16"])
def test_our_export_comes_back_to_the_bit(head, ex, llama_folder, tmp_path):
    ex.plan = {"*_proj": "q4_1", "*k_proj": "q3_k", "*embed_tokens": "q5_k", "lm_head": head}
    summary = ex.export(tmp_path / "m.gguf")
    again = models.load(llama_folder, summary)
    assert again.target == "llama.cpp"
    assert [x.weights for x in again.plan.values()] == [x.weights for x in ex.plan.values()]
    np.testing.assert_array_equal(again.run().outputs["logits"], ex.run().outputs["logits"])
    assert tensors_in(again.export(tmp_path / "again.gguf")) == tensors_in(summary)


def test_llama_cpps_own_file_shows_what_it_lost(ex, llama_folder, tmp_path):
    path = tmp_path / "theirs.gguf"
    judge.run("llama-quantize", ex.export(tmp_path / "m.gguf"), path, "Q2_K", "1")
    theirs = models.load(llama_folder, path, reference=llama_folder)
    result, (_, logits) = theirs.run(), judge.results_of(path, models.TEXT)
    assert theirs.plan["lm_head"].weights.name == "q6_k"
    assert " q2_k" in " ".join(result.notes)
    assert drift_of(logits, result.outputs["logits"][0]) < result.drift / 10
    assert result.layers["model.layers.0.self_attn.q_proj"].drift > 0.1


def test_files_that_cannot_be_read_name_the_cause(ex, tmp_path):
    content = ex.export(path := tmp_path / "m.gguf").paths[0].read_bytes()
    with pytest.raises(ExplorerError, match="Hugging Face id or folder of its original"):
        explorer.load(path)
    for changed, cause in [
        *((content[:size], "truncated or corrupt") for size in (4, 100, 9000, -100)),
        (content.replace(b"llama", b"mamba", 1), "architecture 'mamba'"),
        (content.replace(b"ffn_gate", b"ffn_exps", 1), "blk.0.ffn_exps.weight"),
        (content.replace(b"block_count", b"block_other", 1), "block_count is None"),
    ]:
        path.write_bytes(changed)
        with pytest.raises(ExplorerError, match=cause):
            read_checkpoint(path)
