"""Standard output and error, made unable to fail a run."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # the last is of a terminal that has hung up


@contextmanager
def dropping_failed_output() -> Iterator[None]:
    """A block in which nobody's `print` fails for a closed pipe, a lost terminal or a full disk.

    The guard is on the file below each stream, so it also covers those who hold the stream already.
    """
    with ExitStack() as undo:
        for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
            buffer = getattr(stream, "buffer", None)
            file = getattr(buffer, "raw", buffer)
            if type(file) is io.FileIO and "write" not in vars(file):
                vars(file)["write"] = _guarded(file)
                undo.callback(vars(file).pop, "write", None)
                undo.callback(_flush, stream)
        yield


def _flush(stream: Any) -> None:
    with suppress(ValueError):  # it has been closed
        stream.flush()


def _guarded(file: io.FileIO) -> Any:
    told = False

    def write(data: Any) -> int | None:
        nonlocal told
        try:
            return io.FileIO.write(file, data)
        except OSError as error:
            if not told:  # past the logger, whose stream may be the one in the middle of a write
                told, notice = (
                    True,
                    f"treadle: cannot print ({error.strerror}); the run continues\n",
                )
                with suppress(OSError):
                    os.write(2, notice.encode())
            if error.errno in _GONE:  # for good, so spare C code, children and Python's exit too
                with open(os.devnull, "wb") as nothing:
                    os.dup2(nothing.fileno(), file.fileno())
            return len(data)

    return write
