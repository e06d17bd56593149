"""Modules that draw random numbers, and PyTorch's settings during a check."""

import numpy as np
import pytest

import explorer
from tests.modules.support import module_of


def test_module_that_draws_is_checked_and_drifts_by_rounding_alone(torch, rng):
    def forward(self, x):
        torch.rand([])  # No output depends on it, so the graph lacks it.
        h = self.fc(x)
        return {
            "normal": h + torch.randn_like(h) - 2 * torch.randn(h.shape),
            "uniform": h * torch.rand_like(h) + torch.empty_like(h).uniform_(2, 5),
            "sampled": torch.normal(h, h.abs()) + torch.empty_like(h).normal_(1, 3),
            "dropped": torch.nn.functional.dropout(h, 0.25, training=True),
            "kept": h * torch.bernoulli(torch.full_like(h, 0.75)),
        }

    module, x = module_of(forward, fc=torch.nn.Linear(8, 32)), rng.normal(size=(64, 8))
    state = torch.get_rng_state()
    ex = explorer.load(module, inputs=x, device="cpu")
    assert torch.equal(state, torch.get_rng_state())
    h, outputs = module.fc(torch.tensor(x).float()).detach().numpy(), ex.run().outputs
    assert np.std(outputs["normal"] - h) == pytest.approx(5**0.5, rel=0.1)
    assert (outputs["dropped"] == 0).mean() == pytest.approx(0.25, abs=0.05)
    ex.set("*", "float16")
    ex.set("Less", "float32")  # Rounded, a draw near 0.75 would fall on the other side.
    assert 0 < ex.run().drift < 2e-3
    assert 0 < explorer.apply({"fc": "float16"}, module, inputs=x).drift < 5e-3


def test_tf32_is_off_in_the_check_and_as_it_was_afterwards(torch):
    cudnn, matmul, seen = torch.backends.cudnn, torch.backends.cuda.matmul, set()

    def settings():
        precisions = (each.fp32_precision for each in (cudnn.conv, cudnn.rnn, matmul))
        return cudnn.allow_tf32, matmul.allow_tf32, *precisions

    def forward(self, x):
        seen.add(settings())
        return self.fc(x)

    from explorer.importers.torch.adapter import Adapter, Call
    from explorer.importers.torch.snapshot import Snapshot

    module = module_of(forward, fc=torch.nn.Linear(2, 2))
    adapter = Adapter(module, Call(["x"], by_name=False), Snapshot(module, values=False))
    torch.set_float32_matmul_precision("high")
    try:
        before = settings()
        assert adapter.takes({"x": np.ones((1, 2), "f4")})
        assert not adapter.takes({"x": np.ones((1, 3), "f4")})
        assert settings() == before == (True, True, "tf32", "tf32", "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(False, False, "ieee", "ieee", "ieee")}
