"""`<out>/checkpoints`: what its files are called, and how they come and go."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

from treadle import ConfigError
from treadle.files import move_aside, staged
from treadle_checkpoint import _format, _shards

NAME = "checkpoints"
#: The endings of the files that `save_separately` puts beside a checkpoint.
COMPANIONS = {"model": ".model.safetensors", "log": ".log.jsonl"}
_CHECKPOINT = re.compile(r"(.+)-([0-9]{8,})\.safetensors")
_SHARD = re.compile(r".+-[0-9]{8,}\.shard-[0-9]+\.safetensors")
# What a killed save leaves. Earlier versions used the last ending.
_PARTIAL = (".*.safetensors.partial", ".*.log.jsonl.partial", ".*.treadle-partial")


class Entry(NamedTuple):
    """A file that is named like a checkpoint. Its series is the instance that would write it."""

    iteration: int
    series: str
    path: Path


def path_of(folder: Path, series: str, iteration: int) -> Path:
    return folder / f"{quote(series, safe='')}-{iteration:08d}.safetensors"


def entries(folder: Path) -> list[Entry]:
    """The newest first, by iteration: file times prove nothing.

    A link to nothing counts, and reading it is an error: its disk may only be unmounted.
    """
    if folder.is_symlink() and not folder.exists():
        raise missing(folder)
    paths = folder.iterdir() if folder.is_dir() else ()
    named = ((_CHECKPOINT.fullmatch(path.name), path) for path in paths)
    found = (Entry(int(m[2]), unquote(m[1]), path) for m, path in named if m and _is_file(path))
    return sorted(found, reverse=True)


def missing(link: Path) -> ConfigError:
    return ConfigError(
        f"{link} is a link to {link.readlink()}, which is missing: mount its disk, or delete the "
        "link to go on without it"
    )


def is_checkpoints_name(path: Path) -> bool:
    return path.absolute().parent.name == NAME and bool(_CHECKPOINT.fullmatch(path.name))


def named_by(path: Path) -> list[Entry]:
    """The files of a run's folder or its checkpoints', or under FOLDER/NAME those of one series.

    The newest come first, by the iterations that they hold: a copy may be named after a date.
    """
    folder, series = (path, None) if path.exists() else (path.parent, path.name)
    found = [
        entry._replace(iteration=manifest_of(entry.path).get("iteration", entry.iteration))
        for entry in entries(folder / NAME if os.path.lexists(folder / NAME) else folder)
        if series in (None, entry.series)
    ]
    return sorted(found, reverse=True)


def manifest_of(path: Path) -> dict[str, Any]:
    """The file's manifest, or {} if it has none to be trusted."""
    try:
        return _format.read_manifest(path)
    except ConfigError:
        return {}


def publish(files: Mapping[Path, Callable[[IO[bytes]], object]], log: Path | None = None) -> None:
    """Write files of one folder so that each is whole or absent, and the last implies the rest."""
    with ExitStack() as stack:
        # The stack renames them in the reverse of the order in which they were opened.
        opened = {path: stack.enter_context(staged(path)) for path in reversed(list(files))}
        for path, write in files.items():
            write(opened[path])
            opened[path].flush()
            os.fsync(opened[path].fileno())  # a full disk must show before any is renamed
        if log is not None:  # a checkpoint must never outlast the rows that it follows
            with suppress(FileNotFoundError), log.open("r+b") as rows:
                os.fsync(rows.fileno())
            _sync_folder(log.parent)


def own(folder: Path, series: str, run: str) -> list[Entry]:
    """The files that say themselves that they are of this series and run, the oldest first."""
    return [e for e in reversed(entries(folder)) if e.series == series and _belongs(e, run)]


def delete(entry: Entry, run: str) -> None:
    if _belongs(entry, run):  # someone may have put another file in its place
        for each in _with_companions(entry.path):
            each.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Give a checkpoint a name under which it is never resumed, replaced or pruned."""
    paths = _with_companions(path)
    return move_aside(paths, lambda each, n: each.with_name(f"{each.name}.set-aside-{n}"))[-1]


def sweep(folder: Path) -> None:
    """Delete what a killed save left. The lock must be held."""
    for pattern in _PARTIAL:
        for path in folder.glob(pattern):
            path.unlink()
    shards = (path for path in folder.glob("*.shard-*") if _SHARD.fullmatch(path.name))
    if orphans := [
        p for p in shards if not os.path.lexists(p.with_suffix("").with_suffix(p.suffix))
    ]:
        # Someone may have renamed a checkpoint, and not its shards yet.
        saves = {None, *(manifest_of(path).get("save") for path in folder.glob("*.safetensors*"))}
        for path in orphans:
            if _shards.save_of(path) not in saves:
                path.unlink()


def _is_file(path: Path) -> bool:
    return path.is_file() or (path.is_symlink() and not path.exists())


def _belongs(entry: Entry, run: str) -> bool:
    manifest = manifest_of(entry.path)
    claims = [manifest.get(field) for field in ("run", "plugin", "iteration")]
    return claims == [run, entry.series, entry.iteration]


def _with_companions(path: Path) -> list[Path]:
    # A damaged manifest cannot say how many shards there are.
    manifest = manifest_of(path)
    shards = [_format.shard_path(path, n) for n in range(len(manifest.get("shards", ())))]
    if not manifest:
        shards = sorted(path.parent.glob(f"{glob.escape(path.stem)}.shard-*.safetensors"))
    return [*shards, *(path.with_suffix(ending) for ending in COMPANIONS.values()), path]


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
