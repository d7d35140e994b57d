"""What mirroring adds to the time for which a save blocks the loop, and to the process's memory.

The state is 400 MB of NumPy arrays, saved in the background, with and without a mirror in another
folder, in turns. The stall is the time in `after_iteration` of the step that saves, plus that of
the later step in which the mirror is told of the file. The run then waits for the upload, as it
would by training. A run's first save, which allocates the buffers, is left out.

Memory is the rise of the process's resident peak during the run, over the state's size. It is read
from /proc, so that part needs Linux.
"""

import re
import statistics
import tempfile
import time
from pathlib import Path

import harness

# isort: split
import numpy as np

import treadle
from treadle_checkpoint import Checkpoint
from treadle_mirror import Mirror

SAVES, ROUNDS = 4, 2


class Still(treadle.Updater):
    def __init__(self):
        self.model = {f"layer{i}": np.full(10**6, i, np.float32) for i in range(100)}

    def update(self, batch):
        pass

    def state_dict(self):
        return {"model": self.model}

    def load_state_dict(self, state):
        self.model = state["model"]


class Before:
    @treadle.hookimpl
    def after_iteration(self):
        self.start = harness.clock()


class After:
    """Asks for a save once the one before is in `copy`, and adds up each one's stall."""

    def __init__(self, before, copy):
        self.before, self.copy, self.stalls = before, copy, []
        self.due, self.heard = True, None

    @treadle.hookimpl(optionalhook=True)
    def checkpoint_saved(self, paths):
        self.heard = paths[-1].name

    @treadle.hookimpl
    def after_iteration(self, trainer):
        spent = harness.clock() - self.before.start
        if self.due:
            self.stalls.append(spent)
            self.due = False
        elif self.heard:
            self.stalls[-1] += spent
            while [path.name for path in self.copy.glob("checkpoints/*")] != [self.heard]:
                time.sleep(0.02)
            time.sleep(0.2)  # for the older file to be freed
            self.due, self.heard = True, None
            if len(self.stalls) == SAVES:
                trainer.request_stop("measured")
        time.sleep(0.02)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(updater, mirrored):
    """The stalls, and the bytes by which resident memory rose."""
    with tempfile.TemporaryDirectory() as folder:
        out, copy = Path(folder, "out"), Path(folder, "copy" if mirrored else "out")
        before = Before()
        after = After(before, copy)
        plugins = [before, Checkpoint(lambda trainer: after.due, 1), after]
        plugins += [Mirror(copy.as_uri())] if mirrored else []
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        start = resident("VmRSS")
        treadle.Trainer(updater, [0], out=out, plugins=plugins).run()
    return after.stalls[1:SAVES], resident("VmHWM") - start


def main():
    updater = Still()
    size = sum(array.nbytes for array in updater.model.values())
    stalls, rises = {False: [], True: []}, {False: [], True: []}
    for mirrored in [False, True] * ROUNDS:
        times, rise = measure(updater, mirrored)
        stalls[mirrored] += times
        rises[mirrored].append(rise / size)
    alone, both = statistics.median(stalls[False]), statistics.median(stalls[True])
    harness.table(
        [f"Saving {size / 1e6:.0f} MB", "Loop blocked", "Ratio", "Extra copies"],
        [
            ("`checkpoint`", harness.seconds(alone), "", f"{rises[False][0]:.2f}"),
            (
                "`checkpoint` and `mirror`",
                harness.seconds(both),
                harness.bar(both / alone, at_most=1.1),
                f"{max(rises[True]):.2f}",
            ),
        ],
    )


if __name__ == "__main__":
    main()
