"""The GAN and the fine-tuning example."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import treadle

EXAMPLES = Path(__file__).parents[1] / "examples"


def untimed(out):
    return [row | {"elapsed": None} for row in treadle.read_log(out)]


def test_the_gan_draws_samples_and_resumes(tmp_path):
    def run(out, steps):
        changes = [f"budget={steps} iterations", "plugins.samples.trigger=20 iterations"]
        changes += ["plugins.monitor.trigger=5 iterations"]
        trainer = treadle.load_config(EXAMPLES / "gan/train.toml", changes, out=tmp_path / out)
        trainer.run()
        return trainer.updater.state_dict()["model"]

    run("broken", 25)
    torch.testing.assert_close(run("broken", 40), run("whole", 40), rtol=0, atol=0)
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "whole")
    assert {"generator/loss", "discriminator/loss"} <= set(untimed(tmp_path / "whole")[-1])
    first, last = (path.read_bytes() for path in sorted(tmp_path.glob("whole/media/*.png")))
    assert first != last == (tmp_path / "broken/media/samples-00000040.png").read_bytes()


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_distilgpt2_learns_and_goes_on_after_a_kill(tmp_path, monkeypatch, ranks):
    """It needs transformers, fetches the model, and needs about 4 GB of disk."""
    text = tmp_path / "input.txt"
    text.write_text("".join(f"Loom {n % 7} weaves {n % 5} yards a day.\n" for n in range(150)))
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, *(torchrun if ranks > 1 else ()), "-m", "treadle", "run"]
    command += [EXAMPLES / "finetune/train.toml"]
    for change in (
        *(f"experiment.text={text}", "experiment.block_size=16", "experiment.accumulate=2"),
        *("budget=4 iterations", "experiment.device=cpu", "plugins.monitor.trigger=1 iteration"),
        "plugins.checkpoint.keep=1",
    ):
        command += ["--set", change]

    subprocess.run([*command, "--out", whole], check=True)
    # It saves once, and cannot end before the kill, however long that save takes.
    once = [
        "--set=budget=1000 iterations",
        '--set=plugins.checkpoint.trigger={at=["2 iterations"]}',
    ]
    with subprocess.Popen([*command, *once, "--out", killed]) as process:
        while process.poll() is None and not list(killed.glob("checkpoints/*02.safetensors")):
            time.sleep(0.05)
        last_rank = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        victim = int(last_rank.read_text().split()[-1]) if ranks > 1 else process.pid
        os.kill(victim, signal.SIGKILL)
    resumed = subprocess.run(
        [*command, "--out", killed], check=True, capture_output=True, text=True
    )

    assert "resuming at iteration 2" in resumed.stderr
    assert len(list(killed.glob("checkpoints/*.shard-*"))) == (ranks if ranks > 1 else 0)
    assert untimed(killed) == untimed(whole)
    assert untimed(whole)[-1]["main/loss"] < untimed(whole)[0]["main/loss"]
    files = [max(out.rglob("*model*.safetensors")) for out in (whole, killed)]
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)
