"""The README's example, through the real command."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import treadle

CONFIG = Path(__file__).parents[1] / "examples/digits/train.toml"


def untimed(out):
    return [{**row, "elapsed": None} for row in treadle.read_log(out)]


@pytest.mark.parametrize("module", ["digits", "digits_torch", "digits_jax"])
def test_digits_learns_and_goes_on_after_a_kill(module, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    factory = f"experiment.factory={module}:build"
    command = [sys.executable, "-m", "treadle", "run", CONFIG, "--set", factory, "--out"]

    shown = subprocess.run([*command, whole], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "accuracy" in shown
    assert untimed(whole)[-1]["validation/main/accuracy"] >= 0.95
    assert "digraph" in (whole / "cg.dot").read_text()

    with subprocess.Popen([*command, killed], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(killed.glob("checkpoints/*.safetensors")):
            time.sleep(0.002)
        process.kill()
    subprocess.run([*command, killed], check=True, stdout=subprocess.DEVNULL)
    assert untimed(killed) == untimed(whole)
    assert not list(killed.glob("log.*.jsonl")), "it started over"
