"""A second `run()` after a failure, and data that makes going on hard."""

import functools
import pickle
import signal
import sys

import numpy as np
import pytest
from core_parts import Keeping, Noting, Recording, plugin, rows

import treadle
from treadle import ConfigError, SerialIterator, Trainer, TreadleError, TreadleWarning


class Fuse:
    """Raises at one call."""

    def __init__(self, at):
        self.left = at

    def __call__(self):
        self.left -= 1
        if self.left == 0:
            raise OSError("once")


class Unsized:
    def __init__(self, fuse):
        self.fuse = fuse

    def __iter__(self):
        return (self[index] for index in range(3))

    def __getitem__(self, index):
        self.fuse()
        return index


class Sized(Unsized):
    def __len__(self):
        return 3


KINDS = [Sized, Unsized, lambda fuse: SerialIterator(Sized(fuse), 1, collate=sum)]


def counting_epochs():
    return plugin(before_epoch=lambda trainer: trainer.log.record({"began": trainer.epoch}))


def run_twice(trainer):
    with pytest.raises(OSError, match="once"):
        trainer.run()
    trainer.run()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("at", range(1, 7))
@pytest.mark.parametrize("where", ["read", "before_step", "after_step", "on_report", "on_log"])
def test_after_an_error_no_batch_or_record_is_lost_or_doubled(kind, at, where):
    fuse = Fuse(at)
    trainer = Trainer(Noting(), kind(fuse if where == "read" else Fuse(0)), "2 epochs")
    trainer.extend(counting_epochs(), "epochs")
    trainer.extend(plugin(before_step=lambda trainer, batch: trainer.log.record({"x": batch})), "x")
    if where != "read":
        trainer.extend(plugin(**{where: lambda: fuse()}))
    run_twice(trainer)
    assert trainer.updater.seen == [row["x"] for row in rows()] == [0, 1, 2, 0, 1, 2]
    assert [row.get("began") for row in rows()] == [0, None, None, 1, None, None]


def test_an_iteration_that_failed_after_its_update_is_mentioned_and_its_epoch_ended(caplog):
    fuse, ends = Fuse(3), []
    trainer = Trainer(Noting(), range(3), "2 epochs", plugins=[plugin(on_report=lambda: fuse())])
    trainer.updater.end_epoch = lambda: ends.append(trainer.iteration)
    run_twice(trainer)
    assert ends == [3, 6]
    assert "iteration 3 failed after its update" in caplog.text


def test_what_before_epoch_recorded_survives_a_read_that_dies_of_the_stop_signal():
    fuse = Fuse(4)

    def dying():
        if fuse.left == 1:
            signal.raise_signal(signal.SIGTERM)
        fuse()

    first = Trainer(Noting(), Sized(dying), "2 epochs", plugins=[counting_epochs()])
    first.run()
    plugins = [counting_epochs(), Keeping(first.state_dict())]
    Trainer(Noting(), Sized(Fuse(0)), "2 epochs", plugins=plugins).run()
    assert [(row["iteration"], row["began"]) for row in rows()] == [(1, 0), (4, 1)]


class Doubled:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (2 * batch for batch in self.inner)


noise = np.random.default_rng(0)


class Noisy(list):
    def __iter__(self):
        return (index + noise.random() for index in range(3))


def jitter(examples, rng):
    return examples[0] + rng.random()


def serial(collate):
    return SerialIterator(range(3), 1, collate=collate)


