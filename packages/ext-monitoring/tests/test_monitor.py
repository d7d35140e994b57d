import math
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monitoring_parts import Averager, Echo, Saver, echo, rows, run, together

import treadle
from treadle import ConfigError, SerialIterator, Trainer, TreadleWarning
from treadle_monitoring import Print, Progress
from treadle_monitoring import TrainingDataMonitoring as Monitor

WAYS = ["mean", "sum", "last", "min", "max", "std", "perplexity", "concatenate"]


def losses(*values):
    return [{"loss": value} for value in values]


def test_a_long_concatenation_is_saved_as_few_arrays(tmp_path):
    saver, batches = Saver(), [{"x": np.arange(2) + n} for n in range(30)]
    whole = run(echo(tmp_path, batches, Monitor(aggregate="concatenate"), saver))
    assert len(list(treadle.arrays.fields(saver.states[20]["plugins"]))) == 1
    resumed = echo(tmp_path, batches, Monitor(aggregate="concatenate"), Saver(saver.states[20]))
    assert run(resumed) == whole


def test_a_short_last_batch_counts_for_its_examples(tmp_path):
    data = SerialIterator(np.array([1.0] * 8 + [6.0] * 2), 4)
    trainer = Trainer(Averager(), data, "1 epoch", out=tmp_path, plugins=[Monitor()])
    assert run(trainer) == [{"iteration": 3, "epoch": 1, "main/loss": 2.0}]


@pytest.mark.parametrize("how", ["mean", "sum", "min", "max", "std", "perplexity"])
def test_a_nan_shows_in_the_row(tmp_path, how):
    (row,) = run(echo(tmp_path, losses(1.0, math.nan, 3.0), Monitor(aggregate=how)))
    assert math.isnan(row["main/loss"])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 600), st.sampled_from([(), (3,), (2, 2)]), st.integers(0, 99))
def test_every_aggregation_agrees_with_numpy(tmp_path_factory, count, shape, seed):
    random = np.random.default_rng(seed)
    values, weights = random.normal(size=(count, *shape)), random.integers(1, 9, count)
    mean = np.average(values, 0, weights)
    expected = {
        "mean": mean,
        "sum": values.sum(0),
        "last": values[-1],
        "min": values.min(0),
        "max": values.max(0),
        "std": np.sqrt(np.average((values - mean) ** 2, 0, weights)),
        "perplexity": np.exp(mean),
        "concatenate": np.concatenate(values) if shape else values,
        "own": np.median(values, 0) + weights.sum(),
    }
    table = {f"main/{way}": way for way in WAYS}
    table["*/own"] = lambda values, weights: np.median(values, 0) + weights.sum()
    data = [
        dict.fromkeys(expected, v) | {"weight": w} for v, w in zip(values, weights, strict=True)
    ]
    (row,) = run(echo(tmp_path_factory.mktemp("run"), data, Monitor(aggregate=table)))
    for way, value in expected.items():
        np.testing.assert_allclose(row[f"main/{way}"], value, 1e-9, 1e-12, err_msg=way)


@pytest.mark.parametrize(
    ("how", "value"), [("mean", 3.5), ("sum", 6), ("min", 2), ("std", 0.75**0.5)]
)
def test_a_value_without_weight_adds_nothing(tmp_path, how, value):
    data = [{"x": x, "weight": w} for x, w in [(math.nan, 0), (2.0, 10), (4.0, 30)]]
    assert run(echo(tmp_path, data, Monitor(aggregate=how)))[0]["main/x"] == pytest.approx(value)


def test_each_element_may_have_its_own_weight(tmp_path):
    data = [
        {"recall": np.array([1.0, np.nan]), "weight": np.array([1, 0])},
        {"recall": np.array([0.0, 0.5]), "weight": np.array([3, 2])},
    ]
    assert run(echo(tmp_path, data, Monitor()))[0]["main/recall"] == [0.25, 0.5]


def test_low_precision_values_are_summed_in_double_precision(tmp_path):
    data = [{"x": np.float16(1001), "y": 1e9 + i % 2} for i in range(3000)]
    (row,) = run(echo(tmp_path, data, Monitor(aggregate={"main/x": "sum", "main/y": "std"})))
    assert (row["main/x"], row["main/y"]) == (3_003_000, 0.5)


def test_a_buffer_that_is_reused_is_read_as_it_was(tmp_path):
    class Reusing(Echo):
        buffer = np.zeros(2)

        def update(self, batch):
            self.buffer[:] = batch
            treadle.report({"x": self.buffer})

    trainer = Trainer(Reusing(), [1, 2, 6], "1 epoch", out=tmp_path, plugins=[Monitor()])
    assert run(trainer)[0]["main/x"] == [3, 3]


def test_instances_have_their_own_keys_trigger_and_prefix(tmp_path):
    trainer = echo(tmp_path, [{"a": i, "b": -i} for i in range(4)], Monitor("!*/b"))
    trainer.extend(Monitor(["*/b"], "2 iterations", "quick"), "quick")
    assert run(trainer) == [
        {"iteration": 2, "epoch": 0, "quick/main/b": -0.5},
        {"iteration": 4, "epoch": 1, "quick/main/b": -2.5, "main/a": 1.5},
    ]


def test_a_key_is_averaged_over_the_steps_that_have_it(tmp_path):
    data = [{"a": 1}, {"a": 1}, {"a": 1, "rare": 5}, {"a": 1}, {"a": 1}, {"a": 1}]
    found = run(echo(tmp_path, data, Monitor(["main/a", "main/rare"], "2 iterations")))
    assert [row.get("main/rare") for row in found] == [None, 5, None]


