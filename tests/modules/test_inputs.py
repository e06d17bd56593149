"""The dtypes and forms in which a module gets its inputs."""

import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from tests.modules.support import in_torch, matching, module_of
from tests.support import error_of, f32, only

IDS, MASK = np.array([[1, 2, 3], [3, 0, 0]]), np.array([[1, 1, 1], [1, 0, 0]])


def test_bytes_keep_their_own_arithmetic(torch):
    module = module_of(lambda self, x: (~x + 100).float() / 255)
    matching(module, np.array([[0, 200], [7, 255]], np.uint8))


def test_whole_floats_become_ids_and_flags(torch):
    def forward(self, ids, hidden):
        return self.table(ids).sum(-1).masked_fill(hidden, 0)

    module = module_of(forward, table=torch.nn.Embedding(4, 2))
    ex = explorer.load(module, inputs=(IDS.astype(float), 1.0 - MASK))
    assert error_of(only(ex.run().outputs), in_torch(module, IDS, MASK == 0)) < 1e-6
    with pytest.raises(ExplorerError, match="token id 4 in ids is out of range"):
        explorer.load(module, inputs=(IDS + 1.0, 1.0 - MASK))


def test_narrow_module_keeps_a_float32_side_input(torch):
    def forward(self, x, time):
        return self.dense(x) + torch.sin(time * 3).half()

    module = module_of(forward, dense=torch.nn.Linear(2, 1).half())
    x, time = np.ones((2, 2), "f2"), f32([[2049], [70001]])
    matching(module, x, time, tolerance=2e-3)
    ex = explorer.load(module, inputs=(f32(x), time))
    assert error_of(only(ex.run().outputs), in_torch(module, x, time)) < 2e-3


def test_none_is_passed_on(torch):
    module = module_of(lambda self, x, mask, y: x - y if mask is None else x)
    x, y = f32([[1, 2]]), f32([[5, 3]])
    for inputs in ((x, None, y), {"y": y, "mask": None, "x": x}):
        assert only(explorer.load(module, inputs=inputs).run().outputs).tolist() == [[-4, -1]]
        assert explorer.load(module, inputs=inputs, reference=module).run().drift == 0


@pytest.mark.slow
def test_encoder_takes_a_padding_mask(torch):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    module = module_of(
        lambda self, x, padded: self.encoder(x, src_key_padding_mask=padded),
        encoder=torch.nn.TransformerEncoder(layer, 1),
    )
    matching(module, torch.randn(2, 3, 4), MASK == 0)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("stray", [-1, 4])
def test_stray_id_in_any_batch_is_named_with_its_own_table(torch, stray):
    module = module_of(
        lambda self, ids: self.tokens(ids.view(-1)) + self.positions.weight[0],
        positions=torch.nn.Embedding(99, 2),
        tokens=torch.nn.Embedding(4, 2),
    )
    with pytest.raises(ExplorerError, match=f"id {stray} in ids is out of range for 4 tokens"):
        explorer.load(module, inputs=[IDS, np.where(MASK, IDS, stray), IDS])


@pytest.mark.parametrize("form", ["column", "one-hot"])
def test_loaders_labels_may_be_a_column_or_one_hot(torch, form):
    classes = torch.tensor([0, 1, 2, 0])
    labels = classes[:, None] if form == "column" else torch.eye(3)[classes]
    pairs = torch.utils.data.TensorDataset(torch.eye(3)[[0, 1, 2, 2]], labels)
    loader = torch.utils.data.DataLoader(pairs, batch_size=3)
    assert explorer.load(explorer.nn.Activation("relu"), inputs=loader).run().accuracy == 0.75
