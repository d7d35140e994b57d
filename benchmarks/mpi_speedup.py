"""The speed-up of two one-thread MPI ranks over one, on the NumPy engine.

A 1024-1024-1024-10 network with SGD takes 2,048 examples a step: one rank all of them, or two ranks
half each. The time is the median of 8 steps by the wall clock, after two to warm up, so starting a
run is not counted. Two processes that take half each and exchange nothing show what the machine
allows: they share its caches and memory, and each applies the whole update.
"""

import statistics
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

BATCH, STEPS = 2048, 8


class Laps(list[float]):
    @treadle.hookimpl
    def after_iteration(self) -> None:
        self.append(time.perf_counter())


def train(ranks: int, joined: bool) -> None:
    from treadle_mpi import MPI

    treadle.seed(0)
    x = np.random.randn(2 * BATCH, 1024).astype(np.float32)
    data = treadle.SerialIterator((x, x[:, :10].argmax(1)), BATCH // ranks, shuffle=True)
    relu = tn.functions.relu
    layers = tn.Sequential(tn.Linear(1024), relu, tn.Linear(1024), relu, tn.Linear(10))
    updater = tn.StandardUpdater(tn.Classifier(layers), tn.SGD(0.01))
    with tempfile.TemporaryDirectory() as out:
        trainer = treadle.Trainer(updater, data, (2 + STEPS, "iteration"), out=out)
        laps = trainer.extend(Laps())
        if joined:
            trainer.extend(MPI())
        else:
            trainer.world = treadle.World()
        trainer.run()
    sys.stdout.write(f"{statistics.median(np.diff(laps[1:]))}\n")  # one write, as ranks share it


def launch(ranks: int, how: str) -> float:
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, str(ranks), how]
    return max(map(float, subprocess.check_output(command, stdin=subprocess.DEVNULL).split()))


if __name__ == "__main__" and sys.argv[1:]:
    train(int(sys.argv[1]), sys.argv[2] == "joined")
elif __name__ == "__main__":
    contenders = {
        "one": lambda: launch(1, "joined"),
        "two": lambda: launch(2, "joined"),
        "apart": lambda: launch(2, "apart"),
    }
    one, two, apart = harness.race(contenders, 3).values()
    row = [harness.seconds(one), harness.seconds(two), harness.bar(one / two, at_least=1.6)]
    header = ["One rank", "Two ranks", "Speed-up", "Speed-up with no exchange"]
    harness.table(header, [[*row, harness.bar(one / apart)]])
