"""The plugin under a real mpiexec, with an updater that needs no engine."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import treadle
from treadle.testing import tiny_trainer
from treadle_mpi import MPI

MODEL = """
import os, signal
import numpy as np
import treadle

class Summing(treadle.Updater):
    def update(self, batch):
        trainer, world = self.trainer, self.trainer.world
        if trainer.iteration == 1 and world.rank == 1:
            {
                "raises": lambda: 1 / 0,
                "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "is signalled": lambda: os.kill(os.getpid(), signal.SIGTERM),
                "asks to stop": lambda: trainer.request_stop("rank 1 has had enough"),
            }.get(self.trouble, int)()
        ((batch, examples),) = self.micro_batches(batch)
        (mean,) = world.mean([np.array(np.mean(batch))], examples)
        draws = len(set(world.gather(np.random.rand())))
        trainer.log.record({"mean": mean, "draws": draws, "first": world.broadcast(world.rank + 7)})

def build(trouble: str = ""):
    rank = int(os.environ.get("PMI_RANK", 0))
    if trouble == "cannot build" and rank == 1:
        raise OSError("no data here")
    data = {
        "same data": [np.ones(2)],
        "unequal lengths": [np.ones(2)] * (1 + rank),
        "unequal streams": iter([np.full(2, rank)] * (1 + rank)),
    }.get(trouble) or treadle.SerialIterator(np.arange(1.0, 8), 1)
    updater = Summing()
    updater.trouble = trouble
    return treadle.Trainer(updater, data, "1 epoch")
"""


@pytest.fixture
def mpiexec(tmp_path):
    def mpiexec(ranks, trouble="", plugins="plugins.mpi = {}"):
        (tmp_path / "model.py").write_text(MODEL)
        experiment = f'experiment = {{factory = "model:build", trouble = "{trouble}"}}'
        (tmp_path / "train.toml").write_text(f"seed = 0\n{experiment}\n{plugins}")
        launcher = [Path(sysconfig.get_path("scripts"), "mpiexec"), "-n", str(ranks)]
        command = [*launcher, sys.executable, "-m", "treadle", "run", tmp_path / "train.toml"]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL
        )

    return mpiexec


@pytest.mark.parametrize(("ranks", "means"), [(2, [1.5, 3.5, 5.5, 7]), (3, [2, 5, 7])])
def test_ranks_share_out_the_data_draw_apart_and_write_one_log(mpiexec, tmp_path, ranks, means):
    job = mpiexec(ranks)
    assert job.returncode == 0 and job.stderr.count("finished") == 1, job.stderr
    rows = [(r["mean"], r["draws"], r["first"]) for r in treadle.read_log(tmp_path / "result")]
    assert rows == [(mean, ranks, 7) for mean in means]


@pytest.mark.parametrize(("trouble", "code"), [("asks to stop", 0), ("is signalled", 143)])
def test_one_ranks_stop_is_everyones(mpiexec, trouble, code):
    job = mpiexec(2, trouble)
    assert job.returncode == code and "at iteration 2;" in job.stderr


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("raises", "ZeroDivisionError"),
        ("dies", ""),
        ("cannot build", "no data here"),
        ("unequal lengths", "[1, 2] batches"),
        ("unequal streams", "ended before the others"),
    ],
)
def test_one_ranks_failure_ends_the_job(mpiexec, trouble, message):
    job = mpiexec(2, trouble)
    assert job.returncode != 0 and message in job.stderr and "finished" not in job.stderr


def test_the_same_data_on_every_rank_draws_one_warning(mpiexec):
    assert mpiexec(2, "same data").stderr.count("the same training data") == 1


def test_several_ranks_without_the_plugin_are_an_error(mpiexec, tmp_path):
    job = mpiexec(2, plugins="")
    assert job.returncode == 2 and "[plugins.mpi]" in job.stderr
    assert not (tmp_path / "result").exists()


def test_another_launchers_world_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    trainer = tiny_trainer(out=tmp_path, plugins=[MPI()])
    with pytest.raises(treadle.ConfigError, match="torchrun needs the PyTorch engine"):
        trainer.run()
    trainer.world = world = treadle.World()
    trainer.run()
    assert trainer.world is world and trainer.iteration


def test_without_mpiexec_it_is_a_world_of_one(mpiexec, tmp_path):
    mpiexec(1)
    command = [sys.executable, "-m", "treadle", "run", tmp_path / "train.toml", "--restart"]
    subprocess.run(command, check=True)
    assert [row["mean"] for row in treadle.read_log(tmp_path / "result")] == list(range(1, 8))
    foreign = os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    job = subprocess.run(command, env=foreign, capture_output=True, text=True)
    assert job.returncode == 2 and "MPI sees one" in job.stderr
    assert isinstance(treadle.load_config(tmp_path / "train.toml").plugins["mpi"], MPI)
