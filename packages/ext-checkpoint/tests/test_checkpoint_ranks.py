"""Two real processes, joined by a pipe."""

import multiprocessing
import os
import random
import signal
import time

import pytest
from checkpoint_parts import At, files, make, name, outcome, path, run

import treadle
from treadle_checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # of threads that other tests have left
forking = multiprocessing.get_context("fork")


class Pair(treadle.World):
    size = 2

    def __init__(self, rank, pipe):
        self.rank, self.pipe = rank, pipe

    def gather(self, value):
        self.pipe.send(value)
        assert self.pipe.poll(30), "the other rank never came"
        return [value, self.pipe.recv()][:: 1 - 2 * self.rank]

    def sum(self, array):
        return sum(self.gather(array))


def on_two_ranks(out, steps, **options):
    """Each rank's examples and next random draw, or its error's message."""
    pipes = forking.Pipe()

    def work(rank):
        trainer = make(out, steps, Checkpoint(**options))
        world = trainer.world = Pair(rank, pipes[rank])
        try:
            trainer.run()
        except treadle.TreadleError as error:
            return world.gather(str(error))
        return world.gather((trainer.updater.seen, random.random()))

    other = forking.Process(target=work, args=(1,))
    other.start()
    try:
        return work(0)
    finally:
        other.join()


def test_each_rank_gets_its_own_data_and_random_state_back_from_one_file(tmp_path):
    reference = on_two_ranks(tmp_path / "reference", 8)
    first, second = (on_two_ranks(tmp_path, steps, keep=1) for steps in (4, 8))
    assert [(a[0] + b[0], b[1]) for a, b in zip(first, second, strict=True)] == reference
    assert reference[0][1] != reference[1][1]
    assert files(tmp_path) == [name(8)]


def test_a_trigger_that_fires_on_one_rank_saves_on_all(tmp_path):
    on_two_ranks(tmp_path, 4, trigger=lambda t: (t.world.rank, t.iteration) == (1, 2))
    assert files(tmp_path) == [name(2), name(4)]


@pytest.mark.filterwarnings("ignore:.*skipping it")
def test_what_rank_zero_finds_wrong_is_an_error_on_every_rank(tmp_path):
    on_two_ranks(tmp_path, 2)
    path(tmp_path, 2).write_bytes(b"")
    assert ["no checkpoint in" in said for said in on_two_ranks(tmp_path, 4)] == [True, True]


def test_a_forked_worker_that_outlives_a_killed_run_does_not_keep_the_lock(tmp_path):
    mine, theirs = forking.Pipe()

    def fork_and_die(trainer):
        while not path(tmp_path, 6).exists():
            time.sleep(0.01)
        if os.fork() == 0:
            theirs.send("alive")
            theirs.poll(60)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    doomed = forking.Process(target=run, args=(tmp_path, 9, Checkpoint(), At(7, fork_and_die)))
    doomed.start()
    try:
        assert mine.poll(30) and mine.recv() == "alive"
        while doomed.is_alive():
            time.sleep(0.01)
        resumed = run(tmp_path, 9, Checkpoint())
    finally:
        mine.send("done")
    assert (doomed.exitcode, len(resumed.updater.seen)) == (-signal.SIGKILL, 3)
    assert outcome(resumed) == outcome(run(tmp_path / "reference", 9))
