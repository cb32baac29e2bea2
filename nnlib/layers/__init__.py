"""Layers: objects that store weights and build a subgraph when called."""

from nnlib.layers.activations import elu, gelu, gelu_tanh, leaky_relu, relu, sigmoid, silu, softmax, softplus, tanh
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.base import Layer
from nnlib.layers.cells import Cell, GRUCell, LSTMCell, RNNCell
from nnlib.layers.convolution import Conv1D, Conv2D, Conv3D, ConvTranspose1D, ConvTranspose2D
from nnlib.layers.crf import CRF
from nnlib.layers.dense import Dense, Logistic
from nnlib.layers.dropout import Dropout
from nnlib.layers.embedding import Embedding
from nnlib.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from nnlib.layers.pooling import (
    AveragePool1D,
    AveragePool2D,
    GlobalAveragePool,
    GlobalMaxPool,
    LastStep,
    MaxPool1D,
    MaxPool2D,
)
from nnlib.layers.positional_encoding import LearnedPositions, SinusoidalPositions
from nnlib.layers.recurrent import GRU, LSTM, RNN, Recurrent
from nnlib.layers.resampling import (
    ReflectionPad1D,
    ReflectionPad2D,
    ReflectionPad3D,
    Upsample1D,
    Upsample2D,
    Upsample3D,
)
from nnlib.layers.reshaping import Flatten, Reshape
from nnlib.layers.sequential import Residual, Sequential
from nnlib.layers.skipgram import SkipGram
from nnlib.layers.transformer import CausalTransformer, TransformerBlock
from nnlib.ops.mask_propagation import mask_after
from nnlib.ops.random import in_training

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "AveragePool1D",
    "AveragePool2D",
    "BatchNorm",
    "CausalTransformer",
    "Cell",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "GroupNorm",
    "LSTMCell",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LearnedPositions",
    "Logistic",
    "MaxPool1D",
    "MaxPool2D",
    "MultiHeadAttention",
    "RMSNorm",
    "RNNCell",
    "Recurrent",
    "ReflectionPad1D",
    "ReflectionPad2D",
    "ReflectionPad3D",
    "Reshape",
    "Residual",
    "Sequential",
    "SinusoidalPositions",
    "SkipGram",
    "TransformerBlock",
    "Upsample1D",
    "Upsample2D",
    "Upsample3D",
    "elu",
    "gelu",
    "gelu_tanh",
    "in_training",
    "leaky_relu",
    "mask_after",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
