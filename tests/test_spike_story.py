"""docs/guides/spike.md does what it shows, and a replay works on every engine."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from test_docs import blocks
from test_torch_ranks import torchrun

import treadle
from treadle._cli import main

ROOT = Path(__file__).parents[1]


def shape_of(text):
    """Fractions depend on the machine's rounding, and widths on those."""
    return " ".join(re.sub(r"\d+\.\d+|\d+:\d\d:\d\d", "#", text).split())


def test_the_pages_commands_print_what_it_shows_and_end_in_a_clean_curve(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/spike", tmp_path / "spike"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("MPLBACKEND", "agg")
    session = "".join(blocks(ROOT / "docs/guides/spike.md", "console")).replace("\\\n", "")
    for command, *shown in map(str.splitlines, session.split("$ ")[1:]):
        program, *arguments = shlex.split(command)
        if program == "treadle":
            assert main(arguments) == (arguments[0] == "diff")  # each logs its own plugin's skips
        elif arguments[0] == "-c":
            exec(arguments[1], {})
        else:
            runpy.run_path(arguments[0])
        printed = shape_of("".join(capsys.readouterr()))
        assert [line for line in shown if shape_of(line) not in printed] == [], printed
    before, after = (
        [row["validation/main/loss"] for row in treadle.read_log(log) if row["iteration"] % 5 == 0]
        for log in ("result/log.1.jsonl", "result")
    )
    assert before[:24] == after[:24] and max(before[24:]) > 50 and max(after[24:]) < 0.4
    assert Path("curves.png").stat().st_size


def digits(engine, out, *changes):
    changes = [f"experiment.factory={engine}:build", "plugins.print=false", *changes]
    changes += ["budget=50 iterations", "plugins.checkpoint.trigger=20 iterations"]
    changes += ["plugins.monitor.trigger=2 iterations", "plugins.dump-graph=false"]
    changes += ["plugins.spike-guard={}", "plugins.skip-steps.iterations=[43]"]
    config = str(ROOT / "examples/digits/train.toml")
    return [config, "--out", str(out), *(f"--set={each}" for each in changes)]


LOOKING = ["plugins.probe={}", "plugins.statistics={}", "plugins.nan-guard={}"]
LOOKING += ["plugins.graph={use='dump-graph', root='main/loss', picture=false}"]


def assert_it_looked(folder, batch):
    rows = [row for row in treadle.read_log(folder) if any(key.startswith("probe/") for key in row)]
    assert [row["iteration"] for row in rows] == [45, 46, 47, 48, 49, 50]
    assert np.load(folder / "batches" / batch)["0"].shape[1] == 64
    return (folder / "cg.dot").read_text()


@pytest.mark.parametrize(
    "engine", ["digits", "digits_torch", pytest.param("digits_jax", marks=pytest.mark.slow)]
)
def test_a_replay_across_an_epochs_end_is_faithful_on_each_engine(engine, tmp_path, capsys):
    assert main(["run", *digits(engine, tmp_path / "run")]) == 0
    replay = ["replay", "--iterations=45..50", f"--output={tmp_path / 'again'}"]
    assert main([*replay, *digits(engine, tmp_path / "run", *LOOKING)]) == 0
    assert "and its weights at iteration 50" in capsys.readouterr().out
    graph = assert_it_looked(tmp_path / "again", "batch-45.npz")
    assert re.search(r"\b30\D{1,3}64\b", graph)  # that step's batch is the epoch's short last one


@pytest.mark.slow
def test_a_replay_under_torchrun_is_faithful(tmp_path):
    torchrun(2, "-m", "treadle", "run", *digits("digits_torch", tmp_path / "run"))
    replay = ["-m", "treadle", "replay", "--iterations=45..50", f"--output={tmp_path / 'again'}"]
    said = torchrun(2, *replay, *digits("digits_torch", tmp_path / "run", *LOOKING))
    assert said.count("Faithful: it matches 5 rows of the original's log and its weights") == 1
    assert_it_looked(tmp_path / "again", "batch-45-rank-1.npz")


def test_diff_and_rewind_read_sharded_checkpoints(tmp_path, capsys):
    stored = ROOT / "tests/fixtures/run-v2/torch"
    copy = shutil.copytree(stored, tmp_path / "copy")
    assert main(["diff", str(stored), str(copy)]) == 0
    assert "Weights at iteration 4: the same" in capsys.readouterr().out
    assert main(["diff", str(stored), str(stored.with_name("jax"))]) == 1
    assert main(["rewind", str(copy), "4"]) == 0 and len(list(copy.glob("*/*.safetensors"))) == 3
    assert main(["rewind", str(copy), "0"]) == 0 and len(list(copy.glob("*/*.set-aside-1"))) == 3
