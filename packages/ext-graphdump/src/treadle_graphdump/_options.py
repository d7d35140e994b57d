"""The options that the plugin and `dump_graph` share."""

import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import graphviz

from treadle import ConfigError, Duration

Rankdir = Literal["TB", "BT", "LR", "RL"]
Styles = Mapping[str, Mapping[str, str | float | bool]]
Timeout = str | tuple[float, str]

# Other kinds of picture, and the run's own log and settings.
_NOT_DOT = (graphviz.FORMATS - {"dot", "gv"}) | {"json", "jsonl"}

STYLES: dict[str, dict[str, str]] = {
    "operation": {"style": "filled,rounded", "fillcolor": "#dbeafe", "color": "#6b9bd8"},
    "value": {"style": "filled", "fillcolor": "#ffffff", "color": "#d4d4d8"},
    "constant": {"style": "filled,dotted", "fillcolor": "#ffffff", "color": "#a1a1aa"},
    "parameter": {"style": "filled", "fillcolor": "#fef0c3", "color": "#d4a017"},
    "input": {"style": "filled,bold", "fillcolor": "#ccf2d6", "color": "#2f9e55"},
    "root": {"style": "filled,bold", "fillcolor": "#fdd8d8", "color": "#d64545"},
    "module": {"style": "filled", "fillcolor": "#e9e3fb", "color": "#8b74d1"},
    "run": {"shape": "box3d", "style": "filled", "fillcolor": "#ffe4cc", "color": "#d9772b"},
    "junction": {"shape": "point", "height": "0.06", "color": "#d9772b"},
    "stretch": {"style": "filled,rounded,dashed", "fillcolor": "#dbeafe", "color": "#6b9bd8"},
}


@dataclass(frozen=True)
class Options:
    picture: bool
    depth: int | None
    variables: bool
    rankdir: Rankdir
    styles: Styles
    size: tuple[int, int]
    timeout: Timeout

    def __post_init__(self) -> None:
        if self.rankdir not in typing.get_args(Rankdir):
            raise ConfigError.unknown("rankdir", self.rankdir, typing.get_args(Rankdir))
        if self.depth is not None and not (isinstance(self.depth, int) and self.depth >= 0):
            raise ConfigError(f"depth must be a whole number, 0 or more, not {self.depth!r}")
        pair = isinstance(self.size, tuple | list) and len(self.size) == 2
        if not (pair and all(isinstance(side, int) and side > 0 for side in self.size)):
            raise ConfigError(f"size must be a width and a height in pixels, not {self.size!r}")
        self.seconds()
        for kind, style in self.styles.items():
            if kind not in STYLES:
                raise ConfigError.unknown("kind of node in styles", kind, STYLES)
            if not isinstance(style, Mapping) or "name" in style:
                raise ConfigError(
                    f"styles.{kind} must be a table of Graphviz attributes, not {style!r}"
                )

    def seconds(self) -> float:
        with suppress(ConfigError):
            if (timeout := Duration.parse(self.timeout)).unit == "second":
                return float(timeout.amount)
        raise ConfigError(f'timeout must be a time, such as "20 seconds", not {self.timeout!r}')

    def paths(self, path: Path) -> tuple[Path, Path | None]:
        """The DOT file and the picture, which is SVG unless the name ends like another kind."""
        if path.name in ("", ".."):
            raise ConfigError(f'a graph needs a file name, such as "cg.dot", not {str(path)!r}')
        if path.suffix.lower() in (".svg", ".png", ".pdf"):
            if not self.picture:
                raise ConfigError(f"picture is off, but {path.name!r} is one: end the name in .dot")
            return path.with_suffix(".dot"), path
        if path.suffix[1:].lower() in _NOT_DOT:
            raise ConfigError(
                f"{path.name!r} would hold DOT text: end the name in .dot, .svg, .png or .pdf"
            )
        return path, path.with_suffix(".svg") if self.picture else None
