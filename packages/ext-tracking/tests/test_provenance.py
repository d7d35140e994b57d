import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tracking_parts import train

from treadle import ConfigError
from treadle_tracking import Provenance


def git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def starts(out="result"):
    return [json.loads(line) for line in Path(out, "provenance.jsonl").read_text().splitlines()]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Imported modules: `net`, which git may know, and `fresh`, which it does not."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("net", "fresh"):
        Path(f"{name}.py").write_text("RATE = 1\n")
        __import__(name)
    yield {"experiment": {"factory": "net:build"}}
    del sys.modules["net"], sys.modules["fresh"]


@pytest.fixture
def repository(project):
    Path("vocabulary é.txt").write_text("a\n")
    git("init", "-q", "-b", "trunk")
    git("add", "net.py", "vocabulary é.txt")
    git("commit", "-qm", "First")
    return project


def test_a_start_records_the_command_machine_packages_and_commit(repository, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "dummy-secret-1")
    Path(".env").write_text("TOKEN=dummy-secret-2")
    train("result", 2, Provenance(), settings=repository)
    (start,) = starts()
    assert (start["command"], start["hosts"]) == (sys.orig_argv, [socket.gethostname()])
    assert start["packages"]["numpy"] == np.__version__ and start["hardware"]["cores"] >= 1
    assert (start["git"]["commit"], start["git"]["branch"]) == (git("rev-parse", "HEAD"), "trunk")
    assert (start["iteration"], start["changes"]) == (0, [])
    written = b"".join(path.read_bytes() for path in Path("result").rglob("*") if path.is_file())
    assert b"dummy-secret" not in written


def test_the_commit_and_the_diff_give_the_code_back(repository):
    for setting in ("diff.noprefix true", "color.ui always", "diff.external false"):
        git("config", *setting.split())
    Path("net.py").write_text("RATE = 2\n")
    Path("vocabulary é.txt").unlink()
    train("result", 1, Provenance(), settings=repository)
    git("checkout", ".")
    Path("fresh.py").unlink()
    git("apply", f"result/{starts()[0]['git']['diff']}")
    assert (Path("net.py").read_text(), Path("fresh.py").read_text()) == (
        "RATE = 2\n",
        "RATE = 1\n",
    )
    assert not Path("vocabulary é.txt").exists()


def test_a_resume_says_what_has_changed_since_the_checkpoint(repository, caplog):
    def resume(state, steps):
        caplog.clear()
        states = train("result", steps, Provenance(), state=state, settings=repository)
        assert ("has changed" in caplog.text) == bool(starts()[-1]["changes"])
        assert all(change in caplog.text for change in starts()[-1]["changes"])
        return states, starts()[-1]["changes"]

    first, _ = resume(None, 2)
    git("add", "-f", "result")  # the run's own files are no change to the code
    second, changes = resume(first[2], 4)
    assert changes == []
    Path("net.py").write_text("RATE = 2\n")
    Path("vocabulary é.txt").write_text("b\n")
    assert resume(second[4], 6)[1] == ["edited: net.py, vocabulary é.txt"]
    git("checkout", "net.py", "vocabulary é.txt")
    assert resume(second[4], 6)[1] == []  # the start in between left no trace in this checkpoint
    old = git("rev-parse", "--short=10", "HEAD")
    git("commit", "-qm", "Second")
    assert resume(second[4], 6)[1][0].startswith(f"the commit was {old} and is now ")


def test_changes_are_seen_without_git_too(project, tmp_path, monkeypatch):
    def install(version):
        (info := tmp_path / version / "library-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: library\nVersion: {version}\n")
        monkeypatch.syspath_prepend(info.parent)

    install("1.0")
    states = train("result", 2, Provenance(), settings=project)
    Path("fresh.py").write_text("RATE = 3\n")
    install("2.0")
    train("result", 4, Provenance(), state=states[2], settings=project)
    assert starts()[1]["git"] is None
    assert starts()[1]["changes"] == ["edited: fresh.py", "other versions: library 1.0 to 2.0"]


def test_a_repository_with_no_commit_and_a_machine_with_no_git(project, monkeypatch, caplog):
    git("init", "-q")
    git("add", "net.py")
    train("result", 1, Provenance(), settings=project)
    facts = starts()[0]["git"]
    assert facts["commit"] is None and sorted(facts["edited"]) == ["fresh.py", "net.py"]
    monkeypatch.setenv("PATH", "")
    train("result", 1, Provenance(), settings=project)
    assert starts()[1]["git"] is None and "is not recorded, as git failed" in caplog.text


def test_a_damaged_file_is_named():
    Path("result").mkdir()
    Path("result/provenance.jsonl").write_text("{")
    with pytest.raises(ConfigError, match=r"provenance\.jsonl is damaged"):
        train("result", 1, Provenance())
