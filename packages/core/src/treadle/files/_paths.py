"""Paths as people write them."""

import os
import re
from pathlib import Path

from treadle._errors import ConfigError

URL = re.compile(r"[A-Za-z][A-Za-z0-9+-]+:/")  # one slash, as Path leaves it; "C:/" is none
_VARIABLE = re.compile(r"\$\{([^}]{0,200})\}|(?<![^/])\$([A-Za-z_]\w*)(?![^/])")


def expand(written: str) -> str:
    """With `~`, `${NAME}`, and `$NAME` as a whole part, replaced as a shell would."""

    def value(match: re.Match[str]) -> str:
        if found := os.environ.get(name := match[1] or match[2] or ""):
            return found
        # An empty one would turn ${SCRATCH}/run into /run.
        how = "empty" if name in os.environ else "not set"
        raise ConfigError(f"the environment variable {name!r} in {written!r} is {how}")

    text = os.path.expanduser(_VARIABLE.sub(value, written))
    if text.startswith("~"):
        raise ConfigError(f"{written!r} names no user's home: for a name with ~, begin with ./")
    return text


def out_folder(out: str | os.PathLike[str]) -> Path:
    if isinstance(out, Path) and out.is_absolute():  # made by code, from folders that exist
        return out
    if URL.match(text := expand(os.fspath(out))):
        raise ConfigError(
            f"out is a folder on this machine, not a {text.partition(':')[0]}:// URL. To copy a "
            "run to a store as it trains, add [plugins.mirror] from treadle-mirror, with that url."
        )
    return Path(text)
