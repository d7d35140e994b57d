import json
import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.numpy

import treadle
from treadle._cli import main
from treadle_sweep import _launchers, _plan, _search
from treadle_sweep._job import store

GOAL = "validation/main/loss"
TOP = f'config = "train.toml"\ngoal = {{ min = "{GOAL}" }}\n'
CONFIG = """
budget = "4 epochs"
[experiment]
factory = "sweep_parts:build"
[plugins.score]
use = "sweep_parts:Score"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("sweep_parts.py"), tmp_path)
    (tmp_path / "train.toml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def sweep(capsys):
    def sweep(text, *flags, code=0, top=TOP):
        Path("sweep.toml").write_text(top + text)
        ended = main(["sweep", "sweep.toml", *flags])
        shown = "".join(capsys.readouterr())
        assert ended == code, shown
        return shown

    return sweep


@pytest.fixture
def instant(monkeypatch):
    """For tests of the choices alone: a job's score is a formula, and jobs end in any order."""

    class Instant:
        limit, backwards = math.inf, False

        def __init__(self, plan):
            self.jobs = []

        def start(self, job):
            self.jobs.append(job)

        def ended(self):
            job = self.jobs.pop(-1 if self.backwards else 0) if self.jobs else None
            if job and job.checks:
                store(job.ending, {"logged": [GOAL]})
            elif job:
                if (left := Instant.limit - 1) < 0:
                    raise KeyboardInterrupt
                Instant.limit, lr = left, float(job.sets[0].partition("=")[2])
                store(job.scores, {"end": {GOAL: abs(math.log(lr / 0.01)), "iteration": 1}})
                Path(job.folder, "log.jsonl").touch()
            return {job.name: ""} if job else {}

        def stop(self):
            pass

    monkeypatch.setattr("treadle_sweep._command.Local", Instant)
    monkeypatch.setattr("treadle_sweep._sweep._TICK", 0)
    return Instant


def steps():
    return Path("steps").read_text().splitlines() if Path("steps").exists() else []


def outcome(run):
    arrays = safetensors.numpy.load_file(max(Path(run).glob("checkpoints/*.safetensors")))
    weights = {key: a.tobytes() for key, a in arrays.items() if "model" in key}
    assert len(weights) == 2
    return weights, [row | {"elapsed": 0} for row in treadle.read_log(run)]


def trials(out="sweep"):
    return json.loads(Path(out, "sweep.json").read_text())["trials"]


def table(shown):
    lines = shown[shown.index("\nrank") :].strip().partition("\n\n")[0].splitlines()[1:]
    return [re.split("  +", line) for line in lines]


def test_a_grid_is_ranked_by_its_mean_over_seeds_and_can_grow(sweep):
    shown = sweep('seeds = [0, 1]\njobs = 2\n[vary]\n"experiment.lr" = [0.001, 0.1]')
    scores = [outcome(f"sweep/trial-001-seed-{seed}")[1][-1][GOAL] for seed in (0, 1)]
    *best, score, iterations = table(shown)[0]
    assert scores[0] != scores[1] and (best, iterations) == (["1", "001", "0.1"], "16")
    expected = [statistics.mean(scores), statistics.stdev(scores)]
    assert list(map(float, score.split("±"))) == pytest.approx(expected, rel=0.01)
    assert "[4/4]" in shown and "warning" not in shown and len(steps()) == 4 * 16

    shown = sweep("seeds = [0]\n[vary]\nexperiment.lr = [0.01, 0.1]")
    assert [row[1:3] for row in table(shown)] == [["001", "0.1"], ["002", "0.01"]]
    assert len(steps()) == 5 * 16


