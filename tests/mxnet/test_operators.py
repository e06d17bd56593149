"""Each MXNet operator: eagerly, in the graph, and exported to real MXNet, which is the judge."""

import numpy as np
import pytest

import explorer
from explorer import nn
from explorer.gluon.mxnet.operators import TRANSLATIONS
from explorer.gluon.mxnet.operators.registry import translation_names
from tests.support import error_of, f32

X, IMAGE = (2, 3, 4), (2, 4, 7, 6)
IDS = f32([[0, 2.7], [-1, 9]])
LENGTHS = f32([2, 1, 2])
CASES = []


def case(op, *inputs, **attributes):
    """A tuple stands for random floats of that shape, and a list for positive ones."""
    CASES.append(pytest.param(op, inputs, attributes, id=op))


for (
    op
) in """abs arcsinh arctan ceil cos cosh erf exp floor negative relu round sigmoid sign sin sinh
    softsign square tan tanh _copy identity BlockGrad stop_gradient MakeLoss make_loss Flatten
    Dropout softmax log_softmax SoftmaxActivation SoftmaxOutput LinearRegressionOutput
    LogisticRegressionOutput hard_sigmoid zeros_like ones_like shape_array transpose sort argsort
    topk argmax argmin sum mean prod max min norm L2Normalization SequenceLast SequenceMask
    SequenceReverse _contrib_div_sqrt_dim _linalg_gelqf""".split():
    case(op, X)
for op in "arccos arcsin arctanh log log2 log10 reciprocal rsqrt sqrt".split():
    case(op, [2, 3])
for op in """add sub mul div maximum minimum mod equal not_equal greater greater_equal lesser
    lesser_equal""".split():
    case(f"broadcast_{op}", X, (3, 1))
for op in """plus minus rminus mul div rdiv power rpower mod rmod maximum minimum equal not_equal
    greater greater_equal lesser lesser_equal logical_and logical_or logical_xor""".split():
    case(f"_{op}_scalar", f32([[0.5, 2, 3]]), scalar=2)
for op in ("and", "or", "xor"):
    case(f"broadcast_logical_{op}", f32([0, 0, 2, 1]), f32([0, 3, 0, 1]))
for act_type in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    case("Activation", X, act_type=act_type)
for act_type in ("leaky", "elu", "selu", "gelu"):
    case("LeakyReLU", X, act_type=act_type, slope=0.3)
for pool_type in ("max", "avg", "sum"):
    case("Pooling", IMAGE, kernel=(3, 3), stride=(2, 2), pad=(1, 0), pool_type=pool_type)
    case(
        "Pooling",
        IMAGE,
        kernel=(3, 3),
        stride=(2, 2),
        pool_type=pool_type,
        pooling_convention="full",
    )
    case("Pooling", IMAGE, kernel=(1, 1), global_pool=True, pool_type=pool_type)
for shape in ((0, -1), (-3, 0), (-2, 1), (0, 0, -4, -1, 2), (-4, 1, 2, -2)):
    case("Reshape", X, shape=shape)
for mode, gates in (("rnn_relu", 1), ("rnn_tanh", 1), ("gru", 3), ("lstm", 4)):
    size, states = 2 * gates * 2 * (4 + 2 + 4 + 2 + 4), [(4, 3, 2)] * (1 + (mode == "lstm"))
    case(
        "RNN",
        X,
        (size,),
        *states,
        state_size=2,
        num_layers=2,
        bidirectional=True,
        mode=mode,
        state_outputs=True,
    )
for pool_type in ("max", "avg", "sum"):
    window = {"kernel": (3, 3), "stride": (2, 2), "pool_type": pool_type}
    case("Pooling_v1", IMAGE, pad=(1, 0), pooling_convention="full", **window)
    case("Pooling_v1", IMAGE, pad=(1, 1), **window)
    case("Pooling_v1", IMAGE, kernel=(1, 1), global_pool=True, pool_type=pool_type)
