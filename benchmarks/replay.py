"""Replaying the step after a checkpoint, against a plain resume and that step.

Both are the whole command, in a process that has its imports already, which hides nothing behind
their time: each builds the model, loads the checkpoint, takes one step and saves. The model is a
PyTorch MLP with Adam, and the run has logged every step before the checkpoint and one after it.
"""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path

from harness import bar, race, seconds, table, timed

# isort: split
import torch
from torch import nn

import treadle
from treadle._cli import main
from treadle_torch import StandardUpdater

CONFIG = """
seed = 0
[experiment]
factory = "replay:build"
width = {width}
[plugins.monitor]
trigger = "1 iteration"
[plugins.checkpoint]
trigger = "{saved} iterations"
"""


def build(width: int) -> treadle.Trainer:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    data = treadle.SerialIterator((torch.randn(512, width), torch.randn(512, width)), 32)
    return treadle.Trainer(
        StandardUpdater(model, torch.optim.Adam(model.parameters()), nn.MSELoss()), data
    )


def command(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        assert main([str(each) for each in arguments]) == 0, said.getvalue()
    return said.getvalue()


def row(folder: Path, width: int, saved: int) -> list[str]:
    config, past, scratch = folder / "train.toml", folder / "past", folder / "scratch"
    config.write_text(CONFIG.format(width=width, saved=saved))
    command("run", config, "--out", past, f"--set=budget={saved + 2} iterations")
    max(past.glob("checkpoints/*")).unlink()  # as after a kill

    def resume() -> float:
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(past, scratch, copy_function=link_or_copy)
        budget = f"--set=budget={saved + 1} iterations"
        return timed(lambda: command("run", config, "--out", scratch, budget))()

    def replay() -> float:
        shutil.rmtree(scratch, ignore_errors=True)
        return timed(replaying)()

    def replaying() -> None:
        options = "--out", past, "--output", scratch, "--iterations", saved + 1
        assert "Faithful" in command("replay", config, *options)

    times = race({"resume": resume, "replay": replay}, rounds=7)
    size = f"{next(past.glob('checkpoints/*')).stat().st_size / 1e6:.2g} MB, {saved:,} rows"
    ratio = bar(times["replay"] / times["resume"], at_most=1.2)
    return [size, *map(seconds, times.values()), ratio]


def link_or_copy(source: str, to: str) -> None:
    """A copy of the checkpoint would still be going to the disk during the timed save."""
    Path(to).hardlink_to(source) if source.endswith("safetensors") else shutil.copy(source, to)


if __name__ == "__main__":
    rows = []
    for width, saved in ((1024, 5), (64, 5000)):
        with tempfile.TemporaryDirectory() as temporary:
            rows.append(row(Path(temporary), width, saved))
    table(["Checkpoint and log", "A resume and a step", "Its replay", "Ratio"], rows)
