"""Data that shares generators, holds positions, counts epochs or guesses its length."""

import itertools
import random

import numpy as np
import pytest
from core_parts import Keeping, Noting, plugin

import treadle
from treadle import ConfigError, Trainer, TreadleWarning
from treadle._data import trail


class Saving(Keeping):
    treadle_ignore = ("state", "states")  # too much to search at every save


def run(data, state=None, *, steps=14, accumulate=1, plugins=(), updater=Noting, **options):
    treadle.seed(0)
    plugins = [*plugins, Saving(state)]
    trainer = Trainer(updater(accumulate), data(), (steps, "iteration"), plugins=plugins, **options)
    trainer.run()
    return trainer


def states(trainer):
    return trainer.plugins["saving"].states


def assert_resumes(data, every=1, **options):
    """Also from the states that a resumed run saves."""
    reference = run(data, **options)
    for state in states(reference)[:-2:every]:
        resumed = run(data, state, **options)
        again = run(data, states(resumed)[1], **options)
        for each in (resumed, again):
            assert each.updater.state_dict() == reference.updater.state_dict()
            assert each.epoch == reference.epoch
    return reference


def endless():
    while True:
        yield from np.random.permutation(4)


def buffered():
    buffer = list(range(5))
    for number in itertools.count(5):
        place = random.randrange(5)
        yield buffer[place]
        buffer[place] = number


@pytest.mark.parametrize("data", [endless, buffered])
def test_data_that_draws_between_the_models_draws_resumes(data):
    assert_resumes(data, every=2, epoch_length=5)


def test_a_generator_that_the_model_first_uses_late_is_followed():
    class Late(Noting):
        def update(self, batch):
            self.seen.append([int(batch), len(self.seen) > 9 and np.random.rand()])

    def data():
        yield from range(70)
        yield from endless()

    reference = run(data, steps=90, updater=Late)
    assert run(data, states(reference)[80], steps=90, updater=Late).updater.seen == (
        reference.updater.seen
    )


def test_draws_past_the_limit_are_dropped_and_that_is_said(monkeypatch, caplog):
    monkeypatch.setattr(trail, "MAX_DRAWS", 3)
    state = states(run(buffered))[11]
    assert len(state["data"]["trail"]["draws"]) == 3
    with pytest.warns(TreadleWarning, match="not exact"):
        run(buffered, state)

    def noise():
        return (np.random.rand() for _ in itertools.count())

    run(noise, states(run(noise))[11])
    assert "may not be exact" in caplog.text


@pytest.mark.parametrize("make", [list, iter])
def test_a_replay_checks_the_last_batch(make):
    state = states(run(lambda: make([1, 2, 3, 4, 5]), steps=3))[-1]
    with pytest.warns(TreadleWarning, match="does not give the batches"):
        run(lambda: make([1, 2, 9, 4, 5]), state, steps=4)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_batches_that_the_updater_changes_are_no_alarm_and_still_checked(accumulate):
    class Scaling(Noting):
        def update(self, batch):
            for part in batch if accumulate > 1 else [batch]:
                part /= 2
            super().update(batch)

    def data(odd=None):
        return (np.array([n + 1.0 + (n == odd)]) for n in itertools.count())

    options = {"updater": Scaling, "accumulate": accumulate, "epoch_length": 99}
    reference = assert_resumes(data, every=3, **options)
    with pytest.warns(TreadleWarning, match="does not give the batches"):
        run(lambda: data(12 * accumulate - 1), states(reference)[11], **options)


def test_a_pass_that_a_plugin_has_changed_midway_is_not_taken_for_exact():
    def turn(trainer):
        if trainer.iteration == 2:
            trainer.data.inner[3] = 9

    options = {"plugins": [plugin(after_step=turn)], "steps": 5}
    state = states(run(lambda: Sized(list(range(6))), **options))[3]
    with pytest.warns(TreadleWarning, match="changed since the pass began"):
        run(lambda: Sized(list(range(6))), state, **options)


class Place:
    """Its iterator has the state, as Grain's do."""

    treadle_ignore = ("reads",)
    reads = 0

    def __iter__(self):
        return PlaceIterator(self)


class PlaceIterator:
    def __init__(self, owner):
        self.owner, self.at = owner, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == 9:
            raise StopIteration
        self.at, self.owner.reads = self.at + 1, self.owner.reads + 1
        return self.at

    def get_state(self):
        return b"%d" % self.at

    def set_state(self, state):
        self.at = int(state)


