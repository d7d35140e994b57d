"""`trainer.steps()`, and the variables of a hand-written loop."""

import contextlib
import copy
import itertools
import random
import signal

import numpy as np
import pytest
from core_parts import Keeping, Noting, Recording, plugin, rows

import treadle
from treadle import ConfigError, SerialIterator, Trainer, TreadleError, TreadleWarning


def make(*plugins, updater=None, out="result", budget="2 epochs"):
    treadle.seed(0)
    data = SerialIterator(np.arange(8.0), 2, shuffle=True)
    return Trainer(updater or treadle.Updater(), data, budget, out=out, plugins=plugins)


def test_run_is_the_same_loop_with_update_as_its_body():
    ran = make(Recording(), updater=Noting(), out="ran")
    ran.run()
    trainer = make(Recording(), updater=Noting())
    with trainer.steps() as steps:
        for batch in steps:
            trainer.updater.update(batch)
    assert trainer.updater.seen == ran.updater.seen and rows() == rows("ran") != []


def test_a_loop_that_a_signal_cuts_short_does_not_pass_for_finished(caplog):
    for last, said in [(8, False), (3, True)]:
        with make(out=f"result{last}").steps() as steps:
            for number, _ in enumerate(steps, 1):
                if number == last:
                    signal.raise_signal(signal.SIGTERM)
        assert number == last
        assert (f"SIGTERM stopped the loop at iteration {last}" in caplog.text) == said


class Average:
    value = 0.0

    def add(self, x):
        self.value += 0.5 * (x - self.value)


def progress_bar(batches):
    yield from batches


SCRIPT = """
step, weights, best, history, average = 0, np.zeros(2), None, [], Average()
noise, counted = np.random.default_rng(1), lambda: step
with trainer.steps() as steps:
    shift = 0.0
    for batch in progress_bar(steps):
        step, shift = step + 1, shift + random.random()
        if step % 3 == 0:
            continue
        weights -= 0.1 * (weights - batch + noise.normal() + shift)
        loss = float(weights @ weights)
        best = {"at": counted(), "w": weights.copy()} if step % 2 else best
        history.append(loss)
        average.add(loss)
result = repr((step, weights, best, history, average.value, shift, loss))
"""


def as_script(trainer):
    exec(SCRIPT, names := globals() | {"trainer": trainer})
    return names["result"]


def as_function(trainer):
    body = SCRIPT.replace("\n", "\n    ")
    exec(f"def train():{body}return result", names := globals() | {"trainer": trainer})
    return names["train"]()


def in_another_function(trainer):
    def train(steps, total=0.0):
        for batch in steps:
            total = total / 2 + batch.sum() + random.random()
        return total

    with trainer.steps() as steps:
        return train(steps)


@pytest.mark.parametrize("loop", [as_script, as_function, in_another_function])
def test_a_loops_own_variables_are_resumed_from_every_iteration(loop):
    whole = loop(make(keeping := Keeping()))
    for state in keeping.states:
        again = Keeping(state)
        assert loop(make(again)) == whole
        if again.states:  # what was restored is saved again
            assert loop(make(Keeping(again.states[0]))) == whole


def leaving(trainer, place, at):
    step = 0
    with trainer.steps() as steps:
        for batch in steps:
            step += 1
            if (place, step) == ("top", at):
                break
            treadle.report({"step": step})
            if (place, step) == ("middle", at):
                break
            trainer.updater.update(batch + step)
            if (place, step) == ("end", at):
                break
            if (place, step) == ("error", at):
                raise KeyError
    return trainer.updater.seen, trainer.updater.draws


@pytest.mark.parametrize(
    ("place", "iteration", "ends"),
    [("top", 2, 1), ("middle", 2, 0), ("end", 3, 1), ("error", 2, 0)],
)
def test_however_the_loop_is_left_what_is_saved_resumes_exactly(place, iteration, ends, caplog):
    whole, last = leaving(make(updater=Noting()), None, None), []
    ending = plugin(after_training=lambda trainer: last.append(copy.deepcopy(trainer.state_dict())))
    trainer = make(keeping := Keeping(), ending, updater=Noting())
    with pytest.raises(KeyError) if place == "error" else contextlib.nullcontext():
        leaving(trainer, place, 3)
    assert (trainer.iteration, len(keeping.states), len(last)) == (iteration, iteration, ends)
    assert ("nothing new is saved" in caplog.text) == (place == "middle")
    for state in (keeping.states[-1], *last):
        assert leaving(make(Keeping(state), updater=Noting()), None, None) == whole


def test_a_plugins_error_that_the_block_catches_is_not_followed_by_a_save():
    ended = []
    trainer = make(plugin(after_step=lambda: 1 / 0, after_training=lambda: ended.append(1)))
    with trainer.steps() as steps, pytest.raises(ZeroDivisionError):
        list(steps)
    assert not ended


def test_what_cannot_be_saved_is_named_unless_it_is_ignored():
    def loop(**options):
        noise = itertools.cycle([1, 2])
        with make(Keeping()).steps(**options) as steps:
            return [batch + next(noise) for batch in steps]

    with pytest.warns(TreadleWarning, match=r"not be exact.*loop/noise.*steps\(ignore"):
        loop()
    assert len(loop(ignore=["noise"])) == 8
    with pytest.raises(ConfigError, match="a list of variables"):
        loop(ignore="noise")


def test_a_counter_that_begins_again_is_pointed_out(caplog):
    def loop(trainer, right):
        with trainer.steps() as steps:
            if right:
                for _ in enumerate(steps, trainer.iteration):
                    pass
            else:
                for _ in enumerate(steps):
                    pass

    loop(make(keeping := Keeping()), False)
    loop(make(Keeping(keeping.states[2])), True)
    assert "counter" not in caplog.text
    loop(make(Keeping(keeping.states[2])), False)
    assert "write enumerate(steps, trainer.iteration)" in caplog.text


def test_mistakes_in_the_loops_shape_are_caught():
    with pytest.raises(ConfigError, match=r"no update method.*trainer\.steps"):
        make().run()
    wanting = make(plugin(before_update=lambda: None))
    with pytest.raises(ConfigError, match=r"needs gradients.*updater\.step"), wanting.steps():
        pass
    with make().steps() as steps, pytest.warns(TreadleWarning, match="Remove the outer loop"):
        assert [sum(1 for _ in steps) for _ in range(2)] == [8, 0]
    with pytest.raises(TreadleError, match="belongs inside"):
        next(steps)
