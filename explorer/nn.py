"""The Block engine, with Gluon's names and meanings."""

from explorer.gluon.blocks.block import Block, HybridBlock
from explorer.gluon.blocks.symbol_block import SymbolBlock
from explorer.gluon.layers.activations import ELU, GELU, SELU, Activation, LeakyReLU, PReLU, Swish
from explorer.gluon.layers.basic import Dense, Dropout, Embedding, Flatten
from explorer.gluon.layers.cells import GRUCell, LSTMCell, RNNCell
from explorer.gluon.layers.containers import HybridLambda, HybridSequential, Lambda, Sequential
from explorer.gluon.layers.convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
)
from explorer.gluon.layers.fused import GRU, LSTM, RNN
from explorer.gluon.layers.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from explorer.gluon.layers.pooling import (
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool1D,
    GlobalAvgPool2D,
    GlobalAvgPool3D,
    GlobalMaxPool1D,
    GlobalMaxPool2D,
    GlobalMaxPool3D,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.parameters.parameter import Parameter

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "SELU",
    "Activation",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "Block",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalAvgPool3D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPool3D",
    "GroupNorm",
    "HybridBlock",
    "HybridLambda",
    "HybridSequential",
    "InstanceNorm",
    "LSTMCell",
    "Lambda",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "PReLU",
    "Parameter",
    "RNNCell",
    "Sequential",
    "Swish",
    "SymbolBlock",
    "Tensor",
]
