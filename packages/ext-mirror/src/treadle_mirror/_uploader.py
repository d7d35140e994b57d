"""The thread that keeps the mirror up to date. The loop only ever leaves it a note."""

import logging
import queue
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from treadle_mirror import _out
from treadle_mirror._ledger import Ledger, Lost
from treadle_mirror._out import Saved
from treadle_mirror._store import explain

logger = logging.getLogger("treadle")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0  # seconds between attempts
_SLOW, _REMIND = 60, 600  # seconds before a warning, and between warnings


class Uploader:
    def __init__(
        self, ledger: Ledger, out: Path, keep: Mapping[str, int], lacking: list[Saved], now: int
    ) -> None:
        self._ledger, self._out, self._keep = ledger, out, keep
        self._pending = {saved.name: saved for saved in lacking}
        # An iteration, with a checkpoint's files, or with none when the run has ended.
        self._notes: queue.SimpleQueue[tuple[int, list[str]]] = queue.SimpleQueue()
        self._iteration, self._ending = now, False
        self._seen: dict[str, tuple[int, int, int]] = {}  # each file's stat when it last matched
        self._own = set(ledger.record.files)  # and those of plugins that checkpoints name
        self._busy_since: float | None = None
        self._warned: float | None = None
        self._failure: str | None = None
        self._done = False
        # A daemon, as a request that hangs must not keep the process alive.
        self._thread = threading.Thread(target=self._work, name="treadle-mirror", daemon=True)
        self._thread.start()

    def add(self, iteration: int, names: list[str]) -> None:
        since = self._busy_since
        if since is not None and time.monotonic() - since > _SLOW:
            self._warn("is slower than the saves, so it uploads the newest checkpoint first")
        self._notes.put((iteration, names))

    def finish(self, iteration: int, seconds: float) -> str | None:
        """Wait until all is uploaded. If it is not, return the reason."""
        self._notes.put((iteration, []))
        try:
            self._thread.join(min(seconds, 2))
            if self._thread.is_alive() and seconds > 2:
                url = self._ledger.store.url
                logger.warning("waiting up to %.0f seconds for the mirror at %s", seconds, url)
                self._thread.join(seconds - 2)
        finally:
            self._ledger.closed = True
        return None if self._done else self._failure or "the store was too slow"

    def _work(self) -> None:
        url, pause = self._ledger.store.url, _FIRST_PAUSE
        while not self._ledger.closed:
            self._busy_since = time.monotonic()
            try:
                self._take_notes(0)
                self._round()
            except Lost as error:
                if not self._ledger.closed:
                    self._failure = "another process has taken it over"
                    logger.warning("%s. This run continues without a mirror.", error)
                return
            except BaseException as error:  # a panic in obstore is no Exception
                self._failure, self._busy_since = explain(error), None
                self._warn(
                    f"is failing. Training continues, and uploads will be retried: {self._failure}"
                )
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            self._failure, self._busy_since, pause = None, None, _FIRST_PAUSE
            if not self._pending:
                if self._warned is not None:
                    logger.warning("the mirror at %s has caught up", url)
                self._warned, self._done = None, self._ending
                if self._done:
                    return
                self._take_notes(None)

    def _take_notes(self, timeout: float | None) -> None:
        with suppress(queue.Empty):
            while True:
                self._iteration, names = self._notes.get(timeout=timeout)
                if not names:
                    self._ending = True
                elif saved := _out.saved_in(self._out, names):
                    self._pending[saved.name] = saved
                timeout = 0

    def _round(self) -> None:
        """Upload the log and what goes with it, then each series' newest checkpoint that is due."""
        ledger, record = self._ledger, self._ledger.record
        with ExitStack() as stack:
            batch = self._open_newest(stack)
            ledger.tidy()
            changed = self._changed()
            record.files |= dict.fromkeys(changed)
            for saved, _ in batch:
                if saved.name in record.checkpoints:
                    ledger.drop([record.checkpoints[saved.name]], keep=False)
                record.loose |= dict.fromkeys(saved.files)  # until they are all there
            ledger.commit()
            for name, stamp in changed.items():
                with (self._out / name).open("rb") as file:
                    record.files[name] = ledger.store.upload(name, file, ledger.check)
                self._seen[name] = stamp
            for saved, opened in batch:
                for name, source in opened.items():
                    saved.files[name] = ledger.store.upload(name, source, ledger.check)
                record.starts = [*(x for x in _out.starts(self._out) if x != ledger.id), ledger.id]
                record.checkpoints[saved.name], record.begun = saved, True
                record.loose = {k: v for k, v in record.loose.items() if k not in saved.files}
                del self._pending[saved.name]
                ledger.commit()
        for series, keep in self._keep.items():
            own = [each for each in record.newest_first() if each.series == series]
            ledger.drop(own[keep:], keep=False)
        ledger.tidy()
        ledger.commit()

    def _open_newest(self, stack: ExitStack) -> list[tuple[Saved, dict[str, IO[bytes]]]]:
        """An open file outlives its pruning, so even a slow upload comes to an end."""
        batch = {}
        for saved in sorted(self._pending.values(), key=lambda each: -each.iteration):
            if saved.series not in batch:
                self._own.update(_out.own_files(self._out, saved))
                try:
                    opened = {
                        n: stack.enter_context((self._out / n).open("rb")) for n in saved.files
                    }
                    batch[saved.series] = saved, dict[str, IO[bytes]](opened)
                except FileNotFoundError:  # pruned already
                    del self._pending[saved.name]
        return list(batch.values())

    def _changed(self) -> dict[str, tuple[int, int, int]]:
        changed = {}
        for name in _out.others(self._out, sorted(self._own)):
            stat, crc = (self._out / name).stat(), self._ledger.record.files.get(name)
            stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns
            if name not in self._seen and crc is not None and crc == _out.crc_of(self._out / name):
                self._seen[name] = stamp  # an earlier process uploaded it
            if self._seen.get(name) != stamp and _out.iteration_of(name) <= self._iteration:
                changed[name] = stamp
        return changed

    def _warn(self, what: str) -> None:
        if self._warned is None or time.monotonic() - self._warned > _REMIND:
            self._warned = time.monotonic()
            logger.warning("the mirror at %s %s", self._ledger.store.url, what)
