import threading

import numpy as np
import pytest
from core_parts import plugin
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle import ConfigError, SerialIterator, Trainer, TreadleError, arrays, report, using_config

LAYER = object()
BATCH = [np.zeros((4, 2))]


class Calling(treadle.Updater):
    def __init__(self, function):
        self.function = function

    def update(self, batch):
        self.function(self, batch)

    def modules(self):
        return {"main/predictor/l1": LAYER}

    def parameters(self):
        return {"main/predictor/l1/bias": np.zeros(2)}


def observed(function, data=(BATCH,), accumulate=1, **hooks):
    seen, updater = [], Calling(function)
    updater.batches_per_step = accumulate
    watch = plugin(on_report=lambda observation: seen.append(observation), **hooks)
    Trainer(updater, data, "1 iteration", plugins=[watch]).run()
    return seen[0]


def test_keys_get_their_observers_path_and_the_batchs_weight():
    def step(updater, batch):
        report({"a": 1})
        report({"b": 2}, LAYER, weight=9)
        report({"c": 3}, "critic")

    assert observed(step, after_step=lambda: report({"d": 4})) == {
        "main/a": (1, 4),
        "main/predictor/l1/b": (2, 9),
        "critic/c": (3, 4),
        "d": (4, 4),
    }


def test_a_key_reported_twice_is_the_weighted_mean():
    def step(updater, batches):
        for batch, _ in updater.micro_batches(batches):
            report({"mean": batch.mean()})
        report({"mean": np.nan}, weight=0)

    data = [np.ones(4), np.ones(4), np.full(2, 6.0)]
    assert observed(step, data, accumulate=3) == {"main/mean": (pytest.approx(2.0), 10)}


def test_reporting_does_nothing_outside_a_trainer_and_fails_after_the_step():
    assert report({"x": 1}) is None
    with pytest.raises(TreadleError, match="outside a step"):
        observed(lambda *_: None, after_epoch=lambda: report({"x": 1}))


def test_config_is_per_thread_and_survives_blocks_that_overlap():
    one, two = using_config("train", False), using_config("train", False)
    one.__enter__()
    two.__enter__()
    seen = []
    thread = threading.Thread(target=lambda: seen.append(treadle.config.train))
    thread.start()
    thread.join()
    one.__exit__(None, None, None)
    seen.append(treadle.config.train)
    two.__exit__(None, None, None)
    assert [*seen, treadle.config.train] == [True, False, True]
    with pytest.raises(ConfigError, match="Did you mean 'train'"), using_config("trian", True):
        pass


def test_intercept_takes_reports_away_and_offers_the_way_out():
    def step(updater, batch):
        caught = []
        with treadle.intercept(report=lambda *call: caught.append(call)) as outer:
            report({"x": 1})
        assert outer.tag is None
        outer.report({"x": caught[0][0]["x"] + 1}, None, None)

    assert observed(step)["main/x"].value == 2


def test_watch_copies_tagged_values_and_adds_the_parameters():
    def step(updater, batch):
        value = np.ones(1)
        with updater.watch(lambda tag: tag.name != "other") as found:
            treadle.tag(value, "hidden")[0] = 5
            treadle.tag(value, "other")
            with updater.trainer.isolated():
                treadle.tag(value, "hidden")
        report({f"{tag.path}:{tag.role}": value.tolist() for tag, value in found}, "", 1)

    assert observed(step) == {"main:tagged": ([1], 1), "main/predictor/l1:bias": ([0, 0], 1)}


def test_arrays_of_a_batch_are_found_by_path():
    batch = {"text": "a", "x": (np.float32(1), np.zeros((3, 2)))}
    assert [path for path, _ in arrays.fields(batch)] == ["x/0", "x/1"]
    assert (arrays.length(batch), arrays.length("abc")) == (3, 1)


def test_reductions_do_not_overflow_or_warn():
    assert arrays.reduce(np.full(4, 60000, np.float16), "norm") == 120000
    odd = np.array([0, np.inf, -np.inf, 1])
    assert [arrays.reduce(odd, how) for how in ("zeros", "nonfinite")] == [1, 2]
    assert np.isnan(arrays.reduce(odd, "std"))


@given(st.integers(1, 30), st.integers(1, 8), st.booleans(), st.booleans())
def test_a_pass_gives_each_example_once_and_never_tops_up(count, size, shuffle, drop_last):
    x = np.arange(count)
    data = SerialIterator({"x": x, "y": -x}, size, shuffle=shuffle, drop_last=drop_last)
    batches = list(data)
    seen = [int(i) for batch in batches for i in batch["x"]]
    assert len(batches) == len(data)
    assert len(set(seen)) == len(seen) == count - (count % size if drop_last else 0)
    assert all(len(batch["x"]) == size for batch in batches[:-1])
    assert all((batch["x"] == -batch["y"]).all() for batch in batches)


def test_examples_are_stacked_or_collated():
    examples = [(np.zeros(2), {"label": 1}, "a"), (np.ones(2), {"label": 2}, "b")]
    ((x, fields, names),) = SerialIterator(examples, 2)
    assert (x.shape, fields["label"].tolist(), names) == ((2, 2), [1, 2], ["a", "b"])
    assert list(SerialIterator(([1, 2], "ab"), 2, collate=list)) == [[(1, "a"), (2, "b")]]
    with pytest.raises(ConfigError, match="collate"):
        list(SerialIterator([np.zeros(1), np.zeros(2)], 2))
    with pytest.raises(ConfigError, match=r"equally long, not \[2, 1\]"):
        SerialIterator((np.zeros(2), np.zeros(1)), 2)
