import pytest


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
