"""Finished or running runs, as read from their folders."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle import ConfigError, printable, read_log
from treadle_monitoring._curves import Curves, Point
from treadle_monitoring._keys import POSITION, Keys
from treadle_monitoring._media import media_in
from treadle_monitoring._text import short

_SUMMED_UP = 2  # keys, unless they are asked for
_MOMENTS = 32
_BETTER = {
    "min": re.compile(r"loss|error|perplexity|cost|\b(nll|mse|mae|rmse|wer|cer)\b"),
    "max": re.compile(r"accuracy|precision|recall|reward|\b(acc|auc|f1|bleu|iou|r2)\b"),
}


@dataclass
class Moments:
    """A key's attachments or histograms, thinned evenly so that they take a fixed memory."""

    _kept: list[tuple[int, Any]] = field(default_factory=list)  # and the newest, at the end
    _count: int = 0
    _stride: int = 1

    def add(self, iteration: int, value: Any) -> None:
        if self._kept and (self._count - 1) % self._stride:
            self._kept.pop()
        if len(self._kept) == _MOMENTS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._kept.append((iteration, value))
        self._count += 1

    def all(self) -> list[tuple[int, Any]]:
        return self._kept


@dataclass
class Run:
    name: str
    folder: Path
    settings: dict[str, Any]
    curves: Curves
    last: dict[str, Any]
    id: str | None
    media: dict[str, Moments]
    media_folder: Path

    def extremes(self, key: str) -> tuple[Point, Point] | None:
        curve = self.curves.curves.get(key, {}).get("")
        return curve.extremes() if curve else None


def read_runs(paths: Sequence[Path], keys: Keys) -> list[Run]:
    """Runs are named by what tells their paths apart."""
    paths = list({run.resolve(): run for path in paths for run in _runs_at(path)}.values())
    common = os.path.commonpath([path.resolve().parent for path in paths])
    return [_read(path, str(path.resolve().relative_to(common)), keys) for path in paths]


def _runs_at(path: Path) -> list[Path]:
    """It is a log, a run's folder, or a folder of those folders."""
    inside = [] if (path / "log.jsonl").exists() else sorted(path.glob("*/log.jsonl"))
    return [log.parent for log in inside] or [path]


def _read(path: Path, name: str, keys: Keys) -> Run:
    curves = Curves(keys)
    last: dict[str, Any] = {}
    media: dict[str, Moments] = {}
    for row in read_log(path):
        curves.add(row)
        last.update(row)
        for key, value in media_in(row, keys):
            media.setdefault(key, Moments()).add(row["iteration"], value)
    log = path / "log.jsonl" if path.is_dir() else path
    number = log.stem.removeprefix("log")  # ".1", if it was moved aside
    about = log.with_name(f"run{number}.json")
    try:
        facts = json.loads(about.read_bytes()) if about.exists() else {"settings": {}}
        settings = dict(facts["settings"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(f"{about} is damaged ({error!r}): fix or remove it") from None
    media_folder = log.with_name(f"media{number}")
    return Run(name, log.parent, settings, curves, last, facts.get("run"), media, media_folder)


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping) and (value or not path):
        for name, item in value.items():
            yield from leaves(item, (*path, name))
    else:
        yield path, value


def better_ways(runs: Sequence[Run], keys: Sequence[str]) -> dict[str, str]:
    """Whether a key's "min" or its "max" is best, where a config's trigger or its name says."""
    names = {key: key.rpartition("/")[2].lower().replace("_", " ") for key in keys}
    found = {k: way for way in ("max", "min") for k in keys if _BETTER[way].search(names[k])}
    for run in runs:
        for path, value in leaves(run.settings):
            for item in value if isinstance(value, list) else [{path[-1]: value}]:
                if isinstance(item, dict):
                    found |= {k: way for way in _BETTER if isinstance(k := item.get(way), str)}
    return found


def summary(runs: Sequence[Run], keys: Keys) -> list[str]:
    """A line for each run, with final and best values."""
    listed = keys.choose({key for run in runs for key in run.last if key not in POSITION})
    ways = better_ways(runs, listed)
    if not keys.wanted:  # scores before other keys, and held-out ones before the training's
        listed = [key for key in listed if not any(key in run.media for run in runs)]
        listed.sort(key=lambda key: (key not in ways, "/main/" not in key))
        del listed[_SUMMED_UP:]

    def cell(run: Run, key: str) -> str:
        final = short(run.last[key])[:40] if key in run.last else ""
        if key in ways and (ends := run.extremes(key)):
            return f"{final} (best {short(ends[ways[key] == 'max'][1])})"
        return final

    rows = [["run", "iterations", *map(printable, listed)]]
    for run in runs:
        iterations = f"{run.last.get('iteration', 0):,}"
        rows.append([printable(run.name), iterations, *(cell(run, key) for key in listed)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
