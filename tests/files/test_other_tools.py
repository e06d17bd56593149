"""Files that ONNX Runtime's tools wrote, alone and with their original as the reference."""

import logging

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import explorer
from tests.files.runtime_support import LEVELS, normal, runtime_outputs, saved, session
from tests.support import drift_of, node, score_drift_of, self_attention

WIDTH, CLASSES = 32, 5


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


def static(source, target, batches, form):
    # Products of two uint8 tensors do not saturate on any processor.
    uint8 = quantization.QuantType.QUInt8
    given = {"quant_format": form, "activation_type": uint8, "weight_type": uint8}
    kinds = ["MatMul", "Gemm", "Add", "Gather"]
    given["nodes_to_exclude"] = ["/mixed_scores/MatMul"]  # The tool cannot mask their codes.
    quantization.quantize_static(
        source, target, Reader(batches), op_types_to_quantize=kinds, **given
    )


def dynamic(source, target, batches):
    between = target.with_name("unfused.onnx")
    quantization.quantize_dynamic(source, between, weight_type=quantization.QuantType.QUInt8)
    session(between, LEVELS.ORT_ENABLE_EXTENDED, target)


def four_bits(source, target, batches):
    kinds = ("MatMul", "Gather")
    quantizer = MatMulNBitsQuantizer(str(source), block_size=16, op_types_to_quantize=kinds)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


TOOLS = {
    "dynamic": dynamic,
    "operators": lambda *given: static(*given, quantization.QuantFormat.QOperator),
    "pairs": lambda *given: static(*given, quantization.QuantFormat.QDQ),
    "four_bits": four_bits,
}


def tagger(path, batch, classes=CLASSES, output="logits"):
    rng = np.random.default_rng(1)
    weights = {"table": normal(rng, 50, WIDTH) / 3, "w": normal(rng, WIDTH, WIDTH) / 4}
    weights["head"] = normal(rng, WIDTH, classes)
    nodes = [
        node("Gather", "table input_ids", "tokens", "embed"),
        *self_attention("tokens", "mixed"),
        node("MatMul", "mixed w", "wide", "dense"),
        node("Tanh", "wide", "hidden", "squash"),
        node("MatMul", "hidden head", output, "classify"),
    ]
    return saved(path, nodes, batch, weights, f"{output} hidden")


@pytest.fixture(scope="module")
def batches():
    rng = np.random.default_rng(0)
    return [
        {
            "input_ids": rng.integers(50, size=(12, length)),
            "attention_mask": (np.arange(length) < rng.integers(2, length + 1, (12, 1))).astype(
                int
            ),
        }
        for length in (6, 9)
    ]


@pytest.fixture(scope="module")
def files(tmp_path_factory, batches):
    """The tools start from an export of ours, and so leave its record in their files."""
    folder = tmp_path_factory.mktemp("tools")
    found = {name: folder / f"{name}.onnx" for name in ("original", *TOOLS)}
    source = tagger(folder / "source.onnx", batches[0])
    explorer.load(source, inputs=batches, device="cpu").export(found["original"])
    logging.disable(logging.WARNING)
    try:
        for name, tool in TOOLS.items():
            tool(found["original"], found[name], batches)
    finally:
        logging.disable(logging.NOTSET)
    return found


def real_rows(path, batches, name):
    rows = (runtime_outputs(path, each)[name][each["attention_mask"] == 1] for each in batches)
    return np.concatenate(list(rows)).astype(np.float64)


