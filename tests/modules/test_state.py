"""A module's weights: shared, replaced by a checkpoint's, or changed by its forward pass."""

import copy

import numpy as np
import pytest
import safetensors.numpy

import explorer
from explorer import ExplorerError
from tests.modules.support import in_torch, matching, module_of
from tests.support import error_of, f32, only

X = f32([[1, -2, 3], [0.5, 2, -1]])


def aliasing(torch, seed):
    """Every tensor but two is the memory of ``encode.weight``."""
    torch.manual_seed(seed)
    encode = torch.nn.Linear(3, 4)
    decode, same = torch.nn.Linear(4, 3, bias=False), torch.nn.Linear(3, 4, bias=False)
    decode.weight = torch.nn.Parameter(encode.weight.t())
    same.weight.data = encode.weight.data
    bias = encode.bias.detach()

    def forward(self, x):
        y = self.decode(self.encode(x) + self.same(x) * bias) @ self.turned @ self.listed[0]
        return y * self.row + self.columns.sum() + self.strided.sum()

    weight = encode.weight
    views = {"turned": weight.t(), "listed": [weight], "row": weight.data[1]}
    views |= {"columns": weight.data[1:, :2], "strided": weight.data[::3, ::2]}
    return module_of(forward, encode=encode, decode=decode, same=same, **views)


def test_checkpoint_reaches_every_alias_and_shared_memory_counts_once(torch, tmp_path):
    module, trained = aliasing(torch, 0), aliasing(torch, 1)
    torch.save(trained.state_dict(), tmp_path / "m.pt")
    ex = matching(trained, X, model=module, checkpoint=tmp_path / "m.pt")
    assert np.array_equal(in_torch(module, X), in_torch(aliasing(torch, 0), X))
    path = ex.export(tmp_path / "m.safetensors")
    assert set(safetensors.numpy.load_file(path)) == {"encode.weight", "encode.bias", "%strided"}
    assert ex.run().memory.parameters == 4 * (12 + 4 + 4)
    matching(trained, X, model=module, checkpoint=path)

    torch.save(trained.state_dict() | {"decode.weight": torch.ones(3, 4)}, tmp_path / "m.pt")
    with pytest.raises(
        ExplorerError, match=r"Tied in the model.*encode\.weight and decode\.weight"
    ):
        explorer.load(module, tmp_path / "m.pt", inputs=X)


def test_what_a_forward_pass_changes_is_put_back(torch):
    def forward(self, x):
        self.calls += 1
        self.mean = self.mean + x.mean()
        self.seen.append(1)
        self.last = x
        return self.dense(x) * self.calls + self.mean

    module = module_of(forward, dense=torch.nn.Linear(3, 2), seen=[])
    module.register_buffer("calls", torch.ones(()))
    module.register_buffer("mean", torch.zeros(1))
    twin = copy.deepcopy(module)
    matching(twin, X, model=module)
    assert (module.calls, module.mean, module.seen, hasattr(module, "last")) == (1, 0, [], False)


def test_embedding_with_a_largest_norm_keeps_its_rows(torch):
    module = torch.nn.Embedding.from_pretrained(torch.full((3, 2), 5.0), max_norm=1)
    matching(copy.deepcopy(module), np.array([[0, 2]]), model=module)
    assert (module.weight == 5).all()


def test_checkpoint_of_another_library_version_fits(torch, tmp_path):
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    module.register_buffer("position_ids", torch.arange(4), persistent=False)
    state = {name: x + 2 for name, x in module.state_dict().items() if "batches" not in name}
    torch.save(state | {"position_ids": torch.arange(4)}, tmp_path / "m.pt")
    result = explorer.load(module, tmp_path / "m.pt", inputs=X).run()
    assert error_of(only(result.outputs), (X - 2) / np.sqrt(3 + 1e-5) * 3 + 2) < 1e-6
    assert "position_ids were left out" in result.notes[0]


@pytest.mark.slow
def test_compiled_part_keeps_its_own_path(torch):
    plain = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(3, 2)))
    module = torch.nn.Sequential(torch.compile(plain[0]))
    assert matching(plain, X, model=module).layers == ["0.0"]
    assert list(module.state_dict()) == ["0._orig_mod.0.weight", "0._orig_mod.0.bias"]


def test_tensors_without_plain_values_are_refused(torch):
    lazy = torch.nn.LazyLinear(2)
    with pytest.raises(ExplorerError, match="lazy parameters weight, bias have no shape"):
        explorer.load(lazy, inputs=X)
    assert lazy.has_uninitialized_params()
    with pytest.raises(ExplorerError, match="weight is a meta tensor"):
        explorer.load(torch.nn.Linear(3, 2, device="meta"), inputs=X)


def test_graph_that_cannot_be_serialised_is_refused(torch, monkeypatch):
    import onnx_ir

    def fail(_):
        raise onnx_ir.serde.SerdeError("cannot serialise a tensor")

    monkeypatch.setattr(onnx_ir, "to_proto", fail)
    with pytest.raises(ExplorerError, match=r"cannot export Net.*cannot serialise a tensor"):
        explorer.load(module_of(lambda self, x: x * 11), inputs=X)
