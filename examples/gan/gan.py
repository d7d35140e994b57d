"""A GAN on scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).

It has a step of its own with two optimizers, and a plugin that draws samples.
"""

import torch
from matplotlib.image import imsave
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


class DrawSamples:
    """Writes a grid of samples, always from the same noise, to <out>/samples/."""

    def __init__(self, trigger: treadle.TriggerSpec = "20 epochs", side: int = 10) -> None:
        self.trigger, self.side = treadle.Trigger(trigger), side

    @treadle.hookimpl
    def on_report(self, trainer: treadle.Trainer) -> None:
        if trainer.world.rank or not self.trigger(trainer):
            return
        with trainer.isolated():  # so neither the seed nor the draws affect training
            treadle.seed(0)
            images = trainer.updater.sample(self.side**2).cpu().view(self.side, self.side, 8, 8)
        grid = F.pad(images, (1, 1, 1, 1)).transpose(1, 2).reshape(self.side * 10, -1)
        path = trainer.out / "samples" / f"{trainer.iteration:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        imsave(path, grid.kron(torch.ones(4, 4)).numpy(), cmap="gray_r", vmin=0, vmax=1)


def build(
    hidden: int = 128, batch_size: int = 64, lr: float = 1e-3, device: str = "cpu"
) -> treadle.Trainer:
    images = torch.from_numpy(load_digits().data / 16).float()
    data = treadle.SerialIterator(images, batch_size, shuffle=True)
    return treadle.Trainer(GanUpdater(hidden, lr, device), data)
