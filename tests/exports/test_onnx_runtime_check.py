"""An export's notes on ONNX Runtime measure drift as a run does, whatever the logits' offset."""

import re

import numpy as np
import pytest

from tests.exports.judges import in_runtime
from tests.support import f32, node, only

DRIFTS = re.compile(r"They drift by (\S+) there and by (\S+) here")


def centred_drift(y, reference):
    y, reference = (x - x.mean(-1, keepdims=True, dtype=np.float64) for x in (y, reference))
    return np.linalg.norm(y - reference) / np.linalg.norm(reference)


@pytest.fixture
def classifier(explore, rng):
    """Its int4 weights are exact, so only the runtime's own rounding of inputs makes it drift."""
    inputs = {"x": f32(rng.normal(size=(4, 64)))}
    weight = f32(rng.integers(-7, 8, (64, 64)))
    weight[::16] = 7
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "logits")]
    ex = explore(nodes, inputs, {"w": weight, "b": f32(np.full(64, 1e4))}, outputs="logits")
    ex.set("*", "int4")
    return ex, inputs


def test_optimisers_harm_is_found_beneath_a_large_offset(classifier, tmp_path):
    ex, inputs = classifier
    written, reference = ex.export(tmp_path / "m.onnx"), only(ex.run().reference)
    (y,) = in_runtime(written, inputs, optimised=True)
    if centred_drift(y, reference) < 1e-3:
        pytest.skip("This ONNX Runtime does not round the inputs of int4 products.")
    assert np.linalg.norm(y - reference) < 1e-4 * np.linalg.norm(reference)
    (note,) = (note for note in written.notes if "default optimiser" in note)
    there, here = map(float, DRIFTS.search(note).groups())
    assert there == pytest.approx(centred_drift(y, reference), rel=0.06)
    assert here == pytest.approx(ex.run().drift, rel=0.06)
    assert "accuracy_level" in note


def test_drift_with_the_optimiser_off_is_the_runs_own(classifier, tmp_path, monkeypatch):
    ex, inputs = classifier
    ex.set("*", inputs="int8")
    monkeypatch.setattr("explorer.targets.onnx.runtime._NOISE", -1)  # So that it is printed.
    written, run = ex.export(tmp_path / "m.onnx"), ex.run()
    (note,) = (note for note in written.notes if "optimiser off" in note)
    there, here = map(float, DRIFTS.search(note).groups())
    expected = centred_drift(in_runtime(written, inputs)[0], only(run.reference))
    assert expected > 1e-3
    assert (there, here) == pytest.approx((expected, run.drift), rel=0.06)
