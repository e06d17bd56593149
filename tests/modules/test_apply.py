"""explorer.apply, judged by PyTorch's own casts and by the engine's run of the same plan."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import explorer
from explorer import ExplorerError, Plan
from tests.formats_reference import narrowed
from tests.modules.support import in_torch, module_of
from tests.support import error_of, f32, only, score_drift_of

pytestmark = pytest.mark.filterwarnings("ignore:Eager PyTorch cannot follow")

IDS, MASK = np.array([[1, 2, 3, 4], [5, 6, 0, 0]]), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
X = f32([[1, -2, 3], [0.5, 2, -1]])


def tagger(torch, seed=0):
    def forward(self, ids, keep):
        return self.head(self.block(self.table(ids), src_key_padding_mask=keep == 0))

    torch.manual_seed(seed)
    block = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    table, head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16, bias=False)
    head.weight = table.weight
    return module_of(forward, table=table, block=block, head=head)


@pytest.fixture(scope="module")
def explored(torch):
    return explorer.load(tagger(torch), inputs=(IDS, MASK), device="cpu")


@pytest.fixture
def ex(explored):
    explored.reset()
    return explored


def layers_of(report, words):
    return {layer for why, layers in report.unfollowed.items() if words in why for layer in layers}


def dtypes_of(module):
    return {name: str(x.dtype).removeprefix("torch.") for name, x in module.state_dict().items()}


def test_export_goes_back_into_a_fresh_module_with_its_dtypes_and_ties(torch, ex, tmp_path):
    ex.plan = {"*": "float16", "block.self_attn": "bfloat16", "block.linear2": "float32"}
    ex.plan.save(tmp_path / "plan.json")
    module = tagger(torch, seed=1)
    with pytest.warns(UserWarning, match=r"cannot follow.*\n- .*block.Add, .*residual add"):
        report = explorer.apply(
            tmp_path / "plan.json",
            module,
            ex.export(tmp_path / "m.safetensors"),
            inputs=(IDS, MASK),
        )
    found = dtypes_of(module)
    assert list(found) == list(tagger(torch).state_dict())
    assert found["block.self_attn.out_proj.weight"] == "bfloat16"
    assert (found["block.linear1.bias"], found["block.linear2.bias"]) == ("float16", "float32")
    assert module.head.weight is module.table.weight
    assert module.training
    assert "already narrow" in report.notes[0]
    real = MASK == 1
    y, expected = in_torch(module, IDS, MASK)[real], only(ex.run().reference)[real]
    assert 0.3 < error_of(y, expected) / error_of(only(ex.run().outputs)[real], expected) < 3


@pytest.mark.parametrize("has_export", [True, False])
def test_narrow_weights_give_the_engines_outputs_and_drift(torch, ex, tmp_path, has_export):
    ex.plan = {"block": "int4", "block.linear1": "nvfp4", "table": "int8", "head": "float32"}
    path = ex.export(tmp_path / "m.safetensors") if has_export else None
    module = tagger(torch)
    report = explorer.apply(ex.plan, module, path, inputs=(IDS, MASK))
    y, reference = in_torch(module, IDS, MASK), in_torch(tagger(torch), IDS, MASK)
    assert error_of(y, only(ex.run().outputs)) < 1e-5
    drift = score_drift_of(y[MASK == 1], reference[MASK == 1])
    assert report.drift == pytest.approx(drift, rel=1e-3) == pytest.approx(ex.run().drift, rel=1e-3)
    assert layers_of(report, "untied") == {"table", "head"}
    assert {"table", "block.linear1", "block.self_attn"} < layers_of(report, "dequantised")


def test_recurrent_and_gpt2_weights_are_narrowed_without_an_export(torch):
    from transformers.pytorch_utils import Conv1D

    module = torch.nn.ModuleList([torch.nn.GRU(6, 5), torch.nn.LSTMCell(6, 5), Conv1D(4, 6)])
    before = {name: x.numpy().copy() for name, x in module.state_dict().items()}
    assert not layers_of(explorer.apply({"*": "int8"}, module), "not narrowed")
    for name, x in module.state_dict().items():
        w = before[name]
        if "weight" in name:
            w = narrowed(w.T, "int8").T if name == "2.weight" else narrowed(w, "int8")
        np.testing.assert_array_equal(x, w)


@pytest.mark.parametrize("has_export", [True, False])
def test_only_layers_with_products_are_said_to_keep_wide_inputs(torch, ex, tmp_path, has_export):
    ex.set("*", inputs="int8")
    path = ex.export(tmp_path / "m.safetensors") if has_export else None
    named = layers_of(explorer.apply(ex.plan, tagger(torch), path), "inputs are not")
    assert named >= {"block.self_attn", "block.linear1", "head"}
    assert not named & {"table", "block.norm1"}


def test_another_plan_replaces_the_first(torch, tmp_path):
    module, original = tagger(torch), tagger(torch)
    torch.save(original.state_dict(), tmp_path / "m.pt")
    explorer.apply({"*": "bfloat16", "head": "float32"}, module)
    report = explorer.apply({"*": "float32"}, module)
    assert "An earlier plan rounded block" in report.notes[0]
    assert torch.equal(module.table.weight, original.table.weight)
    assert module.head.weight.data_ptr() == module.table.weight.data_ptr()
    assert not explorer.apply({}, module, tmp_path / "m.pt").unfollowed
    assert np.array_equal(in_torch(module, IDS, MASK), in_torch(original, IDS, MASK))
    assert not any("forward" in vars(each) for each in module.modules())


def test_views_of_a_weight_follow_it_from_plan_to_plan(torch, tmp_path):
    def tied(seed):
        torch.manual_seed(seed)
        up, down = torch.nn.Linear(3, 4), torch.nn.Linear(4, 3)
        down.weight = torch.nn.Parameter(up.weight.t())
        forward = lambda self, x: self.down(self.up(x)) + self.corners.sum()  # noqa: E731
        return module_of(forward, up=up, down=down, corners=up.weight[::3, ::2])

    module, trained = tied(0), tied(1)
    torch.save(trained.state_dict(), tmp_path / "m.pt")
    for plan in ({"*": "float16"}, {"up": "bfloat16", "down": "float32"}):
        assert 0 < explorer.apply(plan, module, inputs=X).drift < 0.02
    explorer.apply({"*": "float32"}, module, tmp_path / "m.pt")
    assert error_of(in_torch(module, X), in_torch(trained, X)) < 1e-6
    assert module.down.weight.data_ptr() == module.up.weight.data_ptr()


def test_t5_generates_with_layers_in_three_dtypes(torch):
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    expected = model.generate(torch.tensor(IDS), max_new_tokens=3)
    plan = {"*": "float16", "*.wo": "float32", "*.k": "bfloat16", "*.Add": "float32"}
    report = explorer.apply(plan, model, inputs={"input_ids": IDS, "decoder_input_ids": IDS})
    assert 0 < report.drift < 0.01
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert torch.equal(model.generate(torch.tensor(IDS), max_new_tokens=3), expected)


def test_layers_compute_as_pytorchs_own_casts_do(torch):
    torch.manual_seed(0)
    first, norm, last = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    norm.running_var.fill_(90000)
    module = torch.nn.Sequential(first, norm, last).eval()
    a, b, c = copy.deepcopy(module)
    expected = c.bfloat16()(b(a.half()(torch.tensor(X).half())).bfloat16())
    report = explorer.apply(Plan({"*": "fp16", "2": "bf16"}), torch.nn.DataParallel(module))
    assert not report.unfollowed
    assert (norm.running_var.dtype, norm.num_batches_tracked.dtype) == (torch.float32, torch.int64)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(each(torch.tensor(X)), expected)
    assert list(inspect.signature(first.forward).parameters) == ["input"]


def test_bare_operators_run_and_are_no_narrower_than_planned(torch):
    def forward(self, x):
        q = self.q(x)
        return (q + q) @ self.k(x).T

    module = module_of(forward, q=torch.nn.Linear(3, 1), k=torch.nn.Linear(3, 1))
    module.q.bias.data.fill_(40000)
    report = explorer.apply({"q": "float16", "k": "float64", "Add": "float32"}, module, inputs=X)
    assert 0 < report.drift < 1e-3
    assert layers_of(report, "residual add") == {"Add"}
    assert explorer.apply({"*": "float16"}, module, inputs=X).drift == np.inf


def test_formats_that_pytorch_lacks_are_named(torch):
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    module[0].weight.data.fill_(1.3)
    two_bits = explorer.FloatFormat(exponent_bits=5, mantissa_bits=2)
    report = explorer.apply({"0": two_bits, "1": {"inputs": "int8"}}, module)
    assert (module[0].weight == 1.25).all()
    assert (layers_of(report, "float format"), layers_of(report, "inputs")) == ({"0"}, {"1"})


@pytest.mark.parametrize(
    ("plan", "inputs", "cause"),
    [
        ({"block.linaer1": "float16"}, None, "Did you mean 'block.linear1'"),
        ({"block.Ad": "float16"}, None, "matches none"),
        ({"*": "float16"}, (IDS + 99, MASK), "token id 100"),
        ("absent.json", None, "absent.json"),
    ],
)
def test_failure_changes_nothing(torch, tmp_path, plan, inputs, cause):
    torch.save(tagger(torch, seed=1).state_dict(), tmp_path / "m.pt")
    module = tagger(torch)
    explorer.apply({"*": "bfloat16", "head": "float32"}, module)
    before = dtypes_of(module), in_torch(module, IDS, MASK).tolist()
    with pytest.raises(ExplorerError, match=cause):
        explorer.apply(plan, module, tmp_path / "m.pt", inputs=inputs)
    assert (dtypes_of(module), in_torch(module, IDS, MASK).tolist()) == before


def test_interrupt_leaves_pytorch_as_it_was(torch):
    def forward(self, x):
        raise KeyboardInterrupt

    module = module_of(forward, dense=torch.nn.Linear(1, 1))
    explorer.apply({"dense": "float16"}, module)
    with pytest.raises(KeyboardInterrupt):
        module(torch.ones(1))
    with pytest.raises(RuntimeError, match="dtype"):
        torch.ones(1, 1) @ torch.ones(1, 1).half()


def test_other_models_are_refused_without_importing_torch():
    code = (
        "import sys, explorer\n"
        "try: explorer.apply({}, 'm.onnx')\n"
        "finally: print('torch' in sys.modules)"
    )
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (failed.stdout.strip(), "torch.nn.Module, not str" in failed.stderr) == ("False", True)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_transposed_convolution_is_narrowed_as_in_a_run(torch, groups):
    module = torch.nn.Sequential(torch.nn.ConvTranspose2d(4, 4, 3, groups=groups)).eval()
    x = torch.randn(2, 4, 5, 5)
    ex = explorer.load(module, inputs=x)
    ex.set("*", "int8")
    (want,) = ex.run().outputs.values()
    explorer.apply(ex.plan, module)
    np.testing.assert_allclose(module(x).detach().numpy(), want, atol=1e-5)


def test_a_refined_plan_is_applied_with_its_fitted_weights(torch, tmp_path):
    def made(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(32, 40), torch.nn.ReLU(), torch.nn.Linear(40, 6)
        return torch.nn.Sequential(*layers).eval()

    rng = np.random.default_rng(0)
    x, seen = np.split((rng.normal(1, 1, (240, 4)) @ rng.normal(size=(4, 32))).astype("f4"), [40])
    ex = explorer.load(made(0), inputs=x, calibration=seen, device="cpu")
    ex.set("*", "uint3")
    nearest, refined = ex.run(), ex.refine()
    assert refined.drift < nearest.drift / 2
    ex.plan.save(tmp_path / "plan.json")
    written = ex.export(tmp_path / "m.safetensors")
    for plan, checkpoint in ((ex.plan, None), (tmp_path / "plan.json", written)):
        with pytest.warns(UserWarning, match="dequantised"):
            applied = explorer.apply(plan, module := made(0), checkpoint, inputs=x)
        (want,) = refined.outputs.values()
        np.testing.assert_allclose(module(torch.from_numpy(x)).detach(), want, atol=1e-5)
        assert applied.drift == pytest.approx(refined.drift, rel=0.01)
    for plan, module in ((tmp_path / "plan.json", made(0)), (ex.plan, made(1))):
        with pytest.raises(explorer.ExplorerError, match="Export it as"):
            explorer.apply(plan, module)


def test_a_plan_for_onnxruntime_says_that_its_figures_are_not_pytorchs(torch):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4))
    report = explorer.apply(Plan({"*": "float16"}, target="onnxruntime"), module)
    assert "figures are for ONNX Runtime" in repr(report)
