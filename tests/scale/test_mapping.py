"""Weights stay on disk, where no change to their file can reach them."""

import importlib.util
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import explorer
from explorer import nn
from explorer.importers.checkpoints.mxnet import write_params
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.storage import mapping
from explorer.storage.safetensors import write_tensors
from tests.scale.support import batches_of, figures, residual_network
from tests.support import ROOT, f32, onnx_model, require


@pytest.fixture(autouse=True)
def _map_small_files(monkeypatch):
    monkeypatch.setattr(mapping, "SMALLEST_FILE", 1)
    monkeypatch.setattr(mapping, "SMALLEST_ARRAY", 256)


def rewrite(path, content):
    """As a later write, which the file system's clock may be too coarse to tell."""
    before = path.stat().st_mtime_ns
    path.write_bytes(content)
    os.utime(path, ns=(before + 10**9,) * 2)


def is_mapped(array):
    return mapping.file_of(array) is not None


@pytest.fixture(params=["m.onnx", "m.safetensors", "m-symbol.json"])
def saved(request, tmp_path, rng, device):
    """A way to load a model, its path, and the file of its weights."""
    (nodes, weights), batches = residual_network(rng), batches_of(rng, 2)
    path, data = tmp_path / request.param, tmp_path / "weights.bin"
    if path.suffix == ".onnx":
        model = onnx_model(nodes, batches[0], weights)
        onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    else:
        net = nn.HybridSequential()
        net.add(nn.Dense(16, in_units=16, activation="tanh"), nn.Dense(8, in_units=16))
        net.initialize()
        data = explorer.load(net, inputs=batches[0]["x"], device="cpu").export(path).paths[-1]
    inputs = [batch["x"] for batch in batches]
    return lambda: explorer.load(path, inputs=inputs, device=device, cache_bytes=0), path, data


def test_mapped_weights_give_what_read_ones_give(saved, monkeypatch):
    mapped = saved[0]()
    assert all(is_mapped(w) for w in mapped._model.graph.weights.values() if w.ndim == 2)
    monkeypatch.setattr(mapping, "SMALLEST_ARRAY", 2**40)
    read = saved[0]()
    assert not any(map(is_mapped, read._model.graph.weights.values()))
    mapped.plan = read.plan = {"*": explorer.Precision("float16", weights="int4")}
    assert figures(mapped.run()) == figures(read.run())


