"""Files that real MXNet wrote, against what real MXNet computed from them."""

import numpy as np
import pytest

import explorer
from explorer import nn
from explorer.importers.checkpoints.reader import read_checkpoint
from tests.support import error_of, fixture, mxnet_export

EXPORTS = {
    "cifar_resnet20_v1_float32": 1e-5,
    "cifar_resnet20_v1_float16": 5e-3,
    "convnet_float64": 1e-12,
    "rnn_cell": 1e-5,
    "lstm_cell": 1e-5,
    "gru_cell": 1e-5,
    "lstm_fused": 1e-5,
    "lstm_tagger": 1e-5,
    "embedding_layernorm_dense": 1e-5,
    "conv_variants": 1e-5,
    "mixed_32_64": 1e-5,
    "mixed_16_32_64": 5e-3,
    "mixed_amp": 5e-3,
    "stale_dtype_float16": 5e-3,
    "public/det1": 1e-5,
    "public/det2": 1e-5,
    "public/mnist_mlp": 1e-5,
}
FORMATS = """all_dtypes bfloat16 empty legacy_0.9.5 nameless_list sparse v1_0.11.0 v3_numpy_shape
    zip_2.0.0b1""".split()


def load(name, device="cpu", **options):
    symbol, params, inputs, _ = mxnet_export(name)
    return explorer.load(symbol, params, inputs=inputs, device=device, **options)


@pytest.mark.parametrize("name", EXPORTS)
def test_loaded_plan_gives_mxnets_outputs(name, device):
    arrays, result = mxnet_export(name)[3], load(name, device).run()
    for index, y in enumerate(result.outputs.values()):
        want = arrays[f"output{index}"]
        assert y.dtype == np.promote_types(want.dtype, np.float32)
        assert error_of(y, want) <= EXPORTS[name]
    assert f"output{len(result.outputs)}" not in arrays


@pytest.mark.parametrize("name", [name for name in EXPORTS if "/" not in name])
def test_float64_reference_gives_mxnets_float64_outputs(name):
    arrays, result = mxnet_export(name)[3], load(name, reference="float64").run()
    for index, y in enumerate(result.reference.values()):
        # MXNet keeps attributes such as BatchNorm's epsilon in float32 in some operators.
        assert error_of(y, arrays[f"output{index}_float64"]) <= 1e-8


@pytest.mark.parametrize("name", EXPORTS)
def test_symbol_block_gives_mxnets_outputs_and_dtypes(name, ctx):
    symbol, params, inputs, arrays = mxnet_export(name)
    names = [f"data{index}" for index in range(len(inputs))] if len(inputs) > 1 else ["data"]
    outputs = nn.SymbolBlock.imports(symbol, names, params, ctx=ctx)(*inputs)
    for index, y in enumerate(outputs if isinstance(outputs, list) else [outputs]):
        assert (y.dtype, y.context) == (arrays[f"output{index}"].dtype, ctx)
        assert error_of(y, arrays[f"output{index}"]) <= EXPORTS[name]


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("target", ["m.safetensors", "m-symbol.json"])
def test_export_under_a_mixed_plan_reloads_bit_for_bit(name, target, tmp_path, rng):
    ex = load(name)
    for path in ex.layers:
        ex.set(path, rng.choice(["float64", "float32", "float16", "bfloat16"]))
    again = explorer.load(ex.export(tmp_path / target), inputs=mxnet_export(name)[2], device="cpu")
    assert again.plan == ex.plan
    for got, want in zip(again.run().outputs.values(), ex.run().outputs.values(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_float32_file_has_no_drift_and_its_stages_are_containers(device):
    ex = load("cifar_resnet20_v1_float32", device)
    assert ex.run().drift == 0
    assert ex.layers[:3] == ["conv0", "batchnorm0", "stage1.conv0"]
    assert ex.layers[7:9] == ["stage1.Add", "stage1.Relu"]
    ex.set("stage2", "float16")
    layers = ex.run().layers
    assert all(
        (layer.drift > 0) == (path >= "stage2") for path, layer in layers.items() if "." in path
    )


def test_casting_the_float32_file_gives_the_float16_file(tmp_path):
    ex = load("cifar_resnet20_v1_float32")
    ex.set("*", "float16")
    ours = read_checkpoint(ex.export(tmp_path / "m.safetensors")).arrays
    theirs = read_checkpoint(mxnet_export("cifar_resnet20_v1_float16")[1]).arrays
    assert len(ours) == len(theirs) == 107
    for (name, got), want in zip(
        sorted(ours.items()), (theirs[k] for k in sorted(theirs, key=lambda k: k[4:])), strict=True
    ):
        np.testing.assert_array_equal(got, want, err_msg=name, strict=True)
    assert ex.run().memory.parameters == sum(array.nbytes for array in theirs.values())


def test_original_model_as_reference_shows_the_whole_loss():
    original = mxnet_export("cifar_resnet20_v1_float32")[:2]
    alone = load("cifar_resnet20_v1_float16")
    compared = load("cifar_resnet20_v1_float16", reference=original)
    for ex in (alone, compared):
        ex.set("*", "float32")
    assert alone.run().drift == 0
    assert "already float16" in alone.run().notes[0]
    assert 1e-5 < compared.run().drift < 5e-3
    assert not compared.run().notes
    with pytest.raises(explorer.ExplorerError, match="another graph"):
        load("cifar_resnet20_v1_float16", reference=mxnet_export("conv_variants")[:2])


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("mixed_16_32_64", "float16 float16 float16 float32 float32 float64"),
        ("mixed_amp", "float16 float16 float16 float16 float16 float16 float32 float32 float32"),
        ("stale_dtype_float16", "float16 float16 float16 float16 float16 float16"),
    ],
)
def test_casts_and_the_arrays_dtypes_become_the_plan(name, dtypes):
    assert [str(precision.dtype) for precision in load(name).plan.values()] == dtypes.split()


@pytest.mark.parametrize("name", FORMATS)
def test_every_record_version_is_read_exactly(name):
    got = read_checkpoint(fixture(f"mxnet/formats/{name}.params")).arrays
    want = dict(np.load(fixture(f"mxnet/formats/{name}.npz")))
    assert got.keys() == want.keys()
    for key, array in want.items():
        ours = got[key].astype(np.float32) if name == "bfloat16" else got[key]
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )


def test_mxnets_own_compatibility_file_is_read():
    arrays = read_checkpoint(fixture("mxnet/public/legacy_ndarray.v0")).arrays
    np.testing.assert_array_equal(list(arrays.values()), np.tile(np.arange(128), (6, 1)))


@pytest.mark.parametrize("name", ["cifar_resnet20_v1_float32", "public/det2", "lstm_tagger"])
def test_without_inputs_random_ones_are_used_and_named(name):
    results = [explorer.load(*mxnet_export(name)[:2], device="cpu").run() for _ in range(2)]
    assert "random" in results[0].notes[0]
    np.testing.assert_equal(results[0].outputs, results[1].outputs)
