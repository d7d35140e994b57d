"""A config's seed reaches a framework wherever its import stands."""

import subprocess
import sys

import pytest

FACTORY = """
import treadle.testing
{top}
def build():
    {inside}
    print(torch.initial_seed())
    return treadle.testing.tiny_trainer()
"""


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("", "import torch"),
        ("", "import treadle_torch, torch"),
        ("import torch; assert torch.initial_seed() == 7", "pass"),
    ],
)
def test_the_factory_runs_once_with_its_framework_seeded(tmp_path, top, inside):
    (tmp_path / "late.py").write_text(FACTORY.format(top=top, inside=inside))
    (tmp_path / "train.toml").write_text('seed = 7\n[experiment]\nfactory = "late:build"')
    code = "import treadle; treadle.load_config('train.toml')"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "7\n"
