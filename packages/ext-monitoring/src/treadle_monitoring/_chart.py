"""Curves as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from treadle import printable
from treadle_monitoring._curves import Curve
from treadle_monitoring._text import short

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 270, 58, 20, 12, 36
_DASHES = ("none", "7 4", "2 3", "9 3 2 3")
_LARGEST = 1e300  # differences of larger values overflow
_MAX_DOTS = 60


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    colour: int
    dashes: int

    @property
    def style(self) -> str:
        return f'class="c{self.colour % 8}" stroke-dasharray="{_DASHES[self.dashes % 4]}"'


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        share = ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, smallest: float = 0) -> list[tuple[float, str]]:
        rough = max((self.high - self.low) / 6, smallest, self.log)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
        places = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = [10.0 ** (n * step) if self.log else n * step for n in places]
        return [
            (self(v), f"{v:,.0f}" if 1 <= step < 1e7 and not self.log else f"{v:.7g}")
            for v in values
        ]


def _axis(values: Sequence[float], start: float, end: float, margin: float, log: bool) -> _Axis:
    low, high = (min(values), max(values)) if values else (0.0, 1.0)
    if log := log and low > 0 and high > 1000 * low:
        low, high = math.log10(low), math.log10(high)
    flat = high - low <= max(1e-6 * abs(high), 1e-300)
    pad = (0.1 * abs(high) if abs(high) > 1e-290 else 1) if flat else margin * (high - low)
    return _Axis(low - pad, high + pad, start, end, log)


def chart(title: str, lines: Sequence[Line]) -> str:
    """A figure. Values that span more than three powers of ten get a logarithmic axis."""
    points = [line.curve.points() for line in lines]
    heights = [y for each in points for _, y in each if abs(y) < _LARGEST]
    x = _axis([x for each in points for x, _ in each], _LEFT, _WIDTH - _RIGHT, 0.02, log=False)
    y = _axis(heights, _HEIGHT - _BOTTOM, _TOP, 0.05, log=True)
    parts = []
    for place, label in y.ticks():
        parts.append(f'<path class="grid" d="M{x.start} {place}H{x.end}"/>')
        parts.append(f'<text x="{x.start - 6}" y="{place + 4}" text-anchor="end">{label}</text>')
    for place, label in x.ticks(smallest=1):
        parts.append(f'<path class="grid" d="M{place} {y.start}V{y.end}"/>')
        parts.append(f'<text x="{place}" y="{y.start + 15}" text-anchor="middle">{label}</text>')
    parts.append(f'<text x="{x.end}" y="{_HEIGHT - 4}" text-anchor="end">iteration</text>')
    for line, each in zip(lines, points, strict=True):
        name = escape(printable(line.label))
        runs = [list(run) for ok, run in groupby(each, lambda p: abs(p[1]) < _LARGEST) if ok]
        path = "".join("M" + " ".join(f"{x(a)},{y(b)}" for a, b in run) for run in runs)
        parts.append(f'<g {line.style}><path class="line" d="{path}"><title>{name}</title></path>')
        for a, b in (p for run in runs if len(each) <= _MAX_DOTS or len(run) == 1 for p in run):
            tip = f"<title>{name}: {short(b, 6)} at iteration {a:,}</title>"
            parts.append(f'<circle cx="{x(a)}" cy="{y(b)}" r="2.2">{tip}</circle>')
        for a in line.curve.breaks():
            tip = f"<title>{name}: not finite at iteration {a:,}</title>"
            parts.append(f'<text class="break" x="{x(a)}" y="{_TOP + 4}">×{tip}</text>')
        parts.append("</g>")
    keys = "".join(
        f'<li><svg viewBox="0 0 26 8"><g {line.style}><path class="line" d="M0 4H26"/></g></svg>'
        f"{escape(printable(line.label))}</li>"
        for line in lines
        if len(lines) > 1 or line.label != "training"
    )
    title = escape(printable(title))
    scale = " <small>log scale</small>" * y.log
    return (
        f'<figure><figcaption>{title}{scale}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'role="img" aria-label="{title}">{"".join(parts)}</svg><ul>{keys}</ul></figure>'
    )
