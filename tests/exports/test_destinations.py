"""No writer destroys what is not its own."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import explorer
from explorer import ExplorerError, Plan, nn
from explorer.analysis.evaluator import Evaluator
from explorer.app import exporting
from explorer.app.cli import main
from explorer.plan.plan import PLAN_FILE
from explorer.storage.destinations import Destination, writing
from explorer.targets.onnx import saving
from explorer.targets.onnx.measuring import Check
from explorer.ui import plots
from explorer.ui.report import _without_folders
from tests.support import DATA, ROOT, f32, node, onnx_model

X = f32(np.arange(8).reshape(2, 4) / 7)
WRITERS = {
    "o.safetensors": lambda ex: ex.export,
    "o.onnx": lambda ex: ex.export,
    "o-symbol.json": lambda ex: ex.export,
    "o.html": lambda ex: ex.report,
    "o.json": lambda ex: ex.plan.save,
    "o.csv": lambda ex: ex.run().to_csv,
}


@pytest.fixture(autouse=True)
def _quick_and_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "render", lambda _: (b"", b""))
    monkeypatch.setattr("explorer.targets.onnx.checked.measured", lambda *_: Check([]))


@pytest.fixture
def net():
    net = nn.HybridSequential()
    net.add(nn.Dense(3, in_units=4, activation="relu"), nn.Dense(2, in_units=3))
    net.initialize()
    net(explorer.array(X))
    return net


@pytest.fixture
def ex(net):
    return explorer.load(net, inputs=X, device="cpu")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(write, path, message, **options):
    before = contents()
    with pytest.raises(ExplorerError, match=message):
        write(path, **options)
    assert contents() == before


def save_onnx(path="m.onnx", **options):
    model = onnx_model([node("MatMul", "x w", "y", "fc")], {"x": X}, {"w": X.T / 3})
    onnx.save(model, path, **options)


def save_with_data():
    save_onnx(save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    np.save("x.npy", X)


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer_replaces_its_own_kind_and_no_other(ex, net, name):
    os.mkdir("others")
    for other, writer in WRITERS.items():
        writer(ex)(f"others/{other}")
    os.remove(f"others/{name}")
    save_onnx("others/foreign.onnx")
    net.export("others/block")
    save_file({"w": X}, "others/weights.safetensors")
    Path("others/page.html").write_text('<!doctype html>\n<html lang="en">\n<title>Mine</title>')
    Path("others/config.json").write_text('{"format": "mine", "nodes": 1}')
    Path("others/table.csv").write_text("layer,kind\r\n")
    for other in sorted(Path("others").iterdir()):
        shutil.copy(other, name)
        assert_refused(WRITERS[name](ex), name, f"{name} exists, and is not .*overwrite=True")
    WRITERS[name](ex)(name, overwrite=True)
    first = Path(name).read_bytes()
    ex.set("*", "float16")
    WRITERS[name](ex)(name)
    assert Path(name).read_bytes() != first


@pytest.mark.parametrize("name", WRITERS)
def test_an_empty_file_is_replaced_and_a_special_one_never(ex, name):
    write = WRITERS[name](ex)
    os.mkfifo(name)
    os.symlink(name, f"link{name}")
    for path in (name, f"link{name}"):
        assert_refused(write, path, "it is a pipe", overwrite=True)
    assert Path(name).is_fifo()
    os.mkdir(f"folder{name}")
    assert_refused(write, f"folder{name}", "it is a folder", overwrite=True)
    Path(f"empty{name}").touch()
    write(f"empty{name}")
    assert Path(f"empty{name}").stat().st_size


def test_what_the_first_release_wrote_is_recognised(ex):
    shutil.copy(DATA / "export-v1-0000.params", "o-0000.params")
    released = ("castable-v1.safetensors", "export-v1.onnx", "export-v1-symbol.json")
    for name, old in zip(WRITERS, released, strict=False):
        shutil.copy(DATA / old, name)
    shutil.copy(DATA / "plan-v1.json", "o.json")
    Path("o.html").write_bytes(
        b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        b'<meta http-equiv="Content-Security-Policy" content="default-src \'none\'">\n'
        b'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        b"<title>m: precision report</title>\n"
    )
    Path("o.csv").write_bytes(
        b"\xef\xbb\xbflayer,kind,dtype,weights,inputs,shape,bytes,output_bytes,drift,inherited,own,"
        b"absmax,headroom,overflows,clipped,nans\r\n"
    )
    before = contents()
    for name, writer in WRITERS.items():
        writer(ex)(name)
    assert not before.items() & contents().items()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["o.safetensors", "o.onnx", "o-symbol.json"])
def test_a_source_is_kept_though_it_is_an_export(ex, name, link):
    ex.export(name)
    again, path = explorer.load(name, inputs=X, device="cpu"), name
    if link:
        link(name, path := f"link{name}")
    again.set("*", "float16")
    assert_refused(again.export, path, "loaded from.*overwrite=True")
    assert_refused(again.report, path, "loaded from. Choose another name.$", overwrite=True)
    again.export(path, overwrite=True)
    assert explorer.load(path, inputs=X).plan == again.plan


def test_side_files_are_replaced_only_with_their_own_export(ex, net, monkeypatch):
    net.save_parameters("o-0000.params")
    assert_refused(ex.export, "o-symbol.json", "o-0000.params exists")
    ex.export("o-symbol.json", overwrite=True)
    net.save_parameters("o-0000.params")
    assert_refused(ex.export, "o-symbol.json", "o-0000.params exists")

    Path("o.onnx.data").write_text("mine")
    assert ex.export("o.onnx").paths == (Path("o.onnx"),)
    monkeypatch.setattr(saving, "LARGEST_INLINE_FILE", 0)
    monkeypatch.setattr("explorer.targets.onnx.model._LARGEST_INLINE", 0)
    assert_refused(ex.export, "o.onnx", r"o\.onnx\.data exists")
    assert len(exporting.occupants(ex._session.model, "o.onnx")) == 2
    ex.export("o.onnx", overwrite=True)
    assert len(ex.export("o.onnx").paths) == 2
    os.rename("o.onnx", "kept.onnx")  # It still reads o.onnx.data.
    assert_refused(ex.export, "o.onnx", r"o\.onnx\.data exists")


def test_an_export_that_another_tool_has_saved_is_ours_no_longer(ex):
    model = onnx.load(ex.export("o.onnx").paths[0])
    model.graph.node[0].name = "edited"
    onnx.save(model, "o.onnx")
    assert_refused(ex.export, "o.onnx", "is not an earlier export")
    symbol = ex.export("o-symbol.json").paths[0]
    symbol.write_text(json.dumps(json.loads(symbol.read_text()) | {"node_row_ptr": []}))
    assert_refused(ex.export, symbol, "is not an earlier export")


def test_gluons_writers_replace_any_file_of_their_format_alone(ex, net):
    def save_tensor(path, **options):
        explorer.nd.save(path, explorer.array(X), **options)

    ex.export("w.safetensors")
    for name in ("w.params", "t.params", "b-symbol.json"):
        Path(name).write_text('{"mine": 1}')
    writers = [net.save_parameters, net.save_parameters, save_tensor, net.export]
    for write, path in zip(writers, ["w.safetensors", "w.params", "t.params", "b"], strict=True):
        assert_refused(write, path, "exists, and is not")
        write(path, overwrite=True)
        write(path)


def test_the_widget_can_learn_what_would_be_replaced(ex):
    model = ex._session.model
    assert exporting.occupants(model, "o-symbol.json") == []
    ex.export("o-symbol.json")
    Path("O.HTML").write_text("mine")
    assert [exporting.occupants(model, name) for name in ("o-symbol.json", "O.HTML")] == [
        [
            "o-symbol.json is an earlier export.",
            "o-0000.params is the weights of an earlier export.",
        ],
        ["O.HTML exists, and is not an earlier report."],
    ]


@pytest.mark.parametrize("name", ["o.safetensors", "o.onnx", "o-symbol.json", "o.html"])
def test_a_refusal_comes_before_the_run(ex, monkeypatch, name):
    Path(name).write_text("mine")
    monkeypatch.setattr(Evaluator, "run", lambda *_: pytest.fail("It ran."))
    assert_refused(WRITERS[name](ex), name, "exists")


def test_a_file_that_appears_during_the_write_is_kept():
    def write():
        with writing(Destination("o.json", PLAN_FILE)) as (scratch,):
            scratch.write_text("ours")
            Path("o.json").write_text("theirs")

    with pytest.raises(ExplorerError, match="exists"):
        write()
    assert contents() == {Path("o.json"): b"theirs"}


@pytest.mark.parametrize(
    "line",
    [
        "check --report {}",
        "search --max-drift 0.5 -o {}",
        "search --max-drift 0.5 -o p.json --report {}",
        "export -o e.onnx --report {}",
    ],
)
def test_commands_refuse_before_they_work(line, monkeypatch, capsys):
    def status(path, flag=""):
        return main(f"{line.format(path)} m.onnx --inputs x.npy {flag}".split())

    save_with_data()
    os.link("x.npy", "linked")
    Path("notes.txt").write_text("mine")
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(explorer.Explorer, "search", lambda *_, **__: pytest.fail("It searched."))
        assert status("m.onnx.data", "--overwrite") == 2
        patch.setattr("explorer.app.terminal.commands.load", lambda *_, **__: pytest.fail("Load."))
        assert [status("m.onnx.data"), status("linked", "--overwrite")] == [2, 2]
        assert status("notes.txt") == 2
    assert "--overwrite" in capsys.readouterr().err.splitlines()[-1]
    assert contents() == before
    assert [status("notes.txt", "--overwrite"), status("notes.txt")] == [0, 0]


def test_a_report_cannot_take_the_place_of_an_exports_second_file(net):
    net.export("m")
    assert main("export m-symbol.json -o o-symbol.json --report o-0000.params".split()) == 2
    assert not Path("o-symbol.json").exists()


WAITING = """
import sys, explorer.storage.files
with explorer.storage.files.replacing("o.json") as scratch:
    scratch.write_text("large")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_writers_scratch_is_removed_and_a_live_ones_is_not():
    def scratches():
        return len(list(Path().glob(".*.partial")))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", WAITING], env=environment, **pipes) as writer:
        writer.stdout.readline()
        os.utime(next(Path().glob(".*.partial")), (0, 0))
        Plan({}).save("p.json")
        assert scratches() == 1
        writer.kill()
    Plan({}).save("p.json")
    assert scratches() == 0


