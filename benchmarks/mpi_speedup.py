"""The speed-up of two one-thread MPI ranks over one, on the NumPy engine.

A 1024-1024-1024-10 network with SGD takes 2,048 examples a step: one rank all of them, or two ranks
half each. The time is that of 12 steps, after two to warm up, by the wall clock.
"""

import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import harness

# isort: split
import numpy as np

import treadle
import treadle_numpy as tn

BATCH, STEPS = 2048, 12


def train(ranks: int) -> None:
    from treadle_mpi import MPI

    treadle.seed(0)
    x = np.random.randn(2 * BATCH, 1024).astype(np.float32)
    data = treadle.SerialIterator((x, x[:, :10].argmax(1)), BATCH // ranks, shuffle=True)
    relu = tn.functions.relu
    layers = tn.Sequential(tn.Linear(1024), relu, tn.Linear(1024), relu, tn.Linear(10))
    updater = tn.StandardUpdater(tn.Classifier(layers), tn.SGD(0.01))
    with tempfile.TemporaryDirectory() as out:
        trainer = treadle.Trainer(updater, data, "2 iterations", out=out, plugins=[MPI()])
        trainer.run()
        trainer.budget = (2 + STEPS, "iteration")
        start = time.perf_counter()
        trainer.run()
        if trainer.world.rank == 0:
            print((time.perf_counter() - start) / STEPS)


def launch(ranks: int) -> float:
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, str(ranks)]
    return float(subprocess.check_output(command, stdin=subprocess.DEVNULL))


if __name__ == "__main__" and sys.argv[1:]:
    train(int(sys.argv[1]))
elif __name__ == "__main__":
    one, two = harness.race({"one": lambda: launch(1), "two": lambda: launch(2)}, 3).values()
    row = [harness.seconds(one), harness.seconds(two), harness.bar(one / two, at_least=1.6)]
    harness.table(["One rank", "Two ranks", "Speed-up"], [row])
