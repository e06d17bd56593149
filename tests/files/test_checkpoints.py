"""Checkpoints that other programs wrote are read by their content, and matched strictly."""

import argparse
import importlib.util
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import explorer
from explorer import ExplorerError, nn
from explorer.importers.checkpoints.matching import match_checkpoint
from explorer.importers.checkpoints.reader import Checkpoint, read_checkpoint
from explorer.storage.safetensors import write_tensors
from tests.support import f32, fixture, only, require

DENSE = {"weight": f32([[3, 4]]), "bias": f32([5])}
ONES = f32([[1, 1]])
FORMS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@pytest.fixture(scope="module")
def torch():
    require(importlib.util.find_spec("torch"), "PyTorch is not installed")
    return importlib.import_module("torch")


def saved(path, arrays):
    safetensors.numpy.save_file(arrays, path)
    return path


def prefixed(prefix, arrays=DENSE):
    return {prefix + name: array for name, array in arrays.items()}


def assert_same(arrays, tensors):
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        assert f"torch.{arrays[name].dtype}" == str(tensor.dtype)
        assert arrays[name].shape == tuple(tensor.shape)
        np.testing.assert_array_equal(arrays[name].astype(float), tensor.detach().double().numpy())


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "_orig_mod.module."])
def test_wrappers_prefix_is_stripped_with_a_note(tmp_path, prefix):
    path = saved(tmp_path / "w.safetensors", prefixed(prefix))
    result = explorer.load(nn.Dense(1, in_units=2), path, inputs=ONES).run()
    assert only(result.outputs) == 12
    assert [note for note in result.notes if repr(prefix) in note]
    net = nn.Dense(1, in_units=2)
    with pytest.warns(UserWarning, match="was stripped"):
        net.load_parameters(path)
    assert net(ONES).asnumpy() == 12


def test_symbol_takes_a_prefixed_checkpoint(tmp_path):
    net = nn.Dense(1, in_units=2)
    net.load_parameters(saved(tmp_path / "w.safetensors", DENSE))
    net(ONES)
    symbol, params = net.export(tmp_path / "m")
    arrays = {name[4:]: x for name, x in read_checkpoint(params).arrays.items()}
    path = saved(tmp_path / "wrapped.safetensors", prefixed("module.", arrays))
    result = explorer.load(symbol, path, inputs=ONES).run()
    assert (only(result.outputs), "'module.'" in result.notes[0]) == (12, True)
    with pytest.warns(UserWarning, match="was stripped"):
        assert nn.SymbolBlock.imports(symbol, "data", path)(ONES).asnumpy() == 12


@pytest.mark.parametrize(
    ("name", "wanted", "stripped"),
    [
        ("model.weight", "model.weight", None),
        ("module.model.weight", "model.weight", "'module.'"),
        ("model.model.weight", "model.weight", "'model.'"),
        ("encoder._orig_mod.weight", "encoder.weight", "'_orig_mod.'"),
    ],
)
def test_prefix_that_the_model_has_too_is_kept(name, wanted, stripped):
    arrays, notes = match_checkpoint(Checkpoint(Path("w"), {name: ONES}), {wanted: (1, 2)})
    assert arrays[wanted] is ONES
    assert [f"prefix {stripped} was" in note for note in notes] == [True] * bool(stripped)


def test_ambiguous_prefix_is_not_guessed(tmp_path):
    path = saved(tmp_path / "w.safetensors", prefixed("model.") | prefixed("module."))
    with pytest.raises(ExplorerError, match="Missing: weight, bias"):
        nn.Dense(1, in_units=2).load_parameters(path, ignore_extra=True)


def test_missing_extra_and_misshapen_keys_are_listed_together():
    checkpoint = Checkpoint(Path("w"), prefixed("module.", DENSE | {"step": ONES}))
    with pytest.raises(ExplorerError, match=r"Missing: gamma.*model: step.*\(1, 2\).*not \(2, 2\)"):
        match_checkpoint(checkpoint, {"weight": (2, 2), "bias": (1,), "gamma": (1,)})


