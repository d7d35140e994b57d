import logging
import time

import numpy as np
import pytest
from monitoring_parts import Echo, Line, fit, points, run, together

import treadle
import treadle.testing
from treadle import ConfigError, SerialIterator, Tag, Trainer
from treadle_monitoring import (
    Evaluator,
    Probe,
    Statistics,
    Timing,
    TrainingDataMonitoring,
    VariableFilter,
)

TAGS = {
    "in": Tag("main/a", "input", "x", "forward", {}),
    "out": Tag("main/a/b", "output", "output", "encode", True),
    "w": Tag("main/a/b", "weight", "kernel", None, True),
    "p": Tag("main/c", "parameter", "scale"),
    "t": Tag("main", "tagged", "attention"),
}


@pytest.mark.parametrize(
    ("criteria", "taken"),
    [
        ({}, "in out w p t"),
        ({"modules": "main/a"}, "in"),
        ({"modules": "main/a*"}, "in out w"),
        ({"modules": [dict, "main/c"]}, "in p"),
        ({"modules": "int"}, "out w"),
        ({"modules": ["main/*", "!main/a*"]}, "p"),
        ({"modules": "!bool"}, "in p t"),
        ({"roles": "parameter"}, "w p"),
        ({"roles": ["weight", "tagged"]}, "w t"),
        ({"name": "att*"}, "t"),
        ({"method": "encode"}, "out"),
        ({"modules": bool, "roles": "output"}, "out"),
    ],
)
def test_a_filter_takes_what_meets_every_criterion(criteria, taken):
    accepts = VariableFilter(**criteria)
    assert [name for name, tag in TAGS.items() if accepts(tag)] == taken.split()


class Tagging(Echo):
    def update(self, batch):
        for part in np.array_split(batch, 2):  # as a module that is called twice
            treadle.tag(part, "x")


VALUES = np.array([0.0, 1, 2, 0, 5, -9, 3])


@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_probe_pools_all_calls_on_all_ranks(tmp_path, size):
    def make(rank):
        data = SerialIterator(VALUES, 8 // size)
        return Trainer(Tagging(), data, "1 epoch", out=tmp_path, plugins=[Probe(name="x")])

    trainers, errors = together(size, make)
    assert errors == [None] * size
    expected = {"mean": VALUES.mean(), "std": VALUES.std(), "min": -9, "max": 5, "zeros": 2 / 7}
    expected["norm"] = np.linalg.norm(VALUES)
    for trainer in trainers:
        assert trainer.log.last == pytest.approx(
            {f"probe/main/x/{k}": v for k, v in expected.items()}
        )


def test_a_probe_watches_only_the_first_step_and_those_that_are_due(tmp_path):
    watched = []

    class Noting(Line):
        def tapped(self):
            watched.append(self.trainer.iteration + 1)
            return super().tapped()

    probe = Probe(VariableFilter(roles="parameter"), "8 iterations", statistics="max", prefix="")
    trainer = fit(tmp_path, probe, Evaluator(), updater=Noting(), budget="16 iterations")
    found = run(trainer)
    assert watched == [1, 8, 16]
    assert [row["iteration"] for row in found] == [8, 10, 16]
    assert found[-1]["main/w/max"] == trainer.updater.w.max()


def test_a_filter_that_matches_nothing_lists_what_there_is_at_the_first_step(tmp_path):
    trainer = fit(tmp_path, Probe(name="gues"))
    with pytest.raises(ConfigError, match=r"(?s)name='gues'.*main: tagged 'guess', weight 'w'"):
        trainer.run()
    assert trainer.iteration == 1


@pytest.mark.parametrize("entry", ["mian", "!mian"])
def test_one_module_of_several_that_is_not_there_draws_a_notice(tmp_path, caplog, entry):
    fit(tmp_path, Probe(modules=["main", entry])).run()
    assert caplog.text.count("unknown module 'mian'") == 1


def test_a_failed_step_leaves_no_watch_open(tmp_path):
    class Failing(Echo):
        def update(self, batch):
            raise TypeError("a broken step")

    trainer = Trainer(Failing(), [None], "1 epoch", out=tmp_path, plugins=[Probe()])
    with pytest.raises(TypeError, match="a broken step"):
        trainer.run()
    with treadle.intercept() as listening:
        assert listening.tag is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roles": "outputs"}, "Did you mean 'output'"),
        ({"statistics": ["means"]}, "Did you mean 'mean'"),
        ({"filter": bool, "name": "x"}, "either"),
        ({"modules": [Line()]}, "give its path"),
    ],
)
def test_bad_probe_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Probe(**options)


