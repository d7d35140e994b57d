"""`tensorboard`: the log as event files.

TensorBoard has no public writer that works without TensorFlow. All uses of its inner modules are
in this file, and the extra has an upper bound.
"""

import re
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from treadle import Trainer, hookimpl
from treadle.files import move_aside
from treadle_monitoring._curves import scalars
from treadle_monitoring._extras import require_extra
from treadle_monitoring._keys import Globs, Keys, folder_of, warn, warn_at_end
from treadle_monitoring._media import media_in
from treadle_monitoring._summaries import summary_of

_OURS = re.compile(r"events\.out\.tfevents\.(\d{10})\.treadle\.(\w+)")
_HEADER, _FOOTER = 12, 4  # a record's length and two checksums


class TensorBoard:
    """Write the log's numbers, images, text and histograms as TensorBoard event files.

    The files go to `<out>/tensorboard/`, or for a second instance to a folder of that instance's
    name. View them with `tensorboard --logdir OUT`. After a resume they still match the log. It
    needs the `tensorboard` extra.

    Args:
        keys: Globs of the keys to write. By default, all keys.

    Example:
        >>> tiny_trainer(plugins=[TrainingDataMonitoring(), TensorBoard()]).run()
        >>> len(list(Path("result/tensorboard").glob("events.*")))
        1
    """

    observer = True

    def __init__(self, keys: Globs | None = None) -> None:
        self._keys = Keys(keys)
        self._file: IO[bytes] | None = None

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        require_extra(trainer, "tensorboard.summary.writer.record_writer", "tensorboard")

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if trainer.world.rank:
            return
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder = folder_of(trainer, self)
        run = trainer.log.run_id
        try:
            folder.mkdir(exist_ok=True)
            files = {path: m for path in sorted(folder.iterdir()) if (m := _OURS.match(path.name))}
            # An earlier run's events become a run of their own in TensorBoard.
            earlier = [path for path, match in files.items() if match[2] != run]
            move_aside(earlier, lambda path, n: folder.with_name(f"{folder.name}.{n}") / path.name)
            ours = [path for path, match in files.items() if match[2] == run]
            written = max((_cut(path, trainer.iteration) for path in ours), default=-1)
            # Readers take the files in the order of their names, whatever the clock does.
            stamp = max([int(time.time()), *(int(files[path][1]) + 1 for path in ours)])
            self._file = (folder / f"events.out.tfevents.{stamp:010}.treadle.{run}").open("xb")
        except OSError as error:
            return self._give_up(folder, error)
        self._write(file_version="brain.Event:2")
        # A TensorBoard that has been running forgets what it read beyond this point. It ignores a
        # run's first START, so a fresh run writes one too.
        self._write(step=written + 1, session_log=SessionLog(status=SessionLog.START))
        if written < trainer.iteration:
            for row in trainer.log:
                if row["iteration"] > written:
                    self._write_row(
                        trainer.out, row, time.time() - (trainer.elapsed - row["elapsed"])
                    )

    @hookimpl
    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if self._file is not None:
            self._keys.check(trainer.log.last)
            self._write_row(trainer.out, row, time.time())

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        warn_at_end(trainer, self, self._keys.wanted)

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # every event was flushed, or its failure told
                file.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}

    def _write_row(self, out: Path, row: Mapping[str, Any], when: float) -> None:
        values = [
            {"tag": _tag(f"{key}/{place}" if place else key), "simple_value": float(value)}
            for key, place, value in scalars(row, self._keys)
        ]
        for key, value in media_in(row, self._keys):
            if summary := summary_of(value, out):
                values.append({"tag": _tag(key), **summary})
        if values:
            self._write(step=row["iteration"], wall_time=when, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._file is None:
            return
        event = Event(**{"wall_time": time.time(), **fields})
        try:
            RecordWriter(self._file).write(event.SerializeToString())
            self._file.flush()
        except OSError as error:
            self._give_up(self._file.name, error)

    def _give_up(self, path: object, error: OSError) -> None:
        self._close()
        warn(
            f"cannot write {path}: {error.strerror}. Training continues, and a resume will add "
            "the missing events."
        )


def _tag(key: str) -> str:
    """A key made from a file's name may not be UTF-8, which a tag must be."""
    return key.encode(errors="backslashreplace").decode()


def _cut(path: Path, iteration: int) -> int:
    """Drop what follows `iteration`, or was cut short, and return the last step left, or -1."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from tensorboard.compat.proto.event_pb2 import Event

    step, end, size = -1, 0, path.stat().st_size
    with path.open("r+b") as file:
        while end + _HEADER <= size:
            (length,) = struct.unpack_from("<Q", file.read(_HEADER))
            if not length or end + _HEADER + length + _FOOTER > size:
                break
            try:
                event = Event.FromString(file.read(length + _FOOTER)[:length])
            except DecodeError:
                break
            if event.HasField("summary"):
                if event.step > iteration:
                    break
                step = event.step
            end = file.tell()
        file.truncate(end)
    return step