def test_scratch_without_a_lock_is_removed_once_it_is_old():
    old, recent, mine = f".{'a' * 16}.partial", f".{'b' * 16}.partial", ".mine.partial"
    for name in (old, recent, mine):
        Path(name).write_text("x")
    for name in (old, mine):
        os.utime(name, (0, 0))
    Plan({}).save("p.json")
    assert set(os.listdir()) == {recent, mine, "p.json"}


def test_writers_in_one_folder_do_not_disturb_each_other():
    def write(name):
        for _ in range(25):
            Plan({name: "float16"}).save(name)
        done.append(name)

    done, threads = [], [threading.Thread(target=write, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(done) == sorted(os.listdir()) == list("abcd")


def test_a_report_names_no_folder(tmp_path):
    (folder := tmp_path / "Some One" / "private work").mkdir(parents=True)
    save_onnx(folder / "m.onnx")
    (folder / "labels.txt").write_text("label\n0\n1\n")
    ex = explorer.load(folder / "m.onnx", inputs=X, labels=folder / "labels.txt", device="cpu")
    ex._evaluator._builder._notes += (f"See {folder / 'a.txt'}.",)
    shutil.rmtree(folder.parent)
    ex.set("*", "float16")
    ex.report("r.html")
    page = Path("r.html").read_text()
    assert "See a.txt." in page
    assert not [word for word in (tmp_path.name, "Some", "private") if word in page]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("Line 1 of /nowhere/me/l.txt is odd, and/or 1/2.", "Line 1 of l.txt is odd, and/or 1/2."),
        ("'/no/.cache/a.bin', (/no/b.bin), x=/no/c", "'a.bin', (b.bin), x=c"),
        ("/no/a,/no/b and ~/me/c and ../../home/me/d", "b and c and d"),
        (r"C:\Users\me\a.txt and file:///home/me/b", "a.txt and b"),
        ("/no/-x/[y]/z.txt is it.", "z.txt is it."),
        ("google/flan-t5, 3 / 4, https://a.org/b", "google/flan-t5, 3 / 4, https://a.org/b"),
    ],
)
def test_any_absolute_path_is_cut_to_its_name(text, want):
    assert _without_folders(text, ()) == want


def test_an_unmeasured_drift_stays_unmeasured():
    def recorded(path):
        with safe_open(path, "numpy") as file:
            return file.metadata()["precision_explorer.drift"]

    save_onnx()
    ex = explorer.load("m.onnx", inputs=X * 0, device="cpu")
    ex.set("*", "float16")
    written = ex.export("o.safetensors")
    assert "with an unmeasured drift" in repr(written)
    ex.report("r.html")
    assert "<b>unmeasured</b>" in Path("r.html").read_text()
    explorer.load("o.safetensors", inputs=X, device="cpu").export("again.safetensors")
    assert recorded("o.safetensors") == recorded("again.safetensors") == "nan"
