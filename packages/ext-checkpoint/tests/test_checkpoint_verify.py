"""`treadle verify`, with its real processes and kills."""

import tempfile
from pathlib import Path

import pytest
from checkpoint_experiments import config
from checkpoint_parts import contents

from treadle._cli import main


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    """It gives the exit code, the marks of the four verdicts, and all the words."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def verify(*arguments):
        code, (out, err) = main(["verify", *arguments]), capsys.readouterr()
        marks = [line[:9].strip() for line in out.splitlines()]
        marks = [mark for mark in marks if mark in ("ok", "FAILED", "unknown", "skipped")]
        assert not list(Path("temporary").iterdir())
        return code, " ".join(marks), " ".join((out + err).split())

    return verify


def test_a_sound_experiment_passes_and_its_folder_and_services_are_left_alone(verify):
    path = config("Loss", "Score", "Follow", "Clamp", "Uploads", more="[plugins.checkpoint]")
    assert main(["run", path, "--set", "budget=3 iterations"]) == 0
    Path("uploaded").unlink()
    before = contents(Path())
    code, marks, said = verify(path)
    assert (code, marks) == (0, "ok ok ok ok") and contents(Path()) == before
    assert "inside an epoch (after iteration 6)" in said and "epoch (after iteration 4)" in said
    assert "Left on: Follow, which changes hyperparameters/lr in before_step" in said
    assert "Left on: Clamp, which changes main/bias in after_step" in said
    assert "outside the run's folder: Uploads" in said and "ignored: process." in said


def test_a_second_pass_is_reached_in_data_that_is_too_long_to_read(verify):
    code, marks, said = verify(config(data="ForgetsItsPasses", budget="1 epoch"))
    assert (code, marks) == (1, "ok FAILED FAILED ok")
    assert "In iteration 5, the batch differs" in said and "the data has state" in said
    assert "its own last batches are not checked" in said and "one is added" in said


def test_the_datas_own_end_is_reached_where_it_is_quick_to_read(verify):
    code, marks, said = verify(config(data="StaysAtItsEnd"), "--iterations", "6")
    assert (code, marks) == (1, "ok ok FAILED ok") and "In iteration 3, the batch differs" in said


def test_a_generator_has_no_second_epoch_to_resume_in(verify):
    assert verify(config(data="generator", budget="40 iterations"))[:2] == (0, "ok ok skipped ok")


def test_a_plugins_forgotten_counter_is_named(verify):
    code, marks, said = verify(config("WarmUp"))
    assert (code, marks) == (1, "ok FAILED FAILED ok")
    assert "In iteration 7, the weights differ: main/weight, main/bias" in said
    assert "WarmUp.steps is not restored: after iteration 7 it is 7 in the unbroken run" in said


def test_state_that_is_lost_fails_before_it_changes_a_weight(verify):
    code, marks, said = verify(config("Resets"))
    assert (code, marks) == (1, "ok FAILED FAILED ok")
    assert "state differs: plugins/Resets/count (7 against 1)" in said


def test_a_run_that_does_not_repeat_is_told_from_one_that_resumes_wrongly(verify):
    code, marks, said = verify(config(seed=""))
    assert (code, marks) == (1, "FAILED ok ok unknown") and "the config has no seed" in said
    code, marks, said = verify(config(data="Unseeded"))
    assert (code, marks) == (1, "FAILED ok ok unknown")
    assert "In iteration 1, the batch differs" in said and "generator data/rng is made" in said


def test_observers_that_disturb_the_run_are_named_among_plugins_that_steer_it(verify):
    path = config("Loss", "Follow", "Score", "ClampThatClaimsToObserve")
    code, marks, said = verify(path, "--set", "plugins.Score.isolated=false")
    assert (code, marks) == (1, "ok ok ok FAILED") and "In iteration 1, the weights differ" in said
    assert "ClampThatClaimsToObserve changes main/bias in after_step" in said
    assert "Follow" not in said
    assert "the plugin Score draws from the random generator numpy in on_report" in said


def test_an_experiment_that_cannot_run_gives_its_own_error(verify):
    code, _, said = verify(config(), "--set", "experiment.dat=1")
    assert code == 2 and "Did you mean 'data'?" in said
    code, _, said = verify(config("Crashes"))
    assert code == 1 and "RuntimeError: planted \\x1b[2J" in said
    assert verify(config(), "--iterations", "5")[0] == 2
