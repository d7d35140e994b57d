"""The `treadle` program: picks a command, and turns what it raises into an exit code."""

import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle import __version__, _discovery
from treadle._cli.commands import print_table
from treadle._cli.docstrings import summary
from treadle._errors import ConfigError, TreadleError, TreadleWarning, logger, printable


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a name's letters
    if name == "--version":
        print(f"treadle {__version__}")
        return 0
    try:
        if name in ("", "-h", "--help"):
            print("usage: treadle COMMAND ...\n\nCommands")
            commands = _discovery.installed(_discovery.COMMANDS)
            print_table((point.name, summary(point.module, point.attr)) for point in commands)
            print("\nRun `treadle COMMAND --help` to see a command's arguments.")
            return 0 if name else 2
        with _notices():
            return int(_discovery.load(_discovery.COMMANDS, name)(rest) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        sys.last_value = error  # as for an uncaught error, so that exit handlers can tell
        if isinstance(error, TreadleError):
            _say(f"error: {error}", *getattr(error, "__notes__", ()))
        else:
            traceback.print_exc()
        return 2 if isinstance(error, ConfigError) else 1


def _say(*messages: str) -> None:
    lines = (printable(line) for message in messages for line in message.split("\n"))
    # sys.stderr is looked up each time, as a progress bar replaces it while it draws.
    # One write keeps the lines of several ranks apart.
    sys.stderr.write("treadle: " + "\n  ".join(lines) + "\n")
    sys.stderr.flush()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


@contextmanager
def _notices() -> Iterator[None]:
    """Show Treadle's notices and warnings as plain lines."""
    handler, level, show = _Handler(), logger.level, warnings.showwarning

    def show_plainly(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, TreadleWarning):
            _say(f"warning: {message}")
        else:
            show(message, category, *rest)

    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate, warnings.showwarning = False, show_plainly  # type: ignore[assignment]
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate, warnings.showwarning = True, show