@pytest.mark.parametrize("shares_blocks", [True, False])
def test_writing_into_the_file_changes_only_what_is_loaded_later(saved, monkeypatch, shares_blocks):
    monkeypatch.setattr(mapping, "_PIECE", 1000)
    if not shares_blocks:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    load, _, data = saved
    ex, other = load(), load()
    other.set("*", "float16")
    want = figures(other.run())
    name, weight = next(item for item in ex._model.graph.weights.items() if is_mapped(item[1]))
    before = data.stat()
    data.write_bytes(data.read_bytes().replace(weight.tobytes(), bytes(weight.nbytes)))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` may.
    ex.set("*", "float16")
    assert figures(ex.run()) == want
    assert not load()._model.graph.weights[name].any()


TRUNCATING = """
import os, sys, numpy as np, explorer
from explorer.storage import mapping
from explorer.runtime.weights import Weights

mapping.SMALLEST_FILE, mapping.SMALLEST_ARRAY = 1, 256
ex = explorer.load(sys.argv[1], inputs=np.ones((2, 16), "f"), device="cpu", cache_bytes=0)
master = Weights.master

def master_then_truncate(*arguments):
    weight = master(*arguments)
    os.truncate(sys.argv[1], 0)  # Just before an operator reads it.
    return weight

Weights.master = master_then_truncate
ex.set("*", "float16")
print(repr(ex.run().drift))
"""


def test_truncation_in_the_middle_of_a_run_kills_nothing(tmp_path, rng):
    net, path = nn.Dense(512, in_units=16), tmp_path / "m.safetensors"
    net.initialize()
    ex = explorer.load(net, inputs=np.ones((2, 16), np.float32), device="cpu")
    ex.export(path)
    ex.set("*", "float16")
    (copies := tmp_path / "copies").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", TRUNCATING, path],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(copies)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, path.stat().st_size) == (0, 0), done.stderr
    assert float(done.stdout) == ex.run().drift
    assert not list(copies.iterdir())


def test_a_write_while_the_file_is_read_is_refused(tmp_path):
    (path := tmp_path / "w").write_bytes(bytes(4096))

    def read():
        with mapping.open_content(path) as content:
            content.span(0, 1024, 1)
            rewrite(path, b"\1" * 4096)

    with pytest.raises(explorer.ExplorerError, match="was written to while it was read"):
        read()


def test_only_what_is_read_is_copied_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_PIECE", 1024)
    copied, copy = [], mapping._copy
    monkeypatch.setattr(mapping, "_copy", lambda *given: copied.append(given[2:]) or copy(*given))
    (path := tmp_path / "w").write_bytes(data := bytes(range(251)) * 100)
    spans = []
    for offset in (3000, 3500, 3000):
        with mapping.open_content(path) as content:
            spans.append(content.span(offset, 1000, 1))
        assert spans[-1].tobytes() == data[offset : offset + 1000]
    assert copied == [(2048, 3072), (3072, 4096), (4096, 5120)]


def test_without_room_on_disk_weights_are_read_or_refused(tmp_path, monkeypatch):
    write_tensors(path := tmp_path / "w.safetensors", {"w": f32(range(1000))})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(mapping.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**32))
    found = read_checkpoint(path).arrays["w"]
    assert (is_mapped(found), found.tolist()) == (False, list(range(1000)))
    monkeypatch.setattr(mapping.psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    with pytest.raises(explorer.ExplorerError, match="Set TMPDIR"):
        read_checkpoint(path)


def test_replacing_or_deleting_the_file_loses_nothing(saved):
    load, path, data = saved
    ex, other = load(), load()
    other.set("*", "bfloat16")
    want = figures(other.run())
    ex.set("*", "float16")
    ex.export(path, overwrite=True)
    data.unlink(missing_ok=True)
    ex.set("*", "bfloat16")
    assert figures(ex.run()) == want


def test_a_block_and_inputs_keep_their_values_when_their_files_are_saved_over(tmp_path, rng):
    net, x = nn.Dense(16, in_units=16), f32(rng.normal(size=(8, 16)))
    net.initialize()
    net.save_parameters(path := tmp_path / "net.params")
    net.load_parameters(path)
    want = net(explorer.array(x)).asnumpy()
    np.savez(data := tmp_path / "x.npz", data=x)
    ex = explorer.load(net, path, inputs=data, device="cpu", cache_bytes=0)
    for file in (path, data):
        rewrite(file, bytes(file.stat().st_size))
    np.testing.assert_array_equal(net(explorer.array(x)).asnumpy(), want)
    ex.set("*", "float64")
    np.testing.assert_allclose(ex.run().outputs["output"], want, atol=1e-6)


def save_with_torch(path, arrays, **options):
    require(importlib.util.find_spec("torch"), "the torch extra is not installed")
    import torch

    torch.save({name: torch.from_numpy(x) for name, x in arrays.items()}, path, **options)


SAVERS = {
    "w.safetensors": write_tensors,
    "w.params": write_params,
    "w.npz": lambda path, arrays: np.savez(path, **arrays),
    "w.pt": save_with_torch,
    "legacy.pt": lambda *given: save_with_torch(*given, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint_is_mapped_where_its_values_are_aligned(tmp_path, rng, name):
    arrays = {}
    for length in range(1, 9):  # These shift what follows them by every remainder.
        arrays[f"odd{length}"] = np.ones(257 + length, np.uint8)
        arrays["w" * length] = f32(rng.normal(size=(9, 11)))
    SAVERS[name](tmp_path / name, arrays)
    found = read_checkpoint(tmp_path / name).arrays
    for key, array in arrays.items():
        np.testing.assert_array_equal(found[key], array, strict=True)
        assert found[key].flags.aligned
    assert any(map(is_mapped, found.values()))
    assert name not in ("w.safetensors", "w.pt") or all(map(is_mapped, found.values()))


@pytest.mark.parametrize("name", ["w.npz", "w.pt"])
def test_a_mapped_archive_is_still_checked(tmp_path, name):
    SAVERS[name](path := tmp_path / name, {"w": np.full(9000, 7, np.uint8)})
    rewrite(path, path.read_bytes().replace(b"\7" * 9000, b"\7" * 8999 + b"\0"))
    with pytest.raises(explorer.ExplorerError, match="checksum"):
        read_checkpoint(path)


def test_a_file_for_each_tensor_does_not_use_up_the_descriptors(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(mapping, "_MOST_FILES", len(mapping._FILES) + 2)
    (nodes, weights), (batch,) = residual_network(rng, blocks=40), batches_of(rng, 1)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    path = tmp_path / "m.onnx"
    onnx.save(onnx_model(nodes, batch, weights), path, save_as_external_data=True, **options)
    found = explorer.load(path, inputs=batch, device="cpu")._model.graph.weights
    assert 0 < sum(map(is_mapped, found.values())) <= mapping._MOST_FILES
    assert all(np.array_equal(found[name], w) for name, w in weights.items())
