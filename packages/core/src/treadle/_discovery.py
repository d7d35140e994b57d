"""What is installed, read from package metadata without importing it."""

from __future__ import annotations

import functools
import re
import sys
from typing import TYPE_CHECKING, Any

from treadle._errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint, EntryPoints

PLUGINS, ENGINES, COMMANDS = "treadle.plugins", "treadle.engines", "treadle.commands"


@functools.lru_cache(maxsize=1)
def _scan(path: tuple[str, ...]) -> EntryPoints:
    from importlib import metadata  # slow to import, and `import treadle` doesn't need it

    groups = (metadata.entry_points(group=group) for group in (PLUGINS, ENGINES, COMMANDS))
    return metadata.EntryPoints(point for group in groups for point in group)


def installed(group: str) -> list[EntryPoint]:
    return sorted(_scan(tuple(sys.path)).select(group=group), key=lambda point: point.name)


def package_of(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.module


def load(group: str, name: str) -> Any:
    """Import the one entry point of that name."""
    kind = group.removeprefix("treadle.").removesuffix("s")
    points = [point for point in installed(group) if point.name == name]
    if not points:
        error = ConfigError.unknown(kind, name, (point.name for point in installed(group)))
        raise ConfigError(
            f"{error} If it comes from another package, install that. "
            'The guide "Install Treadle" lists what each of Treadle\'s packages provides.'
        )
    if len(points) > 1:
        claims = " and ".join(f"{package_of(point)} ({point.value})" for point in points)
        fix = ', or pick one with use = "module:Class"' if group == PLUGINS else ""
        raise ConfigError(f"the {kind} name {name!r} is claimed by {claims}. Uninstall one{fix}.")
    try:
        return points[0].load()
    except Exception as error:
        core = isinstance(error, ImportError | AttributeError) and "'treadle'" in str(error)
        fix = "It may be written for a newer Treadle." if core else "Fix or reinstall it."
        raise ConfigError(
            f"the {kind} {name!r} of package {package_of(points[0])} cannot be imported: "
            f"{type(error).__name__}: {error}. {fix}"
        ) from error


def entry_point_of(cls: type) -> EntryPoint | None:
    for point in installed(PLUGINS):
        # A class that exists has had its package imported, so nothing needs loading here.
        module = sys.modules.get(point.module)
        if module and point.attr and getattr(module, point.attr, None) is cls:
            return point
    return None


def default_name(cls: type) -> str:
    if point := entry_point_of(cls):
        return point.name
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__)
    return words.strip("_").replace("_", "-").lower()


def origin_of(plugin: object) -> str:
    point = entry_point_of(type(plugin))
    return f"package {package_of(point)}" if point else f"module {type(plugin).__module__}"
