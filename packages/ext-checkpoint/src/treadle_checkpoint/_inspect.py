"""`treadle inspect`. It needs no framework, as it never rebuilds an engine's arrays."""

import argparse
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ConfigError, printable
from treadle_checkpoint import _changes, _folder, _format, _found, _loading, _tensors

_WIDTHS = {code: np.dtype(name).itemsize for name, code in _tensors.CODES.items()}


def inspect(argv: Sequence[str]) -> int:
    """Describe a checkpoint, and check that it is not damaged.

    Shows its position, config, versions and tensors. The exit code is 0 if it is valid, 1 if a
    tensor is damaged, and 2 if the file cannot be read as a checkpoint.
    """
    parser = argparse.ArgumentParser(prog="treadle inspect", description=inspect.__doc__)
    parser.add_argument("source", type=Path, metavar="CHECKPOINT", help=_loading.WAYS_TO_NAME)
    _loading.check_exists(path := parser.parse_args(argv).source)
    if not path.is_file():
        if not (found := _folder.named_by(path)):
            raise ConfigError(f"there is no checkpoint in {path}")
        path = found[0].path
    manifest = _format.read_manifest(path)
    _describe(path, manifest)
    try:
        contents = _format.read(path)
    except _format.Unsound as error:
        print(f"\n{printable(error)}.")
        return 1
    if changed := list(_found.changed(contents.tree, manifest)):
        print("\nChanged by the run")
        table(changed)
    print(f"\n{printable(path)} is valid: every checksum matches.")
    return 0


def _describe(path: Path, manifest: Mapping[str, Any]) -> None:
    count = len(manifest.get("shards", ()))
    files = [path, *(_format.shard_path(path, number) for number in range(count))]
    print(printable(path))
    table(
        [
            ("iteration", manifest["iteration"]),
            ("epoch", manifest["epoch"]),
            ("elapsed", f"{manifest['elapsed']:.1f} s"),
            ("ranks", manifest["ranks"]),
            ("run", manifest["run"]),
            ("written", f"{manifest['written']} by {manifest['plugin']}"),
            ("size", _size(sum(each.stat().st_size for each in files if each.exists()))),
            ("format", f"version {manifest['format']}" + f", with {count} shards" * bool(count)),
            ("versions", ", ".join(f"{k} {v}" for k, v in manifest["versions"].items())),
        ]
    )
    print("\nConfig" if manifest["settings"] else "\nNo config: the trainer was built in Python.")
    table((k, json.dumps(v, ensure_ascii=False)) for k, v in _changes.flat(manifest["settings"]))
    print("\nTensors")
    rows = [
        (
            name,
            entry["dtype"],
            tuple(entry["shape"]),
            _size(math.prod(entry["stored"][1]) * _WIDTHS[entry["stored"][0]]),
            f"in {len(entry['shards'])} parts" if len(entry.get("shards", ())) > 1 else "",
        )
        for name, entry in manifest["tensors"].items()
        if name != _format.TREE
    ]
    table([*rows, *((name, "frozen", "checksum only", "", "") for name in manifest["frozen"])])


def _size(count: int) -> str:
    power = min(max(len(str(count)) - 1, 0) // 3, 4)
    return f"{count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
