"""A config's seed reaches a framework that the factory is first to import."""

import subprocess
import sys

import pytest

FACTORY = """
import numpy as np, treadle.testing
def build():
    import {modules}
    print(np.random.rand() == np.random.RandomState(7).rand(), {seed})
    return treadle.testing.tiny_trainer()
"""


@pytest.mark.parametrize(
    ("modules", "seed"),
    [
        ("treadle_torch, torch", "torch.initial_seed()"),
        ("jax, treadle_jax._engine as ours", "ours.JaxEngine.last_seed"),
    ],
)
def test_the_factory_runs_once_with_its_framework_seeded(tmp_path, modules, seed):
    (tmp_path / "late.py").write_text(FACTORY.format(modules=modules, seed=seed))
    (tmp_path / "train.toml").write_text('seed = 7\n[experiment]\nfactory = "late:build"')
    command = [sys.executable, "-c", "import treadle; treadle.load_config('train.toml')"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "True 7\n"
