"""`treadle rewind`."""

import itertools
import json
import os
import shutil

import pytest
from checkpoint_experiments import command
from checkpoint_parts import Crash, contents, files, name, outcome, path, run

import treadle
from treadle_checkpoint import Checkpoint


class Notes:
    @treadle.hookimpl
    def after_step(self, trainer):
        print(trainer.iteration, file=trainer.log.file("notes.txt"))
        if trainer.iteration % 9 == 3:
            trainer.log.attach("step", str(trainer.iteration), "txt")


def train(out, steps):
    return run(out, steps, Notes(), Checkpoint("4 iterations", "all", save_separately=["model"]))


@pytest.fixture
def out(tmp_path):
    train(tmp_path / "out", 14)
    return tmp_path / "out"


def test_the_next_run_goes_on_from_the_checkpoint_and_nothing_is_deleted(out, tmp_path, capsys):
    before = contents(out)
    code, said = command(capsys, "rewind", out, 7)
    assert code == 0 and "to iteration 4" in said
    assert [row["iteration"] for row in treadle.read_log(out)] == [1, 2, 3, 4]
    assert os.listdir(out / "media") == ["step-00000003.txt"]
    assert (out / "media.1/step-00000012.txt").read_text() == "12"
    (line,) = map(json.loads, (out / "rewinds.jsonl").read_text().splitlines())
    assert line.keys() == {"id", "iteration"} and line["iteration"] == 4
    again = train(out, 10)
    assert len(again.updater.seen) == 6 and outcome(again) == outcome(train(tmp_path / "other", 10))
    assert set(before.values()) <= set(contents(out).values())
    assert command(capsys, "rewind", out, 0)[0] == 0
    assert len(train(out, 3).updater.seen) == 3
    assert len({*(out / "rewinds.jsonl").read_text().splitlines()}) == 2


def test_a_plugins_file_is_kept_though_the_log_has_no_later_row(out, capsys):
    log = out / "log.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:12]))
    notes = (out / "notes.txt").read_text()
    assert command(capsys, "rewind", out, 12)[0] == 0
    assert (out / "notes.1.txt").read_text() == notes
    assert "nothing was changed" in command(capsys, "rewind", out, 12)[1]


def test_a_kill_at_any_rename_leaves_the_run_as_it_was_or_rewound(out, tmp_path, capsys):
    before, whole, starts = contents(out), outcome(train(tmp_path / "whole", 16)), []
    for step in itertools.count():
        copy, calls = shutil.copytree(out, tmp_path / str(step)), itertools.count()

        def dying(*paths, rename=os.replace, calls=calls, step=step):
            if next(calls) == step:
                raise Crash
            rename(*paths)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "rename", dying)
            patch.setattr(os, "replace", dying)
            killed = command(capsys, "rewind", copy, 5)[0]
        assert set(before.values()) <= set(contents(copy).values())
        finished = shutil.copytree(copy, tmp_path / f"{step}-finished")
        resumed = train(copy, 16)
        assert outcome(resumed) == whole and len(os.listdir(copy / "media")) == 2
        starts.append(16 - len(resumed.updater.seen))
        assert command(capsys, "rewind", finished, 5)[0] == 0
        assert [each for each in files(finished) if each.endswith("safetensors")][-1] == name(4)
        if not killed:
            break
    assert set(starts) == {14, 4} and len(starts) > 8


@pytest.mark.filterwarnings("always::treadle.TreadleWarning")
def test_it_goes_past_a_damaged_checkpoint(out, capsys):
    path(out, 8).write_bytes(path(out, 8).read_bytes()[:-1] + b"!")
    code, said = command(capsys, "rewind", out, 9)
    assert code == 0 and "skipping it" in said and "to iteration 4" in said


def test_a_live_run_a_missing_one_and_a_point_with_no_checkpoint_change_nothing(out, capsys):
    before = contents(out.parent)
    with treadle.files.locked(out):
        code, said = command(capsys, "rewind", out, 8)
    assert code == 2 and "another run is using" in said
    code, said = command(capsys, "rewind", out, 3)
    assert code == 2 and "oldest after it is of iteration 4" in said
    assert command(capsys, "rewind", out.with_name("typo"), 3)[0] == 2
    assert command(capsys, "rewind", out, 99) == (
        0,
        f"{out} has nothing after iteration 14, so nothing was changed.",
    )
    assert contents(out.parent) == before and not out.with_name("typo").exists()
