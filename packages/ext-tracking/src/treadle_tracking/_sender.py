"""The process that follows a run's log and sends it on.

It reads a `Job` from standard input, and later the status with which the run has ended.
"""

import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from treadle import ConfigError, files
from treadle_tracking._job import Job, without_passwords
from treadle_tracking._provenance import FILE, starts
from treadle_tracking._rows import Mark, Row, Tail

_POLL, _LONGEST_PAUSE, _REMIND = 1.0, 15.0, 600.0  # seconds
_LAST_TRIES = 3  # after the run has ended
_AS_AN_ORPHAN = 15.0  # seconds to finish the request under way


class Service(Protocol):
    """Any method may fail at any point, and is then called again."""

    def open(self, ids: list[str]) -> tuple[Mark, str]:
        """Find or make the run with the last id. Return how far it has come, and where it is."""

    def describe(self, start: dict[str, Any]) -> None:
        """Add what `provenance` recorded."""

    def send(self, rows: list[Row]) -> None:
        """Add those of the rows' numbers that the run lacks. Files may wait for `commit`."""

    def commit(self, mark: Mark) -> None:
        """Send what is waiting, and then store the mark."""

    def tag(self, name: str, text: str) -> None: ...

    def close(self, status: str) -> None: ...


class Sender:
    def __init__(self, job: Job, service: Service, say: Callable[[str, Any], None]) -> None:
        self._job, self._service, self._say = job, service, say
        self._tail: Tail | None = None  # None until the service is open
        self._place = ""
        self._config = zlib.crc32(job.run.encode(), job.config)
        #: How the run ended, once it has. "GONE" if it was killed outright.
        self.status: str | None = None
        self.woken = threading.Event()

    def run(self) -> None:
        """Until the run has ended, and all is sent or the tracker stays out of reach."""
        name, failures, tries, warned = self._job.plugin, 0, 0, None
        while self.status != "GONE":
            status = self.status
            try:
                self.catch_up()
                if status:
                    self.close(status)
                    self._say("trouble", None)
                    return
                if warned is not None:
                    self._say("warning", f"{name} has caught up")
                failures, warned = 0, None
            except Exception as error:
                self._say("trouble", why := _reason(error))
                failures, tries = failures + 1, tries + bool(status)
                if failures == 1:
                    print(without_passwords(traceback.format_exc()), file=sys.stderr, flush=True)
                if tries == _LAST_TRIES:
                    return
                if not status and (warned is None or time.monotonic() - warned > _REMIND):
                    warned = time.monotonic()
                    self._say("warning", f"{name} is failing, and will keep trying: {why}")
            pause = min(_POLL * 2 ** min(failures, 8), _LONGEST_PAUSE)
            self.woken.wait(_POLL * tries if status else pause)
            self.woken.clear()
        if self._tail is not None:
            self._service.close("KILLED")

    def catch_up(self) -> None:
        """Send all that the log holds now."""
        try:
            while self._advance():
                with suppress(Exception):  # files that cannot be stored must not hold numbers up
                    self._commit()
        except Exception:
            self._tail = None  # only the tracker knows how much arrived
            raise
        if self._tail is not None and self.status != "GONE":
            self._commit()

    def close(self, status: str) -> None:
        if status == "FINISHED" and self._overlap:  # the tracker has rows past the log's end
            self._parted()
            self.catch_up()
        if status != "FAILED" and not self._overlap:  # what was logged has been saved too
            self._service.commit(self._mark._replace(config=None))
        self._service.close(status)

    def _open(self) -> Tail:
        self._mark, place = self._service.open(self._job.identify())
        if place != self._place:
            self._say("info", f"{self._job.plugin}: {place}")
        self._place, self._stored = place, self._mark
        self._described: int | None = None
        self._overlap, self._checksum = self._mark.iteration >= 0, 0
        return Tail(self._job)

    def _advance(self) -> bool:
        """Send one batch. Returns whether there may be more."""
        tail = self._tail = self._tail or self._open()
        rows = tail.read()
        if not self._is_attended():  # another start may be rewriting the log
            return False
        if self._overlap and not self._skip(rows):
            return True
        if new := [row for row in rows if row.iteration > self._mark.iteration]:
            self._service.send(new)
            self._mark = Mark(new[-1].iteration, new[-1].checksum, self._config)
        return bool(rows)

    def _is_attended(self) -> bool:
        if os.name == "posix" and self._job.parent not in (os.getppid(), os.getpid()):
            self.status = "GONE"
        return self.status != "GONE"

    def _skip(self, rows: list[Row]) -> bool:
        """Pass the rows that the tracker has. False if a new tracked run must begin instead."""
        for row in rows:
            if row.iteration <= self._mark.iteration:
                self._checksum = row.checksum
            if row.iteration >= self._mark.iteration:
                self._overlap = False
                return self._mark.rows in (None, self._checksum) or self._parted()
        return True

    def _parted(self) -> bool:
        """The tracker's rows are not the log's. Returns whether the tracked run goes on."""
        name, last, self._overlap = self._job.plugin, self._mark.iteration, False
        if self._mark.config == self._config:  # only a kill, on a machine that does not repeat
            note = f"the rows up to iteration {last} came out differently after a resume"
            self._service.tag("treadle.differs", note)
            self._say("warning", f"{name} keeps the values that it received first, but {note}")
            self._mark = self._mark._replace(rows=self._checksum)
            return True
        self._service.close("KILLED")
        self._job.identify(anew=True)
        self._tail = None
        self._say(
            "warning", f"{name} begins a new run, because the log no longer matches what was sent"
        )
        return False

    def _commit(self) -> None:
        if self._tail is None:
            return
        if self._stored != self._mark:
            self._service.commit(self._mark)
            self._stored = self._mark
        path = self._job.folder / FILE
        if path.exists() and self._described != (size := path.stat().st_size):
            for start in starts(self._job.folder, self._job.run)[-1:]:
                self._service.describe(json.loads(without_passwords(json.dumps(start))))
            self._described = size


