"""TOML in and out."""

import hashlib
import io
import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from treadle import ConfigError, printable


def read(path: Path, *, may_extend: bool) -> dict[str, Any]:
    """Through `treadle check --merged`, for the limits and messages of every other config."""
    with redirect_stdout(io.StringIO()) as shown:
        entry_points(group="treadle.commands")["check"].load()(["--merged", "--", str(path)])
    lines = filter(None, shown.getvalue().split("\n"))
    if not (may_extend or all(line.endswith(f"  # {printable(path)}") for line in lines)):
        raise ConfigError(f"{path}: a sweep's file cannot extend another, though its config can")
    return tomllib.loads(shown.getvalue())


def spelt(value: Any) -> str:
    """`value` as `--set` takes it, in characters that a terminal shows as text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spelt(k)} = {spelt(v)}" for k, v in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(spelt, value))}]"
    if isinstance(value, str | bool):
        text = json.dumps(value, ensure_ascii=False)
        return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
    return str(value)


def digest(table: dict[str, Any]) -> str:
    return hashlib.sha256(spelt(table).encode()).hexdigest()[:16]


def flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, spelt(value)
