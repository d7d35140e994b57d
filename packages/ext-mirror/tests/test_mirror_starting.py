import json
import shutil

import pytest
from mirror_parts import At, contents, iterations, make, outcome, path, rewind, run, tags

from treadle import ConfigError, TreadleError, TreadleWarning
from treadle.testing import tiny_trainer
from treadle_checkpoint import Checkpoint
from treadle_mirror import Mirror


def flip(file):
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("mirror_first", [False, True])
def test_a_new_machine_goes_on_bit_for_bit(a, b, c, store, mirror_first):
    run(a, 7, store, tag="a")
    second = make(b, 12, None, tag="a")
    plugins = [Mirror(store.as_uri()), *second.plugins.values()]
    second = tiny_trainer("12 iterations", out=b, plugins=plugins[:: 1 if mirror_first else -1])
    second.extend(At(7, lambda: pytest.fail("it started afresh")))
    second.run()
    assert outcome(second) == outcome(run(c, 12, None, tag="a"))
    assert contents(store) == contents(b)


def test_it_fetches_each_instances_newest_with_the_logs_companions_and_prunes_as_keep(a, b, store):
    def go(out, steps):
        trainer = make(out, steps, store, save_separately=["model"])
        trainer.extend(Checkpoint("3 iterations", "all"), "every/third")
        trainer.run()

    extras = {"provenance.jsonl": b"{}\n", "provenance/1/diff.patch": b"+", "media/x/y-0.png": b""}
    for name, content in {**extras, "notes.txt": b"private"}.items():
        (a / name).parent.mkdir(parents=True, exist_ok=True)
        (a / name).write_bytes(content)
    go(a, 8)
    go(b, 10)
    assert extras.items() < contents(b).items() and "notes.txt" not in contents(store)
    assert (iterations(b), iterations(store)) == ([8, 10], [6, 8, 10])
    assert iterations(store, "every%2Fthird") == [3, 6, 8, 9, 10]
    assert len(list(store.glob("checkpoints/*.model.*"))) == 3
    assert path(b, 8).with_suffix(".model.safetensors").exists()


def test_it_uploads_what_was_saved_without_it_but_no_copy_of_the_users(a, b, store):
    run(a, 6, None)
    shard = path(a, 6).with_suffix(".shard-1.safetensors")
    shard.write_bytes(b"a shard")
    before = contents(a)
    shutil.copy(path(a, 4), path(a, 4, "mine"))
    run(a, 6, store)
    assert contents(store) == before
    run(b, 6, store)
    assert (b / "checkpoints" / shard.name).read_bytes() == b"a shard"


@pytest.mark.parametrize("harm", [flip, lambda file: file.unlink()])
def test_a_bad_checkpoint_is_skipped_and_with_none_left_the_run_does_not_start(
    a, b, c, store, harm
):
    run(a, 6, store, tag="a")
    harm(path(store, 6))
    with pytest.warns(TreadleWarning, match="00000006.safetensors is (damaged|missing)"):
        assert tags(run(b, 8, store, tag="b")) == "aaaabbbb"
    for iteration in iterations(store):
        harm(path(store, iteration))
    with pytest.warns(TreadleWarning), pytest.raises(ConfigError, match="no valid one"):
        run(c, 10, store)


def test_each_side_repairs_the_other(a, store):
    run(a, 6, store, tag="a")
    flip(path(a, 6))
    (a / "log.jsonl").unlink()
    path(store, 4).unlink()
    with pytest.warns(TreadleWarning, match="00000004.safetensors is missing"):
        assert tags(run(a, 8, store, tag="b")) == "aaaaaabb"
    assert iterations(store) == [4, 6, 8]


def test_a_damaged_log_is_reported_and_does_not_cost_the_run(a, b, store):
    run(a, 4, store, tag="a")
    (store / "log.jsonl").write_text((a / "log.jsonl").read_text().replace('"a"', '"x"', 1))
    with pytest.warns(TreadleWarning, match="log.jsonl is missing or damaged"):
        assert "".join(row["tag"] for row in run(b, 6, store, tag="b").log) == "xaaabb"


def test_an_old_machine_catches_up_with_what_another_has_trained(a, b, store):
    run(a, 4, store, tag="a")
    run(a, 6, None, tag="x")
    run(b, 8, store, tag="b")
    assert tags(run(a, 10, store, tag="c")) == "aaaabbbbcc"
    assert path(store, 6).read_bytes() == path(b, 6).read_bytes()


def test_a_folder_that_went_on_separately_cannot_overwrite_the_mirror(a, b, store):
    run(a, 4, store)
    run(a, 12, None)
    run(b, 8, store)
    before = contents(store), contents(a)
    with pytest.raises(ConfigError, match="have diverged"):
        run(a, 14, store)
    assert (contents(store), contents(a)) == before


def test_a_folder_that_is_only_far_ahead_of_its_mirror_is_welcome(a, store):
    run(a, 2, store)
    run(a, 12, None)
    run(a, 12, store)
    assert contents(store) == contents(a)


