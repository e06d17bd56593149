"""The command line, the report and the layer table: what works without a kernel."""

import csv
import ctypes
import json
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import explorer
from explorer import Plan
from explorer.app.cli import main
from explorer.app.terminal import commands
from tests.support import f32, node, onnx_model

NAMES = ["<img src=x>", "$x_$", "=1+1"]


@pytest.fixture
def folder(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    x, w = f32(rng.normal(size=(2, 40, 40)))
    steps = zip(("x w", "a w", "b b"), "aby", ("MatMul", "MatMul", "Mul"), NAMES, strict=True)
    nodes = [node(op, inputs, output, name) for inputs, output, op, name in steps]
    onnx.save(onnx_model(nodes, {"x": x}, {"w": w}), "m.onnx")
    np.save("x.npy", x)
    np.save("large.npy", 10 * x)
    Plan({"*": "float16"}).save("half.json")
    return tmp_path


def run(capsys, line):
    status = main(line.split())
    return status, *capsys.readouterr()


def test_check_passes_within_the_budget_and_fails_over_it(folder, capsys):
    ex = explorer.load("m.onnx", inputs="x.npy", device="cpu")
    ex.set("*", "float16")
    line = "check m.onnx --inputs x.npy --plan half.json --device cpu --max-drift"
    status, out, _ = run(capsys, f"{line} 0.01 --json")
    assert (status, json.loads(out)["drift"]) == (0, ex.run().drift)
    status, out, _ = run(capsys, f"{line} 1e-5")
    assert (status, out.splitlines()[-1]) == (1, "FAIL: over the max_drift of 1e-05.")
    assert run(capsys, f"{line} 0.01 --max-bytes 3000")[0] == 1


def test_a_value_that_only_rounding_keeps_in_range_is_noted_once_everywhere(folder, capsys):
    # 4.0009 rounds to 4 in float16, which turns a product of 65,519 into 65,504.
    x = f32([4.0009])
    np.save("x.npy", x)
    onnx.save(onnx_model([node("Mul", "x w", "y", "mul")], {"x": x}, {"w": f32([16376])}), "m.onnx")
    ex = explorer.load("m.onnx", inputs=x, device="cpu")
    ex.set("*", "float16")
    (note,) = ex.run().notes
    assert "do not fit the dtype of mul" in note
    assert ex.export("m.safetensors").notes.count(note) == 1
    for command in ("check", "export --output n.safetensors"):
        _, out, _ = run(capsys, f"{command} m.onnx --inputs x.npy --plan half.json --json")
        assert json.loads(out)["notes"].count(note) == 1
    assert note not in ex.fix().notes


def test_check_gives_the_cosine_of_an_embedding(folder, capsys):
    x = f32([[1, 1.1]])
    np.save("x.npy", x)
    onnx.save(onnx_model([node("Neg", "x", "embedding")], {"x": x}, outputs="embedding"), "e.onnx")
    ex = explorer.load("e.onnx", inputs=x)
    ex.set("*", "float_e5m2")
    ex.plan.save("plan.json")
    _, out, _ = run(capsys, "check e.onnx --inputs x.npy --plan plan.json")
    (line,) = (each for each in out.splitlines() if each.startswith("Cosine"))
    assert float(line.split()[1].rstrip(",")) == pytest.approx(2.1 / (2 * 2.21) ** 0.5, abs=1e-6)


def test_what_a_library_prints_stays_out_of_the_json(folder, capfd, monkeypatch):
    def noisy_load(*arguments, **options):
        ctypes.CDLL(None).puts(b"from C")
        print("from Python")
        return explorer.load(*arguments, **options)

    monkeypatch.setattr(commands, "load", noisy_load)
    status, out, err = run(capfd, "check m.onnx --inputs x.npy --json")
    assert (status, json.loads(out)["drift"]) == (0, 0)
    assert {"from C", "from Python"} <= set(err.splitlines())


def test_outputs_and_revision_go_to_load(folder, capsys, monkeypatch):
    def load(model, checkpoint, **options):
        seen.update(options)
        return explorer.load(model, inputs="x.npy")

    seen = {}
    monkeypatch.setattr(commands, "load", load)
    assert run(capsys, "check m.onnx --outputs a b --revision v2")[0] == 0
    assert (seen["outputs"], seen["revision"]) == (["a", "b"], "v2")


def test_an_unmeasured_drift_passes_no_check(folder, capsys):
    np.save("zeros.npy", np.zeros((2, 40), np.float32))
    common = "m.onnx --inputs zeros.npy --plan half.json"
    status, out, _ = run(capsys, f"check {common}")
    assert (status, "unmeasured" in out) == (1, True)
    assert run(capsys, f"check {common} --max-drift 1")[0] != 0
    assert run(capsys, f"export {common} --max-drift 1 -o n.safetensors")[0] != 0
    assert not (folder / "n.safetensors").exists()


def test_a_crash_is_not_taken_for_a_plan_over_its_budget(folder, capsys, monkeypatch):
    monkeypatch.setattr(commands, "load", lambda *_, **__: 1 / 0)
    status, _, err = run(capsys, "check m.onnx")
    assert (status, err.splitlines()[-1]) == (2, "ZeroDivisionError: division by zero")


def test_check_names_an_overflow_in_valid_json(folder, capsys):
    status, out, _ = run(
        capsys, "check m.onnx --inputs large.npy --plan half.json --max-drift 1 --json"
    )
    said = json.loads(out, parse_constant=pytest.fail)
    assert (status, said["drift"], said["findings"][0]["layer"]) == (1, "inf", "=1+1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check missing.onnx", "missing.onnx"),
        ("check m.onnx --plan x.npy", "not a plan"),
        ("check m.onnx --max-accuracy-drop 0.1", "--labels"),
        ("search m.onnx -o p.json", "Give either"),
        ("search missing.onnx -o absent/p.json --max-drift 1", "there is no folder"),
        ("export missing.onnx -o e.onnx --report absent/r.html", "there is no folder"),
        ("export m.onnx -o m.onnx", "overwrite"),
        ("search m.onnx -o ./m.onnx --max-drift 1", "also given as the model"),
        ("check m.onnx --inputs x.npy --report x.npy", "also given as the inputs"),
    ],
)
def test_an_error_is_one_line_and_status_2(folder, capsys, line, message):
    status, out, err = run(capsys, line)
    assert (status, out) == (2, "")
    assert message in err


