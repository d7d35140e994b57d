"""`python sharded_soak.py KILLS SEED`: kill sharded runs until they end, and compare each.

One rank is killed in each life, at a random moment or at a random change to the files.
It prints the counts as JSON.
"""

import itertools
import json
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import forked_ranks
import numpy as np
import torch._dynamo  # noqa: F401 (an optimizer's first step would import it on every rank)
from sharded_models import outcome
from sharded_resuming import build

import treadle

STEPS = 12
LAYOUTS = [(2, "fsdp"), (2, "tp"), (2, "fsdp"), (4, "fsdp and tp")]


class Killer:
    """After `steps` iterations, it waits for `changes` changes of files or, without, for a time."""

    def __init__(self, rank, steps, changes, seconds):
        self.rank, self.steps, self.changes, self.seconds = rank, steps, changes, seconds

    @treadle.hookimpl
    def before_training(self, trainer):
        self.first = trainer.iteration

    @treadle.hookimpl
    def after_step(self, trainer):
        if (trainer.world.rank, trainer.iteration - self.first) == (self.rank, self.steps):
            if self.changes:
                sys.addaudithook(self.count)
            else:
                threading.Timer(self.seconds, self.kill).start()

    def count(self, event, arguments):
        if event in ("open", "os.rename", "os.remove") and "checkpoints" in str(arguments[0]):
            reads = event == "open" and "partial" not in str(arguments[0])
            self.changes -= not reads
            if not self.changes:
                self.kill()

    def kill(self):
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def life(out, layout, *killers):
    warnings.simplefilter("error")
    trainer = build(out, layout, STEPS, dropout=0.3, keep=2)
    for killer in killers:
        trainer.extend(killer)
    result = outcome(trainer)
    if trainer.world.rank == 0:
        Path(f"{out}.pickle").write_bytes(pickle.dumps(result))


def cut_short(folder):
    """Whether a save, or the pruning after one, was under way."""
    names = [path.name for path in folder.glob("*")]
    stems = [name.partition(".")[0] for name in names]
    return (
        any("partial" in name for name in names)
        or len(set(map(stems.count, stems))) > 1
        or any(f"{stem}.safetensors" not in names for stem in stems)
    )


def soak(kills, seed):
    rng, counts = random.Random(seed), {"kills": 0, "mid_save": 0, "runs": 0}
    for size, layout in itertools.cycle(LAYOUTS):
        if not Path(f"{layout}.pickle").exists():
            assert forked_ranks.finish(forked_ranks.start(size, life, Path(layout), layout))
        out = Path(f"run {counts['runs']}")
        while True:
            changes = rng.choice([0, rng.randint(1, 4), rng.randint(1, 11)])
            killer = Killer(rng.randrange(size), rng.randint(1, 4), changes, rng.uniform(0, 0.2))
            killers = [killer] * (counts["kills"] < kills)
            if forked_ranks.finish(forked_ranks.start(size, life, out, layout, *killers)):
                break
            Path("killed").unlink()  # or the run has failed of itself
            counts["kills"] += 1
            counts["mid_save"] += cut_short(out / "checkpoints")
        Path("killed").unlink(missing_ok=True)
        whole, broken = (
            pickle.loads(Path(f"{name}.pickle").read_bytes()) for name in (layout, out)
        )
        np.testing.assert_equal(broken, whole)
        assert not cut_short(out / "checkpoints")
        counts["runs"] += 1
        if counts["kills"] >= kills:
            return counts


if __name__ == "__main__":
    print(json.dumps(soak(*map(int, sys.argv[1:]))))
