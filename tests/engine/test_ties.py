"""A table that an embedding and a head share stays one tensor."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

import explorer
from explorer import Plan, Precision
from tests.support import node, onnx_model

ROWS, WIDTH = 48, 32
SIZE = ROWS * WIDTH
INT8 = SIZE + 4 * ROWS  # With a float32 scale for each row.


@pytest.fixture(params=["head reads it", "through a Transpose"])
def ex(request, explore, rng):
    head = [node("Gemm", "h table", "y", "head", transB=1)]
    if request.param == "through a Transpose":
        head = [node("Transpose", "table", "t", "turn"), node("MatMul", "h t", "y", "head")]
    nodes = [node("Gather", "table ids", "x", "embed"), node("Tanh", "x", "h", "act"), *head]
    table = rng.normal(size=(ROWS, WIDTH)).astype("f4")
    return explore(nodes, {"ids": rng.integers(ROWS, size=9)}, {"table": table})


def held(ex):
    """The parameters' bytes, and whether a note tells of copies."""
    result = ex.run()
    return result.memory.parameters, any("2 copies" in note for note in result.notes)


@pytest.mark.parametrize("layer", ["head", "embed"])
def test_setting_one_layer_carries_the_format_of_the_table(ex, layer):
    ex.set(layer, "int8")
    assert held(ex) == (INT8, False)
    assert ex.plan["act"] == Precision("float32")
    ex.set(layer, "float32")
    assert held(ex) == (4 * SIZE, False)
    ex.undo()
    assert held(ex) == (INT8, False)
    ex.set("embed", "float16")
    assert held(ex) == (2 * SIZE, False)
    ex.plan = {layer: "int8"}
    assert held(ex) == (INT8, False)


def test_nothing_else_is_carried(ex):
    ex.set("head", "float16", weights="int8", inputs="int8")
    assert ex.plan["embed"] == Precision("float32", weights="int8")


def test_two_copies_can_be_asked_for_and_get_a_note(ex, tmp_path):
    both = 4 * SIZE + INT8, True
    ex.plan = {"embed": "int8", "head": "float32", **dict.fromkeys(ex.layers[2:], "float32")}
    assert held(ex) == both
    assert "(int8 and float32). That adds 1.73 kB" in ex.run().notes[-1]
    ex.set("embed", inputs="int8")
    assert held(ex) == both
    ex.export(tmp_path / "two.safetensors")
    assert held(explorer.load(tmp_path / "two.safetensors", inputs=np.arange(9))) == both

    ex.reset()
    ex.pin("embed")
    ex.set("head", "int8")
    assert held(ex) == both


def test_a_saved_plan_keeps_its_meaning(ex, tmp_path):
    Plan({"head": "int8"}).save(tmp_path / "plan.json")
    ex.plan = Plan.load(tmp_path / "plan.json")
    assert held(ex) == (4 * SIZE + INT8, True)


def test_code_rebuilds_any_plan(ex, rng):
    ex.set("head", "int8")
    assert "ex.plan" not in ex.code()
    formats = ["float32", "float16", "int8", "int4", {"inputs": "int8"}]
    for _ in range(40):
        ex.reset()
        for layer in rng.choice(ex.layers, 3).tolist():
            ex.plan = ex.plan.updated({layer: formats[rng.integers(len(formats))]})
        plan, code = ex.plan, ex.code()
        ex.set("*", "bfloat16")
        exec(code, {"ex": ex})
        assert ex.plan == plan, code


def test_only_an_export_in_bfloat16_is_said_to_have_an_original(explore, rng, tmp_path):
    x, w = (rng.normal(size=(4, 4)).astype("f4") for _ in range(2))
    nodes = [node("MatMul", "x w", "y", "dense")]
    published = onnx_model(nodes, {"x": x.astype(bfloat16)}, {"w": w.astype(bfloat16)})
    onnx.save(published, tmp_path / "published.onnx")
    (note,) = explorer.load(tmp_path / "published.onnx", inputs=x).run().notes
    assert ("already bfloat16" in note, "original" in note) == (True, False)

    ex = explore(nodes, {"x": x}, {"w": w})
    ex.set("*", "bfloat16")
    ex.export(tmp_path / "m.safetensors")
    assert "Pass the original" in explorer.load(tmp_path / "m.safetensors", inputs=x).run().notes[0]