for kernel, stride, pad in ((2, 2, 1), (3, 3, 1), (1, 4, 0)):
    window = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "pad": (pad,) * 2}
    case("Pooling", IMAGE, pool_type="avg", pooling_convention="full", **window)
case(
    "Pooling",
    (1, 2, 7, 7),
    kernel=(1, 1),
    stride=(2, 2),
    pool_type="avg",
    pooling_convention="full",
)
for power in (1, 2, 3):
    case("Pooling", IMAGE, kernel=(3, 2), pad=(1, 0), pool_type="lp", p_value=power)
case("Pooling", IMAGE, kernel=(1, 1), global_pool=True, pool_type="lp", p_value=2)
for op in ("log1p", "expm1"):
    case(op, f32([-0.9, -0.3, 0, 0.4, 3]))
    case(op, f32([1e-9, -3e-10]))
for op in ("sum", "max", "argmax", "norm"):
    case(op, (4,), axis=0)
case("dot", (4,), (4,))
case("pick", (4,), f32([2]), axis=0)
case("squeeze", (1, 1))
case("smooth_l1", X, scalar=1.5)
case("_linalg_gemm2", X, (2, 5, 4), transpose_b=True, alpha=0.5)
case("SVMOutput", (2, 3), margin=2)
case("MakeLoss", X, grad_scale=3)
case("ones_like", X, dtype="float64")
case("arccosh", f32([1.5, 3]))
case("round", f32([0.5, 1.5, -2.5, 0.49999997]))
case("logical_not", f32([0, 2]))
case("broadcast_power", [2, 3], (3,))
case("add_n", X, X, X)
case("clip", X, a_min=-0.5, a_max=0.2)
case("where", f32([1, 0]), X, X)
case("where", f32([[1, 0], [0, 2]]), (2, 2), (2, 2))
case("Cast", X, dtype="float64")
case("Cast", f32([1.7, -1.7]), dtype="int32")
case("amp_cast", X, dtype="float16")
case("amp_multicast", X, np.float16([1, 2]), num_outputs=2)
case("dot", X, (4, 2, 5))
case("dot", (4, 3), (5, 4), transpose_a=True, transpose_b=True)
case("batch_dot", X, (2, 5, 4), transpose_b=True)
case("FullyConnected", X, (5, 12), (5,), num_hidden=5)
case("FullyConnected", X, (5, 4), num_hidden=5, flatten=False, no_bias=True)
case(
    "Convolution",
    IMAGE,
    (6, 2, 3, 2),
    (6,),
    kernel=(3, 2),
    num_filter=6,
    num_group=2,
    stride=(2, 1),
    dilate=(1, 2),
    pad=(1, 0),
)
case("Convolution", (1, 2, 3, 4, 5), (3, 2, 2, 2, 2), kernel=(2, 2, 2), num_filter=3)
case(
    "Deconvolution",
    IMAGE,
    (4, 3, 3, 2),
    (6,),
    kernel=(3, 2),
    num_filter=6,
    num_group=2,
    stride=(2, 2),
    pad=(1, 0),
    adj=(1, 0),
    no_bias=False,
)
case(
    "Deconvolution",
    IMAGE,
    (4, 1, 4, 3),
    kernel=(4, 3),
    num_filter=1,
    stride=(2, 2),
    target_shape=(14, 12),
)
case("Pooling", X, kernel=(2,), pad=(1,), pool_type="avg", count_include_pad=False)
case("BatchNorm", X, (3,), (3,), (3,), [3])
case("BatchNorm", X, (4,), (4,), (4,), [4], axis=2, fix_gamma=False)
case("LayerNorm", X, (3,), (3,), axis=1)
case("InstanceNorm", IMAGE, (4,), (4,))
case("GroupNorm", IMAGE, (2,), (2,), num_groups=2)
case("L2Normalization", IMAGE, mode="channel")
case("L2Normalization", IMAGE, mode="spatial")
case("LRN", IMAGE, nsize=3, alpha=0.3)
case("LeakyReLU", IMAGE, (4,), act_type="prelu")
case("softmax", X, axis=1, temperature=2)
case("SoftmaxActivation", X, mode="channel")
case("SoftmaxOutput", X, multi_output=True)
case("sum", X, axis=(0, -1), keepdims=True)
case("mean", X, axis=1, exclude=True)
case("norm", X, ord=1, axis=1)
case("argmax", X, axis=1, keepdims=True)
case("argmax_channel", (2, 3))
case("topk", X, k=2, axis=1, ret_typ="both")
case("Reshape", X, shape=(-1, 0), reverse=True)
case("reshape_like", X, (4, 6))
case("reshape_like", X, (6, 2), lhs_begin=1, rhs_begin=0)
case("expand_dims", X, axis=-1)
case("squeeze", (2, 1, 3), axis=1)
case("transpose", X, axes=(1, 2, 0))
case("SwapAxis", X, dim1=0, dim2=2)
case("Concat", X, (2, 1, 4))
case("stack", X, X, axis=2)
case("SliceChannel", X, num_outputs=3, squeeze_axis=True)
case("tile", X, reps=(2, 1))
case("tile", (2, 3), reps=(2, 1, 2))
case("repeat", X, repeats=2, axis=1)
case("repeat", X, repeats=2)
case("reverse", X, axis=(0, 2))
case("broadcast_to", (2, 1), shape=(0, 3))
case("broadcast_axis", (1, 2, 1), axis=(0, 2), size=(3, 4))
case("broadcast_like", (2, 1, 1), X)
case("broadcast_like", (2, 1), X, lhs_axes=(1,), rhs_axes=(2,))
for mode in ("constant", "edge", "reflect"):
    case("Pad", IMAGE, mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=5)
