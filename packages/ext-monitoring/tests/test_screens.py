import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pyte
import pytest
from jupyter_client.manager import run_kernel
from monitoring_parts import Saver, echo, fit, together
from rich.cells import cell_len

from treadle import ConfigError, TreadleWarning
from treadle_monitoring import Evaluator, Print, Progress, Statistics
from treadle_monitoring import TrainingDataMonitoring as Monitor

SCRIPT = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from monitoring_parts import fit
from treadle_monitoring import *
plugins = [Progress(trigger="1 step"), TrainingDataMonitoring(), Evaluator(), Statistics(), Print()]
fit("result", *plugins, budget="3 epochs").run()
"""


def test_a_pipe_gets_one_header_and_aligned_rows(tmp_path, capsys):
    fit(tmp_path, Print(), Evaluator(), Monitor()).run()
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split() == ["iteration", "epoch", "elapsed", "main/loss", "validation/main/loss"]
    assert [line.split()[:2] for line in lines] == [["10", "1"], ["20", "2"]]
    assert {len(line) for line in lines} == {len(header)}


def test_a_resume_prints_a_header_and_no_history(tmp_path, capsys):
    saver = Saver()
    fit(tmp_path, Monitor(), saver).run()
    fit(
        tmp_path, Monitor(), Print(), Progress(trigger="1 iteration"), Saver(saver.states[14])
    ).run()
    out, err = capsys.readouterr()
    assert [line.split()[0] for line in out.splitlines()] == ["iteration", "20"]
    assert re.match(r"total: 75%, iteration 15,.* epoch 2: 50%, batch 5 of 10 \| main/loss", err)


@pytest.mark.parametrize("width", [20, 40, 80, 120])
def test_keys_that_are_asked_for_all_show_within_the_width(tmp_path, capsys, width):
    values = {f"名前/a_rather_long_name_{i}": 100.5 + i for i in range(9)} | {"tiny": -1.5e-120}
    echo(tmp_path, [values], Monitor(), Print("*", width=width)).run()
    out = capsys.readouterr().out
    assert max(map(cell_len, out.splitlines())) <= width
    assert all(str(value) in out for value in values.values())


def test_without_keys_the_losses_come_first_and_the_rest_is_counted(tmp_path, capsys):
    trainer = fit(tmp_path, Statistics(), Monitor(), Evaluator(), Print(width=60))
    trainer.run()
    lines = capsys.readouterr().out.splitlines()
    shown = len(lines[-1].split()) - 1
    assert lines[0].startswith(f"({len(trainer.log.last) - shown} more keys")
    assert lines[0].endswith("print's `keys` option)")
    assert float(lines[-1].split()[1]) == pytest.approx(trainer.log.last["main/loss"], 1e-3)


def test_text_from_the_run_cannot_drive_the_terminal(tmp_path, capsys):
    data = [{"\x1b[2J[bold]": "a\nb\x07"}]
    echo(tmp_path, data, Monitor(aggregate="last"), Print(), Progress()).run()
    for text in capsys.readouterr():
        assert r"\x1b[2J[bold]" in text and r"a\nb\x07" in text and "\x1b" not in text


@pytest.mark.parametrize("plugin", [Print, Progress])
def test_a_misspelt_key_is_an_error_and_one_that_never_comes_a_warning(tmp_path, plugin):
    with pytest.raises(ConfigError, match="Did you mean 'main/loss'"):
        fit(tmp_path, Monitor(), plugin(["main/los"])).run()
    with pytest.warns(TreadleWarning, match="never saw a key.*'reward'"):
        fit(tmp_path, Monitor(), plugin(["main/loss", "reward"])).run()


def test_data_of_unknown_length_is_measured_by_its_first_epoch(tmp_path, capsys):
    class Stream:
        def __iter__(self):
            return iter([{}] * 4)

    echo(tmp_path, Stream(), Progress(trigger="1 iteration"), budget="2 epochs").run()
    lines = capsys.readouterr().err.splitlines()
    assert re.match(r"total: iteration 2,.*elapsed \| epoch 1: step 2$", lines[1])
    assert re.match(r"total: 75%, iteration 6,.*left \| epoch 2: 50%, step 2$", lines[5])
    assert re.match(r"total: 100%.*epoch 2: 100%", lines[-1])


def test_progress_draws_at_first_on_its_trigger_and_at_the_end(tmp_path, capsys):
    echo(tmp_path, [{}] * 10, Progress(trigger="4 iterations")).run()
    assert re.findall(r"iteration (\d+)", capsys.readouterr().err) == ["1", "4", "8", "10"]


def test_only_rank_0_speaks(tmp_path, capsys):
    together(2, lambda rank: fit(tmp_path, Monitor(), Print(), Progress()))
    out, err = capsys.readouterr()
    assert (len(out.splitlines()), err.count("total: 100%")) == (3, 1)


def on_a_terminal(folder, columns, **streams):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs) | streams
    screen = pyte.Screen(columns, 24)
    feed = pyte.ByteStream(screen).feed
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=folder, env=env, **streams) as child:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, suppress(OSError):  # how Linux says that it is over
            while data := terminal.read(4096):
                feed(data)
    assert child.returncode == 0
    assert not screen.cursor.hidden
    return [line.rstrip() for line in screen.display if line.strip()]


@pytest.mark.parametrize("columns", [50, 100])
def test_a_terminal_has_the_table_above_one_pair_of_bars(tmp_path, columns):
    lines = on_a_terminal(tmp_path, columns)
    firsts = [line.split()[0] for line in lines]
    start = firsts.index("iteration")
    assert firsts[start : start + 7] == [
        "iteration",
        "10",
        "20",
        "30",
        "total",
        "epoch",
        "main/loss",
    ]
    assert "100%" in lines[start + 4]
    assert firsts.count("total") == 1


def test_a_redirected_table_goes_to_its_file_while_the_bars_are_drawn(tmp_path):
    with open(tmp_path / "table", "w") as table:
        lines = on_a_terminal(tmp_path, 80, stdout=table)
    assert lines[0].startswith("total")
    text = (tmp_path / "table").read_text()
    assert [line.split()[0] for line in text.splitlines()[1:]] == ["iteration", "10", "20", "30"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_a_notebook_gets_one_output_that_is_updated(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    messages = []
    with run_kernel(cwd=str(tmp_path)) as client:
        reply = client.execute_interactive(SCRIPT, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok"
    kinds = [message["msg_type"] for message in messages]
    assert kinds.count("display_data") == 1
    updates = [m["content"]["data"] for m in messages if m["msg_type"] == "update_display_data"]
    assert '<progress value="1.0000">' in updates[-1]["text/html"]
    text = "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")
    assert [line.split()[0] for line in text.splitlines()[1:]] == ["iteration", "10", "20", "30"]


def test_the_position_alone_can_be_printed(tmp_path, capsys):
    fit(tmp_path, Monitor(), Print(["epoch", "elapsed"])).run()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines] == ["epoch", "1", "2"]


def test_a_table_that_stays_empty_says_why(tmp_path, caplog):
    with caplog.at_level("INFO", "treadle"):
        fit(tmp_path, Print()).run()
    assert "nothing to print: add `monitor`" in caplog.text
