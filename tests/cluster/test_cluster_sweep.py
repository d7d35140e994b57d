"""`treadle sweep` on a real SLURM, through submitit."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jobs import configure, outcome, until
from test_cluster_slurm import slurm  # noqa: F401 (a fixture)

SWEEP = """
config = "train.toml"
goal = { min = "main/loss" }
seeds = [0, 1]
jobs = 2
[slurm]
time = "1:00:00"
cpus-per-task = 2
"""


@pytest.fixture
def cluster(slurm):  # noqa: F811
    return slurm


def test_a_sweep_outlives_its_own_kill_a_time_limit_and_a_cancelled_job(cluster, tmp_path):
    folder = configure(tmp_path / "a folder", "on_numpy", trigger='"20 iterations"')
    (folder / "sweep.toml").write_text(SWEEP)
    (folder / "hold").touch()
    runs = [folder / f"sweep/trial-000-seed-{seed}" for seed in (0, 1)]

    def sweep():
        script = 'echo $$ > "$0/pid"; exec treadle sweep "$0/sweep.toml" > "$0/said" 2>&1'
        cluster("bash", "-c", script, folder)

    def said():
        return (folder / "said").read_text() if (folder / "said").exists() else ""

    def jobs():
        shown = cluster("squeue", "--noheader", "--sort=j", "--format=%i %C %l")
        return [line.split() for line in shown.splitlines()]

    def held(run):
        return (run / "log.jsonl").exists() and '"iteration": 11' in (run / "log.jsonl").read_text()

    with ThreadPoolExecutor(1) as pool:
        try:
            first = pool.submit(sweep)
            until(lambda: all(map(held, runs)) or first.done(), said)
            before = jobs()
            assert [each[1:] for each in before] == [["2", "1:00:00"]] * 2, said()
            cluster("bash", "-c", 'kill -9 "$0"', (folder / "pid").read_text().strip())
            assert first.exception()
            (folder / "said").unlink()

            second = pool.submit(sweep)
            until(lambda: "Training" in said() or second.done(), said)
            assert jobs() == before
            cluster("scancel", "--signal=USR2", before[0][0])  # as SLURM does before the limit
            cluster("scancel", before[1][0])
            until(lambda: ("new job" in said() and "failed" in said()) or second.done(), said)
        finally:
            (folder / "hold").unlink()
    assert second.exception().returncode == 1 and "seed-1 failed: stopped by SIGTERM" in said()
    sweep()
    assert "1 run done earlier" in said() and "±" in said() and not jobs()

    for seed, run in enumerate(runs):
        assert len(list(run.glob("slurm/*_submission.sh"))) == 2
        assert (run / "output.txt").read_text().count("resuming at iteration") == 1
        assert json.loads((run / "scores.json").read_text())["end"]["iteration"] == 60
        whole, swept = tmp_path / f"whole-{seed}", tmp_path / f"swept-{seed}"
        cluster(
            "treadle", "run", folder / "train.toml", f"--set=seed={seed}", f"--out={whole}/result"
        )
        swept.mkdir()
        Path(swept, "result").symlink_to(run)
        assert outcome(swept) == outcome(whole)


def test_a_misspelt_option_of_sbatch_fails_before_any_trial(cluster, tmp_path):
    configure(tmp_path, "on_numpy")
    (tmp_path / "sweep.toml").write_text(SWEEP + 'partiton = "all"')
    with pytest.raises(subprocess.CalledProcessError) as failure:
        cluster("bash", "-c", 'treadle sweep "$0" 2>&1', tmp_path / "sweep.toml")
    assert failure.value.returncode == 2 and "--partiton" in failure.value.output
    assert not list(tmp_path.glob("sweep/trial*"))
