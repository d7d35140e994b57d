"""How long a save blocks the loop, beside `torch.save`, and how much memory it takes.

The state is 400 MB: a PyTorch model of 32 square layers, and Adam's two moments for it. The stall
is the time from just before the plugin's `after_iteration` to just after it, in a real run that
saves at every step. Between steps the run waits until the file is there, as it would by training,
so that no save waits for the one before. The first save, which allocates the buffers, is shown
apart. `torch.save` writes the same state into the same folder, in turns with Treadle, and is not
made to sync the file, although Treadle does. Treadle copies on up to four threads, as it does for
users; with BENCH_CLOCK=cpu their times are added up.

Memory is the rise of the process's resident peak during a fresh run, over the state's size. It is
read from /proc, so that part needs Linux.
"""

import re
import statistics
import tempfile
import time
from pathlib import Path

import harness

# isort: split
import torch

import treadle
from treadle_checkpoint import Checkpoint
from treadle_torch import TorchUpdater

LAYERS, WIDTH, SAVES = 32, 1021, 8


class Still(TorchUpdater):
    """Only the save is measured, so the step does nothing."""

    def update(self, batch):
        pass


class Before:
    @treadle.hookimpl
    def after_iteration(self):
        self.start = harness.clock()


class After:
    def __init__(self, before, with_peer):
        self.before, self.with_peer, self.stalls, self.peer = before, with_peer, [], []

    @treadle.hookimpl
    def after_iteration(self, trainer):
        self.stalls.append(harness.clock() - self.before.start)
        folder = trainer.out / "checkpoints"
        newest = [f"checkpoint-{trainer.iteration:08d}.safetensors"]
        while [path.name for path in folder.glob("*")] != newest:
            time.sleep(0.02)
        if self.with_peer:
            time.sleep(0.2)  # for the writer to finish deleting the older file
            updater = trainer.updater
            start = harness.clock()
            state = {"model": updater.model.state_dict(), "adam": updater.adam.state_dict()}
            torch.save(state, trainer.out / "peer.pt")
            self.peer.append(harness.clock() - start)
            (trainer.out / "peer.pt").unlink()


def build():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    adam.step()
    updater = Still({"main": model}, {"main": adam})
    updater.model, updater.adam = model, adam
    return updater


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(updater, saves, background, with_peer):
    """The timings, and the bytes by which resident memory rose."""
    before = Before()
    after = After(before, with_peer)
    with tempfile.TemporaryDirectory() as out:
        plugins = [before, Checkpoint("1 iteration", 1, background=background), after]
        # One step more, as a run's last save is never in the background.
        trainer = treadle.Trainer(updater, [0], (saves + 1, "iteration"), out=out, plugins=plugins)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        start = resident("VmRSS")
        trainer.run()
    del after.stalls[-1]
    return after, resident("VmHWM") - start


def main():
    updater = build()
    size = 3 * sum(parameter.nbytes for parameter in updater.model.parameters())
    direct, direct_rise = measure(updater, 2, background=False, with_peer=False)
    behind, behind_rise = measure(updater, SAVES, background=True, with_peer=True)
    peer = statistics.median(behind.peer[1:])
    later, first = statistics.median(behind.stalls[1:]), behind.stalls[0]
    unbuffered = statistics.median(direct.stalls)

    def row(name, stall, rise, at_most=None):
        ratio = harness.bar(stall / peer, at_most=at_most)
        return name, harness.seconds(stall), ratio, f"{rise / size:.2f}"

    harness.table(
        [f"Saving {size / 1e6:.0f} MB", "Loop blocked", "Ratio to `torch.save`", "Extra copies"],
        [
            ("`torch.save`, not synced", harness.seconds(peer), "", ""),
            row("Treadle, from the second save on", later, behind_rise, at_most=0.25),
            row("Treadle, the first save", first, behind_rise),
            row("Treadle, `background = false`", unbuffered, direct_rise),
        ],
    )


if __name__ == "__main__":
    main()
