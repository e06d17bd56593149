"""llama.cpp runs an export as the notebook showed."""

import gguf
import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from explorer.app.cli import main
from explorer.formats.gguf_types import GGUF_TYPES
from tests.app.support import click, shown
from tests.llama_cpp import judge, models
from tests.support import drift_of

TABLE = "model.embed_tokens"


def check_in_llama_cpp(ex, path, tolerance, *options):
    """Return the file's tensors, once it has given the run's tokens and logits."""
    summary, (batch,) = ex.export(path), ex._session.evaluator.batches
    tokens, logits = judge.results_of(path, models.TEXT, *options)
    assert tokens == batch["input_ids"][0].tolist()
    assert drift_of(logits, ex.run().outputs["logits"][0]) < tolerance
    tensors = {each.name: each for each in gguf.GGUFReader(path).tensors}
    assert summary.bytes == sum(each.n_bytes for each in tensors.values())
    assert f"{path.stat().st_size:,} bytes" in summary.notes[0]
    return tensors


@pytest.mark.parametrize(
    ("kind", "family"), [("qwen2", "qwen"), ("qwen3", "qwen"), ("gemma", "gemma")]
)
def test_each_family_gives_our_logits(kind, family, tmp_path, torch):
    ex = models.load(models.saved(tmp_path, models.random_model(kind), family), target="llama.cpp")
    check_in_llama_cpp(ex, tmp_path / "m.gguf", 3e-3)
    ex.set("*", "q6_k")
    ex.set("*_proj", "q3_k")
    check_in_llama_cpp(ex, tmp_path / "m.gguf", ex.run().drift / 5)
    if kind == "gemma":
        again = models.load(tmp_path, tmp_path / "m.gguf")
        assert drift_of(again.run().outputs["logits"], ex.run().outputs["logits"]) < 1e-5
        ex.plan = {"*": "q8_0", "lm_head": "q4_0"}
        with pytest.raises(ExplorerError, match=r"one tensor .* q8_0 and q4_0"):
            ex.export(tmp_path / "m.gguf")


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_each_type_gives_our_logits(name, ex, tmp_path):
    ex.set("*", name)
    ex.set("*down_proj", "q8_0")
    # Small batches take its integer kernels, which round the activations to 8 bits.
    tensors = check_in_llama_cpp(ex, tmp_path / "m.gguf", 0.03, "--ubatch-size", "16")
    assert tensors["blk.0.attn_q.weight"].tensor_type.name == name.upper()
    assert "output.weight" not in tensors


@pytest.mark.parametrize(
    ("dtype", "kind", "tolerance"), [("float16", "F16", 3e-3), ("bfloat16", "BF16", 0.01)]
)
def test_matrices_keep_their_dtype_and_norms_are_float32(dtype, kind, tolerance, ex, tmp_path):
    ex.set("*", dtype)
    assert f"inv_freq in {dtype}" in str(ex.export(tmp_path / "m.gguf"))
    ex.set("model.rotary_emb", "float32")
    tensors = check_in_llama_cpp(ex, tmp_path / "m.gguf", tolerance).values()
    assert {(len(x.shape), x.tensor_type.name) for x in tensors} == {(1, "F32"), (2, kind)}


def test_a_tied_table_in_two_formats_is_two_tensors(ex, tmp_path):
    ex.plan = {TABLE: "q4_0", "lm_head": "q6_k"}
    tensors = check_in_llama_cpp(ex, tmp_path / "m.gguf", 0.03)
    kinds = [tensors[f"{name}.weight"].tensor_type.name for name in ("token_embd", "output")]
    assert kinds == ["Q4_0", "Q6_K"]


def test_the_file_holds_the_refined_codes(ex, tmp_path):
    ex.set("*_proj", "q4_0")
    nearest = ex.run().outputs["logits"]
    change = drift_of(ex.refine().outputs["logits"], nearest)
    check_in_llama_cpp(ex, tmp_path / "m.gguf", change / 4)


