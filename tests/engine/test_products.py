"""The CPU's own kernel for products and convolutions, against float64."""

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.devices.cpu import gemm
from explorer.ops import find_operator
from tests.support import f32

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "reversed": lambda x: x[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
    "spread": lambda x: x.repeat(2, -1)[..., ::2],
    "heads": lambda x: np.moveaxis(np.moveaxis(x, 0, -2).copy(), -2, 0),
    "repeated": lambda x: np.broadcast_to(x[..., :1, :], x.shape),
}
views = st.sampled_from(list(VIEWS.values()))


@seeded
@given(
    st.sampled_from([(), (3,), (2, 2)]),
    st.tuples(st.integers(1, 40), st.integers(1, 40) | st.integers(510, 1100), st.integers(1, 200)),
    st.tuples(views, views),
)
def test_product_of_any_sizes_and_strides_is_exact_for_whole_numbers(batch, sizes, layouts):
    (m, k, n), rng = sizes, np.random.default_rng(0)
    a, b = (
        view(f32(rng.integers(-50, 50, (*batch, *shape))))
        for view, shape in zip(layouts, ((m, k), (k, n)), strict=True)
    )
    np.testing.assert_array_equal(gemm.matmul(a, b), a.astype(float) @ b.astype(float))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@seeded
@given(pairs(1, 30), pairs(1, 3), pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(1, 70), pairs(1, 3))
def test_convolution_is_exact_for_whole_numbers(
    size, kernel, strides, dilations, pads, widths, counts
):
    (samples, group), rng = counts, np.random.default_rng(0)
    size = [n + (k - 1) * d for n, k, d in zip(size, kernel, dilations, strict=True)]
    x = f32(rng.integers(-9, 9, (samples, group * widths[0] + group, *size)))
    weight = f32(rng.integers(-9, 9, (group * widths[1], widths[0] + 1, *kernel)))
    given = {
        "strides": strides,
        "dilations": dilations,
        "pads": [*pads, *pads[::-1]],
        "group": group,
    }
    operator = find_operator("Conv")
    want = operator(x.astype(float), weight.astype(float), **given)
    np.testing.assert_array_equal(operator.fused(x, weight, **given).operands[0], want)


def test_a_sum_has_the_same_bits_whatever_else_is_computed_with_it(rng):
    a, b = f32(rng.normal(size=(300, 700))), f32(rng.normal(size=(700, 500)))
    with threadpoolctl.threadpool_limits(1):
        whole = gemm.matmul(a, b)
    with threadpoolctl.threadpool_limits(5):
        np.testing.assert_array_equal(gemm.matmul(a, b), whole)
        np.testing.assert_array_equal(gemm.matmul(a[7:30], b[:, 3:90]), whole[7:30, 3:90])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_infinity_and_nan_reach_only_their_own_rows_and_columns(rng):
    a, b = f32(rng.normal(size=(21, 600))), f32(rng.normal(size=(600, 53)))
    a[20, 3], a[2, 599], b[520, 52], b[0, 15] = np.inf, np.nan, -np.inf, np.nan
    want = (a[:, :, None].astype(float) * b).sum(1)
    np.testing.assert_allclose(gemm.matmul(a, b), want, atol=1e-3)
