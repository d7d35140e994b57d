"""A network with two convolutions for Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from treadle import ConfigError, SerialIterator, Trainer, hookimpl
from treadle_numpy import (
    Adam,
    Classifier,
    Conv2d,
    Dropout,
    Linear,
    MaxPool2d,
    Sequential,
    StandardUpdater,
)
from treadle_numpy import functions as F
from treadle_numpy.initializers import He


def read_idx(path: Path) -> np.ndarray:
    """A gzipped IDX file of bytes: its fourth byte counts the sizes that precede the values."""
    try:
        raw = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise ConfigError(
            f"cannot read {path}: {error}. Install Debian's dataset-fashion-mnist, or download the "
            "four .gz files from https://github.com/zalandoresearch/fashion-mnist and pass "
            "--set experiment.data=FOLDER"
        ) from None


def read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")[:, None].astype(np.float32)
    images /= 255
    return images, read_idx(folder / f"{part}-labels-idx1-ubyte.gz")


class LinearDecay:
    """Lowers the rate to nothing over the budget. treadle-schedule has this and more."""

    def __init__(self, lr: float) -> None:
        self.lr = lr

    @hookimpl
    def before_step(self, trainer: Trainer) -> None:
        amount, unit = trainer.budget
        trainer.updater.set_hyperparameter(
            "lr", self.lr * float(1 - trainer.progress(unit) / amount)
        )


def build(data: Path, batch_size: int = 64, lr: float = 2e-3) -> Trainer:
    # Pooling before the ReLU gives the same result as after it, from a quarter of the values.
    network = Sequential(
        *(Conv2d(32, 3, padding=1), MaxPool2d(2), F.relu),
        *(Conv2d(64, 3, padding=1), MaxPool2d(2), F.relu),
        *(F.flatten, Dropout(0.25), Linear(128), F.relu, Dropout(0.25), Linear(10)),
        weight_init=He(),
    )
    return Trainer(
        StandardUpdater(Classifier(network), Adam(lr)),
        SerialIterator(read_part(data, "train"), batch_size, shuffle=True),
        budget="6 epochs",
        eval_data={"test": SerialIterator(read_part(data, "t10k"), batch_size)},
        plugins=[LinearDecay(lr)],
    )
