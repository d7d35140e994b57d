import os

import pytest


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    """No power is cut here, and syncing is slow on a busy disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "a store"


@pytest.fixture
def a(tmp_path):
    return tmp_path / "machine-a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "machine-b"


@pytest.fixture
def c(tmp_path):
    return tmp_path / "machine-c"
