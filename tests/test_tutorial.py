"""Follows docs/tutorial.md from top to bottom: writes its files and runs its commands."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import treadle
from treadle._cli import main

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
BLOCK = re.compile(r'(?ms)^```(\w+)(?: title="([\w.]+)(, at the end)?")?\n(.*?)^```')
# A reader needs a run that is long enough to interrupt. Four epochs, or 180 steps, do here.
SHORTER = {"range(200)": "range(4)", "200 epochs": "4 epochs", "25 epochs": "1 epoch", "1500": "30"}
# The signal comes at a fixed step, in the third epoch, so that no timing is involved.
INTERRUPTED = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

number, module, steps = int(sys.argv.pop(1)), sys.argv.pop(1), itertools.count(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
register_optimizer_step_post_hook(lambda *_: next(steps) == 100 and os.kill(os.getpid(), number))
runpy.run_module(module, run_name="__main__")
"""


def write(path, language, text, at_the_end):
    for long, short in SHORTER.items():
        text = text.replace(long, short)
    if language == "diff":
        lines = text.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != dropped) for dropped in "+-")
        assert path.read_text().count(old) == 1
        text = path.read_text().replace(old, new)
    path.write_text(f"{path.read_text()}\n{text}" if at_the_end else text)


def in_a_process(*arguments):
    settings = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONUNBUFFERED": "1"}
    settings |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run(command, shown):
    """Only what is interrupted gets a process of its own, as importing PyTorch is slow."""
    program, *arguments = shlex.split(command)
    if "^C" in shown:
        code, printed = in_a_process("-c", INTERRUPTED, signal.SIGINT.value, arguments[0][:-3])
        return code == 0, f"^C\n{printed}"
    if arguments[-1] == "&":
        code, printed = in_a_process("-c", INTERRUPTED, 9, program, *arguments[:-1])
        return code == -9, printed
    if program == "pytest":
        code, printed = in_a_process("-m", program, *arguments)
        return code == ("failed" in shown[-1]), printed
    if program == "python":
        runpy.run_path(arguments[0], run_name="__main__")
        return True, ""
    return command == "kill -9 $!" or main(arguments) == 0, ""


def shape_of(text):
    """Numbers depend on the machine and on the length of the run, and paths on the folder."""
    text = re.sub(r"\S*runs/", "runs/", text).removesuffix("...")
    return " ".join(re.sub(r"\d[\d.,:]*", "#", text).split())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    modules = ("model", "experiment", "smooth")
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield tmp_path
    for name in modules:
        sys.modules.pop(name, None)


def test_the_tutorial_prints_what_it_shows_and_every_run_ends_alike(folder, capsys, caplog):
    losses = []
    for language, name, at_the_end, text in BLOCK.findall(PAGE):
        if name:
            write(folder / name, language, text, at_the_end)
            continue
        assert language in ("sh", "console"), "give the block its file's name as a title"
        for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", text)[1:]):
            caplog.clear()
            ended_well, printed = run(command, shown)
            printed += "\n".join([*capsys.readouterr(), *caplog.messages])
            assert ended_well, printed
            assert [x for x in shown if shape_of(x) not in shape_of(printed)] == [], printed
            losses += map(float, re.findall(r"validation loss: (\S+)", printed))

    plain, interrupted, resumed = losses
    assert plain == resumed != interrupted
    for out in ("unbroken", "killed", "smooth"):
        *_, last = treadle.read_log(folder / "runs" / out)
        assert last["validation/main/loss"] == plain
    assert "smooth_loss" in last and "high-lr" in (folder / "report.html").read_text("utf-8")


def test_the_tutorial_installs_packages_that_exist_and_a_pytorch_that_they_accept():
    lists = re.findall(r'packages/"?\{(.*)\}', PAGE)
    assert len(lists) == 2 and lists[0] == lists[1]
    projects = [ROOT / "packages" / name / "pyproject.toml" for name in lists[0].split(",")]
    declared = "".join(project.read_text("utf-8") for project in projects)
    assert re.search(r'"torch>.*?"', PAGE)[0] in declared
