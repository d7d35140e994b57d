"""`skip-steps` and `spike-guard`."""

import logging

import numpy as np
import pytest
from monitoring_parts import Line, Saver, fit, points, run, together

import treadle
from treadle import ConfigError
from treadle_monitoring import (
    NanGuard,
    NotFiniteError,
    SkipSteps,
    SpikeGuard,
    TrainingDataMonitoring,
)


def noisy(*bad, times=100.0, field="y"):
    """A hundred batches of four, in which these examples are corrupted."""
    data = points(400)
    data["y"] += np.random.default_rng(1).normal(size=400)
    data[field][list(bad)] *= times
    return data


def trained(out, *plugins, data, **options):
    trainer = fit(out, *plugins, data=data, budget="1 epoch", **options)
    skips = [row["iteration"] for row in run(trainer)]
    return skips, {k: v.tolist() for k, v in trainer.updater.state_dict()["model"].items()}


def without(data, *iterations):
    rows = [row for n in iterations for row in range(4 * n - 4, 4 * n)]
    return {name: np.delete(column, rows, 0) for name, column in data.items()}


def test_skipped_steps_leave_the_model_as_if_their_batches_were_not_there(tmp_path):
    data = noisy(0, 45, times=np.nan, field="x")
    skips, model = trained(tmp_path, NanGuard(), SkipSteps([1, " 11 .. 13"]), data=data)
    assert skips == [1, 11, 12, 13]
    assert model == trained(tmp_path, data=without(data, *skips))[1]


@pytest.mark.parametrize("make", [lambda: SkipSteps(51), SpikeGuard])
def test_a_skipped_steps_loss_stays_out_of_the_curve(tmp_path, make):
    def loss(*plugins, data):
        return run(fit(tmp_path, TrainingDataMonitoring(), *plugins, data=data, budget="1 epoch"))

    data = noisy(201)
    assert loss(make(), data=data)[-1]["main/loss"] == loss(data=without(data, 51))[-1]["main/loss"]


def test_a_monitor_knows_its_keys_though_every_step_is_skipped(tmp_path):
    rows = run(fit(tmp_path, TrainingDataMonitoring("main/loss"), SkipSteps("1..10")))
    assert [row["iteration"] for row in rows if "main/loss" in row] == [20]


def test_it_warns_of_listed_iterations_that_were_trained_before_it_came(tmp_path):
    trainer = fit(tmp_path, budget="5 iterations")
    trainer.run()
    trainer.extend(SkipSteps(["4..7", 5, 2]))
    trainer.budget = "8 iterations"
    with pytest.warns(treadle.TreadleWarning, match="trained on 3 of the iterations.*rewind"):
        trainer.run()


@pytest.mark.parametrize("written", [0, "3..2", "3-5", "1..", 2.5, True, [3]])
def test_an_iteration_that_cannot_be_meant_is_refused(written):
    with pytest.raises(ConfigError, match="increasing ranges"):
        SkipSteps([written])


def test_a_spike_is_skipped_explained_and_its_batch_kept(tmp_path, caplog):
    data = noisy(201, 330)
    with caplog.at_level(logging.WARNING, "treadle"):
        skips, model = trained(tmp_path, SpikeGuard(keep=1), data=data)
    assert skips == [51, 83] and model == trained(tmp_path, data=without(data, *skips))[1]
    (said,) = caplog.messages
    assert "skipping iteration 51: main/loss is" in said and "the gradient norm of main" in said
    (kept,) = (tmp_path / "spike-guard").iterdir()
    assert kept.name == "batch-51.npz" and np.array_equal(np.load(kept)["y"], data["y"][200:204])


def test_the_gradient_alone_is_enough_unless_it_is_turned_off(tmp_path):
    class Inflate:
        @treadle.hookimpl
        def transform_gradients(self, trainer):
            trainer.updater.grads["main/b"] += 1000 * (trainer.iteration == 99)

    assert trained(tmp_path, SpikeGuard(), Inflate(), data=noisy())[0] == [100]
    assert trained(tmp_path, SpikeGuard(gradients=False), Inflate(), data=noisy())[0] == []


def test_a_loss_below_zero_and_a_flat_one_raise_no_alarm(tmp_path):
    class Shifted(Line):
        def loss(self, batch):
            treadle.report({"shifted_loss": np.random.rand() - 50, "flat_loss": 3.0})
            return super().loss(batch)

    assert trained(tmp_path, SpikeGuard(), data=noisy(), updater=Shifted())[0] == []


def test_a_lasting_change_is_accepted_but_never_a_lasting_nan(tmp_path):
    data = noisy()
    data["y"][200:] += 100
    with pytest.warns(treadle.TreadleWarning, match="iteration 54.*continues at this level"):
        assert trained(tmp_path, SpikeGuard(max_skips=3), data=data)[0] == [51, 52, 53]
    data["y"][200:] = np.nan
    with pytest.raises(NotFiniteError, match="iteration 54: main/loss is nan"):
        trained(tmp_path, SpikeGuard(max_skips=3), data=data)


def test_both_resume_exactly_around_their_skips(tmp_path):
    def go(saver):
        plugins = SpikeGuard(window=30), SkipSteps("40..41"), saver
        return trained(tmp_path, *plugins, data=noisy(201, 205, 330))

    saver = Saver()
    whole = go(saver)
    assert whole[0] == [40, 41, 51, 52, 83]
    for iteration in (82, 51, 50, 40, 5):
        assert go(Saver(saver.states[iteration])) == whole


def test_one_ranks_spike_is_skipped_by_all(tmp_path):
    def make(rank):
        return fit(tmp_path, SpikeGuard(), SkipSteps(3), data=noisy(241), budget="1 epoch")

    trainers, errors = together(2, make)
    assert errors == [None, None]
    for trainer in trainers:
        assert trainer.log.last == {"spike-guard/skipped": 1, "skip-steps/skipped": 1}
    kept = np.load(tmp_path / "spike-guard/batch-31-rank-1.npz")["y"]
    assert noisy(241)["y"][241] in kept


def test_a_key_that_is_never_reported_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'main/loss'"):
        trained(tmp_path, SpikeGuard("main/los"), data=noisy())
