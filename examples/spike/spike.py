"""One pass over the digits, three of which have been corrupted: see docs/guides/spike.md."""

import numpy as np
from sklearn.datasets import load_digits

from treadle import SerialIterator, Trainer
from treadle_numpy import SGD, Classifier, Linear, Sequential, StandardUpdater
from treadle_numpy import functions as F


def build() -> Trainer:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    x, y = (images[order] / 16).astype(np.float32), labels[order]
    x[[977, 978, 982]] = np.random.default_rng(1).integers(256, size=(3, 64))  # random bytes
    model = Classifier(Sequential(Linear(64), F.relu, Linear(10)))
    return Trainer(
        StandardUpdater(model, SGD(lr=0.03, momentum=0.9)),
        SerialIterator((x[:1440], y[:1440]), 8),
        eval_data={"validation": SerialIterator((x[1440:], y[1440:]), 512)},
    )
