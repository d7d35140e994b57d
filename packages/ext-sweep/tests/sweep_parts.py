"""A tiny experiment for sweeps, which notes each step that it takes."""

import os
import time
import warnings
from pathlib import Path

import treadle
from treadle.testing import tiny_trainer


def build(lr: float = 0.05, momentum: float = 0.5, data: Path | None = None):
    assert data is None or data.read_text() == "rows"
    if momentum < 0:
        raise RuntimeError("the momentum is \x1b[31mnegative")
    if momentum == 9:
        os._exit(3)
    trainer = tiny_trainer(plugins=[Steps(lr)])
    trainer.updater.set_hyperparameter("momentum", momentum)
    return trainer


class Steps:
    """Lowers the rate over the budget. Waits at iteration 6 while the file `hold-RUN` exists."""

    def __init__(self, lr):
        self.lr = lr

    @treadle.hookimpl
    def before_step(self, trainer):
        done = float(trainer.progress(trainer.budget.unit) / trainer.budget.amount)
        trainer.updater.set_hyperparameter("lr", self.lr * (1 - done))

    @treadle.hookimpl
    def after_step(self, trainer):
        if trainer.out.name.startswith("trial"):
            with open("steps", "a") as file:
                print(trainer.out.name, trainer.iteration, file=file)
        hold = Path(f"hold-{trainer.out.name}")
        while trainer.iteration == 6 and hold.exists() and not trainer.stop_signal:
            time.sleep(0.02)


class Tracker:
    """Its service is out of reach while the file `down` exists."""

    external = True

    @treadle.hookimpl
    def finalize(self, trainer):
        if Path("down").exists():
            message = f"tracker is not up to date: see {trainer.out}"
            warnings.warn(message, treadle.TreadleWarning, stacklevel=1)
        else:
            (trainer.out / "sent").write_text(str(trainer.iteration))


class Score:
    @treadle.hookimpl
    def on_report(self, trainer):
        if self.trigger(trainer) or trainer.is_last:
            with trainer.isolated():
                reports = trainer.observe(next(iter(trainer.eval_data["validation"])), "validation")
            trainer.log.record({key: report.value for key, report in reports.items()})

    def __init__(self):
        self.trigger = treadle.Trigger("1 epoch")
