"""What a tracker costs the loop, for a row of ten values.

Every step logs ten floats and does nothing else, 20,000 times. The steps are timed from when the
tracker has been reached, so its sender is at work on another core all the while. The cost is the
time over that of the same loop without the plugin. MLflow has its own server on loopback, with
SQLite, and W&B is offline. The peers are the clients' own calls, made from the loop for 300 rows.
"""

import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import harness

os.environ |= {"DO_NOT_TRACK": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ |= {"MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline", "WANDB_SILENT": "true"}

import mlflow
import wandb

import treadle
from treadle_tracking import MLflow, WandB

STEPS, PEER_STEPS, KEYS = 20_000, 300, [f"main/value{n}" for n in range(10)]


def row(step: int) -> dict[str, float]:
    return dict.fromkeys(KEYS, 1 / (step + 1))


class Logging(treadle.Updater):
    def update(self, batch: int) -> None:
        self.trainer.log.record(row(batch))


class Clock(logging.Handler):
    """Waits for the sender to say where the run is, and then times the steps."""

    def __init__(self, waits: bool) -> None:
        super().__init__()
        self.waits, self.reached = waits, threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        self.reached.set()

    @treadle.hookimpl
    def before_epoch(self) -> None:
        if self.waits:
            self.reached.wait()
            time.sleep(0.9)  # it looks at the log once a second
        self.seconds = -harness.clock()

    @treadle.hookimpl
    def after_epoch(self) -> None:
        self.seconds += harness.clock()


def ours(*trackers: object) -> float:
    logger, clock = logging.getLogger("treadle"), Clock(waits=bool(trackers))
    logger.handlers, logger.propagate = [clock], False
    logger.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as out:
        plugins = [*trackers, clock]
        treadle.Trainer(Logging(), range(STEPS), "1 epoch", out=out, plugins=plugins).run()
    return clock.seconds / STEPS


def peer(log: Callable[[dict[str, float], int], object]) -> Callable[[], float]:
    steps = itertools.count()
    return harness.timed(
        lambda: [log(row(step), step) for step in itertools.islice(steps, PEER_STEPS)], PEER_STEPS
    )


@contextmanager
def server(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={address[1]}"]
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(address):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    warnings.filterwarnings("ignore", ".* is not up to date")  # the end does not wait here
    with tempfile.TemporaryDirectory() as folder, server(folder) as uri:
        client = mlflow.MlflowClient(uri)
        run = client.create_run("0").info.run_id

        def log_batch(values: dict[str, float], step: int) -> None:
            client.log_batch(
                run, [mlflow.entities.Metric(*each, 0, step) for each in values.items()]
            )

        settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
        with wandb.init(dir=folder, settings=settings) as theirs:
            peers = {"MLflow": peer(log_batch)(), "W&B": peer(theirs.log)()}
        wait = "0.01 seconds"
        contenders = {
            "none": ours,
            "MLflow": lambda: ours(MLflow(uri, wait=wait)),
            "W&B": lambda: ours(WandB(wait=wait)),
        }
        times = harness.race(contenders, rounds=3)
    harness.table(
        ["Tracker", "Step without", "Step with", "Cost in µs", "The client's own call"],
        [
            [
                name,
                *map(harness.seconds, (times["none"], times[name])),
                harness.bar(1e6 * (times[name] - times["none"]), at_most=50, digits=1),
                harness.seconds(seconds),
            ]
            for name, seconds in peers.items()
        ],
    )


if __name__ == "__main__":
    main()
