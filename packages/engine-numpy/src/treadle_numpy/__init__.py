"""Treadle's NumPy engine: autodiff, layers and optimizers that need only NumPy."""

from . import functions, initializers, rules
from ._checker import check_gradients
from ._context import ShapeError, no_grad
from ._layers import AvgPool2d, BatchNorm, Conv2d, Dropout, Embedding, LayerNorm, Linear, MaxPool2d
from ._module import Classifier, Module, Sequential
from ._optimizer import SGD, Adam, AdamW, Optimizer
from ._parameter import Buffer, Parameter
from ._sequence_layers import GRUCell, LSTMCell, MultiHeadAttention
from ._tape import FunctionNode, Variable
from ._updater import NumpyUpdater, StandardUpdater

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AvgPool2d",
    "BatchNorm",
    "Buffer",
    "Classifier",
    "Conv2d",
    "Dropout",
    "Embedding",
    "FunctionNode",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiHeadAttention",
    "NumpyUpdater",
    "Optimizer",
    "Parameter",
    "Sequential",
    "ShapeError",
    "StandardUpdater",
    "Variable",
    "check_gradients",
    "functions",
    "initializers",
    "no_grad",
    "rules",
]