def test_a_promoted_trial_ends_as_the_printed_command_does(sweep):
    Path("train.toml").write_text(CONFIG + "[plugins.checkpoint]\n")
    text = 'jobs = 2\nhalving = ["1.5 epochs", "2 epochs"]\n[vary]\n'
    shown = sweep(text + '"experiment.lr" = [0.001, 0.1, 0.003, 0.03]')
    assert [(row[1], *row[4:]) for row in table(shown)] == [
        ("001", "16"),
        ("003", "8", "stopped at 2 epochs"),
        ("002", "6", "stopped at 1.5 epochs"),
        ("000", "6", "stopped at 1.5 epochs"),
    ]
    assert len(steps()) == len(set(steps())) == 16 + 8 + 6 + 6
    subprocess.run(shown.splitlines()[-1], shell=True, check=True)
    assert outcome("sweep-again/trial-001-seed-0") == outcome("sweep/trial-001-seed-0")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_sweep_goes_on_and_repeats_no_step(sweep, number, code):
    text = '[vary]\n"experiment.lr" = [0.1, 0.05, 0.01]'
    Path("sweep.toml").write_text(TOP + text)
    Path("hold-trial-001-seed-0").touch()
    with subprocess.Popen(
        ["treadle", "sweep", "sweep.toml"],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        while "trial-001-seed-0 6" not in steps():
            assert first.poll() is None
            time.sleep(0.02)
        assert "another run is using" in sweep(text, code=2)
        os.killpg(first.pid, number)
    assert first.returncode == code
    Path("hold-trial-001-seed-0").unlink()
    assert "1 run done earlier" in sweep(text)
    assert len(steps()) == len(set(steps())) == 3 * 16
    sets = ["--set=seed=0", "--set=plugins.checkpoint={}", "--out=whole"]
    subprocess.run(["treadle", "run", "train.toml", *sets], check=True)
    assert outcome("sweep/trial-001-seed-0") == outcome("whole")


def test_a_failed_trial_is_reported_stops_no_other_and_is_tried_again(sweep):
    text = 'jobs = 2\n[vary]\n"experiment.momentum" = [-1, 9, nan, 0.5]'
    shown = sweep(text, code=1)
    assert ["/".join(row[:2]) for row in table(shown)] == ["1/003", "/000", "/001", "/002"]
    assert "RuntimeError: the momentum is \\x1b[31mnegative" in shown and "\x1b" not in shown
    assert "trial-001-seed-0 failed: exited with code 3" in shown and "not finite" in shown
    assert "Traceback" in Path("sweep/trial-000-seed-0/output.txt").read_text()
    parts = Path("sweep_parts.py")
    parts.write_text(parts.read_text().replace("< 0", "< -10").replace("== 9", "== 99"))
    sweep(text)
    assert len(steps()) == 4 * 16


@pytest.mark.parametrize(
    ("top", "text", "said"),
    [
        (TOP, '[vary]\n"experiment.momentun" = [0.1, 0.2]', "Did you mean 'momentum'"),
        (TOP, '[vary]\n"plugins.checkpont.keep" = [1, 2]', "Did you mean 'checkpoint'"),
        (TOP.replace("loss", "los"), "", f"Did you mean '{GOAL}'"),
        (TOP.replace(GOAL, "accuracy"), "", "goal: unknown key 'accuracy'"),
    ],
)
def test_a_misspelt_key_fails_before_any_trial(sweep, top, text, said):
    assert said in sweep(text, code=2, top=top)
    assert not list(Path("sweep").glob("trial*"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sedes = [1]", "Did you mean 'seeds'"),
        ("seeds = 3", "seeds: expected a list"),
        ("seeds = [1, 1]", "seeds: expected a list of different"),
        ("jobs = 0", "jobs: expected a whole number"),
        ('halving = ["2 epochs", "1 epoch"]', "an increasing list"),
        ('halving = ["2 epocs"]', "halving: unknown unit"),
        ('out = "${NOT_SET_ANYWHERE}/x"', "NOT_SET_ANYWHERE"),
        ('extends = "train.toml"', "cannot extend"),
        ("[vary]\njobs = 2", "move it to the top"),
        ("[vary]\nlr = [1, 2]", "a whole key of the config"),
        ("[vary]\nseed = [1, 2]", "write seeds ="),
        ("[vary]\nexperiment.lr = 0.1", "vary.experiment.lr: expected a list"),
        ('[vary]\nexperiment.lr = [1]\n"experiment.lr" = [2]', "varied twice"),
        ("[vary]\nexperiment.lr = { low = 1, high = 2 }", "trials is missing"),
        ("[vary]\nexperiment.lr = { low = 1, hihg = 2 }", "Did you mean 'high'"),
        ("[vary]\nexperiment.lr = { low = 0, high = 2, log = true }", "low > 0"),
        ("[vary]\nexperiment.lr = { low = 0, high = 5, step = 2 }", "leads from low to high"),
        ("[vary]\n" + "".join(f"experiment.a{n} = [0, 1]\n" for n in range(99)), "at most 10,000"),
        ('[slurm]\ncomment = "a\\nb"', "an option of sbatch"),
        ("[slurm]\nntasks = 2", "one task"),
        ("jobs = ", "line 3 is not valid TOML"),
    ],
    ids=lambda each: each[:30],
)
def test_a_wrong_file_is_refused_with_its_cause(sweep, text, said):
    assert said in sweep(text, code=2) and not Path("sweep").exists()


def test_a_runs_warnings_are_shown_and_a_tracker_that_was_down_catches_up_later(sweep):
    Path("train.toml").write_text(CONFIG + '[plugins.tracker]\nuse = "sweep_parts:Tracker"\n')
    text = 'halving = ["1 epoch"]\n[vary]\n"experiment.lr" = [0.1, 0.001]'
    Path("down").touch()
    first = sweep(text)
    assert first.count("tracker is not up to date") == 1 and not list(Path().glob("sweep/*/sent"))
    Path("down").unlink()
    assert table(sweep(text)) == table(first) and len(steps()) == 16 + 4
    assert [each.read_text() for each in sorted(Path().glob("sweep/*/sent"))] == ["16", "4"]
    assert "2 runs done earlier" in sweep(text)


def test_seeds_that_change_nothing_are_pointed_out(sweep, instant):
    shown = sweep('seeds = [0, 1]\n[vary]\n"experiment.lr" = [0.1, 0.2]')
    assert shown.count("the seed seems to have no effect") == 1


def test_a_halving_point_before_the_goal_is_logged_is_named(sweep):
    assert "make the first point of halving later" in sweep('halving = ["2 iterations"]', code=1)


def test_paths_are_relative_to_the_sweeps_file_and_values_stay_text(capsys):
    name = "a b'$(touch x)\".txt"
    Path(name).write_text("rows")
    Path("sweep.toml").write_text(f'{TOP}[vary]\n"experiment.data" = [{json.dumps(name)}]')
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    assert main(["sweep", "../sweep.toml"]) == 0
    subprocess.run(capsys.readouterr().out.splitlines()[-1], shell=True, check=True)
    assert Path("../sweep-again/trial-000-seed-0/log.jsonl").exists() and not Path("../x").exists()


def test_old_scores_are_not_mixed_with_those_of_a_changed_config(sweep, instant):
    text = '[vary]\n"experiment.lr" = [0.1]'
    sweep(text)
    assert "halving was []" in sweep(f'halving = ["1 epoch"]\n{text}', code=2)
    Path("train.toml").write_text(CONFIG.replace("4 epochs", "5 epochs"))
    assert 'budget was "4 epochs" and is now "5 epochs"' in sweep(text, code=2)
    sweep(text, "--allow-changes")
    Path("sweep/sweep.json").unlink()
    assert "runs beside it are unknown" in sweep(text, code=2)


def test_a_config_edited_during_the_sweep_trains_nothing(sweep, monkeypatch):
    start = _launchers.Local.start

    def edit_and_start(self, job):
        if not job.checks:
            Path("train.toml").write_text(CONFIG.replace("4 epochs", "5 epochs"))
        start(self, job)

    monkeypatch.setattr(_launchers.Local, "start", edit_and_start)
    assert "was changed while the sweep ran" in sweep("", code=1) and not steps()


def test_a_search_learns_and_chooses_alike_whatever_the_kills_and_the_timing(sweep, instant):
    text = 'trials = 30\njobs = 3\n[vary]\n"experiment.lr" = { low = 1e-6, high = 1, log = true }\n'
    text += '"experiment.n" = { low = 1, high = 9 }\n"experiment.kind" = ["a", [1], { b = 2 }]'
    sweep(text, "--out=whole")
    instant.backwards = True
    for instant.limit in (4, 9, 7):
        sweep(text, code=130)
    instant.limit = math.inf
    sweep(text)
    assert trials() == trials("whole") and len(trials()) == 30
    misses = [abs(math.log(float(each["experiment.lr"]) / 0.01)) for each in trials()]
    assert statistics.median(misses[20:]) < statistics.median(misses[:10]) / 2
    assert {each["experiment.n"] for each in trials()} <= set("123456789")


def test_a_search_never_repeats_values(sweep, instant, monkeypatch):
    monkeypatch.setattr(_search, "_TRIES", 60)
    text = 'trials = 9\n[vary]\n"experiment.lr" = { low = 0.1, high = 0.4, step = 0.1 }'
    assert "ends after 4 trials" in sweep(text)
    assert sorted(each["experiment.lr"] for each in trials()) == ["0.1", "0.2", "0.3", "0.4"]


def test_slurm_without_submitit_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)
    Path("sweep.toml").write_text(TOP + "[slurm]")
    with pytest.raises(treadle.ConfigError, match=r"ext-sweep\[slurm\]"):
        _launchers.Slurm(_plan.load(Path("sweep.toml"), None))
