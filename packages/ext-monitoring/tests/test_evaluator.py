import math
import random
import signal

import numpy as np
import pytest
from monitoring_parts import Averager, Echo, echo, fit, run, together

import treadle
from treadle import ConfigError, SerialIterator, Trainer
from treadle_monitoring import Evaluator


def scoring(out, streams, evaluator, *more, updater=None, budget="1 epoch"):
    data, plugins = SerialIterator(np.arange(8.0), 8), [evaluator, *more]
    return Trainer(updater or Averager(), data, budget, out=out, eval_data=streams, plugins=plugins)


def stream(*values, size=4):
    return SerialIterator(np.array(values, float), size)


def test_each_stream_is_weighted_by_its_examples(tmp_path):
    streams = {"validation": stream(*[1] * 8, 6, 6), "test/hard": stream(3)}
    (row,) = run(scoring(tmp_path, streams, Evaluator()))
    assert (row["validation/main/loss"], row["test/hard/main/loss"]) == (2, 3)


def test_streams_batches_aggregation_and_prefix_can_be_chosen(tmp_path):
    streams = {"a": stream(1, 2, 9, size=1), "b": stream(3)}
    evaluator = Evaluator(streams="a", max_batches=2, aggregate={"main/loss": "max"}, prefix="p")
    assert run(scoring(tmp_path, streams, evaluator)) == [
        {"iteration": 1, "epoch": 1, "p/a/main/loss": 2}
    ]


def test_it_can_also_run_before_training_and_at_the_end(tmp_path):
    trainer = fit(tmp_path, Evaluator(at_start=True, at_end=True), budget="13 iterations")
    trainer.run()
    trainer.budget = "2 epochs"
    assert [row["iteration"] for row in run(trainer)] == [0, 10, 13, 20]


def test_the_training_draws_are_untouched_and_train_is_off(tmp_path):
    class Drawing(Echo):
        def update(self, batch):
            draws.append((np.random.rand(), random.random()))

        def evaluate(self, batch):
            treadle.report({"x": np.random.rand() + random.random(), "train": treadle.config.train})

    found = []
    for trigger in ("1 epoch", "100 epochs"):
        treadle.seed(0)
        draws = []
        streams, options = {"v": [1, 2]}, {"updater": Drawing(), "budget": "3 epochs"}
        assert not any(
            row["v/main/train"]
            for row in run(scoring(tmp_path, streams, Evaluator(trigger), **options))
        )
        found.append(draws)
    assert found[0] == found[1]


def test_a_nan_is_logged_and_is_never_the_best(tmp_path):
    scores = iter([math.nan, 0.5])

    class Changing(Averager):
        def evaluate(self, batch):
            treadle.report({"loss": next(scores)})

    trainer = scoring(tmp_path, {"v": [0]}, Evaluator(), updater=Changing(), budget="2 epochs")
    assert math.isnan(run(trainer)[0]["v/main/loss"])
    assert trainer.log.best("v/main/loss", "min") == (0.5, 0)


class Ranker(Averager):
    def evaluate(self, batch):
        score, label = batch
        treadle.report({"score": score, "label": label, "loss": score.mean()})


def auc(values):
    score, label = values["main/score"], values["main/label"]
    assert values.get("main/absent") is None
    return np.mean(score[label == 1][:, None] > score[label == 0])


SCORED = SerialIterator((np.array([0.1, 0.4, 0.35, 0.8, 0.05]), np.array([0, 0, 1, 1, 0])), 2)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_metric_sees_the_whole_stream_and_its_inputs_are_not_logged(tmp_path, size):
    trainers, errors = together(
        size,
        lambda rank: scoring(
            tmp_path, {"v": SCORED}, Evaluator(metrics={"auc": auc}), updater=Ranker()
        ),
    )
    assert errors == [None] * size
    for trainer in trainers:
        assert trainer.log.last == pytest.approx({"v/auc": 5 / 6, "v/main/loss": 0.34})


def test_a_metric_gets_batches_of_different_widths_example_by_example(tmp_path):
    batches = [{"words": np.ones((2, 3))}, {"words": np.ones((1, 5))}]
    evaluator = Evaluator(metrics={"lengths": lambda v: [len(x) for x in v["main/words"]]})
    trainer = echo(tmp_path, [{}], evaluator, eval_data={"v": batches})
    assert run(trainer)[0]["v/lengths"] == [3, 3, 5]


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_no_padding_is_counted_over_ranks(tmp_path, size):
    streams = {"v": stream(1, 2, 3, 4, 5, size=2)}
    trainers, errors = together(size, lambda rank: scoring(tmp_path, streams, Evaluator()))
    assert errors == [None] * size
    assert [trainer.log.last for trainer in trainers] == [{"v/main/loss": 3.0}] * size


class Listener:
    def __init__(self):
        self.calls = []

    @treadle.hookimpl(optionalhook=True)
    def evaluate_started(self, trainer):
        self.calls.append(("started", treadle.config.train))

    @treadle.hookimpl(optionalhook=True)
    def evaluate_finished(self, trainer):
        self.calls.append(("finished", treadle.config.train))


def test_hooks_surround_an_evaluation_even_one_that_fails(tmp_path):
    listener = Listener()
    with pytest.raises(AttributeError):
        run(scoring(tmp_path, {"a": stream(1), "b": ["no array"]}, Evaluator(), listener))
    assert listener.calls == [("started", False), ("finished", False)]


def test_a_stream_that_a_stop_signal_breaks_is_read_again(tmp_path):
    class Dying:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield np.array([1.0])
            if self.passes == 1:
                signal.raise_signal(signal.SIGTERM)
                raise RuntimeError("a worker was killed")
            yield np.array([3.0])

    trainer = scoring(tmp_path, {"v": Dying()}, Evaluator(), budget="5 epochs")
    assert run(trainer) == [{"iteration": 1, "epoch": 1, "v/main/loss": 2.0}]
    assert trainer.stop_signal == signal.SIGTERM


@pytest.mark.parametrize(
    ("streams", "options", "message"),
    [
        ({}, {}, "nothing to evaluate"),
        ({"v": []}, {}, "is empty"),
        ({"v": iter([1])}, {}, "cannot be iterated more than once"),
        ({"validation": SCORED}, {"streams": "valdation"}, "Did you mean 'validation'"),
        ({"v": SCORED}, {"keys": "main/los"}, "Did you mean 'main/loss'"),
        ({"v": SCORED}, {"metrics": {"m": lambda v: v["score"]}}, "Did you mean 'main/score'"),
        ({"v": SCORED}, {"max_batches": 0}, "1 or more"),
    ],
)
def test_mistakes_are_named(tmp_path, streams, options, message):
    with pytest.raises(ConfigError, match=message):
        run(scoring(tmp_path, streams, Evaluator(**options), updater=Ranker()))


def test_an_error_in_the_model_names_its_stream(tmp_path):
    streams = {"labelled": SCORED, "unlabelled": [(np.ones(3),)]}
    with pytest.raises(ValueError, match=r"while evaluating eval_data\['unlabelled'\]"):
        run(scoring(tmp_path, streams, Evaluator(keys="!*"), updater=Ranker()))
