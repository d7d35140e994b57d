"""Two one-thread ranks under `fully_shard`: a step, and saving and loading a 1 GB state.

The step is raced against a hand-written loop, with `ddp.py`'s network, data and method. The save
and the load are raced against `torch.distributed.checkpoint`, on 84 million parameters with Adam.
A save's figure is how long it blocks the loop. Treadle's load is all that a resume adds to a run's
start, checksums included; the peer's is its `load` call alone, into tensors that exist already.
A second row adds the peer's calls that make those tensors and hand them to the optimizer.
Files come from the page cache, and both sides reuse memory that the round before has freed. On some
virtual machines the first touch of memory costs more than the load, so a third row has Treadle's
first load in a new process. Memory is rank 0's peak above the imports', on Linux only.
It needs two idle cores, and 3 GB each of memory and of disk.
"""

import gc
import itertools
import os
import re
import shutil
import statistics
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import harness

# isort: split
import ddp
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import treadle
import treadle_torch
from treadle_checkpoint import Checkpoint

WIDTH, LAYERS = 2048, 20
STATE = 3 * 4 * LAYERS * WIDTH * (WIDTH + 1)  # bytes: the weights, and two moments


def shard(model: nn.Module) -> nn.Module:
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer)
    return fully_shard(model)


def step(folder: Path) -> list[tuple[str, ...]]:
    *case, bar = ddp.CASES[0]
    contenders = {
        "hand": ddp.by_hand(*case, shard=shard),
        "treadle": ddp.by_treadle(folder / "step", *case, shard=shard),
    }
    return [row("A step; the peer is a hand-written loop", harness.race(contenders, rounds=9), bar)]


def row(name: str, times: dict[str, float], bar: float | None) -> tuple[str, ...]:
    theirs, ours = times.values()
    return name, *map(harness.seconds, (theirs, ours)), harness.bar(ours / theirs, at_most=bar)


def large(out: Path, *plugins: object) -> treadle.Trainer:
    gc.collect()  # or dead trainers pile up, and are freed on either side's clock
    with torch.device("meta"):
        model = shard(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))))
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 1e-4)
    updater = treadle_torch.StandardUpdater(model, torch.optim.Adam(model.parameters()), F.mse_loss)
    data = treadle.SerialIterator((torch.ones(2, WIDTH), torch.ones(2, WIDTH)), 1)
    return treadle.Trainer(updater, data, "1 iteration", out=out, plugins=plugins)


def their_state(trainer: treadle.Trainer) -> dict[str, object]:
    parts = get_state_dict(trainer.updater.model, trainer.updater.optimizer)
    return dict(zip(("model", "optimizer"), parts, strict=True))


def resident() -> float:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else float("nan")


def save(folder: Path) -> list[tuple[str, ...]]:
    (trainer := large(folder / "ours")).run()
    trainer.updater.optimizer.zero_grad()
    checkpoint, turns = trainer.extend(Checkpoint("1 iteration", keep=1)), itertools.count()

    def theirs() -> float:
        if trainer.world.rank == 0:
            shutil.rmtree(folder / "theirs", ignore_errors=True)
        dist.barrier()
        start = harness.clock()
        saving = dcp.async_save(their_state(trainer), checkpoint_id=folder / "theirs")
        seconds = harness.clock() - start
        saving.result()
        return seconds

    def ours() -> float:
        trainer.iteration = 1 + next(turns)
        dist.barrier()
        start = harness.clock()
        checkpoint.after_iteration(trainer)
        seconds = harness.clock() - start
        checkpoint.after_training(trainer)
        return seconds

    # The hooks are called by hand, since a step of this model would take most of the time.
    trainer.budget = None
    with trainer.prepared():
        checkpoint.claim_out(trainer, restart=False)
        tracemalloc.start()  # it sees NumPy's arrays, which are all that a save makes
        ours()
        added = harness.bar(tracemalloc.get_traced_memory()[1] / STATE, at_most=1.0)
        tracemalloc.stop()
        times = harness.race({"theirs": theirs, "ours": ours}, rounds=3)
    memory = ("Memory that saving adds, as a share of the state", "", added, "")
    return [row("A save blocks; the peer is `async_save`", times, 1.0), memory]


class Stopwatch:
    @treadle.hookimpl
    def claim_out(self) -> None:
        dist.barrier()
        self.start = harness.clock()

    @treadle.hookimpl
    def before_training(self) -> None:
        self.seconds = harness.clock() - self.start


def load(folder: Path) -> list[tuple[str, ...]]:
    def ours() -> float:
        large(folder / "ours", watch := Stopwatch(), Checkpoint(keep=1)).run()
        return watch.seconds

    def theirs() -> float:
        trainer = large(folder / "other")
        model, optimizer = trainer.updater.model, trainer.updater.optimizer
        dist.barrier()
        start = harness.clock()
        state = their_state(trainer)
        seconds = harness.timed(lambda: dcp.load(state, checkpoint_id=folder / "theirs"))()
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        resumes.append(harness.clock() - start)
        return seconds

    resumes: list[float] = []
    import torch._dynamo  # noqa: F401 (an optimizer's constructor would, in the part that is measured)

    before = resident()
    first = ours()
    share = harness.bar((resident() - before) / STATE, at_most=1.0)
    times = harness.race({"theirs": theirs, "ours": ours}, rounds=3)
    memory = ("Peak memory of a resume, as a share of the state", "", share, "")
    whole = times | {"theirs": statistics.median(resumes[1:])}
    return [
        row("A load; the peer is `load`", times, 1.2),
        row("The same, with `get_state_dict` and `set_state_dict`", whole, None),
        row("A new process's first load; the peer is `load`", times | {"ours": first}, None),
        memory,
    ]


if __name__ == "__main__":
    if "RANK" in os.environ:
        folder, *names = sys.argv[1:]
        world = treadle_torch.join()
        parts: list[Callable[[Path], list[tuple[str, ...]]]] = [globals()[name] for name in names]
        rows = [each for part in parts for each in part(Path(folder))]
        if world.rank == 0:
            harness.table(("Two ranks", "Peer", "Treadle", "Ratio"), rows)
    else:
        with tempfile.TemporaryDirectory() as out:
            ddp.torchrun(__file__, out, "save", "step")
            ddp.torchrun(__file__, out, "load")  # in new processes, whose peak is the resume's
