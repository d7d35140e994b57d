"""Choosing keys by glob, and the order in which people want to see them."""

import difflib
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeAlias

from treadle import ConfigError, Trainer, TreadleWarning

Globs: TypeAlias = str | Sequence[str]
POSITION = ("iteration", "epoch", "elapsed")


def matches(key: str, glob: str) -> bool:
    return key == glob or fnmatchcase(key, glob)  # a key may itself hold brackets


def prefixed(prefix: str | None, key: str) -> str:
    return f"{prefix.rstrip('/')}/{key}" if prefix else key


def folder_of(trainer: Trainer, plugin: object) -> Path:
    return trainer.out / re.sub(r"[^\w-]", "_", trainer.name_of(plugin))


class Keys:
    """Globs that choose keys. One that begins with "!" leaves keys out; None chooses all."""

    def __init__(self, globs: Globs | None) -> None:
        listed = [globs] if isinstance(globs, str) else [] if globs is None else list(globs)
        if globs is not None and not (listed and all(isinstance(g, str) and g for g in listed)):
            raise ConfigError(f'expected one or more globs, such as ["main/*"], not {globs!r}')
        self.wanted = [glob for glob in listed if not glob.startswith("!")]
        self._unwanted = [glob[1:] for glob in listed if glob.startswith("!")]
        self._verdicts: dict[str, bool] = {}
        self._checked = 0

    def __contains__(self, key: str) -> bool:
        if (verdict := self._verdicts.get(key)) is None:
            wanted = not self.wanted or any(matches(key, glob) for glob in self.wanted)
            unwanted = any(matches(key, glob) for glob in self._unwanted)
            verdict = self._verdicts[key] = wanted and not unwanted
        return verdict

    def check(self, logged: Collection[str]) -> None:
        """Fail on a glob that looks misspelt. It costs nothing until the log has a new key."""
        if self._checked != len(logged):
            check_globs(self.wanted, [*POSITION, *logged], sure=False)
            self._checked = len(logged)

    def choose(self, keys: Iterable[str]) -> list[str]:
        """The chosen ones, in the order of the globs, and then by importance."""

        def place(key: str) -> int:
            return next((i for i, glob in enumerate(self.wanted) if matches(key, glob)), 0)

        return sorted(sorted((key for key in keys if key in self), key=_importance), key=place)


def _importance(key: str) -> tuple[object, ...]:
    """The model's own reports come first, and the loss first of those."""
    parts = key.split("/")
    loss = "loss" in parts[-1]
    reported = "main" in parts[-2:-1] or loss
    natural = [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d{1,9})", key))]
    return not reported, len(parts), str(natural[0]).rpartition("/")[0], not loss, natural


def check_globs(globs: Sequence[str], known: Collection[str], *, sure: bool) -> list[str]:
    """The globs that match nothing yet. That is an error if `sure`, or if one looks misspelt."""
    missing = [glob for glob in globs if not any(matches(key, glob) for key in known)]
    if missing:
        spare = [key for key in known if not any(matches(key, glob) for glob in globs)]
        for glob in missing:
            if sure or any(_misspelt(glob, key) for key in spare):
                raise ConfigError.unknown("key", glob, known)
    return missing


def _misspelt(glob: str, key: str) -> bool:
    """Whether they differ in one word, and there only a little."""
    ours, theirs = re.split("[/_]", glob), re.split("[/_]", key)
    if len(ours) != len(theirs):
        return False
    wrong = [(a, b) for a, b in zip(ours, theirs, strict=True) if not matches(b, a)]
    if len(wrong) != 1:
        return False
    a, b = (re.sub(r"\d", "", part) for part in wrong[0])  # "top1" is no misspelling of "top5"
    return a != b and difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() >= 0.75


def warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)


def warn_at_end(
    trainer: Trainer, plugin: object, globs: Sequence[str], known: Collection[str] | None = None
) -> None:
    """Once the budget is spent: of the globs that match no known key, by default the log's."""
    if trainer.is_last and trainer.world.rank == 0:
        known = trainer.log.last if known is None else known
        for glob in globs:
            if not any(matches(key, glob) for key in known):
                error = ConfigError.unknown("key", glob, known)
                warn(f"plugin {trainer.name_of(plugin)!r} never saw a key: {error}")
