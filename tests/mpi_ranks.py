"""Experiments for test_mpi_engines.py. As a script, it runs each command line it is given."""

import os
import shlex
import signal
import sys

import numpy as np

import treadle


def numpy_updater(noisy, accumulate):
    import treadle_numpy as tn

    noise = [tn.BatchNorm(), tn.Dropout(0.2)] if noisy else []
    model = tn.Classifier(tn.Sequential(tn.Linear(8), *noise, tn.functions.relu, tn.Linear(3)))
    return tn.StandardUpdater(model, tn.SGD(0.1, momentum=0.9), accumulate=accumulate)


def jax_updater(noisy, accumulate):
    import jax
    import optax

    from treadle_jax import StandardUpdater

    def loss(params, batch, key):
        x = batch[0] * jax.random.bernoulli(key, 0.8, batch[0].shape) if noisy else batch[0]
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["w"], batch[1]).mean()

    params = {"w": jax.numpy.asarray(np.random.randn(4, 3), "float32")}
    return StandardUpdater(loss, params, optax.sgd(0.1, 0.9), accumulate=accumulate)


def build(engine="numpy", batch_size=16, examples=75, noisy=False, accumulate=1):
    x = np.random.default_rng(0).normal(size=(examples, 4)).astype("float32")
    data = (x, x[:, :3].argmax(1))
    return treadle.Trainer(
        {"numpy": numpy_updater, "jax": jax_updater}[engine](noisy, accumulate),
        treadle.SerialIterator(data, batch_size, shuffle=True),
        eval_data={"validation": treadle.SerialIterator((x[:21], data[1][:21]), 4)},
    )


class Scoring(treadle.Updater):
    def update(self, batch):
        trainer, rank = self.trainer, self.trainer.world.rank
        treadle.report({f"only{rank}": 7.0})
        if trainer.iteration == 4 and rank == min(1, trainer.world.size - 1):
            trainer.request_stop("enough")

    def evaluate(self, batch):
        treadle.report({"value": batch.mean()})


def one_to_five():
    values = treadle.SerialIterator(np.arange(1.0, 6), 2)
    return treadle.Trainer(
        Scoring(), treadle.SerialIterator(np.arange(12), 1), eval_data={"v": values}
    )


class Kill:
    def __init__(self, at=0):
        self.at = at

    @treadle.hookimpl
    def before_step(self, trainer):
        if trainer.iteration + 1 == self.at and trainer.world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from treadle._cli import main

    sys.exit(any(main(shlex.split(line)) for line in sys.argv[1:]))
