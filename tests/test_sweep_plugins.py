"""A sweep with the other packages: schedules, a mirror and the report."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import treadle
from treadle._cli import main
from treadle_sweep import _plan

CONFIG = """
budget = "6 epochs"
experiment.factory = "treadle.testing:tiny_trainer"
[plugins]
monitor.trigger = "3 iterations"
evaluate = {{}}
schedule = {{ kind = "cosine", warmup = "2 iterations" }}
average-weights = {{ decay = 0.5, out_name = "average.npz" }}
checkpoint = {{}}
mirror.url = "{url}"
"""
SWEEP = """
config = "train.toml"
goal = { min = "validation/main/loss" }
seeds = [3, 4]
jobs = 2
halving = ["1 epoch"]
[vary]
"plugins.schedule.start" = [0.001, 0.1]
"""


def outcome(run):
    with np.load(Path(run, "average.npz")) as weights:
        rows = [row | {"elapsed": 0} for row in treadle.read_log(run)]
        return {name: array.tobytes() for name, array in weights.items()}, rows


def test_a_promoted_trial_keeps_its_schedule_and_shows_in_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("copy").mkdir()
    Path("train.toml").write_text(CONFIG.format(url=(tmp_path / "copy").as_uri()))
    Path("sweep.toml").write_text(SWEEP)
    assert main(["sweep", "sweep.toml"]) == 0
    lines = capsys.readouterr().out.splitlines()
    subprocess.run(["bash", "-c", f'"$0" -m {lines[-1]}', sys.executable], check=True)
    assert outcome("sweep/trial-001-seed-3") == outcome("sweep-again/trial-001-seed-3")
    assert len(list(Path("copy").glob("trial-*"))) == 4

    assert main(["report", "sweep"]) == 0
    page = Path("sweep/report.html").read_text("utf-8").partition("<h2>")[0]
    scores = [line.split("  ") for line in lines if "±" in line]
    best, other = (page.index(next(cell for cell in row if "±" in cell).strip()) for row in scores)
    assert best < other < page.index("unfinished")


def test_the_example_is_a_grid_of_18_runs():
    plan = _plan.load(Path(__file__).parents[1] / "examples/digits/sweep.toml", None)
    assert len(plan.grid()) * len(plan.seeds) == 18