def test_tied_names_need_one_value_and_share_it():
    expected, tied = {"table": (1, 2), "head": (1, 2)}, [{"table", "head"}]
    for arrays in ({"head": ONES}, {"table": ONES, "head": ONES.copy()}):
        found, _ = match_checkpoint(Checkpoint(Path("w"), arrays), expected, tied)
        assert found["table"] is found["head"] is ONES
    with pytest.raises(ExplorerError, match="different in the file: table and head"):
        match_checkpoint(Checkpoint(Path("w"), {"table": ONES, "head": 2 * ONES}), expected, tied)


def test_tied_weight_of_a_block_stays_tied_and_is_counted_once(tmp_path, rng):
    net, table = nn.HybridSequential(), nn.Embedding(16, 8)
    net.add(table, nn.Dense(16, in_units=8, flatten=False, use_bias=False, params=table.params))
    weight, ids = rng.standard_normal((16, 8), np.float32), np.array([[1, 15]])
    ex = explorer.load(net, saved(tmp_path / "w.safetensors", {"1.weight": weight}), inputs=ids)
    np.testing.assert_allclose(only(ex.run().outputs), weight[ids] @ weight.T, atol=1e-5)
    assert ex.run().memory.parameters == 512
    ex.plan = {"0": "float16", "1": "float32"}
    assert ex.run().memory.parameters == 512 + 256
    untied = saved(tmp_path / "two.safetensors", {"0.weight": weight, "1.weight": -weight})
    with pytest.raises(ExplorerError, match="different in the file"):
        explorer.load(net, untied, inputs=ids)


