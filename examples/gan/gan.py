"""A GAN on scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).

It has a step of its own with two optimizers, and a function that draws samples for `show`.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

import treadle
from treadle_torch import TorchUpdater

NOISE = 16


def network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.LeakyReLU(0.2),
        nn.Linear(hidden, hidden),
        nn.LeakyReLU(0.2),
        nn.Linear(hidden, outputs),
    )


class GanUpdater(TorchUpdater):
    def __init__(self, hidden: int, lr: float, device: str) -> None:
        self.generator = network(NOISE, hidden, 64).append(nn.Sigmoid())
        self.discriminator = network(64, hidden, 1)
        modules = {"generator": self.generator, "discriminator": self.discriminator}
        optimizers = {
            name: torch.optim.Adam(module.parameters(), lr, betas=(0.5, 0.999))
            for name, module in modules.items()
        }
        super().__init__(modules, optimizers, device=device)

    def sample(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def update(self, batch: Tensor) -> None:
        real = self.to_device(batch)
        fake = self.sample(len(real))

        judge = self.discriminator
        loss = F.softplus(-judge(real)).mean() + F.softplus(judge(fake.detach())).mean()
        treadle.report({"loss": loss}, self.discriminator)
        self.step("discriminator", loss)

        loss = F.softplus(-judge(fake)).mean()
        treadle.report({"loss": loss}, self.generator)
        self.step("generator", loss)


def samples(trainer: treadle.Trainer) -> dict[str, Tensor]:
    """`show` calls it in isolation, so neither the seed nor the draws affect training."""
    treadle.seed(0)  # the same noise each time
    return {"samples": 1 - trainer.updater.sample(100).view(100, 1, 8, 8)}  # dark on white


def build(
    hidden: int = 128, batch_size: int = 64, lr: float = 1e-3, device: str = "cpu"
) -> treadle.Trainer:
    images = torch.from_numpy(load_digits().data / 16).float()
    data = treadle.SerialIterator(images, batch_size, shuffle=True)
    return treadle.Trainer(GanUpdater(hidden, lr, device), data)
