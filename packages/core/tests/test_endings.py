"""Signals, lost terminals and launchers."""

import faulthandler
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from core_parts import Noting, plugin

from treadle import ConfigError, Trainer

NOTICES = [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]


@pytest.fixture(autouse=True)
def default_signals():
    earlier = {number: signal.signal(number, signal.SIG_DFL) for number in NOTICES}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


def signalled(*numbers):
    def send(trainer):
        for number in numbers if trainer.iteration == 1 else ():
            signal.raise_signal(number)

    trainer = Trainer(Noting(), range(5), "1 epoch", plugins=[plugin(before_step=send)])
    trainer.run()
    return trainer.iteration, trainer.stop_signal


@pytest.mark.parametrize("number", NOTICES)
def test_a_notice_stops_the_run_and_neither_it_nor_a_sigterm_after_it_interrupts(number):
    assert signalled(number, number, signal.SIGTERM, number) == (2, number)
    assert signal.getsignal(number) == signal.SIG_DFL


def test_a_notice_that_was_ignored_or_had_a_handler_is_left_alone():
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(number))
    with open("stacks", "w") as stacks:
        faulthandler.register(signal.SIGUSR2, stacks)  # a handler in C, which Python does not see
        try:
            assert signalled(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2) == (5, None)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert heard == [signal.SIGUSR1] and "in send" in Path("stacks").read_text()


def test_the_echo_of_a_signal_is_no_second_one(monkeypatch):
    """`timeout` signals its child and then, at once, the whole group."""
    monkeypatch.setattr(time, "sleep", lambda seconds: signal.raise_signal(signal.SIGTERM))
    assert signalled(signal.SIGTERM) == (2, signal.SIGTERM)


CHATTY = """
import os, signal, sys, treadle

class Chatty(treadle.Updater):
    def update(self, batch):
        print("step", batch, flush=batch % 2)
        sys.stdout.buffer.write(b"x" * 20_000)
        print("step", batch, file=sys.stderr)
        if batch == 3:
            signal.raise_signal(signal.SIGTERM)

    @treadle.hookimpl
    def after_training(self, trainer):
        open("ended", "w").write(str(trainer.iteration))
        print("left in the buffer")

def build():
    return treadle.Trainer(chatty := Chatty(), range(9), "1 epoch", plugins=[chatty])
"""


@pytest.mark.parametrize(
    ("broken", "flags"), [("pipe", []), ("pipe", ["-u"]), ("terminal", []), ("disk", [])]
)
def test_output_that_cannot_be_written_costs_nothing(broken, flags):
    Path("chatty.py").write_text(CHATTY)
    Path("t.toml").write_text('[experiment]\nfactory = "chatty:build"\n')
    if broken == "disk":
        output = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, output = os.pipe() if broken == "pipe" else pty.openpty()
        os.close(reader)
    errors = subprocess.PIPE if flags else output
    command = [sys.executable, *flags, "-m", "treadle", "run", "t.toml"]
    done = subprocess.run(command, stdout=output, stderr=errors, text=True)
    os.close(output)
    assert (done.returncode, Path("ended").read_text()) == (143, "4")
    assert not flags or done.stderr.count("cannot print (Broken pipe)") == 1


@pytest.mark.parametrize(
    ("variables", "refused"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"SLURM_NTASKS": "2"}, False),  # a batch script that does not call srun
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PTY_PORT": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "1"}, False),
    ],
)
def test_sruns_tasks_must_be_joined(variables, refused, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    trainer = Trainer(Noting(), [1], "1 epoch")
    if refused:
        with pytest.raises(ConfigError, match=r"SLURM_STEP_NUM_TASKS=2.*nothing joins them"):
            trainer.run()
    else:
        trainer.run()
    assert trainer.iteration == (not refused)
