"""A branching network on scikit-learn's digits: one branch reads rows, the other columns.

The digits are by Alpaydin and Kaynak (UCI), and come with scikit-learn.
"""

import numpy as np
from sklearn.datasets import load_digits

from treadle import SerialIterator, Trainer
from treadle_dag.numpy import DAG
from treadle_numpy import Adam, Classifier, Linear, Sequential, StandardUpdater
from treadle_numpy import functions as F


def side_by_side(parts):
    return F.concatenate(parts, axis=1)


def network(hidden: int = 64) -> DAG:
    dag = DAG()
    rows = dag.add("rows", Sequential(Linear(12), F.relu, F.flatten))
    columns = dag.add("columns", Sequential(Linear(12), F.relu, F.flatten))
    mix = dag.add("mix", Linear(hidden))
    refine = dag.add("refine", Linear(hidden))
    head = dag.add("head", Linear(10))

    dag.connect(rows, side_by_side)
    dag.connect(columns, side_by_side, mix, F.relu, refine, sum, head)
    dag.connect(mix, sum)
    dag.set_label(sum, "skip connection")
    dag.set_input({"rows": rows, "columns": columns})
    dag.set_output(head)
    return dag


def as_batch(examples):
    images, labels = map(np.array, zip(*examples, strict=True))
    return {"rows": images, "columns": images.swapaxes(1, 2).copy()}, labels


def build(hidden: int = 64, batch_size: int = 32, lr: float = 3e-3) -> Trainer:
    digits = load_digits()
    examples = list(zip((digits.images / 16).astype(np.float32), digits.target, strict=True))
    train = [example for number, example in enumerate(examples) if number % 5]
    return Trainer(
        StandardUpdater(Classifier(network(hidden)), Adam(lr=lr)),
        SerialIterator(train, batch_size, shuffle=True, collate=as_batch),
        eval_data={"validation": SerialIterator(examples[::5], 256, collate=as_batch)},
    )


if __name__ == "__main__":
    print(network())
