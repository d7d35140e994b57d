import functools

import numpy as np
import pytest
from monitoring_parts import together

import treadle
from treadle import ConfigError, SerialIterator, Trainer
from treadle_monitoring import Evaluator

X = np.arange(7.0)


class Doubling(treadle.Updater):
    treadle_ignore = ("calls",)

    def __init__(self, calls):
        self.calls = calls

    def update(self, batch):
        pass

    def evaluate(self, batch):
        self.calls.append(batch)
        output, target = treadle.tag(2 * batch, "output"), treadle.tag(batch, "target")
        treadle.report({"loss": np.mean(output - target)})


class Errors:
    def __init__(self, scale=1):
        self.scale = scale
        self.reset()

    def update(self, output, target):
        self.errors += list(self.scale * (output - target))

    def compute(self):
        return {"sum": np.sum(self.errors), "count": len(self.errors)}

    def reset(self):
        self.errors = []


def make(out, data, calls=None, **options):
    training = SerialIterator(X, 2)
    updater, plugins = Doubling([] if calls is None else calls), [Evaluator(**options)]
    return Trainer(updater, training, "2 epochs", out=out, eval_data={"v": data}, plugins=plugins)


@pytest.mark.parametrize("given", [Errors(), Errors, lambda: Errors(), functools.partial(Errors)])
def test_an_object_or_its_maker_scores_each_evaluation_afresh_in_one_pass(tmp_path, given):
    metrics = {"errors": given, "old": lambda values=None: len(values["main/loss"])}
    trainer = make(tmp_path, SerialIterator(X, 3), calls := [], metrics=metrics)
    trainer.run()
    assert trainer.log.last == {
        "v/main/loss": 3,
        "v/errors/sum": 21,
        "v/errors/count": 7,
        "v/old": 3,
    }
    assert len(calls) == 6


@pytest.mark.parametrize(
    "data",
    [
        lambda rank: SerialIterator(X, 2),
        lambda rank: [X[:4], X[4:]],
        lambda rank: [[X[:2], X[2:4], X[4:5]], [], [X[5:]]][rank],
    ],
    ids=["shared by itself", "whole on each rank", "shared by hand"],
)
def test_each_example_counts_once_on_several_ranks(tmp_path, data):
    trainers, errors = together(3, lambda rank: make(tmp_path, data(rank), metrics={"e": Errors}))
    assert errors == [None] * 3
    assert {(t.log.last["v/e/sum"], t.log.last["v/e/count"]) for t in trainers} == {(21, 7)}


def test_a_list_of_ways_gives_loss_and_perplexity_from_one_pass(tmp_path):
    ways = {"main/loss": ["mean", "perplexity"]}
    trainer = make(tmp_path, SerialIterator(X, 3), calls := [], aggregate=ways)
    trainer.run()
    assert trainer.log.last == {"v/main/loss": 3, "v/main/loss/perplexity": np.exp(3)}
    assert len(calls) == 6


def test_a_bad_metric_is_refused_before_the_first_step(tmp_path):
    class Needy(Errors):
        def __init__(self, classes):
            pass

    for given, said in [(Needy, "made without arguments"), (lambda: 3, "must return an object")]:
        trainer = make(tmp_path, [X], metrics={"bad": given})
        with pytest.raises(ConfigError, match=said):
            trainer.run()
        assert trainer.iteration == 0


def test_an_updater_that_shows_no_outputs_is_told_how(tmp_path):
    trainer = make(tmp_path, [X], metrics={"errors": Errors})
    trainer.updater.evaluate = lambda batch: treadle.report({"loss": 1.0})
    with pytest.raises(ConfigError, match=r"gave 0 outputs and 0 targets.*treadle\.tag"):
        trainer.run()
