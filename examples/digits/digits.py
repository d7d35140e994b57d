"""A small network on the digits, with the NumPy engine."""

from data import load

from treadle import SerialIterator, Trainer
from treadle_numpy import Adam, Classifier, Linear, Sequential, StandardUpdater
from treadle_numpy import functions as F


def build(hidden: int = 64, batch_size: int = 32, lr: float = 3e-3) -> Trainer:
    train, validation = load()
    model = Classifier(Sequential(Linear(hidden), F.relu, Linear(10)))
    return Trainer(
        StandardUpdater(model, Adam(lr=lr)),
        SerialIterator(train, batch_size, shuffle=True),
        eval_data={"validation": SerialIterator(validation, 256)},
    )
