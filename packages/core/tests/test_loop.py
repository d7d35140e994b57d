import itertools
import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from core_parts import Keeping, Noting, Recording, Stream, plugin, rows

import treadle
from treadle import ConfigError, FinishAfter, Trainer, TreadleError, TreadleWarning, hookimpl
from treadle._plugins.specs import CORE


class WithGradients(Noting):
    def update(self, batch):
        if self.gradient_hooks():
            super().update(batch)

    def set_hyperparameter(self, name, value):
        setattr(self, name, value)


def test_hooks_run_in_the_order_of_the_specs():
    calls = []
    hooks = {name: lambda trainer, name=name: calls.append(name) for name in CORE}
    Trainer(WithGradients(), [1], "1 epoch", plugins=[plugin(**hooks), Recording()]).run()
    assert calls == [name for name in CORE if name != "on_error"]


def test_nothing_touches_the_disk_before_run():
    trainer = Trainer(Noting(), [1], "1 epoch", plugins=[Recording()])
    with trainer.prepared():
        assert trainer.log[1] == {}
    assert not os.listdir()


@pytest.mark.parametrize(
    ("budget", "steps"), [("7 iterations", 7), ((2, "epoch"), 10), ("0.5 epochs", 3)]
)
def test_the_budget_ends_the_run_at_the_step_that_is_last(budget, steps):
    last = []
    watch = plugin(after_step=lambda trainer: last.append(trainer.is_last))
    Trainer(Noting(), range(5), budget, plugins=[watch]).run()
    assert last == [False] * (steps - 1) + [True]


def test_a_time_budget_ends_the_run():
    nap = plugin(before_step=lambda: time.sleep(0.01))
    trainer = Trainer(Noting(), range(5), "0.03 seconds", plugins=[nap])
    trainer.run()
    assert trainer.elapsed >= 0.03 and trainer.iteration <= 3


def test_raising_the_budget_goes_on_inside_the_epoch():
    trainer = Trainer(Noting(), range(5), "3 iterations", plugins=[Recording()])
    trainer.run()
    trainer.run()
    trainer.budget = "7 iterations"
    trainer.run()
    assert trainer.updater.seen == [0, 1, 2, 3, 4, 0, 1]
    assert [row["iteration"] for row in rows()] == [1, 2, 3, 4, 5, 6, 7]
    assert (trainer.epoch, trainer.epoch_detail) == (1, 1.4)


class WritesBatch:
    @hookimpl
    def before_step(self, trainer, batch):
        trainer.log.record({"batch": batch})


class Idle(treadle.Updater):
    def update(self, batch):
        pass


@pytest.mark.parametrize("pickled", [False, True])
def test_a_stopped_run_goes_on_under_a_new_condition(pickled):
    plugins = [WritesBatch(), FinishAfter({"at": "14 iterations"})]
    trainer = Trainer(Idle(), [{"data": i} for i in range(10)], plugins=plugins)
    trainer.run()
    assert trainer.iteration == 14
    if pickled:
        trainer = pickle.loads(pickle.dumps(trainer))
    trainer.find_extension("finish-after").add_condition({"at": "27 iterations"})
    trainer.run()
    assert (trainer.iteration, trainer.epoch) == (27, 2)
    assert [trainer.log[i + 1]["batch"] for i in range(27)] == [{"data": i % 10} for i in range(27)]


def test_data_with_a_length_is_never_read_ahead_and_other_data_after_after_step():
    events = []

    class Unsized:
        def __iter__(self):
            for i in range(2):
                events.append(f"read {i}")
                yield i

    class Sized(Unsized):
        def __len__(self):
            return 2

    watch = plugin(after_step=lambda: events.append("step"), on_report=lambda: events.append("row"))
    Trainer(Noting(), Sized(), "1 epoch", plugins=[watch]).run()
    assert events == ["read 0", "step", "row", "read 1", "step", "row"]
    events.clear()
    Trainer(Noting(), Unsized(), "1 epoch", plugins=[watch]).run()
    assert events == ["read 0", "step", "read 1", "row", "step", "row"]


@pytest.mark.parametrize("data", [range(5), Stream(5)], ids=["sized", "unsized"])
def test_accumulation_gets_a_short_list_at_the_end_of_an_epoch(data):
    trainer = Trainer(Noting(batches_per_step=2), data, "2 epochs")
    trainer.run()
    assert [len(step) for step in trainer.updater.seen] == [2, 2, 1, 2, 2, 1]


