"""The run's folder: its name, its lock, a restart, and a log that others touch."""

import errno
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from core_parts import Keeping, Noting, Recording, plugin, rows

import treadle
from treadle import ConfigError, Trainer, TreadleError, TreadleWarning, load_config

LOG = Path("result/log.jsonl")


def run(*plugins, steps=6, restart=False):
    trainer = Trainer(Noting(), range(steps), "1 epoch", plugins=[Recording()])
    for number, each in enumerate(plugins):
        trainer.extend(each, f"p{number}")
    trainer.run(restart=restart)
    return trainer


def at_third(action):
    return plugin(before_step=lambda trainer: trainer.iteration == 3 and action())


def iterations(path="result"):
    return [row["iteration"] for row in rows(path)]


def assert_refused():
    for restart in (False, True):
        with pytest.raises(ConfigError, match="another run is using result"):
            run(restart=restart)


def test_a_live_runs_folder_is_refused_to_any_other_until_it_has_finalized():
    run(at_third(assert_refused), plugin(finalize=lambda: assert_refused()))
    assert iterations() == [1, 2, 3, 4, 5, 6] and os.listdir() == ["result"]
    assert run().iteration == 6


class Killed(BaseException):
    pass


def fail_rename(monkeypatch, number, error):
    rename, count = Path.rename, iter(range(99))

    def failing(path, target):
        if next(count) == number:
            raise error
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)


