"""Where progress bars are drawn: a terminal, a notebook, or a plain stream."""

from __future__ import annotations

import html
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle_monitoring._text import is_terminal

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult

Values = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Bar:
    label: str
    done: float | None  # from 0 to 1, or None when there is no telling
    detail: str

    @property
    def percent(self) -> str:
        return "" if self.done is None else f"{int(self.done * 100 + 1e-9)}%"


def _plain(bars: Sequence[Bar], values: Values) -> str:
    parts = [f"{bar.label}: " + ", ".join(filter(None, (bar.percent, bar.detail))) for bar in bars]
    return " | ".join([*parts, *(f"{key} {value}" for key, value in values)])


class Screen:
    """Plain lines."""

    interval, redraws = 30.0, False
    _line = ""

    def draw(self, bars: Sequence[Bar], values: Values) -> None:
        if (line := _plain(bars, values)) != self._line:
            with suppress(OSError):
                print(line, file=sys.stderr, flush=True)
        self._line = line

    def close(self) -> None:
        pass


class _Terminal(Screen):
    interval, redraws = 0.1, True

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # No thread draws: a loader that forks while one holds a lock would hang. And what is
        # printed goes above the bars only if it was bound for the terminal anyway.
        self._live = Live(
            console=Console(stderr=True, highlight=False),
            auto_refresh=False,
            redirect_stdout=is_terminal(sys.stdout),
        )
        self._live.start()
        self._live.console.show_cursor()  # a killed run cannot put it back

    def draw(self, bars: Sequence[Bar], values: Values) -> None:
        self._live.update(_Picture(bars, values), refresh=True)

    def close(self) -> None:
        self._live.stop()


@dataclass
class _Picture:
    bars: Sequence[Bar]
    values: Values

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        from rich.cells import cell_len
        from rich.progress_bar import ProgressBar
        from rich.segment import Segment
        from rich.text import Text

        label = max(9, *(len(bar.label) for bar in self.bars))
        width = min(max(options.max_width - label - 54, 8), 40)
        for bar in self.bars:
            total = None if bar.done is None else 1.0
            drawn = list(console.render(ProgressBar(total, bar.done or 0.0, width=width), options))
            rest = " " * (width - Segment.get_line_length(drawn))  # left blank without colours
            line = [Segment(f"{bar.label:{label}} "), *drawn]
            line.append(Segment(f"{rest} {bar.percent:>4}  {bar.detail}"))
            yield from Segment.adjust_line_length(line, options.max_width, pad=False)
            yield Segment.line()
        text = Text()
        for key, value in self.values:
            if text and text.cell_len + cell_len(f"{key} {value}") > options.max_width:
                text.rstrip()
                yield text
                text = Text()
            text.append(f"{key} ", "dim").append(value, "bold").append("  ")
        if text:
            text.rstrip()
            yield text


class _Notebook(Screen):
    """One output that is replaced, which needs no widgets and is still there when reopened."""

    interval, redraws = 0.5, True
    _handle: Any = None

    def draw(self, bars: Sequence[Bar], values: Values) -> None:
        rows = "".join(
            f"<tr><td>{bar.label}</td><td><progress"
            + ("" if bar.done is None else f' value="{bar.done:.4f}"')
            + f"></progress></td><td>{bar.percent}</td>"
            + f'<td style="text-align:left">{bar.detail}</td></tr>'
            for bar in bars
        )
        latest = " &emsp; ".join(f"{html.escape(k)} <b>{html.escape(v)}</b>" for k, v in values)
        bundle = {
            "text/plain": _plain(bars, values),
            "text/html": f'<table>{rows}</table><div class="tex2jax_ignore">{latest}</div>',
        }
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def open_screen() -> Screen:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook()
    capable = os.environ.get("TERM") not in ("dumb", "unknown")
    return _Terminal() if capable and is_terminal(sys.stderr) else Screen()
