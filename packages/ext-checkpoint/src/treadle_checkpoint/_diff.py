"""`treadle diff`. It needs no framework, as it never rebuilds an engine's arrays."""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any

import treadle
from treadle import ConfigError, printable
from treadle_checkpoint import _distances, _folder, _format, _inspect, _loading, _rows, _runs
from treadle_checkpoint._distances import Distance
from treadle_checkpoint._elsewhere import listed
from treadle_checkpoint._format import Contents
from treadle_checkpoint._runs import Run
from treadle_checkpoint._starts import provenance

_MAX_SHOWN = 20


@dataclass
class _Side:
    """A run, with its newest checkpoint if it has one; or a checkpoint, with its run's log."""

    contents: Contents | None
    run: Run | None
    is_run: bool

    @classmethod
    def at(cls, path: Path) -> "_Side":
        if (path / _runs.RUN).exists():
            run = Run.at(path)
            return cls(_newest(run.checkpoints()), run, True)
        contents = _loading.checkpoint_at(path)
        with suppress(ConfigError):
            run = Run.at(contents.path.absolute().parent.parent)
            if run.id == contents.manifest["run"]:
                return cls(contents, run, False)
        return cls(contents, None, False)

    def about(self, field: str) -> Any:
        return self.contents.manifest[field] if self.contents else {}

    @property
    def settings(self) -> Any:
        return self.run.settings if self.run and self.is_run else self.about("settings")

    @property
    def provenance(self) -> dict[str, Any]:
        return provenance(self.run, self.about("iteration") or math.inf) if self.run else {}

    def rows(self) -> Iterator[_rows.Row]:
        assert self.run is not None
        last = math.inf if self.is_run else self.about("iteration")
        return takewhile(lambda row: row["iteration"] <= last, treadle.read_log(self.run.folder))


def diff(argv: Sequence[str]) -> int:
    """Show how two runs or checkpoints differ.

    Compares their configs, versions, logs and tensors. The exit code is 0 if the weights and logs
    are the same, apart from times, and 1 if not.
    """
    parser = argparse.ArgumentParser(prog="treadle diff", description=diff.__doc__)
    for name in "ab":
        parser.add_argument(name, type=Path, metavar=name.upper(), help=_loading.WAYS_TO_NAME)
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="GLOB",
        help="do not compare these log keys; can be repeated",
    )
    args = parser.parse_args(argv)
    a, b = _Side.at(args.a), _Side.at(args.b)
    if not ((a.run and b.run) or (a.contents and b.contents)):
        raise ConfigError(
            "there is nothing to compare: one has no checkpoint, and the other no log"
        )
    print(printable(f"A: {args.a}"), printable(f"B: {args.b}"), sep="\n")
    _table("Config", _runs.config_changes(a.settings, b.settings))
    if a.contents and b.contents:
        then, now = ({**side.about("versions"), "ranks": side.about("ranks")} for side in (a, b))
        _table("Versions and ranks", _runs.config_changes(then, now))
    _provenance(a.provenance, b.provenance)
    prefixes = _runs.time_prefixes(a.settings, b.settings)

    def ignored(key: str) -> bool:
        asked = any(key == glob or fnmatchcase(key, glob) for glob in args.ignore)
        return asked or key.startswith(prefixes) or _rows.is_time(key)

    same = {"logs": _logs(a, b, ignored), "weights": _weights(a, b)}
    if all(equal is None for equal in same.values()):
        raise ConfigError("there is nothing to compare: no rows of a log, and no weights")
    differing = [part for part, equal in same.items() if equal is False]
    parts = " and ".join(differing or [part for part, equal in same.items() if equal])
    print(f"\nThe {parts} {'differ' if differing else 'are the same'}.")
    return 1 if differing else 0


def _newest(entries: list[_folder.Entry]) -> Contents | None:
    for entry in entries:
        try:
            return _format.read(entry.path)
        except _format.Unsound as error:
            _loading.warn(f"{error}; skipping it")
    if entries:
        raise ConfigError(f"no checkpoint in {entries[0].path.parent} is valid")
    return None


def _table(title: str, rows: Iterator[list[str]]) -> None:
    found = list(rows)
    print(f"\n{title}{'' if found else ': the same'}")
    _inspect.table([["", "A", "B"], *found] if found else [])


