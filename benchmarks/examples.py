"""The examples, each run once by `treadle run` on its own train.toml, and scored on held-out data.

The time is the CPU time of the whole training command, imports included. It needs `SST_DIR`, and
Fashion-MNIST where the example looks for it (Debian's dataset-fashion-mnist).
"""

import harness  # isort: skip

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import treadle

EXAMPLES = Path(__file__).parents[1] / "examples"
Score = Callable[[Path, list[str]], float]


def python(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def last(key: str, out: Path, options: list[str]) -> float:
    return float([row[key] for row in treadle.read_log(out) if key in row][-1])


def test_roots(out: Path, options: list[str]) -> float:
    (best,) = out.glob("checkpoints/best-*")
    options = [*options, "--from", str(best), "--json", "--set=experiment.held_out=test"]
    return float(
        json.loads(python("-m", "treadle", "evaluate", *options))["test/main/root_accuracy"]
    )


def whole_lines(out: Path, options: list[str]) -> float:
    decode = EXAMPLES / "reverse_words" / "decode.py"
    said = python(decode, "--weights", out, "--score", os.environ["SST_DIR"])
    right, total = re.findall(r"\d+", said)[:2]
    return int(right) / int(total)


def row(name: str, what: str, score: Score, target: float, **settings: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        options = [str(EXAMPLES / name.partition(",")[0] / "train.toml"), "--out", folder]
        options += [f"--set=experiment.{key}={value}" for key, value in settings.items()]
        before = os.times()
        python("-m", "treadle", "run", *options)
        after = os.times()
        spent = sum(after[2:4]) - sum(before[2:4])
        result = harness.bar(score(Path(folder), options), at_least=target, digits=3)
    return [name, what, result, f"{spent:.0f} s"]


if __name__ == "__main__":
    data, valid = os.environ["SST_DIR"], partial(last, "validation/main/accuracy")
    roots = "test roots, by the best weights on the development set"
    harness.table(
        ["Example", "Held-out accuracy of", "Score", "CPU time"],
        [
            row("digits, NumPy", "images", valid, 0.95),
            row("digits, PyTorch", "images", valid, 0.95, factory="digits_torch:build"),
            row("digits, JAX", "images", valid, 0.95, factory="digits_jax:build"),
            row("fashion_mnist", "test images", partial(last, "test/main/accuracy"), 0.91),
            row("sentiment, NumPy", roots, test_roots, 0.45, data=data, engine="numpy"),
            row("sentiment, PyTorch", roots, test_roots, 0.45, data=data, engine="torch"),
            row("reverse_words", "whole lines, by beam search", whole_lines, 0.9, data=data),
        ],
    )
