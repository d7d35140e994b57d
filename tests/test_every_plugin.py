"""Every plugin of Treadle's own passes `check_plugin`.

Each is checked alone on each engine only in the long run. By default, those that touch an engine's
arrays are checked on it together.
"""

import itertools
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from treadle.testing import check_plugin

OURS = {
    name
    for path in Path(__file__).parents[1].glob("packages/*/pyproject.toml")
    for name in tomllib.loads(path.read_text())["project"]
    .get("entry-points", {})
    .get("treadle.plugins", ())
}
OFTEN = {"trigger": "3 iterations"}


def factory(name, /, **options):
    return lambda: metadata.entry_points(group="treadle.plugins")[name].load()(**options)


def pictures(trainer):
    return {"noise": np.random.rand(4, 4), "text": f"step {trainer.iteration}"}


MONITORED = {"beside": [factory("monitor", **OFTEN), factory("evaluate")]}
SCORE = "validation/main/loss"
#: For each plugin: its options, and check_plugin's.
CASES = {
    "finish-after": [
        ({"trigger": "7 iterations"}, {}),
        ({"trigger": {"max": "main/loss", "patience": 2}}, MONITORED),
    ],
    "dump-graph": [({"root": "main/loss"}, {})],
    "checkpoint": [
        (OFTEN | {"save_separately": ["model", "log"]}, MONITORED),
        ({"trigger": {"min": SCORE}, "keep": 1, "background": False}, MONITORED),
    ],
    "monitor": [({"trigger": "5 iterations"}, {})],
    "evaluate": [(OFTEN | {"at_start": True, "at_end": True}, {})],
    "probe": [(OFTEN | {"roles": ["tagged", "weight"]}, {})],
    "statistics": [(OFTEN, {})],
    "nan-guard": [({}, {}), ({"skip": True}, {})],
    "skip-steps": [({"iterations": [3, "7..8"]}, {"observer": False})],
    "spike-guard": [({}, {})],
    "timing": [(OFTEN, {"ignore": ["time/*"]})],
    "watchdog": [({}, {})],
    "print": [({}, MONITORED)],
    "progress": [({}, MONITORED)],
    "plot": [({"keys": "main/loss"}, MONITORED)],
    "show": [(OFTEN | {"function": pictures, "at_start": True}, {})],
    "tensorboard": [({}, MONITORED)],
    "provenance": [({}, {})],
    "mlflow": [({"uri": "http://never-asked.invalid"}, MONITORED)],
    "wandb": [({"mode": "offline"}, MONITORED)],
    "schedule": [
        ({"kind": "cosine", "warmup": "2 iterations"}, {"observer": False}),
        ({"kind": "plateau", "max": SCORE, "patience": 1}, MONITORED | {"observer": False}),
    ],
    "average-weights": [({"decay": 0.5, "out_name": "average.npz"}, MONITORED)],
    "mpi": [({}, {})],
    "mirror": [({}, {"beside": [factory("checkpoint", **OFTEN), factory("monitor", **OFTEN)]})],
}


ENGINES = ["numpy", "torch", "jax"]
on_each = pytest.mark.parametrize(
    "engine", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ENGINES)]
)


def check(name, engine, **more):
    for options, how in CASES[name]:
        check_plugin(factory(name, **options, **more), **how, engine=engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_those_that_touch_arrays_keep_the_promises_together_on(engine):
    names = [
        "checkpoint",
        "monitor",
        "evaluate",
        "probe",
        "statistics",
        "nan-guard",
        "average-weights",
    ]
    first, *beside = (factory(name, **CASES[name][0][0]) for name in names)
    check_plugin(first, beside=beside, engine=engine)


def test_every_plugin_has_a_case():
    assert set(CASES) == OURS


@on_each
@pytest.mark.parametrize("name", sorted(OURS - {"mpi", "mirror", "mlflow", "wandb"}))
def test_the_plugin_keeps_treadles_promises(name, engine):
    check(name, engine)


@on_each
def test_mirror_keeps_treadles_promises(tmp_path, engine):
    urls = ((tmp_path / str(number)).as_uri() for number in itertools.count())  # one for each run
    for options, how in CASES["mirror"]:
        check_plugin(
            lambda options=options: factory("mirror", url=next(urls), **options)(),
            **how,
            engine=engine,
        )


@on_each
@pytest.mark.filterwarnings("ignore:.* is not up to date")
@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_tracker_keeps_treadles_promises(name, engine, tmp_path, monkeypatch):
    # Dozens of senders would each import their client. This one idles until it is stopped.
    (tmp_path / "python").write_text("#!/bin/sh\nexec sleep 600\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    check(name, engine, wait="0.001 seconds")


@on_each
def test_mpi_keeps_treadles_promises(engine):
    # MPI starts once in a process and stays, which would disturb the tests that run mpiexec.
    code = f"import test_every_plugin; test_every_plugin.check('mpi', {engine!r})"
    subprocess.run([sys.executable, "-Werror", "-c", code], cwd=Path(__file__).parent, check=True)
