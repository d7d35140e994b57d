"""A custom recurrent cell reads the digits pixel by pixel: as a Python loop, then with scan.

Plain PyTorch, with no trainer. Run it as `python examples/digits/digits_scan.py`.
"""

import argparse
import time

import torch
from data import load
from torch import Tensor, nn
from torch.nn import functional as F

from treadle_scan import scan


class Reader(nn.Module):
    """A cell with one gate, whose units start with memories of different lengths."""

    def __init__(self, size: int = 48) -> None:
        super().__init__()
        self.gate, self.update = nn.Linear(size, size), nn.Linear(size, size)
        self.read, self.classify = nn.Linear(1, size), nn.Linear(size, 10)
        self.gate.bias.data = -torch.linspace(1, 16, size).log()

    def step(self, h: Tensor, pixel: Tensor) -> tuple[Tensor, None]:
        z = torch.sigmoid(self.gate(h))
        return (1 - z) * h + z * torch.tanh(self.read(4 * pixel - 1) + self.update(h)), None

    def forward(self, images: Tensor, scanned: bool) -> Tensor:
        h, pixels = images.new_zeros(len(images), self.gate.in_features), images.T[:, :, None]
        if scanned:
            h, _ = scan(self.step, h, pixels)
        else:
            for pixel in pixels:
                h, _ = self.step(h, pixel)
        return self.classify(h)


def train(scanned: bool, epochs: int) -> None:
    (images, labels), (held_out, answers) = (map(torch.from_numpy, split) for split in load())
    torch.manual_seed(0)
    model = Reader()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    start = time.process_time()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch], scanned), labels[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    seconds = time.process_time() - start
    with torch.no_grad():
        accuracy = (model(held_out, scanned).argmax(1) == answers).float().mean()
    print(f"{'scan' if scanned else 'loop'}: {seconds:.1f} CPU seconds, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    torch.set_num_threads(1)
    for scanned in False, True:
        train(scanned, parser.parse_args().epochs)
