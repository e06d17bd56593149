"""Every operator's gradient, against a central difference in a random direction, in float64."""

import numpy as np
import pytest

from explorer.ops.calling import compute, gradients_of
from explorer.ops.registry import _OPERATORS, OPSET, find_operator

X = (2, 3, 4)
IMAGE = (2, 4, 5, 6)
WITHOUT_GRADIENT = """And ArgMax ArgMin ConstantOfShape Equal Greater GreaterOrEqual IsInf IsNaN
    Less LessOrEqual NonZero Not OneHot Or Range Shape Size Xor BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor ConvInteger DynamicQuantizeLinear EyeLike MatMulInteger MelWeightMatrix
    NonMaxSuppression QLinearConv QLinearMatMul QuantizeLinear UnpackCodes
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    BoxNms MultiBoxDetection MultiBoxPrior RoiPool""".split()
# Gradients do not pass through sequences, branches or loops.
WITHOUT_GRADIENT += "If IfResult Loop LoopResult LoopStack LoopState".split()
WITHOUT_GRADIENT += [
    name for name in sorted(_OPERATORS) if "Sequence" in name and name != "ReverseSequence"
]


def positive(*shape):
    return lambda rng: rng.uniform(0.2, 0.9, shape)


def ints(*values):
    return np.array(values, np.int64)


def case(op, *inputs, count=1, opset=OPSET, **attributes):
    """A tuple stands for random floats of that shape."""
    return pytest.param(op, inputs, attributes, count, opset, id=op)


def recurrent(op, gates, states, *peepholes, **attributes):
    weights = (2, gates * 3, 4), (2, gates * 3, 3), (2, gates * 6)
    given = (5, 2, 4), *weights, np.array([5, 3], np.int32), *[(2, 2, 3)] * states
    return case(op, *given, *peepholes, count=1 + states, direction="bidirectional", **attributes)


