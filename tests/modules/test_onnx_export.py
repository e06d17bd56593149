"""PyTorch's models as ONNX."""

import numpy as np
import pytest

import explorer
from tests.exports.judges import (
    as_specified,
    assert_reloads,
    in_reference,
    in_runtime,
    initializers,
    saved,
)
from tests.support import drift_of, only


def test_transformer_with_tied_weights_runs_as_shown(torch, tmp_path, rng):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(50, 40)
            self.block = torch.nn.TransformerEncoderLayer(40, 2, 48, batch_first=True)
            self.head = torch.nn.Linear(40, 50, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids):
            return self.head(self.block(self.table(ids)))

    torch.manual_seed(0)
    model, path = Tagger().eval(), tmp_path / "m.onnx"
    inputs, longer = ({"ids": rng.integers(50, size=shape)} for shape in ((4, 6), (3, 9)))
    ex = explorer.load(model, inputs=[inputs, longer], device="cpu")
    expected = model(torch.tensor(longer["ids"])).detach()
    assert drift_of(in_runtime(ex.export(path), longer)[0], expected) < 1e-5

    ex.set("*", "int4")
    assert drift_of(as_specified(ex.export(path), inputs)[0], only(ex.run().outputs)) < 1e-4
    assert [
        name for name in initializers(path) if name.endswith(("table.weight", "head.weight"))
    ] == ["table.weight"]
    assert initializers(path)["table.weight"].nbytes == 1000
    # A runtime fuses a product with its weights only if no Transpose comes between.
    assert initializers(path)["block.linear1.weight"].shape == (40, 48)
    assert_reloads(ex, path, [inputs, longer])
    ex.target = "onnxruntime"
    (y,), run = in_runtime(ex.export(path), inputs), ex.run()
    assert drift_of(y, only(run.outputs)) < run.drift / 10
    ex.target = None

    ex.set("*", "float16")
    ex.set("table", "int8")
    result = ex.run()
    assert drift_of(in_reference(ex.export(path), inputs)[0], only(result.outputs)) < result.drift
    assert sum(len(x.raw_data) for x in saved(path).graph.initializer) == result.memory.parameters


@pytest.mark.slow
def test_t5_in_float16_and_float32_runs_as_shown(torch, tmp_path):
    text = "translate English to German: The house is wonderful."
    ex = explorer.load("google/flan-t5-small", inputs=[text], device="cpu")
    ex.set("*", "float16")
    result = ex.fix()
    assert {str(precision) for precision in ex.plan.values()} >= {"float16", "float32"}
    logits = in_reference(ex.export(tmp_path / "m.onnx"), dict(ex._evaluator.batches[0]))[0]
    assert np.isfinite(logits).all()
    # The run's own drift is that of its worst output, which is another.
    ours, theirs = (
        drift_of(y, result.reference["logits"]) for y in (result.outputs["logits"], logits)
    )
    assert theirs == pytest.approx(ours, rel=0.5)


def test_convolutions_without_a_bias_get_integer_kernels(torch, tmp_path, rng):
    nn = torch.nn
    layers = (
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1, bias=False),
    )
    model, x = nn.Sequential(*layers, nn.Flatten()).eval(), rng.normal(size=(4, 3, 8, 8))
    ex = explorer.load(model, inputs=x.astype("f4"), device="cpu", target="onnxruntime")
    ex.set("*", weights="int8", inputs="uint8")
    written = ex.export(tmp_path / "m.onnx")
    assert written.runtime.integer_kernels == {"QLinearConv": 2}
    assert written.runtime.drift == pytest.approx(written.drift, rel=0.02)