def test_the_last_iteration_writes_the_window_and_leaves_it_open(tmp_path):
    trainer = echo(tmp_path, losses(1, 2, 3, 6), Monitor(), budget="3 iterations")
    trainer.run()
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.budget = "1 epoch"
    assert [row["main/loss"] for row in run(trainer)] == [2, 3]


def test_another_stop_does_not_write_the_window(tmp_path):
    stop = treadle.FinishAfter({"at": "2 iterations"})
    assert run(echo(tmp_path, losses(1, 2, 3), Monitor(), stop)) == []


def test_saving_and_resuming_anywhere_change_no_bit(tmp_path):
    random = np.random.default_rng(0)
    data = [dict.fromkeys(WAYS, x) | {"weight": x**2} for x in random.normal(size=300)]

    def make(*more):
        monitor = Monitor(trigger="280 iterations", aggregate={f"*/{way}": way for way in WAYS})
        return echo(tmp_path, data, monitor, *more)

    reference, saver = run(make()), Saver()
    assert run(make(saver)) == reference
    for step in (1, 100, 257, 279, 280, 290):
        assert run(make(Saver(saver.states[step]))) == reference


def test_an_aggregation_edited_before_a_resume_starts_its_window_again(tmp_path):
    saver, data = Saver(), losses(1, 2, 3)
    run(echo(tmp_path, data, Monitor(), saver))
    with pytest.warns(TreadleWarning, match="by mean and now is by sum"):
        found = run(echo(tmp_path, data, Monitor(aggregate="sum"), Saver(saver.states[1])))
    assert found[0]["main/loss"] == 5


def test_the_host_reads_a_device_value_only_for_a_row(tmp_path):
    reads = set()

    class OnDevice:
        def __float__(self):
            reads.add(trainer.iteration)
            return 1.0

    data = [{"loss": OnDevice()} for _ in range(100)]
    trainer = echo(
        tmp_path, data, Monitor(trigger="50 iterations"), Progress(trigger="1 step"), Print()
    )
    assert [row["main/loss"] for row in run(trainer)] == [1, 1]
    assert reads == {50, 100}


def test_a_long_window_takes_no_more_memory_than_a_short_one(tmp_path):
    def peak(steps):
        trainer = echo(tmp_path, [{"a": 1.0, "b": np.ones(64)}] * steps, Monitor())
        tracemalloc.start()
        trainer.run()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(8000) < 1.2 * peak(800)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["cat"], "'main/x' is not a real number.*\"last\""),
        ([1.0, None], "'main/x' is not a real number"),
        ([1j], "'main/x' is not a real number"),
        ([np.ones(4), np.ones(4), np.ones(2)], r"shape \(2,\) in one batch and \(4,\)"),
        ([np.ones(4), np.ones(2)], r"shape \(4,\) in one batch and \(2,\).*concatenate"),
    ],
)
def test_what_cannot_be_averaged_is_an_error_with_a_way_out(tmp_path, values, message):
    data = [{"x": value} for value in values]
    with pytest.raises(ConfigError, match=message):
        run(echo(tmp_path, data, Monitor()))
    if not isinstance(values[0], complex):
        last = run(echo(tmp_path, data, Monitor(aggregate="last")))[0]["main/x"]
        assert last == np.asarray(values[-1]).tolist()


@pytest.mark.parametrize("options", [{"keys": ["main/los"]}, {"aggregate": {"main/los": "sum"}}])
def test_a_misspelt_key_lists_the_keys_there_are(tmp_path, options):
    trainer = echo(tmp_path, [{"loss": 1, "top1": 1}] * 9, Monitor(trigger="1 epoch", **options))
    with pytest.raises(ConfigError, match=r"Did you mean 'main/loss'.*main/loss, main/top1"):
        trainer.run()
    assert trainer.iteration == 1


def test_a_key_that_an_epoch_never_brings_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"unknown key 'reward'.*main/loss"):
        run(echo(tmp_path, losses(1, 2), Monitor(["reward"])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "maen"}, "Did you mean 'mean'"),
        ({"keys": []}, "one or more globs"),
        ({"trigger": {"min": "main/loss"}}, "needs the finished row"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Monitor(**options)


def test_ranks_merge_by_key_and_all_get_the_same_row(tmp_path):
    def make(rank):
        data = [dict.fromkeys(WAYS, x) | {"weight": 1 + 2 * rank} for x in (rank, 4.0 + rank)]
        data[0] |= {"only": 7} if rank else {}
        return echo(tmp_path, data, Monitor(aggregate={f"*/{way}": way for way in WAYS}))

    trainers, errors = together(2, make)
    assert errors == [None, None]
    assert trainers[0].log.last == trainers[1].log.last
    row = rows(trainers[0])[0]
    values = [0, 4, 1, 1, 1, 5, 5, 5]
    expected = {"mean": 2.75, "sum": 10, "last": 4.75, "min": 0, "max": 5, "only": 7}
    assert {way: row[f"main/{way}"] for way in expected} == expected
    assert row["main/std"] == pytest.approx(np.std(values))


def test_importing_the_package_loads_no_drawing_library():
    code = "import sys, treadle_monitoring; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "treadle_monitoring" in loaded
    assert not {"rich", "matplotlib", "tensorboard"} & set(loaded)


def test_a_window_that_keeps_its_values_does_not_change_a_state_it_gave_out(tmp_path):
    monitor = Monitor(aggregate="concatenate", trigger="9 iterations")
    trainer = echo(tmp_path, [{"a": 1.0}] * 9, monitor, budget="2 iterations")
    trainer.run()
    state = monitor.state_dict()
    before = pickle.dumps(state)
    trainer.budget = "9 iterations"
    assert run(trainer)[-1]["main/a"] == [1.0] * 9
    assert pickle.dumps(state) == before
