import itertools
import shutil
import threading
import tracemalloc
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from mirror_parts import At, contents, iterations, outcome, path, rewind, run, tags

from treadle import ConfigError, TreadleWarning
from treadle_mirror import _ledger, _store, _uploader


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(_uploader, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def gate(monkeypatch):
    """Holds the first upload of a checkpoint, until it is opened."""
    upload = _store.Store.upload
    gate = threading.Event()
    gate.reached = threading.Event()

    def held(self, name, *rest):
        if name.startswith("checkpoints/") and not gate.reached.is_set():
            gate.thread = threading.current_thread()
            gate.reached.set()
            assert gate.wait(120)
        return upload(self, name, *rest)

    monkeypatch.setattr(_store.Store, "upload", held)
    yield gate
    gate.set()
    gate.thread.join()


def at(iteration, action):
    """As its own class, since plugins are named after theirs."""
    return type(f"At{iteration}", (At,), {})(iteration, action)


@pytest.mark.parametrize("keep", [1, 3, "all"])
def test_the_mirror_ends_as_a_copy_of_the_run_and_changes_nothing(a, b, store, keep):
    assert outcome(run(a, 9, store, keep=keep)) == outcome(run(b, 9, None))
    assert contents(store) == contents(a)
    assert len(list(store.glob("mirror/*"))) == 1


def test_a_slow_store_stalls_nothing_and_is_reported(a, store, gate, caplog, monkeypatch):
    monkeypatch.setattr(_uploader, "_SLOW", 0)
    run(a, 12, store, at(3, gate.reached.wait), at(11, gate.set), keep=1, background=False)
    assert contents(store) == contents(a)
    assert "slower than the saves" in caplog.text and "be retried" not in caplog.text


def test_the_end_waits_only_so_long_and_the_next_start_catches_up(a, store, gate):
    with pytest.warns(TreadleWarning, match="not up to date: the store was too slow"):
        run(a, 6, store, at(3, gate.reached.wait), wait="0.01 seconds", background=False)
    gate.set()
    gate.thread.join()
    assert iterations(store) == []
    run(a, 6, store)
    assert contents(store) == contents(a)


def test_a_store_that_goes_away_is_reported_and_catches_up(a, b, store, gate, caplog, monkeypatch):
    warned, warn = threading.Event(), _uploader.Uploader._warn
    monkeypatch.setattr(_uploader.Uploader, "_warn", lambda *args: (warn(*args), warned.set()))

    def go_away():
        gate.reached.wait()
        (store / "mirror").rename(b)
        gate.set()

    def come_back():
        assert warned.wait(120)
        b.rename(store / "mirror")

    run(a, 12, store, at(3, go_away), at(11, come_back), background=False)
    assert contents(store) == contents(a)
    assert caplog.text.count("be retried") == caplog.text.count("has caught up") == 1


def test_a_failed_run_still_uploads_its_last_checkpoint(a, store):
    with pytest.raises(ZeroDivisionError):
        run(a, 9, store, at(5, lambda: 1 / 0))
    assert iterations(store) == [2, 4]


def test_a_process_that_was_taken_for_dead_writes_no_more(a, b, store, gate, caplog):
    def replace():
        gate.reached.wait()
        run(b, 4, store, tag="b")
        gate.set()

    with pytest.warns(TreadleWarning, match="another process has taken it over"):
        assert tags(run(a, 8, store, at(3, replace), tag="a", background=False)) == "a" * 8
    assert contents(store) == contents(b) and "without a mirror" in caplog.text


def test_a_write_whose_reply_is_lost_is_not_taken_for_another_processs(a, store, monkeypatch):
    create, calls = _store.Store.create, itertools.count()

    def unanswered(*args):
        create(*args)
        if next(calls) % 4 == 3:
            raise OSError("no reply")

    monkeypatch.setattr(_store.Store, "create", unanswered)
    run(a, 8, store)
    assert contents(store) == contents(a)


@contextmanager
def cut_off(writes):
    """To the store, this is a kill after so many writes. The list says whether it came to that."""
    calls, cut = itertools.count(), []

    def counted(method):
        def call(*args):
            if next(calls) >= writes:
                cut.append(True)
                raise _ledger.Lost("killed")
            return method(*args)

        return call

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the mirror at .* is not up to date")
        for name in ("create", "upload", "move", "delete"):
            patch.setattr(_store.Store, name, counted(getattr(_store.Store, name)))
        with suppress(_ledger.Lost):
            yield cut


@pytest.mark.parametrize(
    ("event", "allowed"),
    [
        ("resume", {"aaaaaacc", "aaaaaabc"}),
        ("rewind", {"aaaacccc", "aaaabbcc", "aaaabbbc"}),
        ("restart", {"cccccccc", "bbcccccc", "bbbccccc"}),
    ],
)
def test_a_kill_after_any_write_leaves_a_mirror_to_go_on_from(tmp_path, event, allowed):
    options = {"keep": 2, "save_separately": ["model"]}
    (first := tmp_path / "first").mkdir()
    run(first / "a", 6, first / "store", tag="a", **options)
    weights, _ = outcome(run(tmp_path / "unbroken", 8, None))
    if event == "rewind":
        rewind(first / "a", 4)
    for writes in itertools.count(1):  # before its first write, the mirror knows of no event
        here = shutil.copytree(first, tmp_path / str(writes))
        store, restart = here / "store", event == "restart"
        with cut_off(writes) as cut:
            run(here / "a", 3 if restart else 7, store, tag="b", restart=restart, **options)
        trainer = run(here / "c", 8, store, tag="c", **options)
        assert tags(trainer) in allowed and outcome(trainer)[0] == weights
        assert len(list(store.glob("checkpoints/*"))) == 4
        assert event == "resume" or path(store / "set-aside-1", 6).exists()
        if not cut:
            break
    assert writes > 10


def test_a_run_whose_checkpoints_never_arrived_does_not_start_afresh_elsewhere(a, b, store):
    run(a, 4, None)
    with cut_off(1):
        run(a, 4, store)
    with pytest.raises(ConfigError, match="no valid one is in the mirror"):
        run(b, 6, store)


def test_a_large_file_goes_both_ways_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "_PART", 1 << 16)
    content = np.random.default_rng(0).bytes(100 * _store._PART + 5)
    (tmp_path / "file").write_bytes(content)
    store = _store.Store((tmp_path / "store").as_uri())
    tracemalloc.start()
    with (tmp_path / "file").open("rb") as source, (tmp_path / "back").open("wb") as back:
        assert store.upload("file", source, store.names) == store.download("file", back)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tmp_path / "back").read_bytes() == content and peak < len(content) / 5
    with (tmp_path / "file").open("rb") as source, pytest.raises(ZeroDivisionError):
        store.upload("cancelled", source, lambda: 1 / 0)
    assert store.names() == ["file"]


def test_an_error_is_shown_without_what_could_be_a_secret(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter1")
    error = OSError(
        "PUT http://me:hunter2@127.0.0.1/run?sig=hunter3 with hunter1: 403 \x1b: <?xml?><Error>"
        "<Code>SignatureDoesNotMatch</Code><Key>hunter4</Key>\n\nDebug source:\nhunter5"
    )
    assert _store.explain(error) == (
        r"PUT http://127.0.0.1/run with $AWS_SESSION_TOKEN: 403 \x1b: SignatureDoesNotMatch"
    )