def test_statistics_give_the_gradient_before_clipping_and_the_step_after(tmp_path):
    updater = Line(lr=0.5, clip=0.01)
    (row,) = run(fit(tmp_path, Statistics("1 iteration"), updater=updater, budget="1 iteration"))
    gradient = np.concatenate(list(updater.grads.values()))
    assert row["total_gradient_norm"] == pytest.approx(np.linalg.norm(gradient))
    assert row["total_step_norm"] == pytest.approx(0.005 * 3**0.5)
    assert (row["lr"], "momentum" in row) == (0.5, False)
    assert row["parameters/main/w/norm"] == pytest.approx(5**0.5)
    assert row["parameters/main/w/gradient_norm"] == pytest.approx(np.linalg.norm(gradient[:2]))
    assert row["parameters/main/b/update_ratio"] == pytest.approx(0.01)


def test_statistics_describe_each_field_of_the_batch(tmp_path):
    extra = {"hole": np.array([1, np.inf, np.nan, 2]), "word": np.array(list("abcd"))}
    data = points(4) | extra
    (row,) = run(fit(tmp_path, Statistics(parameters="*/b"), data=data, budget="1 epoch"))
    x = data["x"]
    assert [row[f"batch/{name}/shape"] for name in ("x", "word")] == [[4, 2], [4]]
    found = [row[f"batch/x/{name}"] for name in ("mean", "std", "min", "max", "nonfinite")]
    assert found == pytest.approx([x.mean(), x.std(), x.min(), x.max(), 0])
    assert row["batch/hole/nonfinite"] == 2
    assert {key.split("/")[2] for key in row if key.startswith("parameters")} == {"b"}


def test_statistics_name_a_misspelt_parameter_and_a_missing_method(tmp_path):
    with pytest.raises(ConfigError, match="main/b, main/w"):
        fit(tmp_path, Statistics(parameters="main/x")).run()
    with pytest.raises(ConfigError, match=r"gradients\(\) is needed"):
        fit(tmp_path, Statistics(), updater=Echo()).run()


def test_timing_puts_each_wait_where_it_happened(tmp_path, caplog):
    class Slow(Echo):
        def update(self, batch):
            time.sleep(0.01)

        def __iter__(self):
            for _ in range(2):
                time.sleep(0.02)
                yield np.zeros(5)

        @treadle.hookimpl
        def before_step(self, trainer):
            time.sleep(0.03)

        def load_state_dict(self, state):
            pass

    data = type("Data", (), {"__iter__": Slow.__iter__, "__len__": lambda self: 2})()
    trainer = Trainer(Slow(), data, "2 epochs", out=tmp_path, plugins=[Slow(), Timing()])
    with caplog.at_level(logging.INFO, "treadle"):
        row = run(trainer)[1]
    parts = [row[f"time/{name}"] for name in ("update", "data", "plugins/slow")]
    assert all(part >= least for part, least in zip(parts, (0.02, 0.04, 0.06), strict=True))
    assert sum(parts) <= row["time/total"]
    assert row["time/examples_per_second"] == pytest.approx(10 / row["time/total"])
    assert 10 < row["time/peak_memory_mib"] < 100_000
    assert "plugins/slow" in caplog.text


@pytest.mark.parametrize(("size", "place"), [(1, 1), (2, -1)])
def test_a_monitor_aggregates_what_is_measured_once_a_step(tmp_path, size, place):
    norm, guess = "total_gradient_norm", "probe/main/guess/max"

    def make(rank):
        plugins = [
            TrainingDataMonitoring(
                [norm, "probe/*"], "5 iterations", "a", aggregate={guess: "sum"}
            ),
            TrainingDataMonitoring("*"),  # without a prefix, it takes only reports
            Statistics("1 iteration"),
            Probe(name="guess", statistics=["max", "shape"], trigger="2 iterations"),
        ]
        trainer = fit(tmp_path, budget="5 iterations")
        for number, plugin in enumerate(plugins[::place]):
            trainer.extend(plugin, f"plugin-{number}")
        return trainer

    trainers, errors = together(size, make)
    assert errors == [None] * size
    log = trainers[0].log
    assert log[2]["probe/main/guess/shape"] == [4]
    assert {key: value for key, value in log[5].items() if key.startswith("a/")} == {
        f"a/{norm}": pytest.approx(np.mean([row[norm] for row in log])),
        f"a/{guess}": pytest.approx(log[2][guess] + log[4][guess]),
    }


def test_a_measured_key_needs_a_prefix_for_its_aggregate(tmp_path):
    with pytest.raises(ConfigError, match="give it a prefix"):
        fit(tmp_path, Statistics("1 iteration"), TrainingDataMonitoring("total_step_norm")).run()


def test_a_parameter_that_a_plugin_unfreezes_later_may_be_named(tmp_path):
    class BiasLast:
        @treadle.hookimpl
        def before_step(self, trainer):
            (trainer.updater.unfreeze if trainer.epoch else trainer.updater.freeze)("main/bias")

    plugins = [BiasLast(), Statistics(parameters="main/bias")]
    rows = run(treadle.testing.tiny_trainer(out=tmp_path, plugins=plugins))
    assert ["parameters/main/bias/norm" in row for row in rows] == [False, True, True]