def test_epoch_length_cuts_a_stream_without_restarting_it():
    trainer = Trainer(Noting(), itertools.count(), "2.5 epochs", epoch_length=4)
    trainer.run()
    assert trainer.updater.seen == list(range(10))
    trainer = Trainer(Noting(), range(3), "2 epochs", epoch_length=4)
    trainer.run()
    assert trainer.updater.seen == [0, 1, 2, 0, 1, 2, 0, 1]


class Lying(list):
    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("data", "budget", "message"),
    [
        ([], "1 epoch", "data is empty"),
        (Stream(0), "1 epoch", "data is empty"),
        ((i for i in range(3)), "2 epochs", "data is exhausted"),
        (Stream(3), "0.5 epochs", "has no length"),
        (Lying([1, 2]), "1 epoch", "ended after 2 batches, but its length is 3"),
        (Lying([1, 2, 3, 4]), "1 epoch", "more batches than its length"),
    ],
)
def test_unusable_data_says_why(data, budget, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(Noting(), data, budget).run()


def test_a_stop_request_completes_the_iteration_and_lasts_one_run():
    def stop(trainer):
        if trainer.iteration == 1:
            trainer.request_stop("enough")

    keep = Keeping()
    trainer = Trainer(Noting(), range(5), "1 epoch", plugins=[plugin(before_step=stop), keep])
    trainer.run()
    assert (trainer.iteration, len(keep.states), trainer.stop_reason) == (2, 2, "enough")
    trainer.run()
    assert (trainer.iteration, trainer.stop_reason) == (5, None)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_one_signal_asks_to_stop_and_a_second_interrupts(number):
    before = signal.getsignal(number)
    once = plugin(before_step=lambda: signal.raise_signal(number))
    trainer = Trainer(Noting(), range(5), "1 epoch", plugins=[once])
    trainer.run()
    assert (trainer.iteration, trainer.stop_signal) == (1, number)
    trainer.extend(plugin(before_step=lambda: signal.raise_signal(number)), "again")
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert trainer.iteration == 1
    assert signal.getsignal(number) is before


def test_every_clean_up_runs_and_the_first_error_is_raised():
    calls = []
    trainer = Trainer(Noting(), range(5), "1 epoch")
    trainer.extend(plugin(after_step=lambda: 1 / 0, finalize=lambda: [][0]), "bad")
    trainer.extend(
        plugin(
            on_error=lambda error: calls.append(type(error)),
            after_training=lambda: calls.append("after"),
            finalize=lambda: calls.append("finalize"),
        )
    )
    with pytest.raises(ZeroDivisionError) as caught:
        trainer.run()
    assert calls == [ZeroDivisionError, "finalize"]
    first, second = caught.value.__notes__
    assert "'bad'" in first and "after_step" in first and "IndexError" in second


def test_skip_update_holds_for_one_step_and_only_in_a_gradient_hook():
    skip = plugin(before_update=lambda trainer: trainer.iteration == 1 and trainer.skip_update())
    trainer = Trainer(WithGradients(), range(3), "1 epoch", plugins=[skip])
    trainer.run()
    assert trainer.updater.seen == [0, 2]
    with pytest.raises(TreadleError, match="called in before_update"):
        trainer.skip_update()
    with pytest.warns(TreadleWarning, match="never called gradient_hooks"):
        Trainer(Noting(), range(3), "1 epoch", plugins=[skip]).run()


@pytest.mark.parametrize(
    "write",
    [
        lambda trainer: trainer.log.record({"lr": 1}),
        lambda trainer: trainer.updater.set_hyperparameter("lr", 1),
    ],
)
def test_two_plugins_writing_one_thing_in_an_iteration_are_both_named(write):
    trainer = Trainer(WithGradients(), range(3), "1 epoch")
    trainer.extend(plugin(before_step=write), "one")
    trainer.extend(
        plugin(on_report=lambda trainer: trainer.iteration == 2 and write(trainer)), "two"
    )
    with pytest.raises(ConfigError, match=r"'one' and 'two' both write .* 'lr' in iteration 2"):
        trainer.run()


def test_what_runs_isolated_leaves_no_trace():
    observed = []

    def evaluate(trainer):
        with trainer.isolated():
            treadle.report({"stray": 1})
            observed.extend(trainer.observe(batch, "validation") for batch in trainer.data)

    def run(*plugins):
        treadle.seed(1)
        data = treadle.SerialIterator(np.arange(7), 3, shuffle=True)
        Trainer(Noting(), data, "2 epochs", plugins=[Recording(), *plugins]).run()
        return rows()

    assert run(plugin(before_training=evaluate, after_step=evaluate)) == run()
    assert [each["validation/main/train"] for each in observed[:3]] == [(0, 3), (0, 3), (0, 1)]


def test_require_names_what_the_updater_lacks():
    needs = plugin(setup=lambda trainer: trainer.require("evaluate", "gradients"))
    with pytest.raises(ConfigError, match=r"gradients\(\) is needed.*Noting"):
        Trainer(Noting(), [1], "1 epoch", plugins=[needs]).run()
    assert not os.listdir()


def test_timings_are_kept_only_when_asked_for_and_count_nothing_twice():
    slow = plugin(before_update=lambda: time.sleep(0.2))
    trainer = Trainer(WithGradients(), [1], "1 epoch")
    trainer.run()
    assert trainer.timings is None
    trainer.extend(slow, "slow")
    trainer.extend(plugin(setup=lambda trainer: trainer.require("timings")))
    trainer.budget = "2 epochs"
    trainer.run()
    assert trainer.timings["plugins/slow"] >= 0.2 > trainer.timings["update"] > 0


def test_restart_moves_the_old_run_aside_but_never_the_working_directory():
    for _ in range(3):
        Trainer(Noting(), [1], "1 epoch", plugins=[Recording()]).run(restart=True)
    assert sorted(os.listdir()) == ["result", "result.1", "result.2"]
    assert len({Path(out, "log.jsonl").read_text() for out in os.listdir()}) == 3
    with pytest.raises(ConfigError, match="working directory"):
        Trainer(Noting(), [1], "1 epoch", out=".").run(restart=True)


def test_several_processes_that_nothing_joins_are_refused(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    trainer = Trainer(Noting(), [1], "1 epoch")
    with pytest.raises(ConfigError, match=r"plugins\.mpi"):
        trainer.run()
    trainer.world = treadle.World()
    trainer.run()
    assert trainer.iteration == 1


def test_setup_knows_the_length_of_an_epoch_unless_other_ranks_may_join(monkeypatch):
    lengths = []

    def setup(trainer):
        lengths.append(trainer.epoch_length)
        trainer.world = treadle.World()

    for processes in ("1", "2"):
        monkeypatch.setenv("PMI_SIZE", processes)
        Trainer(Noting(), range(5), "1 iteration", plugins=[plugin(setup=setup)]).run()
    assert lengths == [5, None]


@pytest.mark.parametrize("count", [0, 1.5, True, "2"])
def test_a_wrong_number_of_batches_a_step_is_refused(count):
    with pytest.raises(ConfigError, match="accumulate"):
        Trainer(Noting(count), range(5))


def test_progress_names_its_units():
    with pytest.raises(ConfigError, match="Did you mean 'epoch'"):
        Trainer(Noting(), range(5)).progress("epochs")


def test_an_updater_inside_another_reaches_the_gradient_hooks():
    class Outer(Noting):
        inner = WithGradients()

        def attach(self, trainer):
            super().attach(trainer)
            self.inner.attach(trainer)

        def update(self, batch):
            self.inner.update(batch)

    skip = plugin(before_update=lambda trainer: trainer.iteration == 1 and trainer.skip_update())
    Trainer(Outer(), range(3), "1 epoch", plugins=[skip]).run()
    assert Outer.inner.seen == [0, 2]


def test_a_run_goes_through_what_a_subclass_overrides():
    calls = []

    class Mine(Trainer):
        out = property(lambda self: Path("mine"), lambda self, out: None)

        def prepared(self):
            calls.append("prepared")
            return super().prepared()

        def request_stop(self, reason):
            calls.append(reason)

    Mine(Noting(), [1], "1 epoch", plugins=[Recording(), plugin(should_stop=lambda: "no")]).run()
    assert calls == ["prepared", "no"] and len(rows("mine")) == 1