HIDDEN = {
    "inner iterator": lambda rng: Doubled(SerialIterator(np.arange(9), 3, shuffle=True)),
    "closure": lambda rng: serial(lambda examples: jitter(examples, rng)),
    "default": lambda rng: serial(lambda examples, rng=rng: jitter(examples, rng)),
    "partial": lambda rng: serial(functools.partial(jitter, rng=rng)),
    "method": lambda rng: serial(rng.normal),
    "global": lambda rng: Noisy(range(3)),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_random_state_that_is_no_plain_attribute_resumes(kind, monkeypatch):
    def run(state=None):
        treadle.seed(0)
        monkeypatch.setattr(sys.modules[__name__], "noise", np.random.default_rng(0))
        data = HIDDEN[kind](np.random.default_rng(0))
        trainer = Trainer(Noting(), data, "3 epochs", plugins=[Keeping(state)])
        trainer.run()
        return trainer

    reference = run()
    for state in reference.plugins["keeping"].states:
        assert run(state).updater.state_dict() == reference.updater.state_dict()


def test_a_look_at_the_data_between_runs_does_not_move_it():
    def build(budget):
        treadle.seed(0)
        return Trainer(Noting(), SerialIterator(np.arange(8), 2, shuffle=True), budget)

    reference, first, second = build("2 epochs"), build("1 iteration"), build("2 epochs")
    reference.run()
    treadle.seed(0)
    first.run()
    next(iter(first.data))
    first.budget = "2 iterations"
    first.run()
    second.load_state_dict(first.state_dict())
    second.run()
    assert second.updater.seen == reference.updater.seen


def test_a_pickled_iterator_goes_on_from_where_it_is():
    trainer = Trainer(Noting(), iter(range(99)), "3 iterations")
    trainer.run()
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.budget = "6 iterations"
    trainer.run()
    assert trainer.updater.seen == list(range(6))


@pytest.mark.parametrize("make", [lambda x: {"data": x}, lambda x: [str(x), "b"]])
def test_changed_batches_without_arrays_are_noticed(make):
    class Idle(Noting):
        def update(self, batch):
            pass

    first = Trainer(Idle(), [make(1), make(2)], "1 iteration")
    first.run()
    second = Trainer(Idle(), [make(2), make(1)], "1 epoch", plugins=[Keeping(first.state_dict())])
    with pytest.warns(TreadleWarning, match="not exact"):
        second.run()


def test_the_data_may_change_its_length_between_epochs():
    data = [0]
    grow = plugin(before_epoch=lambda: data.append(len(data)))
    trainer = Trainer(Noting(), data, "2.5 epochs", plugins=[grow])
    trainer.run()
    assert trainer.updater.seen == [0, 1, 0, 1, 2, 0, 1]


def test_an_updater_may_empty_its_list_and_a_plugin_its_row():
    class Popping(Noting):
        def update(self, batch):
            super().update(batch)
            batch.clear()

    plugins = [Recording(), plugin(on_log=lambda row: row.clear())]
    trainer = Trainer(Popping(2), range(3), "1 epoch", plugins=plugins)
    trainer.run()
    assert trainer.updater.seen == [[0, 1], [2]]
    assert "main/loss" in trainer.log[2]


def test_state_that_could_be_saved_but_not_loaded_is_refused():
    class Half(treadle.Updater):
        update = Noting.update

        def state_dict(self):
            return {"count": 1}

    with pytest.raises(ConfigError, match="Half has state_dict but no load_state_dict"):
        Trainer(Half(), [1]).state_dict()


def test_state_cannot_be_loaded_in_the_middle_of_a_run():
    keep = Keeping()
    back = plugin(after_iteration=lambda trainer: trainer.load_state_dict(keep.states[0]))
    with pytest.raises(TreadleError, match="restore hook or between runs"):
        Trainer(Noting(), range(3), "1 iteration", plugins=[keep, back]).run()


def test_what_a_plugin_does_before_training_is_not_repeated_in_a_resumed_run():
    def run(state=None):
        treadle.seed(0)
        name = plugin(before_training=lambda trainer: trainer.log.record({"id": np.random.rand()}))
        trainer = Trainer(Noting(), range(3), "1 epoch", plugins=[name, Recording()])
        keep = trainer.extend(Keeping(state))
        trainer.run()
        return keep.states, rows()

    states, reference = run()
    with pytest.warns(TreadleWarning, match=r"\['id'\] is not recorded"):
        assert run(states[0])[1] == reference


def test_data_whose_len_is_not_implemented_has_no_length():
    class Abstract(Unsized):
        def __len__(self):
            raise NotImplementedError

    trainer = Trainer(Noting(), Abstract(Fuse(0)), "1 epoch")
    trainer.run()
    assert (trainer.iteration, trainer.epoch_length) == (3, None)


def test_the_search_for_generators_passes_over_proxies():
    class Proxy:
        __module__ = property(lambda self: "elsewhere")

    trainer = Trainer(Noting(), [1], "1 epoch")
    trainer.updater.helper = Proxy()
    trainer.run()
    assert trainer.iteration == 1
