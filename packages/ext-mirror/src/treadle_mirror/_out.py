"""The run's folder on this machine, read as docs/formats.md describes it."""

import json
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import safetensors

from treadle import files

CHECKPOINTS, LOG, RUN, REWINDS = "checkpoints", "log.jsonl", "run.json", "rewinds.jsonl"
_STARTS = ".mirror"
_PART = r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*"  # not hidden, as a file that is being written is
#: Any other name would leave `out`, or be taken for one of the mirror's own.
ALLOWED = re.compile(rf"(?!mirror/|set-aside-\d+/|.*\.set-aside-\d+$){_PART}(/{_PART})*")


@dataclass
class Saved:
    """One checkpoint. `digest` tells it from any other, and `files` ends with its main file."""

    run: str
    series: str
    iteration: int
    digest: str
    files: dict[str, int | None] = field(default_factory=dict)  # with CRC-32s, once uploaded

    @property
    def name(self) -> str:
        return next(reversed(self.files))


def saved_in(out: Path, names: list[str]) -> Saved | None:
    """None if the last file is gone, unreadable, or a user's copy under another name."""
    with suppress(OSError, safetensors.SafetensorError, ValueError, KeyError):
        with safetensors.safe_open(out / names[-1], "numpy") as file:
            metadata = file.metadata() or {}
        manifest = json.loads(metadata["treadle.manifest"])
        run, series, iteration = manifest["run"], manifest["plugin"], manifest["iteration"]
        if unquote(names[-1]) == f"{CHECKPOINTS}/{series}-{iteration:08d}.safetensors":
            return Saved(run, series, iteration, metadata["treadle.sha256"], dict.fromkeys(names))
    return None


def checkpoints(out: Path) -> list[Saved]:
    """The newest first."""
    groups: dict[str, list[str]] = {}
    for name in sorted(f"{CHECKPOINTS}/{path.name}" for path in out.glob(f"{CHECKPOINTS}/*")):
        if match := re.fullmatch(r"(.+-\d{8,})(\.[\w-]+)?\.(safetensors|jsonl)", name):
            groups.setdefault(f"{match[1]}.safetensors", []).append(name)
    found = (saved_in(out, sorted(names, key=main.__eq__)) for main, names in groups.items())
    return sorted(filter(None, found), key=lambda each: -each.iteration)


def others(out: Path, own: Iterable[str] = ()) -> list[str]:
    """The log, last, and the files that go with it, among them the plugins' `own`."""
    paths = [*out.glob("media/**/*"), *out.glob("provenance/**/*")]
    paths += [out / name for name in (*own, "provenance.jsonl", REWINDS) if name not in (RUN, LOG)]
    names = (p.relative_to(out).as_posix() for p in (*paths, out / RUN, out / LOG) if p.is_file())
    return list(dict.fromkeys(filter(ALLOWED.fullmatch, names)))


def own_files(out: Path, saved: Saved) -> list[str]:
    """Those that plugins write through `log.file`. A resume from this checkpoint needs them."""
    with suppress(FileNotFoundError, KeyError):
        with safetensors.safe_open(out / saved.name, "numpy") as file:
            state = json.loads(file.get_tensor("tree").tobytes())
        return list(state["dict"]["log"]["dict"]["files"]["dict"])
    return []


def iteration_of(name: str) -> int:
    """That of an attachment, and 0 for any other file."""
    match = re.match(r"media/.*-(\d+)\.", name)
    return int(match[1]) if match else 0


def crc_of(path: Path) -> int | None:
    crc = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return crc
    return None


def set_aside(out: Path, names: list[str]) -> None:
    """The last goes first, so that a kill leaves no checkpoint without its shards."""
    paths = [out / name for name in reversed(names)]
    files.move_aside(paths, lambda path, n: path.with_name(f"{path.name}.set-aside-{n}"))


def rewinds(out: Path) -> dict[str, int]:
    """The iteration that each went back to, by its id."""
    found = {}
    for line in _lines(out / REWINDS):
        with suppress(ValueError):  # cut short by a kill
            rewind = json.loads(line)
            found[rewind["id"]] = rewind["iteration"]
    return found


def add_rewinds(out: Path, new: dict[str, int]) -> None:
    _add(out / REWINDS, [json.dumps({"id": key, "iteration": at}) for key, at in new.items()])


def starts(out: Path) -> list[str]:
    """The ids of the mirrored processes whose work this folder continues, on any machine."""
    return _lines(out / _STARTS)


def add_starts(out: Path, ids: list[str]) -> None:
    _add(out / _STARTS, ids)


def new_id() -> str:
    return os.urandom(8).hex()


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8").splitlines() if path.exists() else []


def _add(path: Path, lines: list[str]) -> None:
    old = _lines(path)
    if set(lines) - set(old):
        with files.staged(path) as file:
            file.write("".join(f"{line}\n" for line in dict.fromkeys(old + lines)).encode())
