"""A million steps: does memory stay flat, and speed steady?

A step only reports three scalars, so nothing hides what the loop and its plugins cost. One monitor
writes a row every 100 steps and another keeps a single window open for the whole run. `evaluate`,
`timing`, `print`, `progress`, `plot`, `tensorboard` and `checkpoint` run too, with the terminal's
output thrown away. The run is cut into tenths, of which the first warms up. Memory is the resident
size, read from Linux's /proc. Speed is the median time of a tenth's blocks of 1,000 steps, over
that of a fixed piece of Python timed after each block, which takes out the machine's own drift.
"""

import contextlib
import os
import statistics
import tempfile
from pathlib import Path

import harness

import treadle
import treadle_monitoring as watch
from treadle_checkpoint import Checkpoint

STEPS, BLOCK = 1_000_000, 1_000


class Reporting(treadle.Updater):
    def update(self, batch):
        treadle.report({"loss": 1 / (batch + 1), "accuracy": 0.5, "size": 2.0})

    evaluate = update

    def state_dict(self):
        return {}


class Meter:
    def __init__(self):
        self.blocks, self.memory = [], []
        self.yardstick = harness.timed(lambda: [{"x": i} for i in range(2000)])

    @treadle.hookimpl
    def before_training(self, trainer):
        self.began = harness.clock()

    @treadle.hookimpl
    def after_iteration(self, trainer):
        if trainer.iteration % BLOCK == 0:
            self.blocks.append((harness.clock() - self.began, self.yardstick()))
            if trainer.iteration % (STEPS // 10) == 0:
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                self.memory.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
            self.began = harness.clock()


def main():
    meter = Meter()
    with (
        tempfile.TemporaryDirectory() as out,
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        plugins = [
            watch.TrainingDataMonitoring(trigger="100 iterations"),
            watch.Evaluator(),
            watch.Timing(),
            watch.Print(),
            watch.Progress(trigger="0.1 seconds"),
            watch.Plot("main/loss", trigger=[]),  # it gathers all along, and draws at the end
            watch.TensorBoard(),
            Checkpoint("5 epochs"),
            meter,
        ]
        budget, streams = (STEPS, "iteration"), {"validation": range(10)}
        trainer = treadle.Trainer(
            Reporting(), range(10_000), budget, out=out, eval_data=streams, plugins=plugins
        )
        trainer.extend(watch.TrainingDataMonitoring(trigger=budget, prefix="whole"), "whole")
        trainer.run()

    size = len(meter.blocks) // 10
    second, last = meter.blocks[size : 2 * size], meter.blocks[-size:]
    steps = [statistics.median(spent for spent, _ in part) / BLOCK for part in (second, last)]
    early, late = (statistics.median(a / b for a, b in part) for part in (second, last))
    before, after = meter.memory[1], meter.memory[-1]
    harness.table(
        [f"A run of {STEPS:,} steps", "second tenth", "last tenth", "ratio"],
        [
            ["time a step", *map(harness.seconds, steps), harness.bar(late / early, at_most=1.1)],
            [
                "resident memory",
                f"{before:.1f} MiB",
                f"{after:.1f} MiB",
                harness.bar(after / before, at_most=1.02),
            ],
        ],
    )


if __name__ == "__main__":
    main()