case("depth_to_space", IMAGE, block_size=2)
case("space_to_depth", (1, 2, 4, 6), block_size=2)
case("Embedding", IDS, (5, 3), input_dim=5, output_dim=3)
case("take", X, IDS, axis=2, mode="wrap")
case("pick", (2, 2, 4), IDS)
case("gather_nd", X, f32([[0, 1, 1], [2, 0, 1]]))
case("one_hot", IDS, depth=4, off_value=-1)
case("slice", X, begin=(None, 2, 1), end=(1, None, -1), step=(None, -1, 1))
case("slice_axis", X, axis=-1, begin=1, end=None)
case("slice_like", X, (1, 2, 3))
case("slice_like", X, (1, 2, 3), axes=(0, -1))
case("Crop", IMAGE, (2, 4, 4, 3), center_crop=True)
case("Crop", IMAGE, h_w=(3, 2), offset=(1, 2))
case("UpSampling", IMAGE, scale=3, sample_type="nearest")
case(
    "UpSampling", (1, 2, 2, 2), (1, 2, 4, 4), scale=2, sample_type="nearest", multi_input_mode="sum"
)
case("UpSampling", IMAGE, (4, 1, 4, 4), scale=2, sample_type="bilinear", num_filter=4)
case("_contrib_BilinearResize2D", IMAGE, height=9, width=4)
case("_contrib_BilinearResize2D", IMAGE, height=9, width=4, align_corners=False)
case("_contrib_BilinearResize2D", IMAGE, height=1, width=4, align_corners=False)
case("_contrib_BilinearResize2D", IMAGE, scale_height=1.5, scale_width=2)
case("_contrib_BilinearResize2D", IMAGE, (1, 1, 3, 8), mode="like")
case("_contrib_AdaptiveAvgPooling2D", IMAGE, output_size=(3, 4))
case("_contrib_AdaptiveAvgPooling2D", IMAGE, output_size=1)
case("SequenceMask", (3, 2, 4), LENGTHS, use_sequence_length=True, value=-1, axis=1)
case("SequenceLast", X, LENGTHS, use_sequence_length=True)
case("SequenceReverse", X, LENGTHS, use_sequence_length=True)
_draw = np.random.default_rng(0).uniform
_corners = _draw(0, 0.3, (2, 40, 2))
BOXES = f32(np.dstack([_corners, _corners + _draw(0.2, 0.7, (2, 40, 2))]))
# A class from -1 to 2, a score with ties, and a box.
SCORED = f32(np.dstack([_draw(-1, 3, (2, 40)) // 1, _draw(-0.1, 1, (2, 40)).round(1), BOXES]))
REGIONS = f32([[0, 0, 0, 11, 13], [1, 3, 1, 8, 9], [1, -4, 5, 30, 6], [0, 40, 40, 50, 50]])
case("_contrib_box_nms", SCORED)
case("_contrib_box_nms", SCORED, id_index=0, overlap_thresh=0.4, valid_thresh=0.25, topk=15)
case("_contrib_box_nms", SCORED, id_index=0, background_id=1, force_suppress=True)
case("_contrib_box_nms", SCORED[0], in_format="center", out_format="center")
case("_contrib_box_decode", (2, 40, 4), BOXES[:1], std0=0.1, std1=0.2, std2=0.3, std3=0.4)
case("_contrib_box_decode", (2, 40, 4), BOXES[:1], clip=0.5, format="corner")
case("_contrib_MultiBoxPrior", IMAGE, sizes=(0.5, 0.2), ratios=(1.5, 2, 0.5))
case("_contrib_MultiBoxPrior", IMAGE, clip=True, steps=(0.1, 0.2), offsets=(0.3, 0.6))
for options in (
    {},
    {"threshold": 0.6, "nms_topk": 9, "clip": False},
    {"force_suppress": True, "nms_threshold": 0.3},
    {"nms_threshold": 0},
):
    case("_contrib_MultiBoxDetection", [2, 4, 40], (2, 160), BOXES[:1], **options)
case("argmax", X, keepdims=True)
case("ROIPooling", IMAGE, REGIONS, pooled_size=(3, 2), spatial_scale=0.5)
case("_zeros", shape=(2, 3))
case("_ones", shape=(2, 3))
case("_full", shape=(2,), value=3)
case("_arange", start=1, stop=4, step=0.5, repeat=2)


@pytest.mark.parametrize(("op", "specs", "attributes"), CASES)
def test_operator_matches_real_mxnet(
    op, specs, attributes, run_in_mxnet, tmp_path, rng, ctx, device
):
    draws = {
        tuple: lambda s: f32(rng.normal(size=s)),
        list: lambda s: f32(rng.uniform(0.2, 0.9, s)),
    }
    inputs = [draws.get(type(spec), np.asarray)(spec) for spec in specs] or [f32([0])]
    if op == "BatchNorm":
        # MXNet's running statistics cannot be inputs.
        inputs, fixed = inputs[:1], [explorer.array(x) for x in inputs[1:]]
    else:
        fixed = []

    def function(F, *tensors):
        return (
            getattr(F, op)(*tensors, *fixed, **attributes)
            if specs
            else tensors[0] + getattr(F, op)(**attributes)
        )

    net = nn.HybridLambda(function)
    eager = net(*(explorer.array(x, ctx) for x in inputs))
    eager = [y.asnumpy() for y in (eager if isinstance(eager, list) else [eager])]
    net.export(tmp_path / "block")
    ex = explorer.load(net, inputs=tuple(inputs), device=device)
    ex.export(tmp_path / "graph-symbol.json")

    # MKL-DNN refuses some valid cases, but without it this build's RNN does not run.
    mkldnn = op == "RNN"
    expected = run_in_mxnet(tmp_path / "block", inputs, mkldnn=mkldnn)
    assert [y.dtype for y in eager] == [y.dtype for y in expected]
    exported = run_in_mxnet(tmp_path / "graph", [f32(x) for x in inputs], mkldnn=mkldnn)
    for outputs in (eager, ex.run().outputs.values(), exported):
        for got, want in zip(outputs, expected, strict=True):
            assert error_of(got, want) < 1e-5


def test_every_operator_is_compared():
    compared = {TRANSLATIONS[each.id].name for each in CASES}
    assert sorted(compared, key=str.lower) == translation_names()
