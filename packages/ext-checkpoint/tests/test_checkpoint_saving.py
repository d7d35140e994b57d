import errno
import os
import resource
import signal
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from checkpoint_parts import (
    At,
    Crash,
    Holder,
    Scores,
    contents,
    crash,
    files,
    make,
    name,
    outcome,
    path,
    run,
)
from safetensors.numpy import load_file

from treadle import ConfigError, TreadleError, hookimpl
from treadle_checkpoint import Checkpoint

both_ways = pytest.mark.parametrize("background", [True, False])


@pytest.fixture
def renames(monkeypatch):
    """The checkpoints that get their names, in order."""
    seen, replace = [], os.replace

    def spy(source, target):
        if Path(target).suffix == ".safetensors":
            seen.append((Path(source), Path(target)))
        replace(source, target)

    monkeypatch.setattr(os, "replace", spy)
    return seen


@both_ways
@pytest.mark.parametrize(("steps", "saved"), [(25, [10, 20, 25]), (20, [10, 20])])
def test_it_saves_at_each_interval_and_the_end_once(tmp_path, renames, background, steps, saved):
    trainer = run(tmp_path, steps, Checkpoint("10 iterations", background=background))
    assert [target.name for _, target in renames] == files(tmp_path) == list(map(name, saved))
    assert all(source.parent == target.parent for source, target in renames)
    assert outcome(trainer) == outcome(run(tmp_path / "unwatched", steps))


def test_the_file_and_the_log_are_synced_before_the_rename_and_pruning_is_last(
    tmp_path, monkeypatch
):
    run(tmp_path, 1, Checkpoint(keep=1))
    synced, fsync = [], os.fsync

    def spy(descriptor):
        synced.append((os.fstat(descriptor).st_ino, [f for f in files(tmp_path) if f[0] != "."]))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    run(tmp_path, 2, Checkpoint(keep=1))
    for file in (path(tmp_path, 2), tmp_path / "log.jsonl"):
        assert (file.stat().st_ino, [name(1)]) in synced
    assert ((tmp_path / "checkpoints").stat().st_ino, [name(1), name(2)]) in synced
    assert files(tmp_path) == [name(2)]


