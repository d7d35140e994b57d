"""`watchdog`: end a job that has stopped making progress, and say where."""

import faulthandler
import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from treadle import ConfigError, Duration, Trainer, hookimpl, printable
from treadle.files import staged
from treadle_monitoring._keys import folder_of

#: Seconds to wait for the other ranks' reports, and then for a watchdog that is itself stuck.
_ANSWER, _BACKSTOP = 5.0, 20.0
_FRAMES = 25


class _Report(NamedTuple):
    passed: float  # the watchdog's hooks so far, which are the same on every rank
    waiting: bool  # inside an exchange with other ranks
    where: str
    stack: str


class Watchdog:
    """End a job that hangs, with exit code 1, so that its launcher can restart it.

    Each rank first prints where it is stuck. If one rank holds up the others, it is named. Nothing
    is saved, so the restarted job resumes from its last checkpoint.

    Args:
        timeout: How long the job may go without completing an iteration. Choose more than the
            slowest iteration takes, including compilation, evaluation and saving.

    Example:
        >>> tiny_trainer(plugins=[Watchdog("20 minutes")]).run()
    """

    observer = True

    def __init__(self, timeout: str | tuple[float, str] = "10 minutes") -> None:
        self._timeout = Duration.parse(timeout)
        if self._timeout.unit != "second":
            raise ConfigError(f'timeout must be a time, such as "10 minutes", not {timeout!r}')
        self._watcher: tuple[threading.Thread, threading.Event] | None = None
        self._folder: Path | None = None
        self._passed = self._completed = 0
        self._phase = ""

    @hookimpl
    def claim_out(self, trainer: Trainer) -> None:
        self._passed, self._phase, self._folder = 0, "starting", None
        ended = threading.Event()
        arguments = (trainer, threading.get_ident(), ended)
        thread = threading.Thread(None, self._watch, "treadle-watchdog", arguments, daemon=True)
        self._watcher = thread, ended
        thread.start()
        # The ranks' link may be what fails, so they meet in a folder that is new for each attempt.
        attempt = trainer.world.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        self._folder = folder_of(trainer, self).absolute() / attempt

    @hookimpl
    def before_training(self) -> None:
        self._complete("reading the data")

    @hookimpl
    def before_step(self) -> None:
        self._passed, self._phase = self._passed + 1, "in the update"

    @hookimpl
    def after_step(self) -> None:
        self._passed, self._phase = self._passed + 1, "after the update"

    @hookimpl
    def after_iteration(self) -> None:
        self._complete("reading the data")

    @hookimpl
    def after_training(self) -> None:
        self._complete("ending")

    @hookimpl
    def finalize(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher[1].set()
            watcher[0].join()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watcher": None}

    def _complete(self, next_phase: str) -> None:
        self._completed = self._passed = self._passed + 1
        self._phase = next_phase

    def _watch(self, trainer: Trainer, watched: int, ended: threading.Event) -> None:
        timeout, seen, since = float(self._timeout.amount), self._completed, time.monotonic()
        _backstop.arm(timeout + _BACKSTOP)
        while not ended.wait(min(timeout / 10, 1)):
            if seen != (seen := self._completed):
                since = time.monotonic()
            idle = time.monotonic() - since
            _backstop.arm(max(timeout - idle, 0) + _BACKSTOP)
            # Another rank's time may run out first, and it must not wait in vain for this one.
            if idle >= timeout or (idle >= 1 and self._folder and os.path.exists(self._folder)):
                try:
                    self._tell(trainer, sys._current_frames()[watched])  # noqa: SLF001
                    sys.stdout.flush()
                finally:
                    os._exit(1)  # no exception can reach a thread that is stuck in C
        _backstop.disarm()

    def _tell(self, trainer: Trainer, frame: FrameType) -> None:
        world, folder, report = trainer.world, self._folder, self._report(trainer, frame)
        who = f"rank {world.rank}" if world.size > 1 else "the run"
        _say(
            f"no iteration has completed in {self._timeout}; {who} is {report.where}", report.stack
        )
        if folder is None:
            return
        with suppress(OSError), staged(folder / f"rank-{world.rank}.json") as file:
            file.write(json.dumps(report._asdict(), indent=1).encode())
        if world.size > 1:
            reports = {world.rank: report} | _collect(folder, world.size)
            if world.rank == min(reports):
                _say(_verdict(reports, world.size), f"Each rank's report is in {folder}")
            else:  # a launcher kills every rank as soon as one has gone
                time.sleep(1)

    def _report(self, trainer: Trainer, frame: FrameType) -> _Report:
        world, plugin = trainer.world, trainer.running_plugin
        codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
        exchanges = {getattr(x, "__code__", 0) for x in (world.gather, world.sum, world.broadcast)}
        waiting = not exchanges.isdisjoint(codes)
        where = "" if waiting and self._phase == "reading the data" else f"{self._phase}, "
        if plugin is not None:
            hooks = [name for name, hook in vars(trainer.hook).items() if plugin in hook.plugins]
            phase = next((code.co_name for code in codes if code.co_name in hooks), "a hook")
            where = f"in {phase} of the plugin {plugin!r}, "
        where = f"{'waiting for other ranks, ' * waiting}{where}at iteration {trainer.iteration}"
        stack = "".join(traceback.format_stack(frame, _FRAMES))
        # A wait inside a framework's backward pass cannot be seen, but its loss has been reported.
        further = 0.5 if self._phase == "in the update" and trainer.observation else 0
        return _Report(self._passed + further, waiting, where, stack)


def _collect(folder: Path, size: int) -> dict[int, _Report]:
    reports: dict[int, _Report] = {}
    deadline = time.monotonic() + _ANSWER
    while len(reports) < size and time.monotonic() < deadline:
        time.sleep(0.2)
        for rank in set(range(size)) - reports.keys():
            with suppress(OSError):
                reports[rank] = _Report(**json.loads((folder / f"rank-{rank}.json").read_bytes()))
    return reports


def _verdict(reports: dict[int, _Report], size: int) -> str:
    if silent := sorted(set(range(size)) - reports.keys()):
        return f"{_ranks(silent)} did not answer: frozen, gone, or cut off from the run's folder"
    least = min((report.passed, report.waiting) for report in reports.values())
    behind = sorted(rank for rank, r in reports.items() if (r.passed, r.waiting) == least)
    if least[1]:
        return "the ranks are waiting for each other, so the network between them may be down"
    if len(behind) == size:
        return "all ranks are in the same phase: compare their stacks, or suspect the network"
    return f"the others wait for {_ranks(behind)}: {reports[behind[0]].where}"


def _ranks(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 16} more" if numbers[16:] else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:16]))}{more}"


def _say(headline: str, details: str) -> None:
    """In one write, and past sys.stderr, whose lock the stuck thread may hold."""
    lines = [f"treadle: watchdog: {headline}", *(f"  {line}" for line in details.splitlines())]
    with suppress(OSError):
        os.write(2, "".join(f"{printable(line)}\n" for line in lines).encode())


class _Backstop:
    """A timer in C. It prints every stack and exits even when stuck code holds the GIL, or when
    the watchdog's own thread hangs on a dead file system."""

    _armed = False

    def arm(self, seconds: float) -> None:
        self._armed = True
        faulthandler.dump_traceback_later(seconds, file=2, exit=True)

    def disarm(self) -> None:
        if self._armed:
            self._armed = False
            faulthandler.cancel_dump_traceback_later()


_backstop = _Backstop()
if hasattr(os, "register_at_fork"):  # a child would wait at its exit for the timer's thread
    os.register_at_fork(before=_backstop.disarm)
