"""The run's folder."""

import itertools
import json
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from treadle import files
from treadle._engine.world import World
from treadle._errors import ConfigError, logger
from treadle._position import Position

_RESTART = ".treadle.restart"  # what a restart is moving, for as long as it does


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


def claim(out: Path, world: World, held: ExitStack) -> None:
    """Lock the folder for this run, and finish a restart that a kill cut short."""
    refusal = None
    if world.rank == 0:
        try:
            held.enter_context(files.locked(out))
            with writing_to(out):
                if (out / _RESTART).exists():
                    _move(out.resolve())
        except ConfigError as error:
            refusal = str(error)
    if refusal := world.broadcast(refusal):
        raise ConfigError(refusal)


@contextmanager
def recording_failure(out: Path, rank: int, position: Position) -> Iterator[None]:
    """A block whose error is written down. An earlier run's is moved aside: it ends no run now."""
    path = out / (f"failure-rank{rank}.txt" if rank else "failure.txt")
    with writing_to(out):
        files.move_aside([path], lambda path, n: path.with_suffix(f".{n}.txt"))
    try:
        yield
    except BaseException as error:
        lines = [f"The run failed after iteration {position.iteration}.\n\n"]
        with suppress(OSError), files.staged(path) as file:  # the error itself matters more
            text = "".join(lines + traceback.format_exception(error))
            file.write(text.encode(errors="backslashreplace"))
        raise


def move_aside(out: Path, config: Path | None) -> None:
    """Move the old run to `<out>.N`. Hidden entries stay: a lock among them is being held."""
    out = out.resolve()
    for what, path in (("the working directory", Path.cwd()), ("the config", config)):
        if path is not None and path.resolve().is_relative_to(out):
            raise ConfigError(f"cannot restart: {out} holds {what}. Give the run its own folder.")
    with writing_to(out):
        if names := sorted(path.name for path in out.glob("*") if not path.name.startswith(".")):
            number = next(n for n in itertools.count(1) if not os.path.lexists(f"{out}.{n}"))
            with files.staged(out / _RESTART) as file:
                file.write(json.dumps({"number": number, "names": names}).encode())
            _move(out)


def _move(out: Path) -> None:
    """Do what the note in `out` says, so that the old run never stays split between two folders."""
    try:
        note = json.loads((out / _RESTART).read_bytes())
        aside = Path(f"{out}.{note['number']:d}")
        names = [name for name in os.listdir(out) if name in note["names"]]
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{out / _RESTART} is damaged: delete it") from None
    try:
        aside.mkdir(exist_ok=True)
        for name in sorted(names):
            if not os.path.lexists(aside / name):
                (out / name).rename(aside / name)
    except OSError:  # as when `out` is a mount: the old run stays, and can still be resumed
        for name in os.listdir(aside) if aside.is_dir() else ():
            if not os.path.lexists(out / name):
                (aside / name).rename(out / name)
        (out / _RESTART).unlink()
        with suppress(OSError):
            aside.rmdir()
        raise
    (out / _RESTART).unlink()
    logger.info("moved the earlier run to %s", aside)