@both_ways
def test_a_disk_that_fills_in_mid_save_costs_nothing(tmp_path, background):
    run(tmp_path, 3, Checkpoint(keep=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path(tmp_path, 3).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(TreadleError, match=f"cannot save {path(tmp_path, 6)}: File too large"):
            run(tmp_path, 9, Checkpoint(keep=1, background=background))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == [name(3)]
    assert len(run(tmp_path, 9, Checkpoint()).updater.seen) == 6


def test_pruning_goes_by_iteration_and_spares_foreign_files(tmp_path):
    stranger = run(tmp_path / "stranger", 2, Checkpoint())
    run(tmp_path, 10, Checkpoint({"at": ["9 iterations"]}), **{"checkpoint-2": Checkpoint([])})
    folder = tmp_path / "checkpoints"
    foreign = {
        "notes.txt": b"mine",
        "checkpoint-final.safetensors": path(tmp_path, 9).read_bytes(),
        f"{name(9)}.bak": b"a copy",
        name(1): b"not a checkpoint",
        name(2): path(stranger.out, 2).read_bytes(),
        name(3): path(tmp_path, 9).read_bytes(),
    }
    for file, data in foreign.items():
        (folder / file).write_bytes(data)
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    run(tmp_path, 11, Checkpoint(keep=2))
    assert files(tmp_path) == sorted([*foreign, name(10), name(11), name(10, "checkpoint-2")])


def test_a_held_writer_writes_the_step_at_which_it_was_asked(tmp_path, monkeypatch):
    reached, is_open = threading.Event(), Path.open

    def held(self, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            assert reached.wait(30)
        return is_open(self, *args, **kwargs)

    monkeypatch.setattr(Path, "open", held)
    saver = Checkpoint({"at": "5 iterations"}, save_separately=["model", "log"])
    run(tmp_path / "run", 9, saver, At(8, lambda trainer: reached.set()))
    five, file = run(tmp_path / "five", 5), path(tmp_path / "run", 5)
    assert outcome(run(tmp_path / "copy", 5, Checkpoint(resume_from=file))) == outcome(five)
    assert load_file(file.with_suffix(".model.safetensors"))["w"].tobytes() == outcome(five)[0]["w"]
    rows = (tmp_path / "run" / "log.jsonl").read_text().splitlines()
    assert file.with_suffix(".log.jsonl").read_text().splitlines() == rows[:5]


@pytest.mark.parametrize(("steps", "reached"), [(30, 10), (7, 7)])
def test_a_writers_error_arrives_by_the_next_save_or_the_end(tmp_path, monkeypatch, steps, reached):
    def failing(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", failing)
    trainer = make(tmp_path, steps, Checkpoint("5 iterations"))
    with pytest.raises(TreadleError, match=f"{name(5)}: Input/output error"):
        trainer.run()
    assert 5 <= trainer.iteration <= reached and files(tmp_path) == []


@pytest.mark.parametrize(("background", "copies"), [(True, 1), (False, 0)])
def test_two_instances_hold_at_most_one_copy(tmp_path, background, copies):
    big = np.ones((2, 2000, 1000)).transpose(0, 2, 1)
    savers = {key: Checkpoint("1 iteration", 1, background=background) for key in "ab"}
    trainer = make(tmp_path, 3, Holder(big), **savers)
    tracemalloc.start()
    try:
        trainer.run()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert copies <= peak / big.nbytes < copies + 0.5
    assert left < big.nbytes / 4


def test_large_arrays_are_copied_whole_into_reused_buffers(tmp_path):
    class Growing(Holder):
        @hookimpl
        def after_step(self, trainer):
            self.value["large"] += 1
            self.value["growing"] = np.arange(200_000 * trainer.iteration)

    large = np.arange(9_000_003.0).reshape(3, -1)
    with pytest.raises(Crash):
        state = Growing({"large": large.copy()})
        run(tmp_path, 9, Checkpoint("1 iteration", 1), At(3, crash), holder=state)
    back = run(tmp_path, 2, Checkpoint(), Holder()).plugins["holder"].value
    assert np.array_equal(back["large"], large + 2)
    assert np.array_equal(back["growing"], np.arange(400_000))


def test_a_failed_step_and_a_failed_clean_up_leave_the_last_checkpoint_alone(tmp_path):
    cleaned = []

    class Messy:
        @hookimpl
        def finalize(self):
            cleaned.append(self)
            raise RuntimeError

    run(tmp_path, 6, Checkpoint())
    before = contents(tmp_path / "checkpoints")
    with pytest.raises(Crash):
        run(tmp_path, 20, At(8, crash), a=Messy(), checkpoint=Checkpoint(), b=Messy())
    assert len(cleaned) == 2
    assert contents(tmp_path / "checkpoints") == before
    assert run(tmp_path, 9, Checkpoint()).iteration == 9  # the lock is free


def test_a_save_in_flight_is_finished_when_a_later_step_fails(tmp_path):
    with pytest.raises(Crash):
        run(tmp_path, 20, Checkpoint(), At(7, crash))
    assert files(tmp_path) == [name(6)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_under_way(tmp_path, number):
    trainer = run(tmp_path, 20, Checkpoint(), At(4, lambda trainer: signal.raise_signal(number)))
    assert (trainer.stop_signal, files(tmp_path)) == (number, [name(4)])


def test_a_stop_that_comes_after_the_plugins_turn_is_saved_too(tmp_path):
    class Late:
        @hookimpl
        def after_iteration(self, trainer):
            trainer.request_stop("late")

    run(tmp_path, 20, Checkpoint(), Late())
    assert files(tmp_path) == [name(1)]


def test_the_last_file_is_there_before_any_after_training(tmp_path):
    found = []

    class Upload:
        @hookimpl
        def after_training(self):
            found.extend(files(tmp_path))

    run(tmp_path, 4, Upload(), Checkpoint())
    assert found == [name(4)]


@pytest.mark.parametrize("restart", [False, True])
def test_a_second_run_on_the_same_out_is_refused(tmp_path, restart):
    def intrude(trainer):
        before = contents(tmp_path)
        with pytest.raises(ConfigError, match=f"another run is using {tmp_path}"):
            make(tmp_path, 9, Checkpoint()).run(restart=restart)
        assert contents(tmp_path) == before

    assert run(tmp_path, 5, Checkpoint(), At(3, intrude)).iteration == 5


def test_companions_are_pruned_with_their_checkpoint_and_leftovers_are_swept(tmp_path):
    run(tmp_path, 1, Checkpoint(save_separately=["log", "model"]))
    (tmp_path / "checkpoints" / f".{name(2)}.treadle-partial").write_bytes(b"half")
    run(tmp_path, 7, Checkpoint(keep=1, save_separately=["log", "model"]))
    endings = [".log.jsonl", ".model.safetensors", ".safetensors"]
    assert files(tmp_path) == [f"checkpoint-00000007{ending}" for ending in endings]


def test_only_partial_files_of_a_save_are_swept(tmp_path):
    run(tmp_path, 1, Checkpoint())
    for left in (name(2), "checkpoint-00000002.log.jsonl", "notes.txt"):
        (tmp_path / "checkpoints" / f".{left}.partial").write_bytes(b"half")
    run(tmp_path, 3, Checkpoint(keep=1))
    assert files(tmp_path) == [".notes.txt.partial", name(3)]


def test_a_checkpoint_gets_its_name_after_its_companions(tmp_path, renames):
    run(tmp_path, 1, Checkpoint(save_separately=["model"]))
    weights = "checkpoint-00000001.model.safetensors"
    assert [target.name for _, target in renames] == [weights, name(1)]


def test_any_instance_name_stays_inside_the_folder(tmp_path):
    for steps in (2, 3):
        trainer = run(tmp_path, steps, **{"../é b": Checkpoint(keep=1)})
    assert (len(trainer.updater.seen), files(tmp_path)) == (1, [name(3, "..%2F%C3%A9%20b")])


def test_a_mixed_trigger_saves_the_end_under_its_own_name(tmp_path):
    run(tmp_path, 3, Scores([1, 2, 3]), Checkpoint([(2, "iteration"), {"min": "score"}]))
    assert files(tmp_path) == [name(1), name(2), name(3)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"keep": 0}, "keep is a number of files"),
        ({"keep": True}, "keep is a number of files"),
        ({"save_separately": ["modle"]}, "Did you mean 'model'"),
        ({"allow_changes": "workers"}, r'write \["workers"\]'),
        ({"resume_from": "a", "init_from": "b"}, "keep one"),
    ],
)
def test_wrong_options_are_refused(options, said):
    with pytest.raises(ConfigError, match=said):
        Checkpoint(**options)


def test_instances_that_name_different_sources_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="disagree on init_from"):
        run(tmp_path, 1, a=Checkpoint(init_from="x"), b=Checkpoint(init_from="y"))


class Listener:
    def __init__(self):
        self.heard, self.finalized = [], False

    @hookimpl(optionalhook=True)
    def checkpoint_saved(self, paths):
        assert threading.current_thread() is threading.main_thread() and not self.finalized
        assert all(each.is_file() for each in paths)
        self.heard.append([each.name for each in paths])

    @hookimpl
    def finalize(self):
        self.finalized = True


@both_ways
def test_plugins_hear_of_each_checkpoint_with_the_file_that_counts_last(tmp_path, background):
    saver = Checkpoint("2 iterations", 1, background=background, save_separately=["model"])
    run(tmp_path, 5, listener := Listener(), saver)
    assert listener.heard == [[name(i).replace(".", ".model."), name(i)] for i in (2, 4, 5)]


def test_plugins_hear_of_a_save_that_was_in_flight_when_the_run_failed(tmp_path):
    with pytest.raises(Crash):
        run(tmp_path, 5, listener := Listener(), Checkpoint("2 iterations"), At(3, crash))
    assert listener.heard == [[name(2)]]
