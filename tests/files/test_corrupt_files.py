"""A damaged file gives a result or an ExplorerError, quickly and without allocating its claims."""

import importlib.util
import io
import json
import shutil
import struct
import time
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from explorer import ExplorerError
from explorer.importers.checkpoints.mxnet import MAGIC, write_params
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.data.reader import read_data
from tests.support import f32, fixture, require

ARRAYS = {"a.weight": np.arange(6, dtype=np.float32).reshape(2, 3), "a.steps": np.array([7])}
PLAIN = Preprocessing(
    texts=lambda texts: {"lengths": np.array([len(text) for text in texts])},
    images=lambda images: {"widths": np.array([image.width for image in images])},
    classes=["cat", "dog"],
)


def write_torch(path, is_zip):
    require(importlib.util.find_spec("torch"), "PyTorch is not installed")
    import torch

    state = {"model": {name: torch.tensor(x) for name, x in ARRAYS.items()}}
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)


def write_float8(path):
    weight = ARRAYS["a.weight"].astype(ml_dtypes.float8_e4m3fn)
    safetensors.numpy.save_file({"a.weight": weight, "a.weight_scale": f32([[2], [3]])}, path)


def write_index(path):
    safetensors.numpy.save_file(ARRAYS, path.with_name("shard"))
    path.write_text(json.dumps({"weight_map": dict.fromkeys(ARRAYS, "shard")}))


def read_inputs(path):
    return read_data(path, None, PLAIN)


def read_labels(path):
    return read_data(["one", "two"], path, PLAIN)


KINDS = {
    "w.params": (lambda path: write_params(path, ARRAYS), read_checkpoint),
    "w.safetensors": (write_float8, read_checkpoint),
    "w.npz": (lambda path: np.savez_compressed(path, **ARRAYS), read_checkpoint),
    "w.pt": (lambda path: write_torch(path, True), read_checkpoint),
    "legacy.pt": (lambda path: write_torch(path, False), read_checkpoint),
    "w.ckpt": (lambda p: shutil.copyfile(fixture("mindspore/all_dtypes.ckpt"), p), read_checkpoint),
    "index.json": (write_index, read_checkpoint),
    "x.npy": (lambda path: np.save(path, ARRAYS["a.weight"]), read_inputs),
    "x.png": (lambda path: Image.new("RGB", (5, 4)).save(path), read_inputs),
    "x.csv": (lambda path: path.write_text('text,label\n"a, b",cat\nc,dog\n'), read_inputs),
    "y.csv": (lambda path: path.write_text("id,label\n1,cat\n2,dog\n"), read_labels),
    "y.txt": (lambda path: path.write_text("0 1\n1 0\n"), read_labels),
}


def mutated(content, rng):
    start = rng.integers(len(content))
    stop = start + rng.choice([1, 1, 2, 4, 8])
    pieces = [rng.bytes(stop - start), b"\xff" * (stop - start), bytes(stop - start), b"", b"9"]
    return content[:start] + pieces[rng.integers(len(pieces))] + content[stop:]


def is_refused(read, path):
    started = time.process_time()
    try:
        read(path)
    except ExplorerError:
        return True
    finally:
        assert time.process_time() - started < 1
    return False


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("name", KINDS)
def test_mutated_file_is_read_or_refused(tmp_path, rng, name):
    (write, read), path = KINDS[name], tmp_path / name
    write(path)
    read(path)
    content, refused = path.read_bytes(), 0
    for _ in range(400):
        path.write_bytes(mutated(content, rng))
        refused += is_refused(read, path)
    assert refused


def test_mutated_pickle_under_a_valid_checksum_is_read_or_refused(tmp_path, rng):
    write_torch(path := tmp_path / "w.pt", True)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    refused = 0
    for _ in range(600):
        zipped(path, members | {"w/data.pkl": mutated(members["w/data.pkl"], rng)})
        refused += is_refused(read_checkpoint, path)
    assert refused


@pytest.mark.parametrize(
    "name", ["w.params", "w.safetensors", "w.npz", "w.pt", "legacy.pt", "x.npy"]
)
def test_truncated_file_is_always_refused(tmp_path, name):
    (write, read), path = KINDS[name], tmp_path / name
    write(path)
    content = path.read_bytes()
    for length in range(len(content) - 1, -1, -3):
        path.write_bytes(content[:length])
        assert is_refused(read, path), length


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        stream, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


def write_zeros_that_unpack_to_300_mb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        member.write(npy_header((75, 2**20)))
        for _ in range(75):
            member.write(bytes(2**22))


def write_vast_sparse_array(path):
    record = struct.pack("<Ii", 0xF993FAC9, 1)  # Row-sparse.
    record += struct.pack("<iqqiqq", 2, 0, 2**15, 2, 2**15, 2**15)  # No rows, of a 4 GiB matrix.
    record += struct.pack("<iiiiiq", 1, 0, 0, 6, 1, 0)  # The device, the dtypes, and no indices.
    path.write_bytes(MAGIC + struct.pack("<Q", 1) + record + bytes(8))


def pickled(content):
    return lambda path: zipped(path, {"w/data.pkl": b"\x80\x02" + content})


def raw(content):
    return lambda path: path.write_bytes(content)


CLAIMS = {
    "npz header": (lambda path: zipped(path, {"x.npy": npy_header((2**30,))}), "needs 4,294"),
    "zip bomb": (write_zeros_that_unpack_to_300_mb, "would unpack"),
    "sparse": (write_vast_sparse_array, "too large to make dense"),
    "count": (raw(MAGIC + struct.pack("<Q", 2**40) + bytes(10**6)), "claims"),
    "header": (raw(struct.pack("<Q", 2**32) + b"{}"), "truncated or corrupt"),
    "json": (raw(b'{"weight_map":' + b"[" * 10**5), "nested too deeply"),
    "string": (pickled(b"X\xff\xff\xff\x7f."), "truncated or corrupt"),
    "memo": (pickled(b"}r\xff\xff\xff\x7f."), "no dict of tensors"),
    "marks": (pickled(b"(" * 10**5), "nested more than"),
    "deep key": (pickled(b"})" + b"\x85" * 10**4 + b"Ns."), "no dict of tensors"),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_claim_that_the_file_cannot_back_allocates_nothing(tmp_path, name):
    (write, cause), path = CLAIMS[name], tmp_path / "w"
    write(path)
    assert is_refused(read_checkpoint, path)
    tracemalloc.start()
    try:
        with pytest.raises(ExplorerError, match=cause):
            read_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_npy_file_must_hold_what_its_header_says(tmp_path):
    (tmp_path / "x.npy").write_bytes(npy_header((2**40,)) + bytes(8))
    with pytest.raises(ExplorerError, match="and it has 8"):
        read_inputs(tmp_path / "x.npy")
    np.save(tmp_path / "x.npy", np.array([{}]))
    with pytest.raises(ExplorerError, match="never unpickled"):
        read_inputs(tmp_path / "x.npy")
