"""Cases on which ONNX's spec, its reference evaluator and ONNX Runtime do not all agree."""

import numpy as np
import onnx
import pytest

import explorer
from tests.exports.judges import in_reference, in_runtime
from tests.support import f32, node, only

ROW = {"x": f32([[[1, 2, 3, 4, 5, 6, 7]]])}


@pytest.mark.parametrize(
    ("op", "pool"), [("MaxPool", np.max), ("AveragePool", np.mean), ("LpPool", np.linalg.norm)]
)
def test_same_padding_of_a_pool_counts_its_dilation(explore, op, pool):
    nodes = [node(op, "x", "y", kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER")]
    # The spec pads by two on each side. Older versions of onnx.reference do not.
    want = [[[pool([x for x in (n - 2, n, n + 2) if 1 <= x <= 7]) for n in range(1, 8)]]]
    np.testing.assert_allclose(only(explore(nodes, ROW, opset=22).run().outputs), want, rtol=1e-6)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_transposed_convolution_that_would_need_negative_pads_is_refused(explore, auto_pad):
    nodes = [node("ConvTranspose", "x w", "y", strides=[3], auto_pad=auto_pad)]
    with pytest.raises(explorer.ExplorerError, match=f"{auto_pad} with a stride beyond the kernel"):
        explore(nodes, ROW, {"w": f32([[[1, 10]]])}).run()


@pytest.mark.parametrize(
    "given", [{"output_shape": [21]}, {"auto_pad": "SAME_UPPER", "output_padding": [1]}]
)
def test_stride_beyond_the_kernel_runs_if_the_end_is_stated(explore, tmp_path, given):
    ex = explore(
        [node("ConvTranspose", "x w", "y", strides=[3], **given)], ROW, {"w": ROW["x"][..., :2]}
    )
    np.testing.assert_array_equal(
        only(ex.run().outputs), in_runtime(tmp_path / "model.onnx", ROW)[0]
    )


@pytest.mark.parametrize("end", [2**63 - 1, 2**31 - 1, -(2**63)])
def test_end_of_a_reversed_slice_is_clamped(explore, end):
    bounds = {"start": [-1], "end": [end], "axis": [2], "step": [-1]}
    ex = explore([node("Slice", "x start end axis step", "y")], ROW, bounds)
    assert only(ex.run().outputs).ravel().tolist() == ([] if end > 0 else [7, 6, 5, 4, 3, 2, 1])


@pytest.mark.parametrize("opset", [11, 13])
def test_squeeze_takes_empty_axes_for_none_in_every_runtime(explore, tmp_path, opset):
    squeeze = node("Squeeze", "t axes" if opset == 13 else "t", "y")
    if opset == 11:
        squeeze.attribute.add(name="axes", type=onnx.AttributeProto.INTS)
    ex = explore(
        [node("Neg", "x", "t"), squeeze], ROW, {"axes": np.zeros(0, np.int64)}, opset=opset
    )
    (want,) = in_runtime(tmp_path / "model.onnx", ROW)
    path = ex.export(tmp_path / "export.onnx")
    for got in (only(ex.run().outputs), in_runtime(path, ROW)[0], in_reference(path, ROW)[0]):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("opset", "last"), [(9, 0), (11, 1)])
def test_negative_index_of_one_hot_counts_from_the_end_from_opset_11(
    explore, tmp_path, opset, last
):
    x, stored = {"x": np.array([-1, 1])}, {"depth": np.array(3), "values": f32([0, 1])}
    ex = explore([node("OneHot", "x depth values", "y")], x, stored, opset=opset)
    for got in (only(ex.run().outputs), in_runtime(ex.export(tmp_path / "export.onnx"), x)[0]):
        assert got.tolist() == [[0, 0, last], [0, 1, 0]]
