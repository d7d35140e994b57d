import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from core_parts import Keeping, Noting, Recording, plugin, rows
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle import ConfigError, Trainer, TreadleError, TreadleWarning, read_log

LOG = Path("result/log.jsonl")


def recorded(values, state=None, **options):
    """A run that records values[i] in iteration i + 1."""
    write = plugin(after_step=lambda trainer, batch: trainer.log.record(values[batch]))
    plugins = [write, Keeping(state)]
    trainer = Trainer(Noting(), range(len(values)), "1 epoch", plugins=plugins, **options)
    trainer.run()
    return trainer


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a\n"é')
trees = st.recursive(leaves, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=4)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), trees), min_size=1, max_size=12))
def test_every_iteration_reads_back_what_it_recorded(values):
    log = recorded(values).log
    for i, written in enumerate([{}, *values, {}]):
        assert {key: log[i][key] for key in "ab" if key in log[i]} == written
        assert bool(log[i]) == bool(written)
    assert len(list(log)) == sum(map(bool, values))


def test_the_file_is_strict_json():
    log = recorded([{"x": [math.nan, np.float32("inf"), -math.inf], "y": np.eye(1)}, {"z": 1}]).log
    row = json.loads(LOG.read_text().splitlines()[0], parse_constant=pytest.fail)
    assert list(row) == ["iteration", "epoch", "elapsed", "x", "y"]
    assert (row["x"], row["y"]) == (["NaN", "Infinity", "-Infinity"], [[1.0]])
    assert math.isnan(log[1]["x"][0])


@pytest.mark.parametrize("values", [{"x": object()}, {"x": {1: 2}}, {"epoch": 1}, {3: 1}])
def test_what_json_cannot_hold_is_refused_by_its_key(values):
    with pytest.raises(ConfigError, match=repr(next(iter(values)))):
        recorded([values])


def test_recording_into_a_complete_row_is_an_error():
    late = plugin(after_iteration=lambda trainer: trainer.log.record({"x": 1}))
    with pytest.raises(TreadleError, match="no row is open"):
        Trainer(Noting(), [1], "1 epoch", plugins=[late]).run()


def test_before_training_records_row_zero():
    early = plugin(before_training=lambda trainer: trainer.log.record({"x": 1}))
    Trainer(Noting(), [1], "1 epoch", plugins=[early]).run()
    assert rows() == [{"iteration": 0, "epoch": 0, "x": 1}]


def test_memory_does_not_grow_with_the_log():
    def size(steps):
        trainer = Trainer(Noting(), range(10), (steps, "iteration"), plugins=[Recording()])
        trainer.run()
        trainer.updater.seen = trainer.updater.draws = []
        return len(pickle.dumps(trainer))

    assert size(3000) < size(30) + 200


def test_a_fresh_run_moves_the_old_log_aside_and_a_resume_finds_it_there():
    state = recorded([{"x": 1}, {"x": 2}]).plugins["keeping"].states[0]
    recorded([{"y": 1}])
    recorded([{"x": 1}, {"x": 3}], state)
    assert [row["x"] for row in rows()] == [1, 3]
    assert [row["x"] for row in rows("result/log.1.jsonl")] == [1, 2]
    assert [row["y"] for row in rows("result/log.2.jsonl")] == [1]


def test_a_resume_cuts_the_log_back_wherever_it_was_torn():
    values = [{"x": i} for i in range(4)]
    state = recorded(values).plugins["keeping"].states[1]
    whole, reference = LOG.read_bytes(), rows()
    for end in range(len(b"".join(whole.splitlines(True)[:2])) - 1, len(whole), 7):
        LOG.write_bytes(whole[:end])
        assert rows() == reference[: len(rows())]
        recorded(values, state)
        assert rows() == reference


def test_missing_rows_draw_a_warning():
    state = recorded([{"x": 1}, {"x": 2}]).plugins["keeping"].states[0]
    LOG.unlink()
    with pytest.warns(TreadleWarning, match="lacks rows"):
        recorded([{"x": 1}, {"x": 2}], state)


def test_continuing_from_another_folder_copies_its_rows_and_leaves_it_alone():
    first = Trainer(Noting(), range(3), "1 epoch", plugins=[Recording(), Keeping()])
    first.run()
    before = LOG.read_bytes()
    plugins = [Recording(), Keeping(first.plugins["keeping"].states[1])]
    plugins.append(plugin(restore=lambda trainer: trainer.log.continue_from("result")))
    Trainer(Noting(), range(3), "1 epoch", out="other", plugins=plugins).run()
    assert rows("other") == rows() and LOG.read_bytes() == before


def test_a_log_saved_by_an_editor_reads_the_same_and_a_damaged_one_names_its_line():
    recorded([{"x": 1}, {"x": 2}])
    reference, whole = rows(), LOG.read_bytes()
    LOG.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"))
    assert rows() == reference
    LOG.write_bytes(whole + b"oops\n")
    with pytest.raises(treadle.ConfigError, match="line 3"):
        list(read_log(LOG))


def test_the_runs_settings_change_only_when_it_trains_on_and_keep_their_seed(caplog):
    def go(budget, state, **settings):
        keeping = Keeping(state)
        trainer = Trainer(Noting(), range(4), budget, plugins=[Recording(), keeping])
        trainer.settings = settings
        trainer.run()
        return keeping.states, json.loads(Path("result/run.json").read_text())["settings"]

    (_, state), first = go("2 iterations", None, seed=0, note="a")
    assert go("1 iteration", state, seed=1, note="b")[1] == first == {"seed": 0, "note": "a"}
    assert "nothing was trained" in caplog.text and "its budget is 1 iteration" in caplog.text
    assert go("3 iterations", state, seed=1, note="c")[1] == {"seed": 0, "note": "c"}
