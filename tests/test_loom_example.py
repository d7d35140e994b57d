"""examples/sentiment and docs/reference/loom.md, run as a user would."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from treadle import ConfigError, read_log

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "sentiment"
read = runpy.run_path(str(EXAMPLE / "treebank.py"))["read"]


def treadle(command, data, out, *options, **settings):
    settings = {"data": data, **settings}
    sets = [f"--set=experiment.{key}={value}" for key, value in settings.items()]
    arguments = [command, EXAMPLE / "train.toml", "--out", out, *sets, *options]
    done = subprocess.run(
        [sys.executable, "-m", "treadle", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def score_of_the_best(data, out, engine, held_out, **settings):
    (best,) = out.glob("checkpoints/best-*")
    options = "--from", best, "--json"
    text = treadle("evaluate", data, out, *options, engine=engine, held_out=held_out, **settings)
    return json.loads(text)[f"{held_out}/main/root_accuracy"]


def random_tree(rng, leaves):
    """A tree whose label is that of its leftmost word."""
    if leaves == 1:
        label = rng.integers(5)
        return label, f"({label} word{label})"
    cut = rng.integers(1, leaves)
    (label, left), (_, right) = random_tree(rng, cut), random_tree(rng, leaves - cut)
    return label, f"({label} {left} {right})"


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_the_example_learns_and_its_best_checkpoint_is_scored(engine, tmp_path):
    rng = np.random.default_rng(0)
    for name, count in [("train", 256), ("dev", 40), ("test", 40)]:
        lines = [random_tree(rng, rng.integers(1, 6))[1] for _ in range(count)]
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    out = tmp_path / "result"
    treadle("run", tmp_path, out, engine=engine, size=32)
    assert max(row["dev/main/root_accuracy"] for row in read_log(out / "log.jsonl")) > 0.9
    assert score_of_the_best(tmp_path, out, engine, "test", size=32) > 0.8


@pytest.mark.long
@pytest.mark.skipif("SST_DIR" not in os.environ, reason="set SST_DIR to the treebank's folder")
@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_the_example_scores_45_percent_on_the_treebank(engine, tmp_path):
    treadle("run", os.environ["SST_DIR"], tmp_path, engine=engine)
    assert score_of_the_best(os.environ["SST_DIR"], tmp_path, engine, "test") >= 0.45


def test_a_file_with_a_bom_crlf_and_blank_lines_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "trees.txt"
    path.write_bytes("\ufeff(3 (2 8\xa01/2) (4 (1 Is) (4 so good)))\r\n\r\n (0 no) \r\n".encode())
    assert read(path) == [
        (["8\xa01/2", "is", "so good", None, None], [2, 1, 4, 4, 3]),
        (["no"], [0]),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(3 (2 a) (2 b)", "left open"),
        ("(3 a))", "outside the tree"),
        ("(3 a) (3 b)", "outside the tree"),
        ("just words", "outside the tree"),
        ("(NP a)", "a label is 0 to 4"),
        ("(3 (2 a))", "one word or two subtrees"),
        ("(3 (2 a) (2 b) (2 c))", "one word or two subtrees"),
    ],
)
def test_a_bad_tree_is_named_by_its_line(line, message, tmp_path):
    (path := tmp_path / "trees.txt").write_text(f"(2 fine)\n{line}\n")
    with pytest.raises(ConfigError, match=f"trees.txt, line 2: .*{message}"):
        read(path)


def test_missing_data_says_where_to_get_it(tmp_path):
    with pytest.raises(ConfigError, match="Unzip https://"):
        read(tmp_path / "train.txt")


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / "docs/reference/loom.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["states"].shape == (2, 128)
    assert np.flatnonzero(names["embed"].weight.grad.any(1)).tolist() == [1, 2, 3, 4, 5, 7, 9]
    assert "12 calls run as 4" in (tmp_path / "batch.dot").read_text(encoding="utf-8")
