"""A config and the files that it extends, merged, with the file that each key comes from."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle._config import toml
from treadle._config.options import at, convert
from treadle._errors import ConfigError


class Merged:
    def __init__(self, path: Path, overrides: Iterable[str]) -> None:
        self.path = path
        self.settings: dict[str, Any] = {}
        self.plugins: set[str] = set()  # those that may be turned off
        self._origins: dict[str, list[Path]] = {}  # a table may come from several files
        self._files = dict(reversed(list(_chain(path))))
        for number, (file, table) in enumerate(self._files.items()):
            self._merge(self.settings, table, file, "")
            if isinstance(plugins := table.get("plugins"), dict):
                self.plugins |= {k for k, v in plugins.items() if v is not False or not number}
        with at(path):
            self._typed = [toml.override(self.settings, change) for change in overrides]
            if "extends" in self.settings:
                raise ConfigError("--set cannot change extends: edit the file")

    def _merge(self, into: dict[str, Any], table: dict[str, Any], file: Path, prefix: str) -> None:
        for name, value in table.items():
            key, nested = prefix + name, isinstance(value, dict)
            if not (nested and isinstance(into.get(name), dict)):
                into[name], self._origins[key] = {} if nested else value, []
            self._origins.setdefault(key, []).append(file)
            if nested:
                self._merge(into[name], value, file, f"{key}.")

    def is_typed(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{each}.") for each in self._typed)

    def files(self, key: str) -> list[Path]:
        """Those that give the dotted key, or else the nearest table around it."""
        while key and key not in self._origins:
            key = key.rpartition(".")[0]
        return self._origins.get(key, [self.path])

    def folder(self, key: str) -> Path:
        """What a path under the key is relative to."""
        return Path.cwd() if self.is_typed(key) else self.home(key)

    def home(self, key: str) -> Path:
        """The folder of the first file that gives the key."""
        file = self.files(key)[0]
        return file.absolute().parent if file == self.path else file.parent.resolve()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error begins with its key. Put that key's files in front."""
        try:
            yield
        except ConfigError as error:
            key = re.match(r"unknown (?:key|table) '(.*?)'|(.*?)(?:: | is missing|$)", str(error))
            name = (key[1] or key[2]) if key else ""
            with at(", ".join(map(str, [self.path] if self.is_typed(name) else self.files(name)))):
                raise

    def module_folders(self) -> tuple[list[Path], list[Path]]:
        """The folders that hold a module which their own file names, and then the others."""
        named: dict[Path, set[str]] = {}
        for path, value in toml.leaves(self.settings):
            home = self.home(".".join(path))
            for text in value if isinstance(value, list) else [value]:
                match = isinstance(text, str) and re.fullmatch(r"\s*(\w+)[\w.]*:[\w.]+\s*", text)
                if match and _holds(home, match[1]):
                    named.setdefault(home, set()).add(match[1])
        refuse_twins(list(named), set().union(*named.values()))
        homes = (file.parent.resolve() for file in self._files if file != self.path)
        others = [self.path.absolute().parent, *reversed(list(homes))]
        return list(named), [home for home in others if home not in named]

    def lines(self) -> Iterator[str]:
        """As TOML, with each value's origin in a comment."""
        for path, value in toml.leaves(self.settings):
            key = ".".join(path)
            origin = "--set" if self.is_typed(key) else self.files(key)[-1]
            yield f"{'.'.join(map(toml.spelt_key, path))} = {toml.spelt(value)}  # {origin}"


def _chain(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The file, the one that it extends, and so on."""
    seen: dict[str, Path] = {}
    while True:
        seen[os.path.realpath(path)] = path
        with at(path):
            table = toml.read(path)
            written = table.pop("extends", None)
            yield path, table
            if written is None:
                return
            with at("extends"):
                path = convert(written, Path, lambda _, here=path.parent: here)  # type: ignore[misc]
                if not os.path.isfile(path):
                    raise ConfigError(f"there is no file {path}")
                if os.path.realpath(path) in seen:
                    cycle = " extends ".join(map(str, [*seen.values(), path]))
                    raise ConfigError(f"the files form a cycle: {cycle}")


def _holds(folder: Path, module: str) -> bool:
    return any(map(os.path.isfile, [folder / f"{module}.py", folder / module / "__init__.py"]))


def refuse_twins(folders: list[Path], modules: Iterable[str] = sys.modules) -> None:
    """Python keeps one module of a name, so one of two folders would get the other's code."""
    distinct = sorted({folder.resolve() for folder in folders})
    for module in sorted(modules) if distinct[1:] else ():
        if len(homes := [str(home) for home in distinct if _holds(home, module)]) > 1:
            raise ConfigError(f"{' and '.join(homes)} both have a module {module!r}: rename one")
