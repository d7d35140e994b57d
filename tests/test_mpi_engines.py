"""The NumPy and JAX engines under mpiexec, with real processes."""

import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import treadle

CONFIG = """
seed = 0
budget = "4 epochs"
experiment.factory = "mpi_ranks:build"
[plugins]
mpi = {}
monitor.trigger = "2 iterations"
evaluate = {}
checkpoint = { trigger = "4 iterations", background = false, save_separately = ["model"] }
kill.use = "mpi_ranks:Kill"
"""
each_engine = pytest.mark.parametrize("engine", ["numpy", "jax"])


@pytest.fixture
def mpiexec(tmp_path):
    """Run the config in each folder named, with that folder's changes, in one job."""
    (tmp_path / "train.toml").write_text(CONFIG)

    def mpiexec(ranks, succeeds=True, **runs):
        lines = [
            shlex.join(["run", "train.toml", "--out", out, *(f"--set={each}" for each in changes)])
            for out, changes in runs.items()
        ]
        launcher = [Path(sysconfig.get_path("scripts"), "mpiexec"), "-n", str(ranks)]
        job = subprocess.run(
            [*launcher, sys.executable, Path(__file__).with_name("mpi_ranks.py"), *lines],
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert (job.returncode == 0) == succeeds, job.stderr
        return job.stderr

    return mpiexec


def log(out):
    return [row | {"elapsed": 0} for row in treadle.read_log(out)]


def assert_same(one, other, tolerance):
    assert log(one) == [pytest.approx(row, rel=0, abs=tolerance) for row in log(other)]
    first, second = (load_file(max(out.rglob("*model*.safetensors"))) for out in (one, other))
    assert first and first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance)


@each_engine
def test_two_ranks_of_16_equal_one_process_of_32(engine, mpiexec, tmp_path):
    cases = {"uneven": "examples=75", "empty": "examples=65", "accumulated": "accumulate=2"}
    for ranks in (1, 2):
        common = [f"experiment.engine={engine}", f"experiment.batch_size={32 // ranks}"]
        mpiexec(ranks, **{f"{k}{ranks}": [*common, f"experiment.{v}"] for k, v in cases.items()})
    for case in cases:
        assert_same(tmp_path / f"{case}1", tmp_path / f"{case}2", 1e-5)


@each_engine
def test_a_rank_killed_in_mid_epoch_ends_as_if_unbroken(engine, mpiexec, tmp_path):
    noisy = [f"experiment.engine={engine}", "experiment.noisy=true"]
    mpiexec(2, succeeds=False, whole=noisy, broken=[*noisy, "plugins.kill.at=6"])
    assert log(tmp_path / "broken")[-1]["iteration"] == 4
    assert "checkpoint-00000004" in mpiexec(2, broken=noisy)
    assert_same(tmp_path / "whole", tmp_path / "broken", 0)


def test_another_number_of_ranks_goes_on_and_says_what_is_not_exact(mpiexec, tmp_path):
    mpiexec(2, two=["budget=4 iterations"], whole=[])
    assert "had 2 ranks and now has 3" in mpiexec(3, two=[])
    assert log(tmp_path / "two")[:3] == log(tmp_path / "whole")[:3]
    assert log(tmp_path / "two")[-1]["epoch"] == 4


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_no_padding_is_counted_keys_merge_and_all_stop_together(ranks, mpiexec, tmp_path):
    changes = ["experiment.factory=mpi_ranks:one_to_five", "plugins.checkpoint={}"]
    mpiexec(ranks, out=[*changes, "plugins.evaluate.trigger=2 iterations"])
    row = log(tmp_path / "out")[0]
    assert row["v/main/value"] == 3.0
    assert [row[f"main/only{rank}"] for rank in range(ranks)] == [7.0] * ranks
    assert max((tmp_path / "out/checkpoints").iterdir()).name == "checkpoint-00000005.safetensors"
