"""The loop's own cost a step, beside pytorch-ignite's and pytorch-pfn-extras', and import time.

The step does nothing, or reports three Python floats, over a list of 1,000 batches for 20 epochs.
Building the trainer is not timed; starting and ending the run is. Both sides of the last race
average the three values and append a JSON line every 100 steps, and have a checkpoint that never
falls due (Treadle's writes one at the end all the same, which is counted). Imports are timed in
fresh processes, from after the interpreter's start.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable

import harness

# isort: split
import pytorch_pfn_extras as ppe
from ignite.engine import Engine, Events
from pytorch_pfn_extras.training import extensions

import treadle
from treadle_checkpoint import Checkpoint
from treadle_monitoring import TrainingDataMonitoring

DATA, EPOCHS = list(range(1000)), 20
STEPS = len(DATA) * EPOCHS


class Idle(treadle.Updater):
    def update(self, batch: int) -> None:
        pass


class Reporting(treadle.Updater):
    def update(self, batch: int) -> None:
        treadle.report({"loss": 0.5, "accuracy": 0.25, "norm": 2.0})

    def state_dict(self) -> dict[str, object]:
        return {}


class Empty:
    @treadle.hookimpl
    def after_step(self, trainer: treadle.Trainer) -> None:
        pass


def ours(updater: treadle.Updater, plugins: Callable[[], list[object]]) -> float:
    with tempfile.TemporaryDirectory() as out:
        trainer = treadle.Trainer(updater, DATA, (EPOCHS, "epoch"), out=out)
        for number, plugin in enumerate(plugins()):
            trainer.extend(plugin, f"plugin-{number}")
        return harness.timed(trainer.run, STEPS)()


def ignite(handlers: int) -> float:
    engine = Engine(lambda engine, batch: None)
    for _ in range(handlers):
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: None)
    return harness.timed(lambda: engine.run(DATA, max_epochs=EPOCHS), STEPS)()


def pfn_extras() -> float:
    with tempfile.TemporaryDirectory() as out:
        manager = ppe.training.ExtensionsManager(
            {}, {}, EPOCHS, iters_per_epoch=len(DATA), out_dir=out
        )
        manager.extend(
            extensions.LogReport(trigger=(100, "iteration"), filename="log.jsonl", append=True)
        )
        manager.extend(extensions.snapshot(), trigger=(10**9, "iteration"))

        def run() -> None:
            while not manager.stop_trigger:
                for _ in DATA:
                    with manager.run_iteration():
                        ppe.reporting.report({"loss": 0.5, "accuracy": 0.25, "norm": 2.0})

        return harness.timed(run, STEPS)()


def monitored() -> list[object]:
    return [TrainingDataMonitoring(trigger="100 iterations"), Checkpoint(trigger="1e9 iterations")]


def import_time(module: str) -> float:
    now = f"time.{harness.clock.__name__}()"
    code = f"import time; start = {now}; import {module}; print({now} - start)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


RACES = [
    ("no plugins", "Ignite", 0.4, lambda: ours(Idle(), list), lambda: ignite(0)),
    (
        "ten empty plugins",
        "Ignite",
        1.0,
        lambda: ours(Idle(), lambda: [Empty() for _ in range(10)]),
        lambda: ignite(10),
    ),
    (
        "three scalars, monitor, idle checkpoint",
        "pytorch-pfn-extras",
        0.7,
        lambda: ours(Reporting(), monitored),
        pfn_extras,
    ),
    ("import", "NumPy", 2, lambda: import_time("treadle"), lambda: import_time("numpy")),
]

if __name__ == "__main__":
    rows = []
    for case, peer, limit, mine, theirs in RACES:
        a, b = harness.race({"treadle": mine, peer: theirs}).values()
        ratio = harness.bar(a / b, at_most=limit)
        rows.append([case, harness.seconds(a), f"{harness.seconds(b)} ({peer})", ratio])
    harness.table(["Case", "Treadle", "Peer", "Ratio"], rows)
