"""The model on which `check_plugin(..., engine="numpy")` trains."""

import numpy as np

from treadle import tag

from ._activations import dropout
from ._module import Module
from ._optimizer import SGD
from ._parameter import Parameter
from ._tape import Operand, Variable
from ._updater import StandardUpdater


class Regression(Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = Parameter(np.array([0.5, -0.5, 0.25], np.float32))
        self.bias = Parameter(np.zeros(1, np.float32))

    def forward(self, x: Operand, y: Operand) -> Variable:
        prediction = tag(dropout(x, 0.2) @ self.weight + self.bias, "prediction")
        return ((prediction - y) ** 2).mean()


def tiny_updater() -> StandardUpdater:
    return StandardUpdater(Regression(), SGD(0.05, 0.5))
