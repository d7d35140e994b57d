"""Missing disks, failed saves, and ranks whose data dies or stands still."""

import errno
import logging
import multiprocessing
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_parts import At, Descent, Record, files, name, outcome, path, run
from test_checkpoint_ranks import Pair

import treadle
from treadle import ConfigError, Trainer, TreadleError
from treadle_checkpoint import Checkpoint, _format

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
forking = multiprocessing.get_context("fork")


@pytest.mark.parametrize("link", ["checkpoints", f"checkpoints/{name(3)}"])
def test_a_link_to_a_missing_checkpoint_is_an_error_until_its_disk_is_back(tmp_path, link):
    out, scratch = tmp_path / "out", tmp_path / "scratch"
    run(out, 3, Checkpoint("1 iteration"))
    (out / link).rename(tmp_path / "unmounted")
    (out / link).symlink_to(scratch)
    for folder, options in ((out, {}), (tmp_path / "other", {"resume_from": out})):
        with pytest.raises(ConfigError, match=f"{link} is a link to {scratch}, which is missing"):
            run(folder, 5, Checkpoint(**options))
    (tmp_path / "unmounted").rename(scratch)
    assert len(run(out, 5, Checkpoint()).updater.seen) == 2


def test_a_missing_checkpoint_that_is_not_the_newest_does_no_harm(tmp_path):
    run(tmp_path, 3, Checkpoint("1 iteration"))
    path(tmp_path, 2).unlink()
    path(tmp_path, 2).symlink_to("missing")
    assert len(run(tmp_path, 5, Checkpoint()).updater.seen) == 2


def test_a_failed_background_save_is_reported_by_the_step_in_which_it_ends(tmp_path, monkeypatch):
    go = threading.Event()

    def full(*arguments):
        go.wait(60)
        raise OSError(errno.ENOSPC, "full")

    def let_it_fail(trainer):
        go.set()
        trainer.plugins["checkpoint"]._saver.keeper._writer.submit(int).result()

    monkeypatch.setattr(_format, "write", full)
    with pytest.raises(TreadleError, match=f"{name(10)}: full"):
        run(tmp_path, 30, Checkpoint("10 iterations"), At(12, let_it_fail))
    assert list(treadle.read_log(tmp_path))[-1]["iteration"] == 12


def test_a_save_reads_no_more_files_when_more_are_kept(tmp_path, monkeypatch):
    read, original = [], _format.read_manifest
    monkeypatch.setattr(_format, "read_manifest", lambda p: read.append(p) or original(p))
    counts = []
    for keep in (2, 12):
        out, checkpoint = tmp_path / str(keep), Checkpoint("1 iteration", keep, background=False)
        run(out, 20, checkpoint, At(15, lambda trainer: read.clear()))
        assert files(out) == [name(number) for number in range(21 - keep, 21)]
        counts.append(len(read))
    assert counts[0] == counts[1]


def on_two_ranks(work):
    pipes = forking.Pipe()
    other = forking.Process(target=work, args=(Pair(1, pipes[1]),))
    other.start()
    try:
        return work(Pair(0, pipes[0]))
    finally:
        other.join()


class Stream:
    """Four batches a pass, with a worker that can die of a signal before any read."""

    treadle_ignore = ("reads",)

    def __init__(self, rank, boxed, fatal):
        self.rank, self.boxed, self.fatal, self.reads = rank, boxed, fatal, 0

    def __iter__(self):
        worker = forking.Process(target=int)  # a child, until it is joined
        worker.start()
        for value in [*np.random.rand(4), None]:
            self.reads += 1
            if self.reads == self.fatal:
                signal.raise_signal(signal.SIGTERM)
                raise RuntimeError("the worker has died")
            if value is not None:
                batch = (np.array([value + self.rank]),)
                yield SimpleNamespace(batch=batch) if self.boxed else batch
        worker.join()


class Sized(Stream):
    def __len__(self):
        return 4


class Shared(Descent):
    def update(self, batch):
        super().update(getattr(batch, "batch", batch))
        self.model["w"][...] = self.trainer.world.sum(self.model["w"]) / 2
        self.momentum[...] = self.trainer.world.sum(self.momentum) / 2


@pytest.mark.parametrize(("kind", "boxed"), [(Sized, False), (Sized, True), (Stream, False)])
@pytest.mark.parametrize("fatal", [3, 5, 6])
def test_ranks_agree_on_a_checkpoint_when_ones_workers_die_of_the_signal(
    tmp_path, kind, boxed, fatal
):
    def train(out, fatal=None):
        def work(world):
            treadle.seed(0)
            data = kind(world.rank, boxed, fatal if world.rank else None)
            trainer = Trainer(Shared(), data, "3 epochs", out=out, plugins=[Record()])
            trainer.extend(Checkpoint([]))
            trainer.world = world
            trainer.run()
            return trainer

        return on_two_ranks(work)

    stopped = train(tmp_path / "broken", fatal)
    assert (stopped.stop_signal, stopped.iteration) == (signal.SIGTERM, min(fatal - 1, 4))
    assert files(tmp_path / "broken") == [name(stopped.iteration)]
    assert outcome(train(tmp_path / "broken")) == outcome(train(tmp_path / "whole"))


def test_a_long_wait_for_another_rank_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("treadle._training.ranks.PATIENCE", 0.5)
    told = forking.Event()

    class Listener(logging.Handler):
        def emit(self, record):
            if "waited" in record.getMessage() and "iteration 2" in record.getMessage():
                told.set()

    def work(world):
        stall = At(2, lambda trainer: world.rank and told.wait(25))
        trainer = Trainer(Descent(), treadle.SerialIterator((np.arange(8.0),), 1), "1 epoch")
        trainer.out, trainer.world = tmp_path, world
        trainer.extend(stall)
        trainer.run()

    monkeypatch.setattr(logging.getLogger("treadle"), "handlers", [Listener()])
    on_two_ranks(work)
    assert told.is_set() and "rank 0 has waited for another rank for" in caplog.text