def test_transposed_array_is_written_in_its_logical_order(tmp_path):
    write_tensors(tmp_path / "t.safetensors", {"t": np.arange(6).reshape(2, 3).T})
    loaded = safetensors.numpy.load_file(tmp_path / "t.safetensors")
    assert loaded["t"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_decoded_as_pytorch_does(tmp_path, torch, dtype):
    from safetensors.torch import save_file

    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    save_file({"w": tensor}, tmp_path / "w.safetensors")
    torch.save({"w": tensor}, tmp_path / "w.pt")
    for name in ("w.safetensors", "w.pt"):
        got = read_checkpoint(tmp_path / name).arrays["w"]
        np.testing.assert_array_equal(got.astype(np.float32), tensor.float().numpy())


def float8(values):
    return np.array(values, ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("scales", "want"),
    [
        ({}, [8, 4]),
        ({"weight_scale": f32(0.5), "input_scale": f32(9)}, [4.5, 2.5]),
        ({"weight_scale": f32([2, 10])}, [15, 31]),
        ({"weight_scale_inv": f32([[2], [10]])}, [15, 31]),
    ],
)
def test_float8_weights_are_multiplied_by_their_scale(tmp_path, scales, want):
    arrays = {"weight": float8([[3, 4], [1, 2]]), "bias": np.ones(2, ml_dtypes.bfloat16), **scales}
    path = saved(tmp_path / "w.safetensors", arrays)
    result = explorer.load(nn.Dense(2, in_units=2), path, inputs=ONES).run()
    assert only(result.outputs).tolist() == [want]
    assert "float8" in result.notes[0]


def test_block_scales_need_a_block_size_that_is_beyond_doubt(tmp_path):
    arrays = {"w": float8(np.ones((192, 2))), "w_scale_inv": f32([[2], [3]])}
    path = saved(tmp_path / "w.safetensors", arrays)
    with pytest.raises(ExplorerError, match="blocks of w_scale_inv are unclear"):
        read_checkpoint(path)
    config = {"quantization_config": {"weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_checkpoint(path).arrays["w"][:, 0].tolist() == [2] * 128 + [3] * 64


def test_unknown_scale_is_refused_even_where_extras_are_ignored(tmp_path):
    path = saved(tmp_path / "w.safetensors", DENSE | {"weight": float8(ONES), "scales": f32([2])})
    with pytest.raises(ExplorerError, match="how scales applies"):
        nn.Dense(1, in_units=2).load_parameters(path, ignore_extra=True)


@FORMS
@pytest.mark.parametrize("protocol", [2, 4])
def test_pytorch_file_gives_every_tensor_and_view(tmp_path, torch, is_zip, protocol):
    grid = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.BatchNorm1d(2).state_dict()
    state.update(grid=grid, tied=grid, turned=grid.T, part=grid[1:, 2::2], empty=grid[:0])
    state.update(wide=grid[0].expand(3, 6), parameter=torch.nn.Parameter(grid + 1))
    for name in "float64 float16 bfloat16 int32 int16 int8 uint8 bool".split():
        state[name] = grid.to(getattr(torch, name))
    path = tmp_path / "weights.anything"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    arrays = read_checkpoint(path).arrays
    assert_same(arrays, state)
    assert arrays["tied"] is arrays["grid"]


@FORMS
@pytest.mark.parametrize("key", ["state_dict", "model", "generator"])
def test_weights_are_found_inside_a_training_checkpoint(tmp_path, torch, is_zip, key):
    model = torch.nn.DataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    extras = {"optimizer": optimizer.state_dict(), "options": argparse.Namespace(seen={1, 2})}
    content = {"epoch": np.int64(3), **extras, key: model.state_dict()}
    torch.save(content, tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip)
    result = explorer.load(nn.Dense(1, in_units=2), tmp_path / "last.ckpt", inputs=ONES).run()
    assert only(result.outputs) == pytest.approx(model(torch.ones(1, 2)).item(), abs=1e-6)
    assert repr(key) in result.notes[0]


def test_mindspore_checkpoint_is_known_under_any_name(tmp_path):
    original = fixture("mindspore/all_dtypes.ckpt")
    names = list(read_checkpoint(shutil.copy(original, tmp_path / "w.pt")).arrays)
    assert names == list(read_checkpoint(original).arrays) != []


@FORMS
def test_pickled_code_is_never_run(tmp_path, torch, is_zip):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"w": torch.ones(2)}
    content = {"state_dict": state, "callback": MakesFolder()}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    assert_same(read_checkpoint(tmp_path / "w.pt").arrays, state)
    assert not (tmp_path / "ran").exists()


def test_pytorch_file_without_plain_weights_says_what_to_save(tmp_path, torch):
    layer, path = torch.nn.Linear(2, 1), tmp_path / "w.pt"
    cyclic = {}
    cyclic["model"] = cyclic
    for content, cause in [
        (layer, r"pickled object \(torch.nn.modules.linear.Linear\)"),
        ({"model": layer, "loss": torch.ones(())}, "pickled object"),
        ({"a": layer.state_dict(), "b": layer.state_dict()}, "several sets of weights: 'a', 'b'"),
        (torch.ones(2), "no dict of tensors"),
        ({"w": torch.eye(2).to_sparse()}, "plain, dense tensors"),
        ({"w": torch.ones(2)._neg_view()}, "negated"),
        ({"w": torch.ones(1).expand(2**40)}, "more than the file can hold"),
        (cyclic, "cyclic"),
    ]:
        torch.save(content, path)
        with pytest.raises(ExplorerError, match=cause):
            read_checkpoint(path)
    with pytest.raises(ExplorerError, match=r"Pass the torch\.nn\.Module first"):
        explorer.load(path)


@pytest.mark.parametrize("is_safe", [True, False], ids=["safetensors", "pytorch"])
def test_shards_are_read_through_their_index_or_folder(tmp_path, torch, is_safe):
    from huggingface_hub import save_torch_state_dict

    state = {f"layer{i}.weight": torch.full((4, 4), i, dtype=torch.bfloat16) for i in range(3)}
    save_torch_state_dict(state, tmp_path, max_shard_size=40, safe_serialization=is_safe)
    (index,) = tmp_path.glob("*.index.json")
    assert_same(read_checkpoint(index).arrays, state)
    assert_same(read_checkpoint(tmp_path).arrays, state)
    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(ExplorerError, match=r"not beside it: .*00002-of"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"weight": "../w.safetensors"}, "not a file beside it"),
        ({"weight": "i.json"}, "is not a .params"),
        ({"weight": "w.safetensors"}, "holds bias, which"),
        (dict.fromkeys(["weight", "bias", "gamma"], "w.safetensors"), "shards lack: gamma"),
        ([], "not an index"),
    ],
)
def test_index_that_disagrees_with_its_shards_is_refused(tmp_path, places, cause):
    saved(tmp_path / "w.safetensors", DENSE)
    (tmp_path / "i.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ExplorerError, match=cause):
        read_checkpoint(tmp_path / "i.json")
