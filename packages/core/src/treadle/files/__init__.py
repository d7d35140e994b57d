"""Write files safely: a kill or a full disk never leaves half a file, and nothing is lost."""

import itertools
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from treadle import arrays
from treadle.files._lock import locked

__all__ = ["locked", "move_aside", "staged", "write_npz"]


@contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only once the `with` block has ended without error.

    The data goes to `.NAME.partial` beside `path`, which is synced and then renamed.

    Args:
        path: The destination. Missing folders are created.

    Example:
        >>> with staged("result/notes.txt") as file:
        ...     _ = file.write(b"whole or absent")
        >>> Path("result/notes.txt").read_text()
        'whole or absent'
    """
    partial = (path := Path(path)).with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
        _sync(partial, os.O_RDWR)  # opened again, as a text wrapper closes the file
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        _sync(path.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_aside(paths: Sequence[Path], to: Callable[[Path, int], Path]) -> list[Path]:
    """Rename files or folders, in order, using the first number that overwrites nothing.

    Args:
        paths: What to move. Paths that do not exist are skipped.
        to: Takes a path and a number from 1, and returns the new path. If the number is in a
            folder's name, that folder must not exist either. Missing folders are created.

    Returns:
        The new paths of what was moved.

    Example:
        >>> Path("notes.txt").touch()
        >>> move_aside([Path("notes.txt")], lambda path, n: path.with_suffix(f".{n}.txt"))[0].name
        'notes.1.txt'
    """
    for number in itertools.count(1):
        moves = {path: to(path, number) for path in paths}
        needed = (n if n.parent == to(p, number + 1).parent else n.parent for p, n in moves.items())
        if not any(map(os.path.lexists, needed)):
            break
    if len(set(moves.values())) < len(moves):
        raise ValueError(f"two paths would get one name: {moves}")
    for old in filter(os.path.lexists, paths):
        moves[old].parent.mkdir(parents=True, exist_ok=True)
        old.rename(moves[old])
    return [new for new in moves.values() if os.path.lexists(new)]


def write_npz(path: str | os.PathLike[str], values: Mapping[str, Any]) -> None:
    """Write an `.npz` file through `staged`. Only one array at a time is copied to the host.

    Args:
        path: The destination.
        values: Arrays of any engine, by name. Unlike in `np.savez`, "file" is a valid name.

    Example:
        >>> write_npz("batch.npz", {"x": np.zeros(3)})
        >>> with np.load("batch.npz") as saved:
        ...     saved["x"]
        array([0., 0., 0.])
    """
    with staged(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in values.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, arrays.to_host(value), allow_pickle=False)