def _reason(error: BaseException) -> str:
    """A client wraps "Connection refused" in several layers of its own words."""
    cause = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    shown = cause if isinstance(cause, OSError) else error
    return without_passwords(" ".join(str(shown).split()) or repr(shown))[:400]


def _listen(sender: Sender) -> None:
    sender.status = json.loads(sys.stdin.readline() or '"GONE"')
    sender.woken.set()


def _watch(sender: Sender, parent: int) -> None:
    """A loader's worker can keep the pipe open, and a request can hang: neither keeps us alive."""
    while sender.status != "GONE" and (os.name != "posix" or os.getppid() == parent):
        time.sleep(_POLL)
    sender.status = "GONE"
    sender.woken.set()
    time.sleep(_AS_AN_ORPHAN)
    os._exit(1)


def main() -> None:
    # A scheduler signals every process of a job, and this one ends when the run tells it to.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        with suppress(AttributeError):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    messages = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a client prints goes to the file
    sys.stdout = sys.stderr  # which escapes what the locale lacks, such as MLflow's emoji

    def say(kind: str, text: Any) -> None:
        with suppress(OSError):
            messages.write(f"{json.dumps([kind, text])}\n".encode())

    job = Job(**json.loads(sys.stdin.readline()))
    service = importlib.import_module(f"treadle_tracking._{job.service}").Service(job)
    sender = Sender(job, service, say)
    threading.Thread(target=_listen, args=[sender], daemon=True).start()
    threading.Thread(target=_watch, args=[sender, job.parent], daemon=True).start()
    with ExitStack() as held:
        while sender.status != "GONE":
            try:
                held.enter_context(files.locked(job.scratch))
            except ConfigError:  # a killed run's sender is finishing its last request
                time.sleep(_POLL / 5)
            else:
                sender.run()
                break
    os._exit(0)  # a client's exit handlers would wait for a server that is down


if __name__ == "__main__":
    main()