def test_a_searched_plan_checks_and_exports(folder, capsys):
    common = "m.onnx --inputs x.npy --max-drift 0.05"
    assert run(capsys, f"search {common} -o plan.json --formats int8 int4")[0] == 0
    assert str(Plan.load("plan.json")[NAMES[0]].weights) == "int8"
    status, out, _ = run(capsys, f"export {common} --plan plan.json -o n.safetensors --json")
    assert (status, json.loads(out)["written"]) == (0, ["n.safetensors"])
    assert explorer.load("n.safetensors", inputs="x.npy").plan == Plan.load("plan.json")


def test_nothing_is_written_over_the_budget(folder, capsys):
    assert run(capsys, "search m.onnx --max-bytes 10 -o plan.json")[0] == 1
    assert run(capsys, "export m.onnx --plan half.json --max-drift 0 -o n.onnx")[0] == 1
    assert not {"plan.json", "n.onnx"} & {path.name for path in folder.iterdir()}


def test_the_report_stands_alone_and_keeps_names_as_text(folder, capsys):
    run(capsys, "check m.onnx --inputs large.npy --plan half.json --report m.html")
    sources, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda _, given: sources.extend(
        v for k, v in given if k in ("src", "href")
    )
    parser.handle_data = texts.append
    parser.feed((folder / "m.html").read_text())
    assert [source[:22] for source in sources] == ["data:image/png;base64,"] * 2
    assert set(NAMES) < set(texts)
    assert any(re.match(r"The Mul in =1\+1 .*65,?504", text) for text in texts)
    (folder / "copied.json").write_text(next(t for t in texts if "precision-explorer-plan" in t))
    assert set(Plan.load("copied.json")) == set(NAMES)


