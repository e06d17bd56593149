import numpy as np
import pytest

import explorer
from explorer import autograd, nd, nn
from explorer.errors import DtypeError
from tests.support import f32, only

WHOLE, HALVES = np.array([1, 2, 9]), f32([0.5, 2, 0.5])


def sequential(*layers, ctx=None):
    net = nn.HybridSequential()
    net.add(*layers)
    net.initialize(ctx=ctx)
    return net


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda i, x: i * x, WHOLE * HALVES),
        (lambda i, x: WHOLE - x, WHOLE - HALVES),
        (lambda i, x: i * [0.5, 2, 0.5], WHOLE * HALVES),
        (lambda i, x: i * 0.5, WHOLE * 0.5),
        (lambda i, x: i == x, WHOLE == HALVES),
        (lambda i, x: nd.maximum(i, 1.5), np.maximum(WHOLE, 1.5)),
        (lambda i, x: nd.sqrt(i), np.sqrt(WHOLE)),
        (lambda i, x: i[:2].mean(), [1.5]),
        (lambda i, x: i.astype("uint8") * 300, WHOLE * 300),
        (lambda i, x: i.astype(bool).sum(), [3]),
        (lambda i, x: nd.concat(i, x, dim=0), [*WHOLE, *HALVES]),
        (lambda i, x: nd.where(i - 2, i, x), [1, 2, 9]),
    ],
)
def test_integer_operand_is_cast_to_the_float(compute, expected, ctx):
    y = compute(explorer.array(WHOLE, ctx), explorer.array(HALVES, ctx))
    np.testing.assert_allclose(y.asnumpy(), f32(expected), rtol=1e-6, strict=True)


def test_integers_among_themselves_and_indices_stay_integers(ctx):
    small, large = explorer.array(np.uint8([200]), ctx), explorer.array(np.array([2**53 + 1]), ctx)
    np.testing.assert_array_equal((small + large).asnumpy(), [2**53 + 201], strict=True)
    table = explorer.array(np.arange(5000) % 7, ctx, "float16")
    assert nd.take(table, np.array([4097])).asscalar() == 4097 % 7
    assert nd.take(large, f32([0])).asscalar() == 2**53 + 1


def test_loss_on_integer_labels_has_its_gradient(ctx):
    x = explorer.array(HALVES, ctx)
    x.attach_grad()
    with autograd.record():
        loss = ((explorer.array(WHOLE, ctx) - x) ** 2).sum()
    loss.backward()
    np.testing.assert_allclose(x.grad, 2 * (HALVES - WHOLE), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "first", [lambda: nn.Dense(2), lambda: nn.Conv2D(1, 1), nn.BatchNorm, nn.Flatten]
)
def test_integer_data_is_refused_in_a_call_and_converted_by_load(
    first, dtype, ctx, device, tmp_path
):
    net, pixels = sequential(first(), nn.Dense(2), ctx=ctx), np.full((2, 1, 2, 2), 200, np.uint8)
    net.cast(dtype)
    with pytest.raises(DtypeError, match=r"input is uint8.* is float\d\d.*astype"):
        net(pixels)
    imported = nn.SymbolBlock.imports(
        net.export(tmp_path / "m")[0], "data", tmp_path / "m-0000.params"
    )
    with pytest.raises(DtypeError, match="input is uint8"):
        imported(pixels)
    ex = explorer.load(net, inputs=pixels, device=device)
    assert ex.layers == explorer.load(net, inputs=f32(pixels), device=device).layers
    np.testing.assert_array_equal(only(ex.run().outputs), f32(net(pixels.astype(dtype))))
