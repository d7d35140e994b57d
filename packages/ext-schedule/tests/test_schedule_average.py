import errno
import os
import pickle

import numpy as np
import pytest

import treadle
from treadle import ConfigError, TreadleWarning
from treadle.testing import check_plugin
from treadle_schedule import AverageWeights


class Counting(treadle.Updater):
    """Its parameters equal the number of steps taken."""

    def __init__(self, dtype="float32"):
        self.values = {"file": np.zeros(2, dtype), "main/scale": np.zeros((), dtype)}
        self.trainable = set(self.values)

    def update(self, batch):
        for value in self.values.values():
            value += 1

    def parameters(self):
        return {name: value for name, value in self.values.items() if name in self.trainable}

    def set_parameters(self, values):
        for name, value in values.items():
            self.values[name][...] = value


@treadle.hookspec
def evaluate_started(trainer): ...


@treadle.hookspec
def evaluate_finished(trainer): ...


class Evaluate:
    """Declares the hooks of `evaluate`, and logs the sum of the parameters between them."""

    hookspecs = (evaluate_started, evaluate_finished)

    @treadle.hookimpl
    def on_report(self, trainer):
        trainer.hook.evaluate_started(trainer=trainer)
        trainer.log.record({"sum": sum(p.sum() for p in trainer.updater.parameters().values())})
        trainer.hook.evaluate_finished(trainer=trainer)


def run(out, *plugins, budget="4 steps", dtype="float32"):
    trainer = treadle.Trainer(Counting(dtype), range(2), budget, out=out)
    for number, plugin in enumerate(plugins):
        trainer.extend(plugin, f"p{number}")
    trainer.run()
    return trainer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"decay": 0.5}, [1, 1.5, 2.25, 3.125]),
        ({"kind": "equal"}, [1, 1.5, 2, 2.5]),
        ({"kind": "equal", "trigger": "1 epoch"}, [1, 2, 2, 3]),
        ({"kind": "equal", "after": "1.5 epochs"}, [1, 2, 3, 3.5]),
        ({"evaluate": False}, [1, 2, 3, 4]),
    ],
)
def test_evaluation_sees_the_average_and_training_its_own_weights(tmp_path, options, expected):
    trainer = run(tmp_path, AverageWeights(**options), Evaluate())
    assert [row["sum"] / 3 for row in trainer.log] == expected
    assert trainer.updater.values["main/scale"] == 4


@pytest.mark.parametrize("kind", ["exponential", "equal"])
def test_it_keeps_treadles_promises(kind):
    check_plugin(lambda: AverageWeights(kind, out_name="average.npz"), beside=[Evaluate])


@pytest.mark.parametrize("order", [1, -1])
def test_data_without_a_length_is_sampled_at_each_epochs_end(tmp_path, order):
    class Stream:
        def __iter__(self):
            return iter(range(2))

    plugins = [AverageWeights("equal", trigger="1 epoch", after="1 epoch"), Evaluate()][::order]
    trainer = treadle.Trainer(Counting(), Stream(), "2 epochs", out=tmp_path, plugins=plugins)
    trainer.run()
    assert [row["sum"] / 3 for row in trainer.log] == [1, 2, 2, 3]


def test_an_average_of_half_precision_weights_does_not_stall(tmp_path):
    average = AverageWeights(decay=0.9999)
    run(tmp_path, average, dtype="float16")
    assert average.state_dict()["averages"]["file"] == pytest.approx(1.0006, abs=1e-6)


def test_a_parameter_is_averaged_over_the_time_since_it_became_trainable(tmp_path):
    trainer = run(tmp_path, AverageWeights("equal"), budget="2 steps")
    for budget, trainable in (("4 steps", {"file"}), ("6 steps", {"file", "main/scale"})):
        trainer = pickle.loads(pickle.dumps(trainer))
        trainer.budget, trainer.updater.trainable = budget, trainable
        trainer.run()
    with trainer.plugins["p0"].applied(trainer):
        assert [v.max() for v in trainer.updater.values.values()] == [3.5, 5.5]


def test_the_weights_come_back_after_an_error_in_the_block(tmp_path):
    trainer = run(tmp_path, average := AverageWeights())
    with pytest.raises(KeyError), average.applied(trainer):
        raise KeyError
    assert trainer.updater.values["main/scale"] == 4


def test_the_export_has_the_average_under_any_names(tmp_path):
    run(tmp_path, AverageWeights("equal", out_name="mean.npz"))
    with np.load(tmp_path / "mean.npz") as file:
        assert {k: v.tolist() for k, v in file.items()} == {"file": [2.5, 2.5], "main/scale": 2.5}


def test_a_full_disk_leaves_the_earlier_export(tmp_path, monkeypatch):
    trainer = run(tmp_path, average := AverageWeights(out_name="mean.npz"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np, "save", full)
    with pytest.raises(treadle.TreadleError, match=r"cannot write .*mean\.npz: No space"):
        average.save(trainer, tmp_path / "mean.npz")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_exporting_before_any_sample_warns(tmp_path):
    with pytest.warns(TreadleWarning, match="nothing has been averaged"):
        run(tmp_path, AverageWeights(after="9 epochs", out_name="mean.npz"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "equl"}, "Did you mean 'equal'"),
        ({"kind": "equal", "decay": 0.9}, "does not use decay"),
        ({"decay": 1}, "less than 1"),
        ({"after": 3}, "after: expected a number and a unit"),
        ({"out_name": "../average.npz"}, "an .npz file inside out"),
        ({"out_name": "log.jsonl"}, "an .npz file inside out"),
        ({"trigger": {"min": "main/loss"}}, "needs the finished row"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        AverageWeights(**options)


def test_two_averages_cannot_both_be_scored_or_share_a_file(tmp_path):
    with pytest.raises(ConfigError, match="'p0' and 'p1' both have their average evaluated"):
        run(tmp_path, AverageWeights(), AverageWeights())
    with pytest.raises(ConfigError, match=r"both write a\.npz"):
        run(tmp_path, *(AverageWeights(evaluate=False, out_name="a.npz") for _ in range(2)))