def test_the_layers_convert_to_a_dataframe_and_to_csv(folder):
    ex = explorer.load("m.onnx", inputs="x.npy")
    ex.set("*", "bfloat16", weights="int8")
    result = ex.run()
    frame = result.to_dataframe()
    assert frame["drift"].to_dict() == {path: layer.drift for path, layer in result.layers.items()}
    result.to_csv("layers.csv")
    rows = list(csv.DictReader((folder / "layers.csv").read_text("utf-8-sig").splitlines()))
    assert [row["layer"] for row in rows] == ["<img src=x>", "$x_$", "'=1+1"]
    assert (rows[0]["weights"], float(rows[0]["own"])) == ("int8", result.layers[NAMES[0]].own)


def test_refine_writes_an_export_or_a_plan_that_gives_its_figure(folder, capsys, rng):
    mixing = rng.normal(size=(5, 40))
    for name, count in (("x.npy", 30), ("seen.npy", 100), ("few.npy", 2)):
        np.save(name, f32(rng.normal(size=(count, 5)) @ mixing))
    given = "m.onnx --inputs x.npy --device cpu --json --calibration"
    nearest = json.loads(run(capsys, f"check {given} seen.npy --weights int4")[1])["drift"]
    status, out, _ = run(capsys, f"refine {given} seen.npy --weights int4 -o plan.json")
    drift = json.loads(out)["drift"]
    assert (status, drift < nearest / 2) == (0, True)
    assert json.loads(run(capsys, f"check {given} seen.npy --plan plan.json")[1])["drift"] == drift
    assert run(capsys, f"refine {given} seen.npy --weights int4 -o r.safetensors")[0] == 0
    again = explorer.load("r.safetensors", inputs="x.npy", reference="m.onnx", device="cpu")
    assert again.run().drift == drift
    status, _, error = run(capsys, f"refine {given} few.npy --weights int4 -o other.json")
    assert (status, "at least 4" in error) == (2, True)
    assert run(capsys, f"refine {given} seen.npy --weights int4 -o seen.npy --overwrite")[0] == 2


def test_a_saved_plans_target_holds_unless_another_is_given(folder, capsys):
    Plan({"*": "float16"}, target="onnxruntime").save("runtime.json")
    Plan({"*": "float16"}, target="mxnet").save("mxnet.json")

    def checked(options):
        found = json.loads(run(capsys, f"check m.onnx --inputs x.npy --json {options}")[1])
        return found["target"], found["drift"]

    plain, stored_only = checked("--plan half.json"), checked("--plan runtime.json")
    assert (plain[0], stored_only[0], stored_only[1] < plain[1]) == (None, "onnxruntime", True)
    assert checked("--plan half.json --target onnxruntime") == stored_only
    assert checked("--plan mxnet.json --target onnx") == ("onnx", plain[1])
    assert "Target      onnx\n" in run(capsys, "check m.onnx --inputs x.npy --target onnx")[1]


def test_export_advises_the_option_and_gives_the_runtimes_figures(folder, capsys):
    line = "export m.onnx --inputs x.npy --weights int8 --output n.onnx"
    _, out, _ = run(capsys, line)
    assert ("pass --target onnxruntime." in out, "ex.target" in out) == (True, False)
    runtime = json.loads(run(capsys, f"{line} --target onnxruntime --json")[1])["runtime"]
    assert sum(runtime["integer_kernels"].values()) == 2
    assert runtime["float32"]["integer_kernels"] == {}


def test_search_minimises_time_only_for_a_runtime(folder, capsys):
    line = "search m.onnx --inputs x.npy --max-drift 0.1 --minimize time --output plan.json"
    status, _, err = run(capsys, line)
    assert (status, "--minimize time" in err, "needs --target onnxruntime" in err) == (
        2,
        True,
        True,
    )
    status, out, _ = run(capsys, f"{line} --target onnxruntime --formats int8+uint8 --json")
    assert (status, Plan.load("plan.json").target) == (0, "onnxruntime")
    assert json.loads(out)["runtime"]["machine"].startswith("ONNX Runtime")
