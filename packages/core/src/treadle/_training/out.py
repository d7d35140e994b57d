"""The run's folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle import files
from treadle._errors import ConfigError, logger


def check_out(out: Path) -> None:
    nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        what = "a file" if nearest.exists() else "a link to nothing"
        raise ConfigError(f"out must be a folder, and {nearest} is {what}")


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}. Choose another out.") from None


def move_aside(out: Path, config: Path | None) -> None:
    """Move the old run to `<out>.N`. Hidden entries stay: a lock among them is being held."""
    out = out.resolve()
    for what, path in (("the working directory", Path.cwd()), ("the config", config)):
        if path is not None and path.resolve().is_relative_to(out):
            raise ConfigError(f"cannot restart: {out} holds {what}. Give the run its own folder.")
    with writing_to(out):
        entries = sorted(path for path in out.glob("*") if not path.name.startswith("."))
        moved = files.move_aside(entries, lambda path, n: Path(f"{out}.{n}", path.name))
    if moved:
        logger.info("moved the earlier run to %s", moved[0].parent)