def _provenance(a: dict[str, Any], b: dict[str, Any]) -> None:
    if a and b:
        rows = list(_runs.config_changes(a, b))
        _table("Code and machine", iter(rows[: 2 * _MAX_SHOWN]))
        if rows[2 * _MAX_SHOWN :]:
            print(f"  and {len(rows) - 2 * _MAX_SHOWN:,} more")
    elif a or b:
        print(f"\nCode and machine: not compared, as {'B' if a else 'A'} has no provenance")


def _logs(a: _Side, b: _Side, ignored: Callable[[str], bool]) -> bool | None:
    """Whether they are the same. A value that differs says more than one that is missing."""
    if not (a.run and b.run):
        print(f"\nLogs: not compared, as {'B' if a.run else 'A'} is not in its run's folder")
        return None
    parted: list[_rows.Parting] = []
    missing: dict[tuple[str, str], int] = {}  # by side and key, the first iteration that has it
    verdicts, ends, count = dict.fromkeys(_rows.POSITION[::2], True), [0, 0], 0
    for iteration, *rows in _rows.paired(a.rows(), b.rows()):
        verdicts |= {key: ignored(key) for row in rows for key in row if key not in verdicts}
        x, y = ({k: v for k, v in row.items() if not verdicts[k]} for row in rows)
        x, y = (row if row.keys() - {"epoch"} else {} for row in (x, y))
        ends, count = [iteration if x else ends[0], iteration if y else ends[1]], count + bool(x)
        parted = parted or list(_rows.partings(iteration, x, y, [key for key in x if key in y]))
        for side, own, other in (("A", x, y), ("B", y, x)):
            for key in own:
                if key not in other and key != "epoch":
                    missing.setdefault((side, key), iteration)
    lines = []
    if parted:
        lines.append(f"They first differ at iteration {parted[0].iteration}.")
    for side in "AB":
        keys = {key: at for (own, key), at in missing.items() if own == side and at <= min(ends)}
        if keys:
            lines.append(
                f"Only {side} has {listed(keys)}, first at iteration {min(keys.values())}."
            )
    if ends[0] != ends[1]:
        lines.append(f"A ends at iteration {ends[0]}, and B at {ends[1]}.")
    verdict = f"the same, in {count:,} rows" if count else "not compared, as they have no values"
    print("\nLogs" if lines else f"\nLogs: {verdict}")
    for number, line in enumerate(lines):
        print(f"  {line}")
        if parted and not number:
            shown = [(f"  {each.key}", *each.values) for each in parted[:_MAX_SHOWN]]
            _inspect.table([("", "A", "B"), *shown])
    if left_out := [key for key, out in verdicts.items() if out and key not in _rows.POSITION]:
        print(f"  Ignored: {listed(left_out)}.")
    return not lines if lines or count else None


def _weights(a: _Side, b: _Side) -> bool | None:
    one, other = a.contents, b.contents
    if not (one and other):
        print(f"\nWeights: not compared, as {'B' if one else 'A'} has no checkpoint")
        return None
    level = True
    if a.run and b.run and a.is_run and b.is_run and a.about("iteration") != b.about("iteration"):
        # Weights of one iteration say more than those of two.
        saved = [side.checkpoints() for side in (a.run, b.run)]
        if common := {e.iteration for e in saved[0]} & {e.iteration for e in saved[1]}:
            ends = a.about("iteration"), b.about("iteration")
            print(f"\nA is saved up to iteration {ends[0]}, and B up to {ends[1]}.")
            one, other = (
                next(_format.read(e.path) for e in s if e.iteration == max(common)) for s in saved
            )
            level = False
    prefixes, total = _distances.weights_in(one, other)
    found = _distances.distances(one, other)
    when = " and ".join(dict.fromkeys(str(each.manifest["iteration"]) for each in (one, other)))
    weights = [each for each in found if each.name.startswith(prefixes)]
    verdict = f"{len(weights):,} of {total:,} tensors differ" if weights else "the same"
    verdict = verdict if prefixes else "not compared, as neither updater has saved an array"
    print(f"\nWeights at iteration {when}: {verdict}")
    _show(weights)
    if rest := [each for each in found if not each.name.startswith(prefixes)]:
        print(f"\nOther saved state: {len(rest):,} tensors differ")
        _show(rest, _MAX_SHOWN // 4)
    return level and not weights if prefixes else None


def _show(found: list[Distance], most: int = _MAX_SHOWN) -> None:
    rows = [
        (_distances.short(name), *("" if x is None else f"{x:.3g}" for x in sizes), what)
        for name, what, *sizes in found[:most]
    ]
    _inspect.table([("", "largest difference", "relative", "elements"), *rows] if rows else [])
    if found[most:]:
        print(f"  and {len(found) - most:,} more")
