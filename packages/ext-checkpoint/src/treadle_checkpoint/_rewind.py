"""`treadle rewind`. It needs no config and no framework."""

import argparse
import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from treadle import ConfigError, TreadleError, files, printable
from treadle_checkpoint import _folder, _format, _loading, _runs, _tree
from treadle_checkpoint._format import Contents
from treadle_checkpoint._runs import Run

REWINDS = "rewinds.jsonl"
_ATTACHED = re.compile(r".*-([0-9]+)\.[\w.]+")


def rewind(argv: Sequence[str]) -> None:
    """Take a run back to an earlier checkpoint.

    The next `treadle run` resumes from there. Later checkpoints and log rows are moved aside, not
    deleted.
    """
    parser = argparse.ArgumentParser(prog="treadle rewind", description=rewind.__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="the run's folder")
    parser.add_argument(
        "iteration",
        type=int,
        metavar="ITERATION",
        help="go back to the newest checkpoint at or before this iteration; 0 is the beginning",
    )
    args = parser.parse_args(argv)
    if args.iteration < 0:
        raise ConfigError(f"ITERATION must be 0 or more, not {args.iteration}")
    Run.at(args.out)  # the lock would make a missing folder
    with files.locked(args.out):
        try:
            lines = _rewind(Run.at(args.out), args.iteration)
        except OSError as error:
            raise TreadleError(
                f"cannot rewind {args.out}: {error}. Nothing is lost: fix that, and rewind again."
            ) from error
    print(*map(printable, lines), sep="\n")


def _rewind(run: Run, wanted: int) -> list[str]:
    """Each step leaves a run that can be resumed. The newest checkpoint's move is the one that
    takes it back, so it follows all that the next run could overwrite."""
    out, target = run.folder, _target(run, wanted)
    iteration = target.manifest["iteration"] if target else 0
    folder = out / _folder.NAME
    saved = _folder.named_by(folder) if folder.is_dir() else []
    later = [entry for entry in reversed(saved) if entry.iteration > iteration]
    media = [path for path in out.glob("media/*") if _attached_at(path) > iteration]
    log = out / _runs.LOG
    with log.open("a+b") as file:
        kept = _runs.offset_after(file, iteration)
    lengths = {log: kept, **_own_files(out, target)}
    longer = [path for path, length in lengths.items() if path.stat().st_size > length]
    if not (later or media or longer):
        return [f"{out} has nothing after iteration {iteration}, so nothing was changed."]
    _note(out / REWINDS, iteration)
    lines = [f"Rewound {out} to iteration {iteration}. The next run resumes from there."]
    if longer or media:
        number = _copy_aside(out, [out / _runs.RUN, *lengths])
        lines.append(f"A copy of the old log is in {out / f'log.{number}.jsonl'}.")
    moved = [_folder.set_aside(entry.path) for entry in later]
    for path in longer:
        os.truncate(path, lengths[path])
    for path in media:  # their copies are with the old log
        path.unlink()
    if moved:
        lines.append(f"Later checkpoints set aside: {len(moved)}. The newest is {moved[-1]}.")
    left = {entry.series for entry in saved if entry.iteration <= iteration}
    for series in sorted({entry.series for entry in later} - left) if target else ():
        lines.append(f"{series!r} has no checkpoint left until it saves again.")
    return lines


def _target(run: Run, wanted: int) -> Contents | None:
    saved = run.checkpoints()
    for entry in (each for each in saved if each.iteration <= wanted):
        try:
            return _format.read(entry.path)
        except _format.Unsound as error:
            _loading.warn(f"{error}; skipping it")
    if wanted:
        later = [entry.iteration for entry in saved if entry.iteration > wanted]
        oldest = f" The oldest after it is of iteration {later[-1]}." if later else ""
        raise ConfigError(
            f"{run.folder} has no valid checkpoint at or before iteration {wanted}.{oldest} To "
            "train from the beginning, rewind to 0."
        )
    return None


def _attached_at(path: Path) -> int:
    match = _ATTACHED.fullmatch(path.name)
    return int(match[1]) if match and path.is_file() else -1


def _note(path: Path, iteration: int) -> None:
    """Mirrors and trackers read this, so that they do not bring the abandoned steps back."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    lines.append(json.dumps({"id": os.urandom(16).hex(), "iteration": iteration}).encode())
    with files.staged(path) as file:
        file.writelines(line + b"\n" for line in lines)


def _own_files(out: Path, target: Contents | None) -> dict[Path, int]:
    """The plugins' files that a resume cuts back, as it does the log, and to what lengths."""
    marks = _tree.decode(target and _tree.branch(target.tree, "log", "files"), str) or {}
    return {
        path: length
        for name, (length, _) in marks.items()
        if (path := out / name).is_file() and path.resolve().is_relative_to(out.resolve())
    }


def _copy_aside(out: Path, paths: list[Path]) -> int:
    """Copy NAME.SUFFIX to NAME.N.SUFFIX and media/ to media.N/, with the first N that is free."""
    for number in itertools.count(1):
        copies = {path: path.with_name(f"{path.stem}.{number}{path.suffix}") for path in paths}
        if not any(map(os.path.lexists, [*copies.values(), out / f"media.{number}"])):
            break
    for path in filter(Path.is_file, out.glob("media/*")):
        copies[path] = out / f"media.{number}" / path.name
    for path, copy in copies.items():
        with path.open("rb") as source, files.staged(copy) as file:
            shutil.copyfileobj(source, file)
    return number