def test_an_iterators_get_state_is_used(caplog):
    reference = assert_resumes(Place, every=2)
    assert run(Place, states(reference)[5], steps=7).data.reads == 2  # one of them ahead
    assert caplog.text == ""


class Deferring:
    """A sampler that acts on a loaded state at its next pass."""

    def __init__(self):
        self.given, self.next = 0, 0

    def __iter__(self):
        self.given, self.next = self.next, 0
        while self.given < 5:
            self.given += 1
            yield self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.next = state["given"]


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def test_a_position_inside_replayed_data_does_not_move_the_replay():
    assert_resumes(lambda: Wrapped(Deferring()))


class Rewinding:
    """Its state has its generator as it was when the pass began."""

    def __init__(self):
        self.rng, self.began, self.at = np.random.default_rng(0), None, 0

    def __len__(self):
        return 5

    def __iter__(self):
        self.began = self.rng.bit_generator.state
        for index in self.rng.permutation(5)[self.at :]:
            self.at += 1
            yield index
        self.at, self.began = 0, self.rng.bit_generator.state

    def state_dict(self):
        return {"began": self.began, "at": self.at}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.at = state["began"], state["at"]


def test_a_generator_that_the_datas_own_state_sets_stays_so():
    assert_resumes(Rewinding)


class Growing:
    """It has no length until it is given an epoch, and shuffles when it is."""

    def __init__(self):
        self.order = list(range(9))

    def set_epoch(self, epoch):
        self.size = epoch + 3
        random.Random(epoch).shuffle(self.order)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.order[: self.size][index]


class Sized(Wrapped):
    def __len__(self):
        return len(self.inner)


@pytest.mark.parametrize("data", [Growing, lambda: Sized(Sized(Growing()))])
def test_whatever_has_set_epoch_gets_it_before_its_length_is_read(data):
    lengths = []
    note = plugin(after_epoch=lambda trainer: lengths.append(trainer.iteration))
    run(data, steps=12, plugins=[note])
    assert lengths == [3, 7, 12]
    assert_resumes(data)


def test_set_epoch_comes_before_the_datas_own_state_is_loaded():
    class Resetting(Deferring):
        def set_epoch(self, epoch):
            self.next = 0

    assert_resumes(Resetting)


def test_a_wrappers_own_number_stands_and_a_set_epoch_that_needs_more_is_left():
    class Needy:
        def set_epoch(self, epoch, total):
            raise AssertionError

    class Shifting(Sized):
        other = Needy()

        def set_epoch(self, epoch):
            self.inner.set_epoch(epoch + 2)

    assert run(lambda: Shifting(Growing()), steps=1).epoch_length == 5


class Guessing:
    def __init__(self, count, length=5):
        self.count, self.length = count, length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(np.random.permutation(self.count))


def epoch_ends(data, **options):
    ends = []
    note = plugin(after_epoch=lambda trainer: ends.append(trainer.iteration))
    run(data, plugins=[note], **options)
    return ends


def test_data_that_is_longer_than_its_length_goes_on_to_its_end(caplog):
    assert epoch_ends(lambda: Guessing(7)) == [7, 14]
    assert caplog.text == ""
    assert_resumes(lambda: Guessing(7))
    assert epoch_ends(lambda: Guessing(12)) == [12]
    assert "more batches than its length, 5" in caplog.text


def test_data_that_is_shorter_than_its_length_misses_one_end_and_says_so():
    with pytest.warns(TreadleWarning, match="ended after 4 batches.*skipped this once"):
        assert epoch_ends(lambda: Guessing(4)) == [8, 12]
    assert epoch_ends(lambda: Guessing(3), accumulate=2, steps=6) == [2, 4, 6]


def test_endless_data_with_a_length_is_refused_in_the_end():
    with pytest.raises(ConfigError, match=r"more batches than its length.*epoch_length"):
        Trainer(Noting(), Guessing(999), "1 epoch").run()


@pytest.mark.parametrize(("options", "ends"), [({}, [5, 10]), ({"epoch_length": 4}, [4, 8])])
def test_a_quick_resume_reads_nothing_again_and_keeps_the_epochs(options, ends, caplog):
    state, seen = states(run(lambda: Guessing(5), steps=3, **options))[-1], []
    note = plugin(after_epoch=lambda trainer: seen.append(trainer.iteration))
    trainer = Trainer(Noting(), Guessing(5), "10 iterations", plugins=[note], **options)
    trainer.load_state_dict(state, replay=False)
    with pytest.warns(TreadleWarning, match="not exact.*a new pass begins"):
        trainer.run()
    assert (seen, caplog.text) == (ends, "")
