"""The options that the plugin and `dump_graph` share."""

import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import graphviz

from treadle import ConfigError

Format = Literal["svg", "png", "pdf", "none"]
Rankdir = Literal["TB", "BT", "LR", "RL"]
Styles = Mapping[str, Mapping[str, str | float | bool]]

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
    format: Format
    depth: int | None
    variables: bool
    rankdir: Rankdir
    styles: Styles
    size: tuple[int, int]
    timeout: float

    def __post_init__(self) -> None:
        for name, choices in (("format", Format), ("rankdir", Rankdir)):
            if getattr(self, name) not in typing.get_args(choices):
                raise ConfigError.unknown(name, getattr(self, name), typing.get_args(choices))
        if self.depth is not None and not (isinstance(self.depth, int) and self.depth >= 0):
            raise ConfigError(f"depth is a whole number from 0, not {self.depth!r}")
        pair = isinstance(self.size, tuple | list) and len(self.size) == 2
        if not (pair and all(isinstance(side, int) and side > 0 for side in self.size)):
            raise ConfigError(f"size is a width and a height in pixels, not {self.size!r}")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf):
            raise ConfigError(f"timeout is a positive number of seconds, not {self.timeout!r}")
        for kind, style in self.styles.items():
            if kind not in STYLES:
                raise ConfigError.unknown("kind of node in styles", kind, STYLES)
            if not isinstance(style, Mapping):
                raise ConfigError(f"styles.{kind} is a table of Graphviz attributes, not {style!r}")

    def paths(self, path: Path) -> tuple[Path, Path | None]:
        """The DOT file and the picture. A name that ends like a picture's picks its format."""
        if path.name in ("", ".."):
            raise ConfigError(f'a graph needs a file name, such as "cg.dot", not {str(path)!r}')
        if path.suffix.lower() in (".svg", ".png", ".pdf"):
            return path.with_suffix(".dot"), path
        if path.suffix[1:].lower() in _NOT_DOT:
            raise ConfigError(
                f"{path.name!r} would hold DOT text: end the name in .dot, .svg, .png or .pdf"
            )
        return path, None if self.format == "none" else path.with_suffix(f".{self.format}")
