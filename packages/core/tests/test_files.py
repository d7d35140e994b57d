"""`treadle.files`: staged writes, moving aside and `.npz` files."""

import errno
import io
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from treadle import ConfigError
from treadle.files import locked, move_aside, staged, write_npz


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def numbered(path, number):
    return path.with_name(f"{path.name}.{number}")


def test_a_staged_file_replaces_the_old_one_only_when_the_block_ends(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with staged(tmp_path / "a") as file:
        file.write(b"new")
        assert contents(tmp_path).keys() == {"a", ".a.partial"}
        assert (tmp_path / "a").read_bytes() == b"old"
    assert contents(tmp_path) == {"a": b"new"}


def test_missing_folders_are_made(tmp_path):
    with staged(tmp_path / "x/y/a") as file:
        file.write(b"new")
    assert contents(tmp_path) == {"x/y/a": b"new"}


def test_what_a_kill_left_is_overwritten(tmp_path):
    (tmp_path / ".a.partial").write_bytes(b"half of a longer file")
    with staged(tmp_path / "a") as file:
        file.write(b"new")
    assert contents(tmp_path) == {"a": b"new"}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_block_leaves_the_folder_as_it_was(tmp_path, error):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(error), staged(tmp_path / "a") as file:
        file.write(b"half")
        raise error
    assert contents(tmp_path) == {"a": b"old"}


def test_a_failed_rename_leaves_no_partial_file(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(OSError), staged(tmp_path / "a") as file:
        file.write(b"new")
    assert contents(tmp_path) == {}


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda d: synced.append((os.fstat(d), contents(tmp_path))))
    with staged(tmp_path / "a") as file:
        file.write(b"new")
    assert [(status.st_ino, seen) for status, seen in synced] == [
        ((tmp_path / "a").stat().st_ino, {".a.partial": b"new"}),
        (tmp_path.stat().st_ino, {"a": b"new"}),
    ]


def test_a_failed_sync_of_the_file_keeps_the_old_one(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(OSError, match="full"), staged(tmp_path / "a") as file:
        file.write(b"new")
    assert contents(tmp_path) == {"a": b"old"}


def test_a_folder_that_cannot_be_synced_is_no_error(tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "a folder")

    monkeypatch.setattr(os, "fsync", files_only)
    with staged(tmp_path / "a") as file:
        file.write(b"new")
    assert contents(tmp_path) == {"a": b"new"}


def test_files_move_with_the_first_number_that_is_free_for_all(tmp_path):
    for name in ("a", "b", "a.1", "b.2"):
        (tmp_path / name).write_text(name)
    moved = move_aside([tmp_path / "a", tmp_path / "b"], numbered)
    assert moved == [tmp_path / "a.3", tmp_path / "b.3"]
    assert contents(tmp_path) == {"a.1": b"a.1", "b.2": b"b.2", "a.3": b"a", "b.3": b"b"}


def test_a_missing_path_is_skipped_and_a_folder_moves_whole(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a").write_text("a")
    move_aside([tmp_path / "missing", tmp_path / "out"], numbered)
    assert contents(tmp_path) == {"out.1/a": b"a"}
    assert move_aside([], numbered) == []


def test_a_broken_link_is_not_overwritten(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "a.1").symlink_to("nowhere")
    assert move_aside([tmp_path / "a"], numbered) == [tmp_path / "a.2"]


def test_files_never_move_into_a_folder_that_exists(tmp_path):
    (tmp_path / "old.1").mkdir()
    for name in "ab":
        (tmp_path / name).write_text(name)
    move_aside([tmp_path / "a", tmp_path / "b"], lambda path, n: tmp_path / f"old.{n}" / path.name)
    assert contents(tmp_path) == {"old.2/a": b"a", "old.2/b": b"b"}


def test_an_npz_file_takes_any_name_and_numpy_reads_it(tmp_path):
    values = {"file": np.arange(3), "main/w": np.ones((2, 0), "f2"), "text": np.array(["é"])}
    write_npz(tmp_path / "a.npz", values)
    with np.load(tmp_path / "a.npz") as read:
        assert list(read) == list(values)
        for name, value in values.items():
            np.testing.assert_array_equal(read[name], value, strict=True)


def test_an_npz_file_never_holds_a_pickle(tmp_path):
    with pytest.raises(ValueError, match="allow_pickle"):
        write_npz(tmp_path / "a.npz", {"fine": np.zeros(1), "objects": np.array([{}])})
    assert contents(tmp_path) == {}


def test_text_can_be_staged_under_a_string():
    with staged("notes.txt") as file, io.TextIOWrapper(file, "utf-8") as text:
        text.write("whole")
    assert Path("notes.txt").read_text() == "whole"


def test_files_move_into_a_folder_that_exists_and_never_onto_each_other():
    for name in ("p/x", "q/x", "old/1.x"):
        Path(name).parent.mkdir()
        Path(name).write_text(name)
    with pytest.raises(ValueError, match="one name"):
        move_aside([Path("p/x"), Path("q/x")], lambda path, n: Path(f"old/{n}.x"))
    moved = move_aside([Path("p/x"), Path("absent")], lambda p, n: Path(f"old/{n}.{p.name}"))
    assert [path.read_text() for path in (*moved, Path("q/x"))] == ["p/x", "q/x"]


NO_FLOCK = """
import errno, fcntl
def flock(*arguments): raise OSError(errno.ENOSYS, "this file system has no flock")
"""


@pytest.mark.parametrize("flock", [True, False])
def test_a_folder_is_locked_until_the_block_ends_or_its_process_is_killed(flock, monkeypatch):
    code = "import treadle\nwith treadle.files.locked('a/b'): print(flush=True); input()"
    if not flock:
        exec(NO_FLOCK, scope := {})
        monkeypatch.setattr("fcntl.flock", scope["flock"])
        code = f"{NO_FLOCK}fcntl.flock = flock\n{code}"
    refused = pytest.raises(ConfigError, match="another run is using a/b")
    with locked("a/b"), refused, locked("a/b"):
        pass
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        assert holder.stdout.readline()
        with refused, locked("a/b"):
            pass
        holder.kill()
    with locked("a/b"):
        pass
    assert os.listdir("a/b") == [".treadle.lock"]


def test_a_file_in_the_folders_place_is_not_taken_for_a_run():
    Path("a").touch()
    with pytest.raises(ConfigError, match="cannot write to a: Not a directory"), locked("a"):
        pass
