import itertools
import logging
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import ConfigError
from treadle.testing import check_plugin, tiny_trainer
from treadle_schedule import Schedule


class Rates(treadle.Updater):
    def __init__(self, stride=1):
        self.values, self.seen = {"lr": 1.0, "momentum": 0.5, "betas": (0.9, 0.99)}, []
        self.batches_per_step = stride

    def update(self, batch):
        self.seen.append(self.values["lr"])

    def hyperparameters(self):
        return self.values

    def set_hyperparameter(self, name, value):
        self.values[name] = value

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, state):
        self.values = dict(state)


class Stream:
    def __iter__(self):
        return iter(range(4))


class Scores:
    def __init__(self, scores):
        self.scores = scores

    @treadle.hookimpl
    def on_report(self, trainer):
        trainer.log.record({"score": self.scores[trainer.iteration - 1]})


class Restore:
    def __init__(self, state):
        self.state = state

    @treadle.hookimpl
    def restore(self, trainer):
        trainer.load_state_dict(self.state)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(*plugins, budget="4 iterations", data=range(4), stride=1, out=None):
        out = out or tmp_path_factory.mktemp("run")
        trainer = treadle.Trainer(Rates(stride), data, budget, out=out)
        for number, plugin in enumerate(plugins):
            trainer.extend(plugin, f"p{number}")
        trainer.run()
        return trainer

    return run


def halved(trainer):
    return np.float32(0.5) ** trainer.iteration


CURVES = [
    ("constant", {"start": 2}, [2, 2, 2, 2]),
    ("constant", {"warmup": "2 steps"}, [0, 0.5, 1, 1]),
    ("linear", {}, [1, 0.75, 0.5, 0.25]),
    ("linear", {"end": 3, "over": "0.5 epochs"}, [1, 2, 3, 3]),
    ("linear", {"warmup": "2 steps", "warmup_from": 0.5}, [0.5, 0.75, 1, 0.5]),
    ("cosine", {"over": (3, "iteration")}, [1, 0.75, 0.25, 0]),
    ("polynomial", {"power": 2}, [1, 9 / 16, 1 / 4, 1 / 16]),
    ("exponential", {"factor": 1 / 16}, [1, 0.5, 0.25, 0.125]),
    ("exponential", {"factor": 0.5, "every": "1 step", "end": 0.3}, [1, 0.5, 0.3, 0.3]),
    ("exponential", {"factor": 1e200, "every": "1 step", "end": 5}, [1, 5, 5, 5]),
    ("inverse", {"every": "1 step"}, [1, 1 / 2, 1 / 3, 1 / 4]),
    ("inverse", {"every": "1 step", "warmup": "1 step", "power": 0.5}, [0, 1, 2**-0.5, 3**-0.5]),
    ("step", {"every": "2 steps", "warmup": "1 step"}, [0, 1, 0.1, 0.1]),
    ("milestones", {"milestones": ["0.75 epochs", "1 step"]}, [1, 0.1, 0.1, 0.01]),
    (halved, {"warmup": "2 steps"}, [0, 0.25, 0.25, 0.125]),
]


@pytest.mark.parametrize(("kind", "options", "expected"), CURVES)
def test_each_kind_gives_its_values(run, kind, options, expected):
    assert run(Schedule(kind, **options)).updater.seen == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["cosine", "plateau"])
def test_it_keeps_treadles_promises(kind):
    options = {"min": "score", "patience": 2, "cooldown": 1} if kind == "plateau" else {}
    check_plugin(
        lambda: Schedule(kind, warmup="2 iterations", **options),
        observer=False,
        beside=[lambda: Scores([3, 2, 2, 4, 5, 1, 1, 1, 1, 1, 1, 1])],
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 9), st.integers(1, 3), st.integers(1, 8), st.booleans())
def test_in_mixed_units_the_peak_is_start_where_the_warm_up_ends(run, length, stride, n, epochs):
    budget, warmup = ("30 steps", (n / 4, "epoch")) if epochs else ("10 epochs", (n, "step"))
    shape = {"budget": budget, "data": range(length), "stride": stride}
    rates = run(Schedule("linear", warmup=warmup), **shape).updater.seen
    peak = run(**shape | {"budget": warmup}).iteration
    assert rates[peak] == 1 and rates[0] == 0
    assert all(a < b for a, b in itertools.pairwise(rates[: peak + 1]))
    assert all(a > b > 0 for a, b in itertools.pairwise(rates[peak:]))


