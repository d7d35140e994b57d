"""The model on which `check_plugin(..., engine="torch")` trains."""

import torch
from torch import Tensor, nn

from treadle import tag
from treadle_torch._standard import StandardUpdater


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -0.5, 0.25]))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.dropout(x, 0.2, self.training)
        return tag(x @ self.weight + self.bias, "prediction")


def tiny_updater() -> StandardUpdater:
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5)
    return StandardUpdater(model, optimizer, nn.functional.mse_loss, device="cpu")
