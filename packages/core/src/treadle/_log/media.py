"""Attachments: files that rows refer to. Only those are ever moved or deleted."""

import re
from collections.abc import Iterable
from pathlib import Path

from treadle._errors import ConfigError

FOLDER = "media"
_IN_ROW = re.compile(rb'\{"media": "media/([\w%.-]*-(\d{8,})\.\w+)"\}')
_LONGEST = 200  # file systems take 255 bytes


def name_for(key: str, iteration: int, suffix: str) -> str:
    if not re.fullmatch(r"\.?[A-Za-z0-9]{1,16}", suffix):
        raise ConfigError(f'a suffix is letters and digits, such as "png", not {suffix!r}')
    stem = re.sub(
        rb"^\.|[^\w.-]", lambda m: b"%%%02X" % m[0][0], key.encode(errors="backslashreplace")
    )
    if len(stem) > _LONGEST:
        raise ConfigError(f"cannot attach {key!r}: the key is too long for a file's name")
    return f"{stem.decode()}-{iteration:08d}.{suffix.lstrip('.')}"


def named_in(lines: Iterable[bytes], log: Path) -> dict[Path, int]:
    """The files that those lines of `log` refer to, each with its iteration."""
    folder = log.with_name(FOLDER + log.stem.removeprefix("log"))  # media.1 for log.1.jsonl
    found = (match for line in lines for match in _IN_ROW.findall(line))
    return {folder / name.decode(): int(iteration) for name, iteration in found}