def test_a_curve_can_follow_the_clock(run):
    class Clock:
        @treadle.hookimpl
        def before_update(self, trainer):
            pairs.append((trainer.elapsed, trainer.updater.hyperparameters()["lr"]))

    pairs, schedule = [], Schedule("linear", start=0.01, over="1 minute")
    tiny_trainer(out=run().out, plugins=[schedule, Clock()]).run()
    assert pairs[-1][1] < 0.01
    assert all(rate == pytest.approx(0.01 * (1 - time / 60), 1e-12) for time, rate in pairs)


def test_without_a_length_a_curve_in_epochs_moves_once_an_epoch(run):
    trainer = run(Schedule("linear"), budget="2 epochs", data=Stream())
    assert trainer.updater.seen == [1] * 4 + [0.5] * 4


def test_two_hyperparameters_take_two_schedules(run):
    trainer = run(Schedule("linear"), Schedule("linear", "momentum", end=0.9))
    assert [trainer.updater.values[name] for name in ("lr", "momentum")] == [0.25, 0.8]


def test_a_raised_budget_stretches_the_curve_from_the_same_start(run):
    trainer = pickle.loads(pickle.dumps(run(Schedule("linear"))))
    trainer.budget = "8 iterations"
    trainer.run()
    assert trainer.updater.seen[4:] == [0.5, 0.375, 0.25, 0.125]


@pytest.mark.parametrize(("start", "expected"), [(None, 0.5), (4, 2)])
def test_a_resume_keeps_the_optimizers_first_value_unless_start_is_edited(run, start, expected):
    first = run(Schedule("linear"))
    plugins = Schedule("linear", start=start, over="8 steps"), Restore(first.state_dict())
    assert run(*plugins, budget="5 steps", out=first.out).updater.seen == [expected]


def test_a_plateau_drops_says_so_and_stops_at_end(run, caplog):
    scores = Scores([-1, math.nan, -1, -1, -0.5, -0.50001, -0.6, -0.6])
    schedule = Schedule("plateau", max="score", patience=2, factor=0.5, end=0.3)
    with caplog.at_level(logging.INFO, "treadle"):
        rates = run(schedule, scores, budget="8 steps").updater.seen
    assert rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.3]
    assert (
        caplog.messages[0] == "score has stopped improving: lr goes from 1 to 0.5 after iteration 3"
    )


@pytest.mark.parametrize("patience", [1, 3])
def test_a_plateau_first_drops_where_a_trigger_of_that_patience_fires(run, patience):
    rule, scores = {"min": "score", "patience": patience}, [3, 2, 2, 4, 5, 6, 7, 8]
    rates = run(Schedule("plateau", **rule), Scores(scores), budget="8 steps").updater.seen
    stopped = run(treadle.FinishAfter(rule), Scores(scores), budget="8 steps")
    assert rates.index(0.1) == stopped.iteration == 2 + patience


def test_a_plateau_does_not_count_the_warm_up(run):
    schedule = Schedule("plateau", min="score", patience=1, warmup="4 steps")
    rates = run(schedule, Scores([1, 2, 3, 4, 5, 6]), budget="6 steps").updater.seen
    assert rates == [0, 0.25, 0.5, 0.75, 1, 0.1]


def test_a_plateau_resumed_on_another_key_forgets_the_best_and_keeps_the_drops(run):
    scores = [1, 2, 3, 4, 5]
    first = run(Schedule("plateau", min="score", patience=1), Scores(scores), budget="2 steps")
    edited = Schedule("plateau", max="score", patience=1)
    second = run(edited, Scores(scores), Restore(first.state_dict()), out=first.out)
    assert second.updater.seen == [0.1, 0.1]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("cosin", {}, "Did you mean 'cosine'"),
        ("cosine", {"factor": 0.5}, "'cosine' does not use factor: it takes start, end, over"),
        (halved, {"start": 1}, "a callable does not use start"),
        ("step", {}, "'step' needs every, such as"),
        ("step", {"every": 3}, "every: expected a number and a unit"),
        ("step", {"every": "1 epoch", "factor": 0}, "factor must be a number above 0, not 0"),
        ("linear", {"end": math.nan}, "end must be a finite number"),
        ("linear", {"warmup_from": 0.1}, "warmup_from needs a warm-up"),
        ("milestones", {"milestones": "3 epochs"}, "milestones must be a list"),
        ("milestones", {"milestones": [30, 60]}, "milestones: expected a number and a unit"),
        ("plateau", {}, "either min or max"),
        ("plateau", {"min": "a", "max": "b"}, "either min or max"),
        ("plateau", {"min": 0.001}, "min must be a log key"),
        ("plateau", {"min": "a", "patience": 0}, "rows, 1 or more"),
        ("plateau", {"min": "a", "patience": 1.5}, "patience must be a whole number of rows"),
    ],
)
def test_a_wrong_option_is_refused_at_once(kind, options, message):
    with pytest.raises(ConfigError, match=message):
        Schedule(kind, **options)