def log_shares(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tools_file_runs_as_in_its_runtime_and_exports_again(
    files, batches, tool, device, tmp_path
):
    ex = explorer.load(files[tool], inputs=batches, device=device)
    result, want = ex.run(), runtime_outputs(files[tool], batches[0])["logits"]
    # A code that falls the other way at a tie is a small part of the tool's own error.
    allowed = drift_of(want, runtime_outputs(files["original"], batches[0])["logits"]) / 10
    assert drift_of(result.outputs["logits"], want) < allowed
    assert result.drift == 0
    assert any("already quantised" in note for note in result.notes)
    ex.export(again := tmp_path / "again.onnx")
    assert drift_of(runtime_outputs(again, batches[0])["logits"], want) < allowed


@pytest.mark.parametrize("tool", TOOLS)
def test_figures_against_the_original_are_those_of_the_runtime(files, batches, tool, device):
    rng = np.random.default_rng(2)
    labels = [rng.integers(CLASSES, size=each["input_ids"].shape) for each in batches]
    given = {"inputs": batches, "labels": labels, "device": device}
    result = explorer.load(files[tool], reference=files["original"], **given).run()

    got, want = (real_rows(files[each], batches, "logits") for each in (tool, "original"))
    ours, theirs = (real_rows(files[each], batches, "hidden") for each in (tool, "original"))
    classes = np.concatenate(
        [y[x["attention_mask"] == 1] for x, y in zip(batches, labels, strict=True)]
    )
    kl = (np.exp(log_shares(want)) * (log_shares(want) - log_shares(got))).sum(-1).mean()
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    drifts = {"logits": score_drift_of(got, want), "hidden": drift_of(ours, theirs)}
    assert dict(result.output_drifts) == pytest.approx(drifts, rel=0.01)
    assert result.drift == max(result.output_drifts.values())
    assert result.kl_divergence == pytest.approx(kl, rel=0.02)
    assert 1 - result.cosine == pytest.approx(1 - cosines.mean(), rel=0.02)
    assert result.accuracy == pytest.approx(np.mean(got.argmax(1) == classes))
    assert result.reference_accuracy == pytest.approx(np.mean(want.argmax(1) == classes))
    assert result.reference_memory == explorer.load(files["original"], **given).run().memory
    assert [note for note in result.notes if "own run in float32" in note]
    assert not [note for note in result.notes if "already" in note]


def test_exploring_goes_on_against_the_original(files, batches, device, tmp_path):
    given = {"inputs": batches, "reference": files["original"], "device": device}
    ex = explorer.load(files["four_bits"], **given)
    loaded = ex.run().drift
    ex.set("*", "bfloat16")
    narrowed = ex.run()
    assert narrowed.drift != loaded
    assert narrowed.layers["squash"].own < loaded / 4
    assert ex.export(again := tmp_path / "again.safetensors").drift == narrowed.drift
    assert explorer.load(again, **given).run().drift == pytest.approx(narrowed.drift)
    ex.undo()
    assert ex.run().drift == loaded
    for exact in (False, True):
        found = ex.sensitivity(["float16"], exact=exact)
        assert found["squash", "float16"] == pytest.approx(loaded, rel=0.01)
    found = ex.search(max_drift=2 * loaded, formats=["float16"])
    assert found.result.drift == pytest.approx(loaded, rel=0.2)
    assert found.result.memory.parameters < ex.run().memory.parameters
    with pytest.warns(UserWarning, match="No plan of these formats meets"):
        ex.search(max_drift=loaded / 2, formats=["float16"])


def test_a_cluster_compares_with_the_original_too(files, batches):
    distributed = pytest.importorskip("distributed")
    given = {"inputs": batches, "reference": files["original"], "device": "cpu"}
    here, there = (explorer.load(files["four_bits"], **given) for _ in range(2))
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with distributed.Client(**options) as client:
        assert there.run(client=client).drift == pytest.approx(here.run().drift)


def test_a_module_can_be_the_original(torch, tmp_path, rng):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    x = normal(rng, 8, 16)
    explorer.load(module, inputs=x, device="cpu").export(source := tmp_path / "m.onnx")
    dynamic(source, theirs := tmp_path / "theirs.onnx", None)
    (got,) = runtime_outputs(theirs, {onnx.load(theirs).graph.input[0].name: x}).values()
    want = module(torch.from_numpy(x)).detach().numpy()
    result = explorer.load(theirs, inputs=x, reference=module, device="cpu").run()
    assert result.drift == pytest.approx(score_drift_of(got, want), rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"classes": 7}, r"'logits' has shape \(12, 6, 7\)"), ({"output": "y"}, "no output 'logits'")],
)
def test_another_model_is_no_reference(files, batches, tmp_path, change, message):
    other = tagger(tmp_path / "other.onnx", batches[0], **change)
    with pytest.raises(explorer.ExplorerError, match=f"another model.*{message}"):
        explorer.load(files["dynamic"], inputs=batches, reference=other, device="cpu")


def test_a_reference_with_other_inputs_is_refused(files, batches, tmp_path, rng):
    other = saved(tmp_path / "m.onnx", [node("Relu", "x", "y")], {"x": normal(rng, 2)})
    with pytest.raises(explorer.ExplorerError, match=r"In the reference: .* lack 'x'"):
        explorer.load(files["dynamic"], inputs=batches, reference=other, device="cpu")
