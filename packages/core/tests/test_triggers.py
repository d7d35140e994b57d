import math
from fractions import Fraction

import pytest
from core_parts import Noting, Stream, plugin
from hypothesis import given
from hypothesis import strategies as st

from treadle import ConfigError, Duration, FinishAfter, Trainer, TreadleWarning, Trigger


def fired(spec, data, budget="1 epoch", accumulate=1):
    """The iterations at which it fires, and those that it foresaw, with each batch in the log."""
    trigger, when, foreseen = Trigger(spec), [], []

    def ask(trainer):
        assert trigger(trainer) == trigger(trainer)
        if trigger(trainer):
            when.append(trainer.iteration)

    watch = plugin(
        before_step=lambda trainer: (
            trigger.ahead(trainer) and foreseen.append(trainer.iteration + 1)
        ),
        after_step=lambda trainer, batch: batch is None or trainer.log.record({"x": batch}),
        after_iteration=ask,
    )
    Trainer(Noting(accumulate), data, budget, plugins=[watch]).run()
    return when, foreseen


@given(st.fractions(Fraction(1, 10), 3, max_denominator=10), st.integers(1, 10), st.integers(1, 3))
def test_an_epoch_interval_fires_on_crossing_each_multiple(period, length, accumulate):
    ends = [
        Fraction(epoch * length + min(start + accumulate, length), length)
        for epoch in range(3)
        for start in range(0, length, accumulate)
    ]
    steps = list(enumerate(zip([0, *ends], ends, strict=False), 1))
    expected = [i for i, (a, b) in steps if any(a < k * period <= b for k in range(1, 31))]
    assert fired((period, "epoch"), range(length), "3 epochs", accumulate) == (expected, expected)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("4 iterations", [4, 8]),
        ("0.1 epochs", list(range(1, 11))),
        ([3, "steps"], [3, 6, 9]),
        ({"at": "4 iterations"}, [4]),
        ({"at": ["2 iterations", "0.55 epochs"]}, [2, 6]),
        (["4 iterations", "1 epoch", {"at": (4, "iteration")}], [4, 8, 10]),
        ([], []),
    ],
)
def test_positions_fire_and_are_foreseen(spec, expected):
    assert fired(spec, range(10)) == (expected, expected)


def test_what_cannot_be_foreseen_comes_a_step_late():
    assert fired("1 epoch", Stream(3), "2 epochs") == ([3, 6], [4])
    assert fired(lambda trainer: trainer.iteration == 2, range(4)) == ([2], [3])


def test_time_fires_on_crossing_each_multiple(monkeypatch):
    clock = iter([100, 110, 125, 131, 140, 195])
    monkeypatch.setattr("treadle._training.loop.perf_counter", lambda: next(clock))
    assert fired("0.5 minutes", range(5))[0] == [3, 5]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"min": "x"}, [2, 4]),
        ({"max": "x"}, [2, 7]),
        ({"min": "x", "patience": 2}, [6, 7]),
        ({"not_finite": "x"}, [1, 6, 7]),
    ],
)
def test_triggers_on_the_row(spec, expected):
    assert fired(spec, [math.nan, 0.5, None, 0.3, 0.3, math.nan, math.inf])[0] == expected
    with pytest.raises(ConfigError, match="needs the finished row"):
        Trigger(["1 epoch", spec], reads_row=False)


def test_a_misspelt_key_lists_the_keys_and_a_late_one_is_waited_for():
    def run(key):
        write = plugin(
            after_step=lambda trainer: trainer.log.record({"main/loss": 1}),
            after_epoch=lambda trainer: trainer.log.record({"score": 1}),
        )
        trainer = Trainer(
            Noting(), range(3), "2 epochs", plugins=[write, FinishAfter({"min": key})]
        )
        trainer.run()
        return trainer.iteration

    assert run("score") == 3
    with pytest.raises(ConfigError, match="Did you mean 'main/loss'"):
        run("main/los")
    with pytest.warns(TreadleWarning, match="never fired.*main/loss, score"):
        run("bleu")


@pytest.mark.parametrize(
    ("written", "amount", "unit"),
    [
        ("1 Epoch", 1, "epoch"),
        (" 1_000  iterations ", 1000, "iteration"),
        ("1e5\N{NO-BREAK SPACE}steps", 100_000, "iteration"),
        ("1/3 epochs", Fraction(1, 3), "epoch"),
        ((0.1, "epoch"), Fraction(1, 10), "epoch"),
        ("1.5 HOURS", 5400, "second"),
    ],
)
def test_durations_as_people_write_them(written, amount, unit):
    assert Duration.parse(written) == (amount, unit)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("0 epochs", "more than zero"),
        ("-5 iterations", "more than zero"),
        ("1.5 iterations", "whole numbers"),
        ("1,000 iterations", "comma is ambiguous"),
        ("3 epoks", "Did you mean 'epochs'"),
        ("1e999999999 epochs", "a number and a unit"),
        ((math.nan, "epoch"), "not a number"),
        (100, "a number and a unit"),
        ({"mim": "x"}, "Did you mean 'min'"),
        ({"min": "x", "max": "x"}, "in a list"),
        ({"at": "1 epoch", "patience": 1}, "goes with min or max"),
        ({"min": "x", "patience": 0}, "1 or more"),
        ({"min": 3}, "names a key"),
    ],
)
def test_a_wrong_trigger_says_why(spec, message):
    with pytest.raises(ConfigError, match=message):
        Trigger(spec)


def test_a_key_that_comes_at_the_epochs_end_is_not_taken_for_a_misspelling():
    write = plugin(
        after_step=lambda trainer: trainer.log.record({"main/top1": 1}),
        after_epoch=lambda trainer: trainer.log.record({"main/top5": 1}),
    )
    stop = FinishAfter({"max": "main/top5"})
    trainer = Trainer(Noting(), range(3), "2 epochs", plugins=[write, stop])
    trainer.run()
    assert trainer.iteration == 3


def test_an_epoch_trigger_asked_before_the_end_of_a_stream_can_be_known_warns():
    ask = plugin(after_step=lambda trainer: Trigger("1 epoch")(trainer))
    with pytest.warns(TreadleWarning, match="'plugin'.* never fires.*epoch_length"):
        Trainer(Noting(), iter(range(3)), "1 epoch", plugins=[ask]).run()


@pytest.mark.parametrize(
    ("logged", "late"), [("main/loss_d", "main/loss_g"), ("validation/bleu", "validation/bleu4")]
)
def test_a_late_key_that_looks_like_another_is_waited_for(logged, late):
    def write(trainer):
        trainer.log.record({logged if trainer.iteration < 3 else late: 1})

    plugins = [plugin(after_step=write), FinishAfter({"min": late})]
    trainer = Trainer(Noting(), range(5), "1 epoch", plugins=plugins)
    trainer.run()
    assert trainer.iteration == 3
