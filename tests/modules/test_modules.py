"""Users' own PyTorch modules."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import explorer
from explorer import ExplorerError
from tests.support import error_of, f32, only

IDS, MASK = np.array([[1, 2, 3]]), np.array([[1, 1, 0]])


@pytest.fixture
def model(torch):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(16, 8)
            self.block = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.head = torch.nn.Linear(8, 16, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids, mask):
            hidden = self.block(self.table(ids), src_key_padding_mask=mask == 0)
            return {"logits": self.head(hidden)}

    torch.manual_seed(0)
    return Tagger()


def run_in_torch(torch, module, *inputs):
    outputs = module.eval()(*map(torch.tensor, inputs))
    return (only(outputs) if isinstance(outputs, dict) else outputs).detach().float().numpy()


def test_module_keeps_its_names_and_is_left_as_it_was(torch, model, tmp_path):
    model.block.norm1.eval()
    modes = [each.training for each in model.modules()]
    ex = explorer.load(torch.nn.DataParallel(model), inputs=(IDS, MASK), device="cpu")
    assert [each.training for each in model.modules()] == modes
    assert {"table", "block.self_attn", "block.Add", "block.linear1", "head"} < set(ex.layers)
    assert error_of(ex.run().outputs["logits"], run_in_torch(torch, model, IDS, MASK)) < 1e-5

    saved = safetensors.numpy.load_file(ex.export(tmp_path / "m.safetensors"))
    expected = {name: p.detach().numpy() for name, p in model.named_parameters()}
    np.testing.assert_equal(saved, expected)
    assert ex.run().memory.parameters == sum(array.nbytes for array in expected.values())

    model.table.weight.data.zero_()
    ex.set("*", "float64")
    assert 0 < ex.run().drift < 1e-5


def test_batch_size_and_length_may_differ_from_batch_to_batch(torch, model, tmp_path):
    path = explorer.load(model, inputs=(IDS, MASK)).export(tmp_path / "m.safetensors")
    ids = np.arange(15).reshape(3, 5)
    batches = [
        {"mask": ids < 13, "ids": ids.astype("i4")},
        {"ids": IDS[:, :1], "mask": MASK[:, :1]},
    ]
    ex = explorer.load(path, inputs=batches)
    assert error_of(only(ex.run().outputs), run_in_torch(torch, model, ids, ids < 13)) < 1e-5


def test_checkpoint_gives_the_values_and_the_plan_without_changing_the_module(
    torch, model, tmp_path
):
    trained = type(model)().half()
    state = {f"module.{name}": tensor for name, tensor in trained.state_dict().items()}
    torch.save({"epoch": 12, "state_dict": state}, tmp_path / "epoch_12.pt")
    before = model.table.weight.clone()
    ex = explorer.load(model, tmp_path / "epoch_12.pt", inputs=(IDS, MASK), device="cpu")
    assert torch.equal(model.table.weight, before)
    assert {str(precision.dtype) for precision in ex.plan.values()} == {"float16"}
    assert (
        error_of(only(ex.run().reference), run_in_torch(torch, trained.float(), IDS, MASK)) < 1e-5
    )
    assert any("module." in note for note in ex.run().notes)


def test_conversion_is_cached_until_the_computation_changes(torch, conversions):
    settings = {"scale": 2.0}

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * settings["scale"]

    x = f32([[1, 2], [3, 4]])
    for scale, count in ((2.0, 1), (2.0, 1), (2.0001, 2)):
        module, settings["scale"] = Scaled(2, 2), scale
        y = only(explorer.load(module, inputs=x.astype(float), device="cpu").run().outputs)
        assert error_of(y, run_in_torch(torch, module, x)) < 1e-6
        assert len(conversions) == count
    assert explorer.load(module, inputs=x).layers == ["Gemm", "Mul"]


def test_narrow_module_keeps_its_dtype_and_its_upcast(torch):
    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def forward(self, x):
            wide = x.float()
            return self.weight * (wide / wide.pow(2).mean(-1, keepdim=True).sqrt()).to(x.dtype)

    module = torch.nn.Sequential(Norm()).half()
    ex = explorer.load(module, inputs=f32([[300, -300]]), device="cpu")
    assert (module[0].weight.dtype, str(ex.plan["0"].dtype)) == (torch.float16, "float16")
    assert only(ex.run().outputs).tolist() == [[1, -1]]
    ex.set("0", "float16")
    assert ex.run().findings[0].kind == "overflow"


def test_graph_that_differs_from_its_module_on_some_batch_is_refused(torch):
    class Moody(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[1] > 4 else x * 3

    with pytest.raises(ExplorerError, match=r"differs from the module.*\(2, 3\)"):
        explorer.load(Moody(), inputs=[np.ones((2, 3), "f4"), np.ones((2, 6), "f4")])


@pytest.mark.filterwarnings("ignore")
def test_linear_called_twice_is_one_layer_in_the_older_exporters_file(torch, tmp_path):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q = torch.nn.Linear(8, 8)

        def forward(self, x):
            return self.q(self.q(x).relu())

    torch.onnx.export(Twice(), (torch.ones(1, 2, 8),), tmp_path / "m.onnx", dynamo=False)
    ex = explorer.load(tmp_path / "m.onnx")
    ex.set("q", "float16")
    assert (ex.layers, ex.run().memory.parameters) == (["q", "Relu"], 2 * (64 + 8))


def test_branch_on_values_is_refused_with_the_cause(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(ExplorerError, match=r"export Branching.*test_modules.py, line.*branches"):
        explorer.load(Branching(), inputs=f32([[1, 2]]))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"ids": IDS, "msak": MASK}, "unknown 'msak'"),
        (IDS, "missing 1 required positional argument: 'mask'"),
        ((IDS + 20, MASK), "token id 21 in ids is out of range for 16 tokens"),
    ],
)
def test_inputs_that_do_not_fit_are_explained(model, inputs, cause):
    with pytest.raises(ExplorerError, match=cause):
        explorer.load(model, inputs=inputs)
    assert model.training


def test_pixels_become_floats_and_a_wrong_layout_is_named(torch):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2))
    pixels = np.full((2, 3, 5, 5), 200, np.uint8)
    y = only(explorer.load(module, inputs=pixels, device="cpu").run().outputs)
    assert error_of(y, run_in_torch(torch, module, f32(pixels))) < 1e-6
    for x, cause in (
        (pixels.transpose(0, 2, 3, 1), "channels come last"),
        (pixels[0], "batch axis"),
    ):
        with pytest.raises(ExplorerError, match=cause):
            explorer.load(module, inputs=f32(x))


def test_without_the_extra_the_error_says_what_to_install():
    code = (
        "import sys, explorer; sys.modules['torch'] = None; explorer.load('google/flan-t5-small')"
    )
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs torch" in failed.stderr
    assert "pip install '.[torch]'" in failed.stderr


def test_export_as_the_checkpoint_restores_the_whole_plan(model, tmp_path):
    ex = explorer.load(model, inputs=(IDS, MASK), device="cpu")
    ex.set("block", "bfloat16", weights="int4")
    ex.set("table", "int8")
    path = ex.export(tmp_path / "m.safetensors")
    again = explorer.load(type(model)(), path, inputs=(IDS, MASK), device="cpu")
    assert again.plan == ex.plan
    np.testing.assert_equal(again.run().outputs, ex.run().outputs)


def test_torch_cond_loads_and_still_works_afterwards(torch):
    class Gate(torch.nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x @ self.weight.T, lambda x: x * 2, (x,))

    module = Gate(3, 3, bias=False)
    for x in (np.ones((2, 3), "f4"), -np.ones((2, 3), "f4")):
        got = only(explorer.load(module, inputs=x, device="cpu").run().reference)
        assert error_of(got, run_in_torch(torch, module, x)) < 1e-6
