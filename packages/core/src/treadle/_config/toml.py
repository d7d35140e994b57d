"""A config file's text as a table, with the command line's changes."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle._errors import ConfigError

MAX_SIZE, MAX_DEPTH = 1 << 20, 32
# tomllib takes quadratic time and memory over a long dotted key, so those are refused unread.
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[\[{{,])[ \t]*+(?:{_PART}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}")
_LOOKALIKES = "\u00a0\u200b\u2013\u2018\u2019\u201c\u201d\u2212"  # what pasted text brings
_BARE_POINT = re.compile(r"[-+]?(\.\d+|\d+\.)([eE][-+]?\d+)?")  # .03: a number to all but TOML
_TOO_LONG = "a number has too many digits"
_TOO_DEEP = f"a config is nested at most {MAX_DEPTH} deep"


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
        if len(text) > MAX_SIZE:
            raise ConfigError("a config is at most 1 MiB; keep data in files of its own")
        return _parse(text)
    except OSError as error:
        raise ConfigError(f"cannot read the config: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8: save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        lines, match = text.split("\n"), re.search(r"at line (\d+)", str(error))
        number = int(match[1]) if match else len(text.rstrip().split("\n"))
        shown = lines[number - 1].strip(" \t\r")[:200]
        odd = {unicodedata.name(c).lower() for c in shown if c in _LOOKALIKES}
        fix = f" (retype its {' and '.join(sorted(odd))})" if odd else ""
        raise ConfigError(f"line {number} is not valid TOML: {error}: {shown}{fix}") from None


def _parse(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise ConfigError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise ConfigError(_TOO_LONG) from None
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH + 1):
        # Python refuses so long a decimal. It reads hex, octal or binary, and cannot print it.
        if any(type(item) is int and item.bit_length() > 14_000 for item in level):
            raise ConfigError(_TOO_LONG)
        nests = (item for item in level if isinstance(item, dict | list))
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    if level:
        raise ConfigError(_TOO_DEEP)
    return table


def override(table: dict[str, Any], change: str) -> str:
    """Apply "a.b=VALUE", and return "a.b". A VALUE that is no TOML or number is a string."""
    key, equals, text = (part.strip() for part in change.partition("="))
    try:
        nest: Any = _parse(f"{key} = 0") if equals else None
    except tomllib.TOMLDecodeError:
        nest = None
    if not nest:
        raise ConfigError(f"--set takes KEY=VALUE, such as experiment.hidden=128, not {change!r}")
    parts = []
    while isinstance(nest, dict):
        name, nest = next(iter(nest.items()))
        parts.append(name)
    try:
        value = _parse(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{", '"', "'")):
            raise ConfigError(f"--set {key}: {text} is not valid TOML: {error}") from None
        value = float(text) if _BARE_POINT.fullmatch(text) else text
    for name in parts[:-1]:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise ConfigError(f"--set {key}: {name} is not a table")
    table[parts[-1]] = value
    return ".".join(parts)


def leaves(table: dict[str, Any], *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in table.items():
        nested = isinstance(value, dict) and value
        yield from leaves(value, *path, name) if nested else [((*path, name), value)]


def spelt_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else spelt(name)


def spelt(value: Any) -> str:
    """`value` as TOML, on one line that a terminal takes as text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spelt_key(k)} = {spelt(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(spelt, value))}]"
    if isinstance(value, str | bool):
        text = json.dumps(value, ensure_ascii=False)
        return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
    return str(value)
