"""What a sender is to do, and which tracked run it is for."""

import json
import os
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from treadle import ConfigError, files


@dataclass
class Job:
    service: str
    plugin: str  # its name, fit for a file's
    out: str
    run: str  # the log's id
    name: str
    settings: dict[str, Any]
    origin: float  # the time of day at which `elapsed` would have been 0
    keys: list[str]
    diff: bool
    options: dict[str, Any]
    parent: int  # the training process

    @property
    def folder(self) -> Path:
        return Path(self.out)

    @property
    def scratch(self) -> Path:
        return self.folder / f".sender-{self.plugin}"

    @property
    def config(self) -> int:
        """A checksum of the settings, wherever the run's folder is."""
        settings = {key: value for key, value in self.settings.items() if key != "out"}
        return zlib.crc32(json.dumps(settings, sort_keys=True).encode())

    def begin(self) -> None:
        """A seeded run that was killed before its first checkpoint starts over as the same run."""
        self.scratch.mkdir(exist_ok=True)
        note = self.scratch / "running"
        config, _, killed = (note.read_text() if note.exists() else "").partition(" ")
        self.identify(
            heir_of=killed if "seed" in self.settings and config == str(self.config) else ""
        )
        note.write_text(f"{self.config} {self.run}")

    def end(self) -> None:
        (self.scratch / "running").unlink(missing_ok=True)

    def identify(self, anew: bool = False, heir_of: str = "") -> list[str]:
        """The ids of this folder's tracked runs. The last is current, and replaces the others.

        The log's id will not do, as a run that was resumed into another folder shares it. The
        file is among those that `mirror` copies, so that a new machine goes on with the same run.
        """
        path, rewinds = self.folder / "provenance" / f"{self.plugin}.json", self._rewinds()
        try:
            runs = json.loads(path.read_bytes()) if path.exists() else {}
            known = runs.get(self.run) or runs.get(heir_of) or {"ids": [], "rewinds": []}
            anew = anew or not known["ids"] or not set(rewinds) <= set(known["rewinds"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{path} is damaged ({error!r}): fix it, or remove it to begin a new tracked run"
            ) from None
        if anew:
            known = {"ids": [*known["ids"], os.urandom(8).hex()], "rewinds": rewinds}
        if runs.get(self.run) != known:
            with files.staged(path) as file:
                file.write(json.dumps(runs | {self.run: known}).encode())
        return list(known["ids"])

    def _rewinds(self) -> list[str]:
        path, found = self.folder / "rewinds.jsonl", []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # cut short by a kill
                found.append(json.loads(line)["id"])
        return found

    def wants(self, key: str) -> bool:
        wanted = [glob for glob in self.keys if not glob.startswith("!")] or ["*"]
        unwanted = [glob[1:] for glob in self.keys if glob.startswith("!")]
        return _matches(key, wanted) and not _matches(key, unwanted)

    def unmatched(self, logged: Collection[str]) -> list[str]:
        named = [glob for glob in self.keys if glob != "*" and not glob.startswith("!")]
        return [glob for glob in named if not any(_matches(key, [glob]) for key in logged)]


def _matches(key: str, globs: list[str]) -> bool:
    return any(key == glob or fnmatchcase(key, glob) for glob in globs)


def without_passwords(text: str) -> str:
    """The user and password in any URL are replaced by stars."""
    return re.sub(r"(?<=://)[^/\s\"]+@", "***@", text)
