"""`treadle replay`."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoint_experiments import command, config
from checkpoint_parts import contents, files, name, path

import treadle

SAVING = '[plugins.checkpoint]\ntrigger = "10 iterations"\nkeep = "all"'
PROBE = "--set=plugins.probe={use='checkpoint_experiments:Mean', key='seen'}"


@pytest.fixture
def replay(tmp_path, monkeypatch, capsys):
    """A past run of 30 iterations, with a row every third and a checkpoint every tenth."""
    monkeypatch.chdir(tmp_path)
    every = '[plugins.mean]\nuse = "checkpoint_experiments:Mean"\ntrigger = "3 iterations"\n'
    config("Uploads", budget="30 iterations", more=every + SAVING)
    assert command(capsys, "run", "train.toml")[0] == 0
    Path("uploaded").unlink()
    return functools.partial(command, capsys, "replay", "train.toml", "--output", "again")


def test_it_trains_the_range_with_the_added_plugin_and_leaves_a_live_run_alone(replay, capsys):
    before = contents(Path("result"))
    with treadle.files.locked("result"):
        code, said = replay("--iterations", "17..20", PROBE)
    assert code == 0 and "resuming at iteration 10" in said
    assert (
        "Faithful: it matches 3 rows of the original's log and its weights at iteration 20" in said
    )
    assert contents(Path("result")) == before and not Path("uploaded").exists()
    rows = list(treadle.read_log("again"))
    assert [row["iteration"] for row in rows if "seen" in row] == [17, 18, 19, 20]
    assert [row["iteration"] for row in rows if "mean" in row] == [3, 6, 9, 12, 15, 18]
    assert files(Path("again")) == [name(16), name(20)]
    assert command(capsys, "inspect", "again")[0] == 0
    assert command(capsys, "diff", "again", path(Path("result"), 20), "--ignore=seen")[0] == 0
    # Four batches that the run had in its first epoch, and so sixteen different examples.
    kept = [np.load(each)["0"] for each in sorted(Path("again/batches").iterdir())]
    assert len({row.tobytes() for batch in kept for row in batch}) == 16


@pytest.mark.parametrize(("iterations", "start"), [("1..3", 0), ("10..12", 0), ("11..12", 10)])
def test_it_starts_from_the_newest_checkpoint_before_the_range(replay, iterations, start):
    code, said = replay("--iterations", iterations)
    assert code == 0 and "Faithful" in said
    assert ("resuming at iteration 10" if start else "starts from scratch") in said


@pytest.mark.filterwarnings("always::treadle.TreadleWarning")
def test_a_damaged_checkpoint_is_skipped(replay):
    damaged = path(Path("result"), 20)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    code, said = replay("--iterations", "24")
    assert code == 0 and "checksum; skipping it" in said and "resuming at iteration 10" in said
    assert not list(Path("again").glob("failure*"))


def test_a_replay_that_was_refused_can_use_its_folder_again(replay):
    assert replay("--iterations=12", "--set=experiment.data=Huge")[0] == 2
    assert replay("--iterations=12")[0] == 0


def test_a_plugin_that_changes_training_makes_it_unfaithful(replay):
    code, said = replay("--iterations=22..24", "--set=plugins.c.use=checkpoint_experiments:Clamp")
    assert code == 1 and "NOT faithful: at iteration 24, mean was" in said
    assert "plugins.c.use was not set" in said


def test_weights_alone_can_show_that_it_is_unfaithful(replay):
    code, said = replay("--iterations=20", "--set=plugins.c.use=checkpoint_experiments:Clamp")
    assert code == 1 and "weights differ from the original's checkpoint: main/bias" in said


def test_it_says_when_there_is_nothing_to_check_against(replay):
    code, said = replay("--iterations=11")
    assert code == 0 and "Not checked" in said and "next row is at iteration 12" in said


def test_rows_before_the_range_do_not_vouch_for_it(replay):
    code, said = replay("--iterations=16..17", "--set=plugins.c.use=checkpoint_experiments:Clamp")
    assert code == 0 and "Faithful" not in said and "Not checked" in said
    assert "up to iteration 15, it matches 2 rows" in said


def test_it_says_how_far_it_was_checked_and_which_settings_were_left_out(replay):
    code, said = replay("--iterations=14..16", "--set=plugins.Uploads=false")
    assert code == 0 and "Faithful up to iteration 15, and not checked after it" in said
    assert "plugins.Uploads.use was" in said


def test_a_replay_that_crashes_says_how_far_it_was_faithful(replay):
    code, said = replay("--iterations=14", "--set=plugins.c.use=checkpoint_experiments:Crashes")
    assert code == 1 and "planted" in said and "up to iteration 12, it matches 1 row" in said


class HalvesAtTheEnd:
    @treadle.hookimpl
    def after_training(self, trainer):
        trainer.updater.parameters()["main/weight"] /= 2


def test_the_plugins_see_no_ending_before_the_range(replay, capsys):
    ending = f"--set=plugins.end.use={__name__}:HalvesAtTheEnd"
    assert command(capsys, "run", "train.toml", "--out=other", ending)[0] == 0
    code, said = replay("--iterations=14..15", "--out=other", ending)
    assert code == 0 and "Faithful: it matches 2 rows" in said


class ByHand(treadle.Updater):
    weight = np.zeros(2)

    def update(self, batch):
        self.weight = self.weight + np.random.rand(2)


def by_hand():
    return treadle.Trainer(ByHand(), range(5), "20 iterations")


class Draws:
    @treadle.hookimpl
    def after_step(self):
        np.random.rand()


def test_the_weights_of_an_updater_that_names_no_model_are_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mine = config(more=SAVING), f"--set=experiment.factory={__name__}:by_hand"
    assert command(capsys, "run", *mine)[0] == 0
    replay = functools.partial(command, capsys, "replay", *mine, "--iterations=18..20")
    assert "Faithful: it matches the original's weights" in replay("--output=same")[1]
    assert replay("--output=other", f"--set=plugins.d.use={__name__}:Draws")[0] == 1
    assert command(capsys, "diff", "result", "same")[0] == 0
    code, said = command(capsys, "diff", "result", "other")
    assert code == 1 and "Weights at iteration 20: 1 of 1 tensors differ" in said


def test_rows_of_a_plugin_with_other_options_raise_no_alarm(replay):
    code, said = replay("--iterations=19..20", "--set=plugins.mean.trigger=1 iteration")
    assert code == 0 and "matches the original's weights" in said and "trigger: mean." in said


def test_the_debugger_stops_once_before_the_first_step(replay, monkeypatch):
    stops = []

    def debugger():
        seen = sys._getframe(1).f_locals
        stops.append((seen["trainer"].iteration, seen["batch"][0].copy()))

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    assert replay("--iterations=13..15", "--debug")[0] == 0
    ((iteration, x),) = stops
    assert iteration == 12 and np.array_equal(x, np.load("again/batches/batch-13.npz")["0"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--iterations=5..3"], "an increasing range"),
        (["--iterations=0"], "first iteration is 1"),
        (["--iterations=40..41"], "ends at iteration 30"),
        (["--iterations=3", "--output=result"], "new or empty folder"),
        (["--iterations=3", "--output=result/inside"], "leaves untouched"),
        (["--iterations=3", "--out=nowhere"], "no run in"),
        (["--iterations=13", "--set=experiment.data=Huge"], "experiment.data was"),
    ],
)
def test_what_cannot_be_replayed_is_refused(replay, arguments, words):
    before = contents(Path("result"))
    code, said = replay(*arguments)
    assert code == 2 and words in said and contents(Path("result")) == before
