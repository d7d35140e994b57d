"""`print`: the log as a table."""

import logging
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import ConfigError, Trainer, hookimpl, printable
from treadle_monitoring._keys import POSITION, Globs, Keys, warn_at_end
from treadle_monitoring._media import is_media
from treadle_monitoring._text import clock, is_terminal, say, short

_logger = logging.getLogger("treadle")
_NUMBER, _TEXT, _GAP = 9, 24, "  "
_WIDE = 160  # for a file or a notebook


@dataclass(frozen=True)
class _Column:
    key: str
    title: tuple[str, ...]
    width: int


class Print:
    """Print the log's rows to standard output, as a table that fits the terminal.

    Args:
        keys: Globs of the keys to show, in order. A row takes several lines if they do not fit on
            one. By default, it shows as many keys as fit, starting with the model's own reports.
        width: The table's width in characters, 20 or more. By default, the terminal's width.

    Example:
        >>> tiny_trainer("2 epochs", plugins=[TrainingDataMonitoring(), Print()]).run()
        iteration  epoch   elapsed  main/loss
                4      1   0:00:...
                8      2   0:00:...
    """

    observer = True

    def __init__(self, keys: Globs | None = None, *, width: int | None = None) -> None:
        if width is not None and width < 20:
            raise ConfigError(f"width must be 20 characters or more, not {width!r}")
        self._keys, self._width = Keys(keys), width
        self._reset()

    def _reset(self) -> None:
        self._fitted: object = None  # what the columns were laid out for
        self._lines: list[list[_Column]] = []
        self._left_out: list[str] = []
        self._since_header: int | None = None

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        self._reset()

    @hookimpl
    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if trainer.world.rank:
            return
        terminal = is_terminal(sys.stdout)
        size = shutil.get_terminal_size() if terminal else os.terminal_size((_WIDE, sys.maxsize))
        known, width = trainer.log.last, self._width or size.columns
        if self._fitted != (len(known), width):
            self._fitted = (len(known), width)
            self._keys.check(known)
            self._lay_out(known, width, terminal)
        keys = [c.key for line in self._lines for c in line if c.key and c.key not in POSITION]
        only_position = self._keys.wanted and set(self._keys.wanted) <= set(POSITION)
        if not (only_position or any(key in row for key in keys)):
            return
        if self._since_header is None or self._since_header >= max(size.lines - 8, 10):
            say(*self._header(width))
            self._since_header = 0
        cells = {**row, "elapsed": clock(row["elapsed"])}
        say(*(_line(line, [_cell(cells, c) for c in line]) for line in self._lines))
        self._since_header += len(self._lines)

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0 and trainer.is_last and not trainer.log.last:
            _logger.info("nothing was logged, so there was nothing to print: add `monitor`")
        warn_at_end(trainer, self, self._keys.wanted, [*POSITION, *trainer.log.last])

    def _lay_out(self, known: Mapping[str, Any], width: int, terminal: bool) -> None:
        keys = self._keys.choose(known)
        if not self._keys.wanted:
            keys = [key for key in keys if not is_media(known[key])]
        position = [_Column(key, (key,), max(len(key), 8 * (key == "elapsed"))) for key in POSITION]
        # A title on one line is easier to search for; a terminal gets it stacked if that fits more.
        for stacked in (False, True)[: 1 + (terminal or self._width is not None)]:
            columns = [_column(key, known[key], stacked, width) for key in keys]
            if len(lines := _wrapped([*position, *columns], width)) == 1:
                break
        if len(lines) > 1 and width < 80:
            lines = _wrapped([position[0], *columns], width)
        if self._keys.wanted and not terminal and self._width is None:
            lines = [[*position, *columns]]
        shown = lines if self._keys.wanted else lines[:1]
        if shown != self._lines:
            self._lines, self._since_header = shown, None
        self._left_out = [column.key for line in lines[len(shown) :] for column in line[1:]]

    def _header(self, width: int) -> list[str]:
        text = []
        if self._left_out and self._since_header is None:
            more = f"{len(self._left_out)} more key{'s' * (len(self._left_out) > 1)}"
            note = f"({more} in the log; choose with print's `keys` option)"
            text.append(note[:width])
        for line in self._lines:
            height = max(len(column.title) for column in line)
            titles = [("",) * (height - len(column.title)) + column.title for column in line]
            text += [_line(line, cells) for cells in zip(*titles, strict=True)]
        return text


def _column(key: str, value: Any, stacked: bool, room: int) -> _Column:
    from rich.cells import cell_len, chop_cells

    width = _NUMBER if isinstance(value, int | float) else _TEXT
    title = [printable(key)]
    if stacked:
        parts = title[0].replace("/", "/\n").split("\n")
        width = min(max(width, *map(cell_len, parts)), _TEXT, room - len("iteration" + _GAP))
        title = [""]
        for piece in (piece for part in parts for piece in chop_cells(part, width)):
            if cell_len(title[-1] + piece) > width:
                title.append("")
            title[-1] += piece
    return _Column(key, tuple(title), max(width, *map(cell_len, title)))


def _wrapped(columns: list[_Column], width: int) -> list[list[_Column]]:
    lines: list[list[_Column]] = [[]]
    used = 0
    for column in columns:
        if used + column.width > width and len(lines[-1]) > 1:
            lines.append([_Column("", ("",), columns[0].width)])
            used = columns[0].width + len(_GAP)
        lines[-1].append(column)
        used += column.width + len(_GAP)
    return lines


def _cell(row: Mapping[str, Any], column: _Column) -> str:
    from rich.cells import cell_len, set_cell_size

    if column.key not in row:
        return ""
    value = row[column.key]
    text = short(value)
    if cell_len(text) <= column.width or column.key in POSITION:
        return text
    if isinstance(value, int | float):
        return short(float(value), 2 if abs(value) > 1e99 or abs(value) < 1e-99 else 3)
    return set_cell_size(text, column.width - 3) + "..."


def _line(columns: Sequence[_Column], cells: Sequence[str]) -> str:
    from rich.cells import cell_len

    pairs = zip(columns, cells, strict=True)
    return _GAP.join(" " * (c.width - cell_len(text)) + text for c, text in pairs).rstrip()
