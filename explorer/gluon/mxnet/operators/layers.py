"""The operators behind network layers."""

from typing import Any

from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    as_list,
    refuse,
    translates,
)

_CHANNELS_FIRST = (None, "NCW", "NCHW", "NCDHW")
ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "softsign": "Softsign",
}


def window_geometry(
    operator: str, kernel: Any, stride: Any, pad: Any, layout: str | None
) -> dict[str, list[int]]:
    if layout not in _CHANNELS_FIRST:
        raise refuse(operator, layout=layout)
    rank = len(as_list(kernel))
    return {
        "kernel_shape": as_list(kernel),
        "strides": as_list(stride) or [1] * rank,
        "pads": 2 * (as_list(pad) or [0] * rank),
    }


@translates("FullyConnected")
def fully_connected(
    g: Builder,
    data: Value,
    weight: Value,
    bias: Value = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Value:
    rows = g.emit("Flatten", data) if flatten else data
    return g.emit("Gemm", rows, weight, None if no_bias else bias, transB=1)


@translates("Convolution", "Convolution_v1")
def convolution(
    g: Builder,
    data: Value,
    weight: Value,
    bias: Value = None,
    *,
    kernel: Any,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    num_filter: int,
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
) -> Value:
    geometry = window_geometry("Convolution", kernel, stride, pad, layout)
    geometry["dilations"] = as_list(dilate) or [1] * len(as_list(kernel))
    return g.emit("Conv", data, weight, None if no_bias else bias, group=num_group, **geometry)


@translates("Deconvolution")
def deconvolution(
    g: Builder,
    data: Value,
    weight: Value,
    bias: Value = None,
    *,
    kernel: Any,
    num_filter: int,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    adj: Any = (),
    target_shape: Any = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> Value:
    geometry = window_geometry("Deconvolution", kernel, stride, pad, layout)
    geometry["dilations"] = as_list(dilate) or [1] * len(as_list(kernel))
    if any(as_list(target_shape)):
        geometry["output_shape"] = as_list(target_shape)
    elif any(as_list(adj)):
        geometry["output_padding"] = as_list(adj)
    bias = None if no_bias else bias
    return g.emit("ConvTranspose", data, weight, bias, group=num_group, **geometry)


@translates("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(
    g: Builder,
    data: Value,
    gamma: Value,
    beta: Value,
    moving_mean: Value,
    moving_var: Value,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
) -> Value:
    if output_mean_var:
        raise refuse("BatchNorm", output_mean_var=True)
    inputs = g.swapped(data, 1, axis), gamma, beta, moving_mean, moving_var
    fixed = {"unit_scale": 1} if fix_gamma else {}
    return g.swapped(g.emit("BatchNormalization", *inputs, epsilon=eps, **fixed), 1, axis)


@translates("LayerNorm")
def layer_norm(
    g: Builder,
    data: Value,
    gamma: Value,
    beta: Value,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Value:
    if output_mean_var:
        raise refuse("LayerNorm", output_mean_var=True)
    y = g.emit("LayerNormalization", g.swapped(data, -1, axis), gamma, beta, epsilon=eps)
    return g.swapped(y, -1, axis)


@translates("InstanceNorm")
def instance_norm(
    g: Builder, data: Value, gamma: Value, beta: Value, *, eps: float = 1e-3
) -> Value:
    return g.emit("InstanceNormalization", data, gamma, beta, epsilon=eps)


@translates("GroupNorm")
def group_norm(
    g: Builder, data: Value, gamma: Value, beta: Value, *, num_groups: int = 1, eps: float = 1e-5
) -> Value:
    """Normalise the groups as instances, since MXNet 1.x has one scale for each group."""
    groups = g.emit("Reshape", data, g.integers(0, num_groups, -1))
    y = g.emit("InstanceNormalization", groups, gamma, beta, epsilon=eps)
    return g.emit("Reshape", y, g.emit("Shape", data))


@translates("L2Normalization")
def l2_normalization(
    g: Builder, data: Value, *, eps: float = 1e-10, mode: str = "instance"
) -> Value:
    views = {"instance": ((0, -1), 1), "channel": ((0, 0, -1), 1), "spatial": ((0, 0, -1), 2)}
    if mode not in views:
        raise refuse("L2Normalization", mode=mode)
    shape, axis = views[mode]
    x = g.emit("Reshape", data, g.integers(*shape))
    squares = g.emit("Add", g.emit("ReduceSumSquare", x, g.integers(axis)), g.scalar(eps, x))
    return g.emit("Reshape", g.emit("Div", x, g.emit("Sqrt", squares)), g.emit("Shape", data))


@translates("LRN")
def local_response_norm(
    g: Builder,
    data: Value,
    *,
    nsize: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2,
) -> Value:
    return g.emit("LRN", data, size=nsize, alpha=alpha, beta=beta, bias=knorm)


@translates("Activation")
def activation(g: Builder, data: Value, *, act_type: str) -> Value:
    if act_type not in ACTIVATIONS:
        raise refuse("Activation", act_type=act_type)
    return g.emit(ACTIVATIONS[act_type], data)


@translates("LeakyReLU")
def leaky_relu(
    g: Builder,
    data: Value,
    gamma: Value = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Value:
    match act_type:
        case "leaky":
            return g.emit("LeakyRelu", data, alpha=slope)
        case "rrelu":
            return g.emit("LeakyRelu", data, alpha=(lower_bound + upper_bound) / 2)
        case "elu":
            return g.emit("Elu", data, alpha=slope)
        case "selu" | "gelu":
            return g.emit(act_type.title(), data)
        case "prelu" if gamma is not None:
            # A vector lies along the channels, so it gets an axis of 1 for each one after them.
            spatial = g.emit("Shape", data, start=2)
            is_vector = g.emit("Equal", g.emit("Shape", g.emit("Shape", gamma)), g.integers(1))
            count = g.emit("Where", is_vector, g.emit("Shape", spatial), g.integers(0))
            ones = g.emit("Slice", g.ones_for_axes(spatial), g.integers(0), count)
            shape = g.shape_from(g.emit("Shape", gamma), ones)
            return g.emit("PRelu", data, g.emit("Reshape", gamma, shape))
    raise refuse("LeakyReLU", act_type=act_type)


@translates("Dropout")
def dropout(
    g: Builder, data: Value, *, p: float = 0.5, mode: str = "training", axes: Any = ()
) -> Value:
    if mode != "training":
        raise refuse("Dropout", mode=mode)
    return g.emit("Identity", data)


def _softmax_family(name: str, op: str) -> None:
    @translates(name)
    def translate(
        g: Builder,
        data: Value,
        *,
        axis: int = -1,
        temperature: float | None = None,
        dtype: None = None,
        use_length: bool | None = False,
    ) -> Value:
        if dtype or use_length:
            raise refuse(name, dtype=dtype, use_length=use_length)
        if temperature not in (None, 1):
            data = g.emit("Div", data, g.scalar(temperature, data))
        return g.emit(op, data, axis=axis)


_softmax_family("softmax", "Softmax")
_softmax_family("log_softmax", "LogSoftmax")


@translates("SoftmaxActivation")
def softmax_activation(g: Builder, data: Value, *, mode: str = "instance") -> Value:
    return g.emit("Softmax", data, axis=1 if mode == "channel" else -1)


@translates("SoftmaxOutput", "Softmax")
def softmax_output(
    g: Builder,
    data: Value,
    label: Value = None,
    *,
    multi_output: bool = False,
    preserve_shape: bool = False,
) -> Value:
    if multi_output or preserve_shape:
        return g.emit("Softmax", data, axis=1 if multi_output else -1)
    return g.emit("Reshape", g.emit("Softmax", g.emit("Flatten", data)), g.emit("Shape", data))


@translates("LinearRegressionOutput", "MAERegressionOutput")
def regression_output(g: Builder, data: Value, label: Value = None) -> Value:
    return g.emit("Identity", data)


@translates("LogisticRegressionOutput")
def logistic_output(g: Builder, data: Value, label: Value = None) -> Value:
    return g.emit("Sigmoid", data)


@translates("SVMOutput")
def svm_output(
    g: Builder,
    data: Value,
    label: Value = None,
    *,
    margin: float = 1,
    regularization_coefficient: float = 1,
    use_linear: bool = False,
) -> Value:
    return g.emit("Identity", data)


@translates("MakeLoss")
def make_loss(
    g: Builder, data: Value, *, grad_scale: float = 1, normalization: str = "null"
) -> Value:
    return g.emit("Identity", data)