UNARY = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Flatten Floor Gelu GlobalAveragePool
    GlobalMaxPool HardSigmoid HardSwish Identity LeakyRelu LogSoftmax LpNormalization Mish Neg
    Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Swish Tanh ThresholdedRelu
    Transpose Trilu Expm1 GlobalLpPool Hardmax LogCumSumExp Shrink Unique""".split()
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare".split()
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
GEOMETRY = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
BOXES = np.array([[0.3, 0.6, 4.1, 3.2], [-2, 1.2, 3.3, 7]])
CASES = [
    case("Dropout", X, np.array(0.3), np.array(True), count=2),
    *(case(op, X) for op in UNARY),
    *(case(op, positive(*X)) for op in "Acos Asin Atanh Log Log1p Reciprocal Sqrt Tan".split()),
    *(case(op, X, (3, 1)) for op in "Add Div Max Mean Min Mul PRelu Sub Sum".split()),
    *(case(f"Reduce{name}", X, ints(0, -1), keepdims=0) for name in REDUCTIONS),
    case("Acosh", lambda rng: rng.uniform(1.5, 3, X)),
    case("AdaptiveAveragePool", IMAGE, size=[3, 4]),
    case("Attention", (2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 4), (3, 5), softcap=2.0, count=4),
    case(
        "Attention",
        *((2, 3, 8), (2, 3, 4), (2, 3, 6), None, (2, 2, 2, 2), (2, 2, 2, 3)),
        **{"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "qk_matmul_output_mode": 3},
        count=4,
    ),
    case("AveragePool", IMAGE, **WINDOW),
    case("AveragePool", IMAGE, **WINDOW, count_include_pad=1),
    case("BatchNormalization", X, (3,), (3,), (3,), positive(3)),
    case("BatchNormalization", X, (3,), (3,), (3,), positive(3), unit_scale=1),
    case("BatchNormalization", X, (3,), (3,), (3,), positive(3), training_mode=1),
    case("Cast", X, to=11),
    case(
        "CausalConvWithState", X, (3, 1, 3), (3,), (2, 3, 4), dilation=2, activation="silu", count=2
    ),
    case("Clip", X, lambda _: np.array(-0.5), lambda _: np.array(0.5)),
    case("Col2Im", (2, 8, 12), ints(4, 4), ints(2, 2), pads=[1, 0, 0, 0]),
    case("Compress", X, np.array([False, True, True]), axis=2),
    case("CumProd", X, ints(1), exclusive=1),
    case("CumProd", lambda _: np.array([2.0, 3, 0, 5, 0, 7]), ints(0), reverse=1),
    case(
        "DeformConv",
        IMAGE,
        (6, 2, 3, 2),
        (2, 24, 3, 5),
        (6,),
        (2, 12, 3, 5),
        **GEOMETRY,
        offset_group=2,
    ),
    case("DequantizeLinear", np.int8([[1, -5, 7], [3, 0, 9]]), (2, 2), block_size=2),
    case("Det", (2, 3, 3)),
    case("DFT", (2, 5, 1), ints(6), onesided=1),
    case("DFT", (2, 5, 2), ints(4), inverse=1),
    case("DFT", (2, 4, 2), inverse=1, onesided=1),
    case("GeGLU", X, X),
    case("GridSample", IMAGE, (2, 3, 2, 2)),
    case("GridSample", IMAGE, (2, 3, 2, 2), mode="cubic", padding_mode="reflection"),
    case("GridSample", IMAGE, (2, 3, 2, 2), padding_mode="border", align_corners=1),
    case("LpPool", IMAGE, **WINDOW, p=3),
    case("MaxUnpool", (1, 1, 2), ints(1, 2)[None, None], kernel_shape=[2], strides=[2]),
    case("MeanVarianceNormalization", IMAGE, epsilon=0.1),
    case("ReverseSequence", X, ints(3, 2), batch_axis=0, time_axis=1),
    *(
        case("RoiAlign", IMAGE, BOXES, ints(1, 0), output_height=2, mode=mode)
        for mode in ("avg", "max")
    ),
    case("Scatter", (2, 3), np.array([[0], [2]]), (2, 1), axis=1),
    *(
        case("ScatterND", X, np.array([[1, 0], [1, 0]]), (2, 4), reduction=reduction)
        for reduction in ("mul", "max", "mean")
    ),
    case("STFT", (2, 12, 1), ints(3), (5,)),
    case("SwiGLU", X, X, alpha=0.5),
    case("TensorScatter", IMAGE, (2, 4, 2, 6), ints(1, 4), mode="circular"),
    case("Concat", X, (2, 1, 4), axis=1),
    case("Conv", IMAGE, (6, 2, 3, 2), (6,), **GEOMETRY),
    case("Conv", X, (2, 3, 2), auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, (4, 3, 3, 2), (6,), **GEOMETRY, output_padding=[1, 0]),
    case("CumSum", X, ints(1), exclusive=1),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("Einsum", X, (4, 5), equation="...ij,jk->...k"),
    case("Einsum", X, (2, 4, 5), equation="...ij,...jk"),
    case("Expand", (3, 1), ints(2, 1, 4)),
    case("Gather", X, np.array([[0, -1], [2, 2]]), axis=1),
    case("GatherElements", (2, 3), np.array([[0, 0], [2, 1]]), axis=1),
    case("GatherND", X, np.array([[1], [1]]), batch_dims=1),
    case("Gelqf", X, count=2),
    case("Gelu", X, approximate="tanh"),
    case("Gemm", (4, 3), (5, 4), (5,), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", X, (4, 5), (5,)),
    case("GroupNormalization", IMAGE, (4,), (4,), num_groups=2),
    case("InstanceNormalization", X, (3,), (3,)),
    case("LayerNormalization", X, (3, 4), (4,), axis=1, count=3),
    case("LogSoftmax", X, opset=11),
    case("LpNormalization", X, p=1),
    case("LRN", IMAGE, size=4, alpha=0.5),
    case("MatMul", X, (4, 5)),
    case("MatMul", (2, 1, 3, 4), (5, 4, 2)),
    case("MatMul", (4,), (2, 4, 3)),
    case("MatMul", X, (4,)),
    case("MaxPool", IMAGE, **WINDOW),
    case("Mod", X, positive(4), fmod=1),
    case("Pad", X, ints(0, 1, -1, 1, 2, 0)),
    case("Pad", X, ints(0, 2, 1, 0, 1, 3), mode="reflect"),
    case("Pow", positive(*X), (4,)),
    case("ReduceLogSum", positive(*X), ints(1)),
    case("Reshape", X, ints(0, -1)),
    case("Resize", IMAGE, None, None, ints(2, 4, 8, 4), mode="linear"),
    case("RMSNormalization", X, (4,)),
    case("RotaryEmbedding", IMAGE, (2, 5, 2), (2, 5, 2), rotary_embedding_dim=4),
    case("RotaryEmbedding", X, (5, 1), (5, 1), ints(0, 4, 4)[None], num_heads=2, interleaved=1),
    case("ScatterElements", (2, 3), np.array([[0], [2]]), (2, 1), axis=1),
    case("ScatterND", X, np.array([[1, 0], [1, 0]]), (2, 4), reduction="add"),
    case("Slice", X, ints(-1), ints(0), ints(2), ints(-2)),
    case("Softmax", X, opset=11),
    case("SpaceToDepth", (2, 3, 4, 6), blocksize=2),
    case("Split", X, ints(1, 3), axis=2, count=2),
    case("Squeeze", (2, 1, 3)),
    case("SwapAxes", X, axes=[0, -1]),
    case("Tile", X, ints(2, 1, 3)),
    case("TopK", X, ints(2), count=2),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Unsqueeze", X, ints(1)),
    case("Upsample", IMAGE, np.float32([1, 1, 2, 2])),
    case("Where", np.array([True, False, True, True]), X, (3, 1)),
    recurrent("RNN", 1, 1),
    recurrent("GRU", 3, 1),
    recurrent("GRU", 3, 1, linear_before_reset=1),
    recurrent("GRU", 3, 1, activations=["HardSigmoid", "Softsign"] * 2, clip=1.5),
    recurrent("LSTM", 4, 2),
    recurrent("LSTM", 4, 2, (2, 9), activations=["HardSigmoid", "Tanh", "Softsign"] * 2, clip=1.5),
]


@pytest.mark.parametrize(("op", "specs", "attributes", "count", "opset"), CASES)
def test_gradient_matches_central_differences(op, specs, attributes, count, opset, backend, rng):
    operator, step = find_operator(op, opset), 1e-6
    inputs = [
        rng.normal(size=spec) if isinstance(spec, tuple) else spec(rng) if callable(spec) else spec
        for spec in specs
    ]

    def run(arrays):
        return compute(operator, arrays, attributes, count, backend, verify=True)

    outputs = run(inputs)
    heads = [rng.normal(size=y.shape) if y.dtype.kind == "f" else None for y in outputs]
    on_device = [None if head is None else backend.upload(head) for head in heads]
    gradients = gradients_of(operator, inputs, attributes, outputs, on_device, backend)

    def loss(slot, change):
        moved = run([*inputs[:slot], inputs[slot] + change, *inputs[slot + 1 :]])
        pairs = zip(heads, moved, strict=True)
        return sum(np.vdot(head, backend.download(y)) for head, y in pairs if head is not None)

    slots = [slot for slot, spec in enumerate(specs) if isinstance(spec, tuple) or callable(spec)]
    for slot in slots:
        direction = rng.normal(size=inputs[slot].shape)
        expected = (loss(slot, step * direction) - loss(slot, -step * direction)) / (2 * step)
        got = backend.download(gradients[slot])
        assert (got.shape, got.dtype) == (direction.shape, np.float64)
        assert np.vdot(got, direction) == pytest.approx(expected, rel=1e-6, abs=1e-7), slot


def test_every_differentiable_operator_is_checked():
    assert sorted({*(each.id for each in CASES), *WITHOUT_GRADIENT}) == sorted(_OPERATORS)
