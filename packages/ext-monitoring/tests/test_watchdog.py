"""The watchdog ends the process, so each run here is in a forked one."""

import ctypes
import json
import math
import multiprocessing
import os
import signal
import time
from types import SimpleNamespace

import pytest
from monitoring_parts import Echo

import treadle
from treadle import ConfigError, Trainer, hookimpl
from treadle_monitoring import Watchdog, _watchdog

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
forking = multiprocessing.get_context("fork")


class Pair(treadle.World):
    size = 2

    def __init__(self, rank, pipe):
        self.rank, self.pipe = rank, pipe

    def gather(self, value):
        self.pipe.send(value)
        return [value, self.pipe.recv()][:: 1 - 2 * self.rank]

    def sum(self, array):
        return sum(self.gather(array))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The watchdog's clock stands still until a stall begins, however slow the machine is."""
    began = forking.RawValue("d", math.inf)
    stopped = SimpleNamespace(
        **vars(time) | {"monotonic": lambda: max(time.monotonic() - began.value, 0)}
    )
    monkeypatch.setattr(_watchdog, "time", stopped)
    monkeypatch.setattr(Stalling, "began", began, raising=False)


def sleep_for_good():
    time.sleep(600)


class Stalling(Echo):
    """The updater, the data and a plugin. It calls `stall` in one of them, in the third step."""

    def __init__(self, place=None, stall=sleep_for_good):
        self.place, self.stall = place, stall

    def reach(self, place):
        if place == self.place and self.trainer.iteration == 2:
            self.began.value = min(self.began.value, time.monotonic())
            self.stall()

    def batches(self):
        while True:
            self.reach("data")
            yield {"rank": self.trainer.world.rank}

    def update(self, batch):
        self.reach("update")
        treadle.report({"loss": 1.0})
        self.reach("backward")
        self.trainer.world.barrier()

    @hookimpl
    def after_iteration(self):
        self.reach("plugin")


def exit_codes(out, *ranks, timeout="2 seconds"):
    pipes = forking.Pipe()

    def work(rank, stalling):
        trainer = Trainer(stalling, stalling.batches(), "1 epoch", out=out, epoch_length=5)
        trainer.extend(stalling, "mine")
        trainer.extend(Watchdog(timeout))
        if len(ranks) > 1:
            trainer.world = Pair(rank, pipes[rank])
        trainer.run()

    processes = [forking.Process(target=work, args=each) for each in enumerate(ranks)]
    for process in processes:
        process.start()
    processes[0].join(120)
    for process in processes:
        process.join(5)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


PLACES = {
    "data": "reading the data, at iteration 2",
    "update": "in the update, at iteration 2",
    "plugin": "in after_iteration of the plugin 'mine', at iteration 2",
}


def test_a_stuck_run_says_where_and_exits_with_an_error(tmp_path, capfd):
    assert exit_codes(tmp_path, Stalling("plugin")) == [1]
    said = capfd.readouterr().err
    assert f"no iteration has completed in 2 seconds; the run is {PLACES['plugin']}" in said
    assert "in sleep_for_good" in said
    (report,) = tmp_path.glob("watchdog/*/rank-0.json")
    assert json.loads(report.read_text())["where"] == PLACES["plugin"]


@pytest.mark.parametrize("place", PLACES)
def test_the_rank_that_holds_up_the_other_is_named(tmp_path, capfd, place):
    assert exit_codes(tmp_path, Stalling(), Stalling(place)) == [1, 1]
    said = capfd.readouterr().err
    assert said.count(f"the others wait for rank 1: {PLACES[place]}") == 1
    assert "rank 0 is waiting for other ranks" in said and f"rank 1 is {PLACES[place]}" in said


def test_a_rank_that_has_not_got_to_its_loss_is_behind_one_that_has(tmp_path, capfd):
    assert exit_codes(tmp_path, Stalling("update"), Stalling("backward")) == [1, 1]
    assert "the others wait for rank 0: in the update" in capfd.readouterr().err


def test_a_frozen_rank_is_named_for_its_silence(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(_watchdog, "_ANSWER", 0.5)
    frozen = Stalling("update", lambda: os.kill(os.getpid(), signal.SIGSTOP))
    assert exit_codes(tmp_path, Stalling(), frozen) == [1, -signal.SIGKILL]
    assert "rank 1 did not answer" in capfd.readouterr().err


def test_code_that_is_stuck_with_the_gil_is_ended_too(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(_watchdog, "_BACKSTOP", 0.5)
    assert exit_codes(tmp_path, Stalling("update", lambda: ctypes.PyDLL(None).sleep(600))) == [1]
    assert "in reach" in capfd.readouterr().err


def test_a_run_may_take_longer_than_the_timeout_and_nothing_fires_after_it(tmp_path, monkeypatch):
    class Slow(Echo):
        """Each step takes 0.3 of the watchdog's seconds, and it looks about once a step."""

        now = 0.0

        def update(self, batch):
            self.now += 0.3
            time.sleep(0.1)

    def work():
        _watchdog.time.monotonic = lambda: slow.now
        Trainer(slow, [{}], "12 epochs", out=tmp_path, plugins=[Watchdog("1 second")]).run()
        time.sleep(4)

    slow = Slow()
    monkeypatch.setattr(_watchdog, "_BACKSTOP", 2.5)
    (process := forking.Process(target=work)).start()
    process.join()
    assert process.exitcode == 0 and not (tmp_path / "watchdog").exists()


def test_the_timeout_is_a_time():
    with pytest.raises(ConfigError, match="timeout must be a time"):
        Watchdog("100 iterations")