@pytest.mark.parametrize(
    ("schedule", "shape", "message"),
    [
        (Schedule("linear", "momentun"), {}, "Did you mean 'momentum'"),
        (Schedule("linear", "betas"), {}, "only a finite number can be scheduled"),
        (Schedule("cosine"), {"budget": None}, "must know where it ends"),
        (Schedule("cosine", warmup="1 epoch"), {}, "leaves nothing of the 4 iterations"),
        (Schedule("cosine", warmup="9 steps"), {"budget": "1 hour"}, "write both as times"),
        (Schedule("constant", warmup="1 epoch"), {"data": Stream()}, "the data has no length"),
        (Schedule("step", every="0.5 epochs"), {"data": Stream()}, "the data has no length"),
        (Schedule("linear", over="2 epochs", warmup="1 step"), {"data": Stream()}, "no length"),
        (Schedule("step", every="1 step", end=2), {}, "shrinks from 1.0, so it never reaches"),
        (Schedule("plateau", min="scores"), {}, "Did you mean 'score'"),
        (Schedule(lambda trainer: None), {}, "gives None for 'lr' in iteration 1"),
    ],
)
def test_a_schedule_that_does_not_fit_the_run_says_why(run, schedule, shape, message):
    with pytest.raises(treadle.TreadleError, match=message):
        run(schedule, Scores([1] * 4), **shape)


def test_two_schedules_of_one_hyperparameter_are_refused(run):
    with pytest.raises(ConfigError, match="'p0' and 'p1' both drive 'lr'"):
        run(Schedule("linear"), Schedule("cosine"))


def test_a_config_can_name_a_function_and_list_milestones(tmp_path):
    (tmp_path / "own_curve.py").write_text("def rate(trainer):\n    return 0.01 * trainer.epoch\n")
    (tmp_path / "train.toml").write_text(
        '[experiment]\nfactory = "treadle.testing:tiny_trainer"\n'
        '[plugins.schedule]\nkind = "own_curve:rate"\n'
        '[plugins.slow]\nuse = "schedule"\nkind = "milestones"\nhyperparameter = "momentum"\n'
        'milestones = ["1 epoch", [9, "iteration"]]\nfactor = 0.5\n'
    )
    trainer = treadle.load_config(tmp_path / "train.toml")
    trainer.run()
    assert trainer.updater.hyperparameters() == {"lr": 0.02, "momentum": 0.125}
    with pytest.raises(ConfigError, match="warmup: expected a number and a unit, such as"):
        treadle.load_config(tmp_path / "train.toml", ["plugins.slow.warmup=500"])


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (Schedule("cosine", warmup="5 epochs"), "leaves nothing of the 3 epochs"),
        (Schedule("cosine", warmup="500 iterations"), "leaves nothing of the 3 epochs"),
        (Schedule("step", every="1 epoch", end=2), "never reaches end"),
    ],
)
def test_a_curve_that_does_not_fit_is_caught_without_training(schedule, message):
    trainer = tiny_trainer("3 epochs", plugins=[schedule])
    with pytest.raises(ConfigError, match=message), trainer.prepared():
        pass


@pytest.mark.parametrize("moved", [False, True])
def test_an_edited_rate_that_the_saved_start_undoes_has_a_warning(tmp_path, moved):
    class Edited(Rates):
        def load_state_dict(self, state):
            """As in the engines, a rate that the run never moved stays as it was built."""
            if moved:
                super().load_state_dict(state)

    def go(rate, budget, *plugins, **options):
        (updater := Edited()).values["lr"] = rate
        plugins = [Schedule("step", every="9 iterations", **options), *plugins]
        trainer = treadle.Trainer(updater, range(4), budget, out=tmp_path, plugins=plugins)
        trainer.run()
        return trainer

    with pytest.warns(treadle.TreadleWarning, match="saved start, 1: .* start = 0.5"):
        resumed = go(0.5, "2 iterations", Restore(go(1.0, "1 iteration").state_dict()))
    assert resumed.updater.seen == [1.0]
    resumed = go(0.5, "2 iterations", Restore(go(1.0, "1 iteration").state_dict()), start=0.5)
    assert resumed.updater.seen == [0.5]
