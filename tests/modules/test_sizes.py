"""A trace holds only for some sizes, and so does its export."""

import numpy as np
import pytest

import explorer
from explorer import ExplorerError
from explorer.importers.data.size_conditions import holds
from tests.modules.support import matching, module_of


def ones(*shape):
    return np.ones(shape, "f4")


def test_branch_that_only_a_middle_batch_takes_is_refused(torch):
    module = module_of(lambda self, x: x * 2 if x.shape[1] % 2 else x * 3)
    with pytest.raises(ExplorerError, match=r"differs from the module.*\(2, 4\)"):
        explorer.load(module, inputs=[ones(2, 3), ones(2, 4), ones(2, 5)])


def test_export_refuses_the_sizes_that_take_another_branch(torch, tmp_path):
    def forward(self, x):
        return x * (2 if x.shape[1] > 4 else 3) * (5 if x.shape[0] == 1 else 7)

    module = module_of(forward)
    path = matching(module, ones(2, 6)).export(tmp_path / "m.onnx")
    matching(module, ones(3, 5), model=path)
    for shape, rule in (((2, 4), r"x.shape\[1\] >= 5"), ((1, 6), r"x.shape\[0\] != 1")):
        with pytest.raises(ExplorerError, match=f"traced for sizes where.*{rule}"):
            explorer.load(path, inputs=ones(*shape))


def test_export_refuses_lengths_that_were_traced_as_equal(torch, tmp_path):
    module = module_of(lambda self, x, y: x * (2 if x.shape[0] == y.shape[0] else 3) + y.sum())
    path = matching(module, ones(2), ones(2)).export(tmp_path / "m.safetensors")
    with pytest.raises(ExplorerError, match="traced for sizes where"):
        explorer.load(path, inputs=(ones(2), ones(3)))


@pytest.mark.slow
def test_length_that_an_lstm_fixes_unsaid_is_kept_by_the_export(torch, tmp_path):
    def forward(self, x):
        states, _ = self.lstm(x)
        return states.sum(1) / states.shape[1]

    module = module_of(forward, lstm=torch.nn.LSTM(2, 2, batch_first=True))
    path = matching(module, ones(2, 3, 2)).export(tmp_path / "m.safetensors")
    with pytest.raises(ExplorerError, match=r"x.shape\[1\] == 3|takes \(\w+, 3, 2\)"):
        explorer.load(path, inputs=ones(2, 5, 2))


@pytest.mark.slow
def test_module_that_needs_its_own_batch_size_is_traced_at_it(torch):
    matching(module_of(lambda self, x: x / len(x)), ones(5, 3))


def test_each_batch_may_have_another_axis_of_one(torch):
    ex = explorer.load(module_of(lambda self, x: x * 2), inputs=[ones(9, 1), ones(1, 8)])
    assert ex.run().outputs["output"].tolist() == [[2]] * 9


@pytest.mark.parametrize(
    ("condition", "verdict"),
    [
        ("s0 % 2 == 0 and min(s0, 3)*s0 < 13", True),
        ("math.floor(s0 / 3) != 1 or not s0", False),
        ("open('file')", None),
        ("s0 ** 9 ** 9 ** 9", None),
        ("'s' * s0", None),
        ("s0 // 0", None),
        ("(" * 9999, None),
    ],
    ids=range(7),
)
def test_conditions_are_arithmetic_and_nothing_else(condition, verdict):
    assert holds(condition, {"s0": 4}) is verdict


def test_size_that_onnx_must_have_as_a_number_is_fixed(torch):
    leaky = torch.nn.functional.leaky_relu
    matching(module_of(lambda self, x: leaky(x, 1 / x.shape[1])), -ones(2, 3))
