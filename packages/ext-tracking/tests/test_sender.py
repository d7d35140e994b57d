"""What is sent when, against a tracker in memory that fails on demand."""

import json
import math
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest
from tracking_parts import train

from treadle import hookimpl, read_log
from treadle_tracking import _rows, _sender
from treadle_tracking._job import Job, without_passwords
from treadle_tracking._rows import Mark


class Memory:
    def __init__(self, faults=lambda: False):
        self.runs, self.faults = {}, faults

    def _may_fail(self):
        if self.faults():
            raise ConnectionError("no answer from https://me:dummy@tracker")

    def open(self, ids):
        self._may_fail()
        self.run = self.runs.setdefault(ids[-1], {"rows": [], "mark": Mark(), "tags": {}})
        self._last = self.run["rows"][-1][0] if self.run["rows"] else -1
        return self.run["mark"], "memory"

    def send(self, rows):
        self._may_fail()
        self.run["rows"] += [(r.iteration, r.numbers) for r in rows if r.iteration > self._last]
        self._may_fail()  # it arrived, and the answer was lost

    def commit(self, mark):
        self._may_fail()
        self.run["mark"] = mark

    def tag(self, name, text):
        self.run["tags"][name] = text

    def close(self, status):
        self.run["status"] = status

    def curves(self):
        return [run["rows"] for run in self.runs.values()]


class Tracker:
    """Drives a sender from the loop. Unless it `ends`, the run looks as if it had been killed."""

    def __init__(self, service, ends=True, keys=("*",), due=lambda: True):
        self.service, self.ends, self.keys, self.due, self.said = service, ends, keys, due, []

    @hookimpl
    def before_training(self, trainer):
        out, run, settings = str(trainer.out), trainer.log.run_id, trainer.settings
        self.job = Job("", "t", out, run, "", settings, 0, self.keys, False, {}, os.getpid())
        self.job.begin()
        self.sender = _sender.Sender(self.job, self.service, lambda *said: self.said.append(said))

    @hookimpl
    def on_log(self):
        with suppress(ConnectionError):
            if self.due():
                self.sender.catch_up()

    @hookimpl
    def after_training(self):
        if self.ends:
            self.job.end()
            self.sender.status = "FINISHED"
            self.sender.run()

    def warnings(self):
        return [text for kind, text in self.said if kind == "warning"]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(_sender, "_POLL", 0)
    monkeypatch.setattr(_rows, "_BATCH", 200)


def curve(steps, scale=lambda n: 1):
    return [(n, {"loss": scale(n) / n}) for n in range(1, steps + 1)]


def doubled(n):
    return {"loss": 2 / n}


@pytest.mark.parametrize("seed", range(12))
def test_every_row_arrives_once_through_any_kills_and_faults(seed):
    rng = random.Random(seed)
    service, saved, state = Memory(lambda: rng.random() < 0.25), 0, None

    def values(n):  # times never repeat, and that is no difference
        return {"loss": 1 / n, "time/update": rng.random()}

    def start(steps, ends):
        tracker = Tracker(service, ends, ["!time/*"], due=lambda: rng.random() < 0.5)
        states = train("out", steps, tracker, state=state, values=values, settings={"seed": 0})
        assert tracker.warnings() == []
        return states

    for _ in range(5):
        states = start(killed := saved + rng.randint(1, 8), ends=False)
        saved = rng.randint(saved, killed)  # 0 if there is no checkpoint yet
        state = states.get(saved, state)
    service.faults = lambda: False
    start(45, ends=True)
    assert service.curves() == [curve(45)]


def test_turning_it_on_later_sends_the_history():
    states, service = train("out", 20), Memory()
    train("out", 20, Tracker(service), state=states[20])
    assert service.curves() == [curve(20)]


