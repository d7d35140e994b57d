"""examples/reverse_words and the two manuals, run as a user would."""

import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import ConfigError, read_log

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "reverse_words"
lines = runpy.run_path(str(EXAMPLE / "lines.py"))


def run(*arguments, typed=""):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, input=typed, capture_output=True, encoding="utf-8")


def train(data, out, *settings):
    sets = [f"--set={setting}" for setting in (f"experiment.data={data}", *settings)]
    done = run("-m", "treadle", "run", EXAMPLE / "train.toml", "--out", out, *sets)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return list(read_log(out / "log.jsonl"))


def share_right(data, out):
    done = run(EXAMPLE / "decode.py", "--weights", out, "--score", data)
    right, total = re.match(r"(\d+) of (\d+)", done.stdout).groups()
    return int(right) / int(total)


def made_up(count):
    rng = random.Random(0)
    return [" ".join("".join(rng.choices("abcde", k=2)) for _ in range(3)) for _ in range(count)]


def test_the_example_learns_and_decodes_typed_lines(tmp_path):
    (data := tmp_path / "text.txt").write_text("\n".join(made_up(900)))
    out = tmp_path / "result"
    settings = "experiment.size=32", "experiment.lr=0.02", 'budget="300 iterations"'
    log = train(data, out, *settings, 'plugins.evaluate.trigger="300 iterations"')
    assert all("main/cost_per_character" in row for row in log) and len(log) == 300
    assert log[-1]["held_out/main/exact"] > 0.8
    assert (
        log[-1]["probe/main/generator/cell/output/max"]
        <= 1
        < log[-1]["probe/main/generator/readout/output/max"]
    )
    assert (out / "curves.png").is_file()
    assert (out / log[249]["attention"]["media"]).read_bytes().startswith(b"\x89PNG")
    assert (out / log[249]["sample"]["media"]).read_text("utf-8").startswith("the quick")
    assert share_right(data, out) > 0.8
    typed = "\ufeffAb  cd Éa\r\n\nab 猫\n"
    said = run(EXAMPLE / "decode.py", "--weights", out, typed=typed).stdout.splitlines()
    assert re.match("ba dc ae +right", said[0]) and "not: 猫" in said[1]


@pytest.mark.long
@pytest.mark.skipif("SST_DIR" not in os.environ, reason="set SST_DIR to the treebank's folder")
def test_the_example_gets_90_percent_of_held_out_english_right(tmp_path):
    train(os.environ["SST_DIR"], tmp_path)
    assert share_right(os.environ["SST_DIR"], tmp_path) >= 0.9


def test_no_held_out_line_occurs_in_training(tmp_path):
    words = made_up(600)
    (tmp_path / "a.txt").write_text("\n".join(words + [f"x {line} y" for line in words[:300]]))
    trained, unseen = lines["read"](tmp_path)
    assert unseen and not [line for line in unseen if any(line in other for other in trained)]


def test_a_file_with_a_bom_crlf_and_trees_reads_as_plain_sentences(tmp_path):
    text = "\ufeffIt’s  Café\r\n(3 (2 -LRB-) (4 (1 8\xa01/2) (4 !)))\r\n"
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert list(lines["sentences"](tmp_path)) == ["it's cafe", "(8 1/2!"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "not a text file"), (b"\xff\xfe", "UTF-8"), (b"hi", "too little")],
)
def test_unusable_data_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        lines["read"](tmp_path / "a.txt")


def test_decoding_before_training_says_so(tmp_path):
    done = run(EXAMPLE / "decode.py", "--weights", tmp_path)
    assert done.returncode == 2 and "train first" in done.stderr


@pytest.mark.parametrize(("page", "printed"), [("scan", "def backward(run)"), ("seq2seq", "[[")])
def test_the_manuals_code_runs(page, printed, capsys):
    text = (ROOT / f"docs/reference/{page}.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert printed in capsys.readouterr().out
