"""Writing files so that a kill or a full disk never leaves half of one, and nothing is lost."""

import itertools
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from treadle import arrays

__all__ = ["move_aside", "staged", "write_npz"]


@contextmanager
def staged(path: Path) -> Iterator[IO[bytes]]:
    """Write `.NAME.partial` beside `path`, then sync it and rename it to `path`.

    After an error or a kill, `path` is as it was. Missing folders are made.

    Args:
        path: The destination.

    Example:
        >>> with staged(Path("result/notes.txt")) as file:
        ...     _ = file.write(b"whole or absent")
    """
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def move_aside(paths: Sequence[Path], to: Callable[[Path, int], Path]) -> list[Path]:
    """Rename files or folders, in order, with the first number that overwrites nothing.

    Args:
        paths: What to move. One that does not exist is skipped.
        to: Gives a path's new name for a number, from 1. A new folder in that name must be free
            too, and is made.

    Returns:
        The new names.

    Example:
        >>> move_aside([Path("notes.txt")], lambda path, n: path.with_suffix(f".{n}.txt"))[0].name
        'notes.1.txt'
    """
    for number in itertools.count(1):
        moves = {path: to(path, number) for path in paths}
        needed = (new if new.parent == old.parent else new.parent for old, new in moves.items())
        if not any(map(os.path.lexists, needed)):
            break
    for old, new in moves.items():
        new.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            old.rename(new)
    return list(moves.values())


def write_npz(path: Path, values: Mapping[str, Any]) -> None:
    """Write an `.npz` file through `staged`, with one array at a time on the host.

    Args:
        path: The destination.
        values: Any engine's arrays, by name. Unlike `np.savez`, it takes the name "file" too.

    Example:
        >>> write_npz(Path("result/batch.npz"), {"x": np.zeros(3)})
    """
    with staged(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in values.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, arrays.to_host(value), allow_pickle=False)