def test_a_rewind_begins_a_new_run_once():
    service = Memory()
    states = train("out", 8, Tracker(service, ends=False))
    Path("out/rewinds.jsonl").write_text('{"id": "ab", "iteration": 4}\n{"id": "c')
    states = train("out", 6, Tracker(service), state=states[4], values=doubled)
    train("out", 10, Tracker(service), state=states[6], values=doubled)
    assert service.curves() == [curve(8), curve(10, lambda n: 1 + (n > 4))]


@pytest.mark.parametrize("steps", [6, 10], ids=["short of the old end", "past it"])
@pytest.mark.parametrize(("ended", "settings"), [(True, {}), (False, {"lr": 2})])
def test_going_back_by_hand_and_another_way_begins_a_new_run_too(ended, settings, steps):
    service = Memory()
    states = train("out", 8, Tracker(service, ended))
    tracker = Tracker(service)
    train("out", steps, tracker, state=states[4], values=doubled, settings=settings)
    assert service.curves() == [curve(8), curve(steps, lambda n: 1 + (n > 4))]
    assert "begins a new run" in tracker.warnings()[0]


def test_rows_that_differ_after_a_mere_kill_are_told_of_once():
    service = Memory()
    states = train("out", 8, Tracker(service, ends=False))
    states = train("out", 10, tracker := Tracker(service), state=states[4], values=doubled)
    assert "up to iteration 8 came out differently" in tracker.warnings()[0]
    train("out", 12, tracker := Tracker(service), state=states[10], values=doubled)
    assert service.curves() == [curve(12, lambda n: 1 + (n > 8))] and not tracker.warnings()
    assert "treadle.differs" in service.run["tags"]


def test_a_fresh_run_and_a_branch_in_another_folder_are_runs_of_their_own():
    class Branch:
        @hookimpl
        def restore(self, trainer):
            trainer.log.continue_from("out")

    service = Memory()
    train("out", 3, Tracker(service), settings={"seed": 0})
    states = train("out", 4, Tracker(service), settings={"seed": 0})
    train("branch", 5, Branch(), Tracker(service), state=states[2])
    assert service.curves() == [curve(3), curve(4), curve(5)]


def test_a_tracker_that_stays_down_is_given_up_on_without_showing_a_password():
    train("out", 3, tracker := Tracker(Memory(lambda: True)))
    assert tracker.said == [("trouble", "no answer from https://***@tracker")] * 3


def test_numbers_go_on_while_files_cannot_be_stored():
    class NoFiles(Memory):
        def commit(self, mark):
            raise ConnectionError

    train("out", 30, tracker := Tracker(service := NoFiles(), due=lambda: False))
    assert service.curves() == [curve(30)] and tracker.said[-1] == ("trouble", "ConnectionError()")


def test_a_row_is_sorted_into_numbers_histograms_and_files():
    histogram = {"histogram": [1, 2], "range": [0, 1]}
    row = {"a": -math.inf, "b": True, "c": [1, 10**400], "d": {"x": 2, "y": [3]}, "e": [0] * 33}
    row |= {"f": "text", "g": None, "h": histogram, "i": {"media": "media/i-00000001.png"}}
    row |= {"j": {"media": "media/../../secret"}}
    train("out", 1, tracker := Tracker(Memory(), ends=False), values=lambda n: row)
    with Path("out/log.jsonl").open("a") as file:
        file.write(f"damaged\n{json.dumps(next(read_log('out')) | {'iteration': 2})}")  # unfinished
    (found,) = _rows.Tail(tracker.job).read()
    assert found.numbers == {"a": -math.inf, "b": 1, "c/0": 1, "c/1": math.inf, "d/x": 2}
    assert (found.histograms, found.files) == (
        {"h": histogram},
        {"i": Path("out", row["i"]["media"])},
    )


def test_only_a_urls_password_is_hidden():
    text = '["postgresql://me:p@ss@db/x", "https://example.com/@me", "me@example.com"]'
    assert without_passwords(text) == text.replace("me:p@ss", "***")