def test_the_command_searches_and_writes_within_its_budget(llama_folder, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(models.TEXT)
    line = ["search", llama_folder, "--inputs", text, "--max-bytes", 4e5, "-o", tmp_path / "m.gguf"]
    assert main([*map(str, line), "--target", "onnx"]) == 2
    assert "no file for the target onnx" in capsys.readouterr().err
    assert main(list(map(str, line))) == 0
    assert sum(each.n_bytes for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors) <= 4e5


def test_the_widget_offers_the_types_and_writes_the_file(ex, tmp_path):
    view = shown(ex)
    families = [each for each in view.structure["families"] if each["weights_only"]]
    assert {name for each in families for name in each["formats"]} == set(GGUF_TYPES)
    answer = click(view, "set", layers=list(range(len(ex.layers))), field="weights", value="q4_k")
    assert "down_proj" in answer["remark"]
    assert ex.export(tmp_path / "m.gguf").dtypes["q4_k"] == 7
    ex.close()


def test_without_a_target_it_is_measured_as_llama_cpp_computes(ex, tmp_path):
    expected, ex.target = ex.run().drift, None
    assert ex.export(tmp_path / "m.gguf").drift == expected < ex.run().drift


@pytest.mark.parametrize(
    ("precision", "cause"),
    [
        ({"weights": "int4"}, "int4"),
        ({"dtype": "float64"}, "float64"),
        ({"weights": "q8_0", "inputs": "int8"}, "int8 inputs"),
        ({"weights": "q4_k"}, "q4_k for rows of 288"),
    ],
)
def test_a_format_that_it_lacks_is_noted_and_refused(precision, cause, ex, tmp_path):
    ex.plan = {"*down_proj": precision}
    assert cause in " ".join(ex.run().notes)
    with pytest.raises(ExplorerError, match=f"{cause}.*down_proj"):
        ex.export(tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_other_models_are_refused_before_any_work(ex, llama_folder, tmp_path):
    with pytest.raises(ExplorerError, match="not a causal language model"):
        explorer.demo().target = "llama.cpp"
    inputs = dict(ex._session.evaluator.batches[0])
    alone = explorer.load(ex.export(tmp_path / "m.safetensors"), inputs=inputs)
    with pytest.raises(ExplorerError, match="no configuration or tokenizer"):
        alone.export(tmp_path / "m.gguf")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(llama_folder / name)
    with pytest.raises(ExplorerError, match="no tokenizer in"):
        explorer.load(tmp_path, inputs=inputs, target="llama.cpp")


def test_only_an_unchanged_export_is_replaced(ex, tmp_path):
    ours, theirs = tmp_path / "m.gguf", tmp_path / "theirs.gguf"
    ex.export(ours)
    ex.export(ours)
    judge.run("llama-quantize", ours, theirs, "Q8_0", "1")
    ours.write_bytes(ours.read_bytes()[:-1] + b"\1")
    for path in (ours, theirs):
        with pytest.raises(ExplorerError, match="not an earlier GGUF export"):
            ex.export(path)
    ex.export(theirs, overwrite=True)


def test_a_file_that_reads_back_otherwise_leaves_the_earlier_one(ex, tmp_path, monkeypatch):
    before = ex.export(path := tmp_path / "m.gguf").paths[0].read_bytes()
    write = gguf.GGUFWriter.write_tensor_data
    monkeypatch.setattr(
        gguf.GGUFWriter, "write_tensor_data", lambda self, x: write(self, np.zeros_like(x))
    )
    with pytest.raises(ExplorerError, match="did not read back"):
        ex.export(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_a_budget_of_bytes_is_for_the_whole_file(ex, tmp_path):
    ex.plan = ex.search(max_bytes=4.5e5).plan
    assert 4.35e5 < ex.export(tmp_path / "m.gguf").paths[0].stat().st_size <= 4.5e5