def visible(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("moved", range(3))
def test_the_next_run_finishes_a_restart_that_was_cut_short(moved, restart, monkeypatch):
    run()
    Path("result/notes").write_text("mine")
    old = visible("result")
    fail_rename(monkeypatch, moved, Killed)
    with pytest.raises(Killed):
        run(restart=True)
    run(steps=2, restart=restart)
    assert visible("result.1") == old and sorted(os.listdir()) == ["result", "result.1"]
    assert visible("result").keys() == {"log.jsonl", "run.json"} and iterations() == [1, 2]


def test_a_restart_that_cannot_move_everything_moves_nothing(monkeypatch):
    run()
    old = visible("result")
    fail_rename(monkeypatch, 1, OSError(errno.EXDEV, "another disk"))
    with pytest.raises(ConfigError, match="another disk"):
        run(restart=True)
    run(plugin(restore=lambda: visible("result") == old or pytest.fail("it has changed")))
    assert os.listdir() == ["result"]


def replace(text=None):
    Path("copy").write_bytes(LOG.read_bytes() if text is None else text)
    Path("copy").replace(LOG)


@pytest.mark.parametrize(
    "harm",
    [replace, LOG.unlink, lambda: shutil.rmtree("result"), lambda: os.rename("result", "moved")],
)
@pytest.mark.parametrize("saving", [False, True])
def test_a_log_that_is_replaced_or_deleted_during_the_run_is_restored(harm, saving):
    keeping = Keeping()
    with pytest.warns(TreadleWarning, match="has been restored$") as said:
        run(at_third(harm), *[keeping] * saving, plugin(after_training=lambda: assert_refused()))
    assert iterations() == [1, 2, 3, 4, 5, 6] and len(said) == 1
    if saving:
        reference = rows()
        run(Keeping(keeping.states[4]))
        assert rows() == reference


def test_an_edited_log_is_kept_beside_the_restored_one():
    with pytest.warns(TreadleWarning, match="now log.jsonl.set-aside-1"):
        run(at_third(lambda: replace(b"edited\n")))
    assert len(rows()) == 6 and Path("result/log.jsonl.set-aside-1").read_text() == "edited\n"


def test_a_log_that_is_cut_in_place_is_reported_and_later_rows_are_whole():
    with pytest.warns(TreadleWarning, match="changed by another program|damaged lines") as said:
        trainer = run(at_third(lambda: os.truncate(LOG, 9)))
        assert [row["iteration"] for row in trainer.log][-2:] == [5, 6]
    assert "changed by another program" in str(said[0].message)


def test_a_run_never_restores_its_log_over_another_runs():
    def take_over():
        shutil.rmtree("result")
        run(steps=2)

    with pytest.raises(TreadleError, match="another run has taken over"):
        run(at_third(take_over))
    assert iterations() == [1, 2]


def test_a_run_may_change_its_directory(tmp_path):
    os.mkdir("elsewhere")
    run(at_third(lambda: os.chdir("elsewhere")))
    assert len(rows(tmp_path / "result")) == 6 and not os.listdir()


@pytest.mark.parametrize("seed", range(12))
def test_any_hole_in_the_log_is_reported_on_a_resume_which_goes_on(seed):
    run(keeping := Keeping())
    lines, choose = LOG.read_bytes().splitlines(True), random.Random(seed)
    lost = choose.sample(range(5), choose.randint(1, 3))
    for index in lost:
        line = lines[index]
        lines[index] = choose.choice([b"", b"\0" * 9 + line[9:], line[:20] + b"\0" * 9 + line[29:]])
    LOG.write_bytes(b"".join(lines))
    with pytest.warns(TreadleWarning, match="lacks rows|damaged lines") as said:
        found = [row["iteration"] - 1 for row in run(Keeping(keeping.states[4])).log]
    assert "lacks rows" in str(said[0].message)
    assert found == [index for index in range(6) if index not in lost]


def test_a_log_that_a_tool_has_only_reformatted_has_no_hole():
    run(keeping := Keeping())
    compact = [json.dumps(row, separators=(",", ":")) for row in treadle.read_log("result")]
    LOG.write_text("\ufeff" + "\r\n\r\n".join(compact) + "\r\n")
    run(Keeping(keeping.states[4]))
    assert iterations() == [1, 2, 3, 4, 5, 6]


FACTORY = """
import pathlib, treadle, treadle.testing
def build(data: pathlib.Path = None, rate: float = 0.0):
    trainer = treadle.testing.tiny_trainer()
    trainer.updater.path = data
    return trainer
"""


def configured(*changes, **options):
    Path("paths.py").write_text(FACTORY)
    Path("t.toml").write_text('[experiment]\nfactory = "paths:build"\n')
    return load_config("t.toml", changes, **options)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${DISK}/a", "/disk/a"),
        ("$DISK/a", "/disk/a"),
        ("~/${JOB}-b", "/home/me/7-b"),
        ("${TILDE}/a", "/home/me/a"),
        ("a/$JOB", "a/7"),
        ("cost$JOB/~a:/b", "cost$JOB/~a:/b"),
    ],
)
def test_variables_and_the_home_are_expanded(written, meant, monkeypatch):
    for name, value in {"DISK": "/disk", "HOME": "/home/me", "JOB": "7", "TILDE": "~"}.items():
        monkeypatch.setenv(name, value)
    trainer = configured(f"out={written}", f"experiment.data={written}")
    assert trainer.out == trainer.updater.path == Path(meant).absolute()
    assert configured(out=written).out == trainer.out and trainer.settings["out"] == written
    assert Trainer(Noting(), [1], out=written).out == Path(meant)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("${NOT_SET}/a", "'NOT_SET' in .* is not set"),
        ("${EMPTY}/a", "'EMPTY' in .* is empty"),
        ("~no-such-user/a", "no user's home"),
        ("s3://bucket/run", r"plugins\.mirror|expected a path"),
    ],
)
def test_a_path_that_would_mean_something_else_is_refused(written, said, monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    for make in (
        lambda: configured(f"out={written}"),
        lambda: configured(out=written),
        lambda: configured(f"experiment.data={written}"),
        lambda: Trainer(Noting(), [1], out=Path(written)),
    ):
        with pytest.raises(ConfigError, match=said):
            make()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (f"seed=0x{'f' * 5000}", "too many digits"),
        (f"budget=[[0b{'1' * 20000}]]", "too many digits"),
        (f"experiment.rate={'9' * 400}", "expected a number"),
    ],
    ids=["hex", "binary", "float"],
)
def test_a_number_too_long_to_use_is_refused(change, said):
    with pytest.raises(ConfigError, match=said):
        configured(change)
