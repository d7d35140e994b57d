"""Attachments and provenance through the other packages: a rewind, the mirror, diff and report."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from treadle import load_config, read_log
from treadle._cli import main
from treadle_monitoring._images import to_png
from treadle_monitoring._media import histogram
from treadle_numpy import Variable

MODULE = """
from treadle.testing import tiny_trainer as build

def words(trainer):
    return {"val/words": f"{WORD}{trainer.iteration}"}

WORD = %r
"""
CONFIG = """seed = 0
[experiment]
factory = "worded:build"
[plugins]
show = { function = "worded:words", trigger = "2 iterations" }
checkpoint = { trigger = "4 iterations", keep = "all" }
provenance = {}
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("train.toml").write_text(CONFIG)

    def train(out, steps, word, *changes):
        Path("worded.py").write_text(MODULE % word)
        load_config("train.toml", [f"budget={steps} iterations", *changes], out=out).run()
        del sys.modules["worded"]

    return train


def words(out):
    """The rows' texts. The folder must hold no other."""
    paths = [Path(out, row["val/words"]["media"]) for row in read_log(out)]
    assert sorted(Path(out).glob("media/*.txt")) == paths
    return " ".join(path.read_text() for path in paths)


def test_attachments_follow_a_rewind_the_mirror_and_resume_from(train):
    mirror = f'plugins.mirror.url="{Path("copy").absolute().as_uri()}"'
    train("here", 12, "a", mirror)
    assert main(["rewind", "here", "5"]) == 0
    assert words("here") == "a2 a4"
    train("here", 8, "b", mirror)
    train("there", 10, "c", mirror)
    assert (words("here"), words("there")) == ("a2 a4 b6 b8", "a2 a4 b6 b8 c10")
    assert len(Path("there/provenance.jsonl").read_text().splitlines()) == 3
    source = "plugins.checkpoint.resume_from=there/checkpoints/checkpoint-00000008.safetensors"
    train("branch", 12, "d", source)
    assert words("branch") == "a2 a4 b6 b8 d10 d12"


def test_diff_and_the_report_show_that_a_run_went_on_with_other_code(train, capsys):
    train("plain", 8, "a")
    train("edited", 4, "a")
    train("edited", 8, "<b>")
    assert main(["diff", "plain", "edited"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "Code and machine A B" in said and "sources.worded.py" in said
    assert 'resumed at 4 not set "edited: worded.py"' in said
    first = [f"{out}/checkpoints/checkpoint-00000004.safetensors" for out in ("plain", "edited")]
    assert main(["diff", *first]) == 0 and "Code and machine: the same" in capsys.readouterr().out
    assert main(["report", "plain", "edited"]) == 0
    page = Path("report.html").read_text("utf-8")
    assert page.count("<td>edited: worded.py</td>") == 1 and f"numpy {np.__version__}" in page


@pytest.mark.parametrize(
    "convert",
    [
        Variable,
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        lambda x: jnp.asarray(x, jnp.bfloat16),
    ],
    ids=["numpy", "torch", "jax"],
)
def test_every_engines_arrays_give_the_same_picture_and_histogram(convert):
    array = np.arange(60, dtype=np.float32).reshape(2, 3, 2, 5) / 64
    assert to_png("x", convert(array)) == to_png("x", array)
    assert histogram(convert(array)) == histogram(array)