@pytest.mark.parametrize("restart", [False, True])
def test_another_runs_mirror_is_refused(a, b, store, restart):
    run(a, 4, store)
    run(b, 6, None)
    with pytest.raises(ConfigError, match="holds another run"):
        run(b, 8, store, restart=restart)
    assert contents(store) == contents(a) and iterations(b) == [2, 4, 6]


@pytest.mark.parametrize(("key", "at"), [("seed", 7), ("seed", 1), ("experiment", 1)])
def test_another_config_is_refused_and_the_live_run_keeps_its_mirror(a, b, store, key, at):
    def intrude():
        other = make(b, 4, store)
        other.settings = {key: {"lr": 1}}
        with pytest.raises(ConfigError, match=f"another {key}"):
            other.run()

    run(a, 8, store, At(at, intrude))
    assert contents(store) == contents(a)


def test_another_experiment_is_told_whose_checkpoint_it_gets(a, b, store, caplog):
    first, other = make(a, 4, store), make(b, 8, store)
    first.settings, other.settings = ({"experiment": {"lr": lr}} for lr in (1, 2))
    first.run()
    with pytest.raises(ConfigError, match="experiment has changed"):
        other.run()
    assert "give it another url and an empty out" in caplog.text
    assert contents(store) == contents(a)


def test_a_run_that_was_put_there_by_hand_is_not_overwritten(a, store):
    run(store, 4, None)
    with pytest.raises(ConfigError, match="no record of it"):
        run(a, 2, store)


def test_a_restart_sets_the_mirrors_run_aside_too(a, b, store):
    run(a, 8, store, tag="a")
    old = contents(store)
    run(a, 3, store, tag="b", restart=True)
    assert contents(store) == contents(a) and contents(store / "set-aside-1") == old
    assert tags(run(b, 4, store, tag="c")) == "bbbc"
    with pytest.raises(ConfigError, match="holds another run"):
        run(a.with_suffix(".1"), 10, store)


@pytest.mark.parametrize("to", [0, 4])
def test_abandoned_steps_come_back_on_no_machine(a, b, c, store, to):
    run(a, 8, store, tag="a", keep="all")
    shutil.copytree(a, stale := a.with_name("stale"))
    rewind(a, to)
    assert tags(run(a, 6, store, tag="b", keep="all")) == ("a" * to).ljust(6, "b")
    assert iterations(store) == [2, 4, 6] and path(store / "set-aside-1", 8).exists()
    assert tags(run(b, 7, store, tag="c")) == ("a" * to).ljust(6, "b") + "c"
    assert not (b / "media/a b-8.txt").exists()
    assert (b / "rewinds.jsonl").read_text() == (a / "rewinds.jsonl").read_text()
    if to:
        assert tags(run(stale, 9, store, tag="d")) == "aaaabbcdd"
        assert tags(run(c, 10, store, tag="e")) == "aaaabbcdde"
    else:
        with pytest.raises(ConfigError, match="holds another run"):
            run(stale, 9, store)


def test_a_trainer_that_runs_twice_and_has_two_mirrors_keeps_both_up_to_date(a, b, c, store):
    for out, steps in ((a, 4), (b, 10)):
        trainer = make(out, steps, store)
        trainer.extend(Mirror(c.as_uri()), "second")
        trainer.run()
        trainer.budget = (steps + 2, "iteration")
        trainer.run()
    assert contents(store) == contents(c) == contents(b)


def test_a_disk_that_is_not_there_is_an_error_and_no_fresh_start(a, store):
    with pytest.raises(TreadleError, match=r"cannot use the mirror.*No such file"):
        run(a, 2, store / "not mounted")
    assert not store.exists() and contents(a) == {}


@pytest.mark.parametrize("change", [{"format": 2}, {"files": {"media/../../x": 1}}, {"files": 3}])
def test_a_record_that_cannot_be_trusted_is_an_error(a, b, store, change):
    run(a, 2, store)
    (record,) = store.glob("mirror/*")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(ConfigError, match=f"cannot read .*{record.name}"):
        run(b, 4, store)


def test_it_needs_checkpoints_and_a_place_outside_out(a, store):
    with pytest.raises(ConfigError, match=r"add \[plugins.checkpoint\]"):
        tiny_trainer(out=a, plugins=[Mirror(store.as_uri())]).run()
    with pytest.raises(ConfigError, match="outside out"):
        run(a, 2, a / "copy")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://id:hunter2@bucket/run", "environment variables"),
        ("s3://id:hunter2/x@bucket/run", "environment variables"),
        ("az://container/run?sig=hunter2", "environment variables"),
        ("ftp://hunter2@host/run", "url must be s3://"),
        ("/mnt/run", "url must be s3://"),
        ("file://mnt/run", "three slashes"),
        ("s3://bucket/${USER}", "--set"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Mirror(url)
    assert "hunter2" not in str(caught.value)


def test_wait_is_a_time():
    with pytest.raises(ConfigError, match="wait must be a time"):
        Mirror("file:///mnt/run", wait="3 epochs")
