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
COLOURS = 8


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    colour: int
    dashes: int
    #: An iteration, and the lower and upper edge there.
    band: Sequence[tuple[float, float, float]] = ()
    #: In the background: grey, and not in the legend.
    faint: bool = False

    @property
    def style(self) -> str:
        if self.faint:
            return 'style="color:var(--faint)" opacity="0.22"'
        return f'class="c{self.colour % COLOURS}" stroke-dasharray="{_DASHES[self.dashes % 4]}"'


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        """A value beyond an end, as a band's edge may be, is placed at that end."""
        if self.log:
            value = math.log10(value) if value > 0 else self.low
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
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


def _axis(values: Sequence[float], start: float, end: float, margin: float, span: float) -> Axis:
    """It is logarithmic if the highest value is more than `span` times the lowest."""
    low, high = (min(values), max(values)) if values else (0.0, 1.0)
    if log := low > 0 and high > span * low:
        low, high = math.log10(low), math.log10(high)
    flat = high - low <= max(1e-6 * abs(high), 1e-300)
    pad = (0.1 * abs(high) if abs(high) > 1e-290 else 1) if flat else margin * (high - low)
    return Axis(low - pad, high + pad, start, end, log)


def level(values: Sequence[float], margin: float, span: float = math.inf) -> Axis:
    return _axis(values, _LEFT, _WIDTH - _RIGHT, margin, span)


def upright(values: Sequence[float], edges: Sequence[float], span: float = 1000) -> Axis:
    """It also holds the `edges`, but for those that a logarithmic axis cannot."""
    axis = _axis(values, _HEIGHT - _BOTTOM, _TOP, 0.05, span)
    held = [y for y in edges if abs(y) < _LARGEST and (y > 0 or not axis.log)]
    return _axis([*values, *held], axis.start, axis.end, 0.05, span if axis.log else math.inf)


def frame(x: Axis, y: Axis, ticks: Sequence[tuple[float, str]], name: str) -> str:
    """The grid and its labels. `ticks` and `name` are those of `x`, as markup."""
    parts = []
    for place, label in y.ticks():
        parts.append(f'<path class="grid" d="M{x.start} {place}H{x.end}"/>')
        parts.append(f'<text x="{x.start - 6}" y="{place + 4}" text-anchor="end">{label}</text>')
    for place, label in ticks:
        parts.append(f'<path class="grid" d="M{place} {y.start}V{y.end}"/>')
        parts.append(f'<text x="{place}" y="{y.start + 15}" text-anchor="middle">{label}</text>')
    parts.append(f'<text x="{x.end}" y="{_HEIGHT - 4}" text-anchor="end">{name}</text>')
    return "".join(parts)


def figure(title: str, y: Axis, drawn: str, legend: str = "") -> str:
    title = escape(printable(title))
    scale = " <small>log scale</small>" * y.log
    return (
        f'<figure><figcaption>{title}{scale}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'role="img" aria-label="{title}">{drawn}</svg><ul>{legend}</ul></figure>'
    )


def _band(line: Line, x: Axis, y: Axis) -> str:
    path = ""
    for finite, run in groupby(line.band, lambda edge: abs(edge[1]) + abs(edge[2]) < _LARGEST):
        if finite:
            edges = list(run)
            outline = [(a, low) for a, low, _ in edges] + [(a, high) for a, _, high in edges[::-1]]
            path += "M" + " ".join(f"{x(a)},{y(b)}" for a, b in outline) + "Z"
    return f'<path class="band" fill="currentColor" opacity="0.16" d="{path}"/>' * bool(path)


def chart(title: str, lines: Sequence[Line]) -> str:
    """A figure. Values that span more than three powers of ten get a logarithmic axis."""
    drawn = [(line, line.curve.points()) for line in lines]
    if any(line.faint or line.band for line in lines):  # they are ranked: the best goes on top
        drawn.reverse()
    x = level([x for _, each in drawn for x, _ in each], 0.02)
    # A faint line that diverges runs along the edge, and doesn't flatten the others.
    heights = [y for line, each in drawn if not line.faint for _, y in each if abs(y) < _LARGEST]
    y = upright(heights, [y for line in lines for _, *edges in line.band for y in edges])
    parts = [frame(x, y, x.ticks(smallest=1), "iteration")]
    for line, each in drawn:
        name = escape(printable(line.label))
        runs = [list(run) for ok, run in groupby(each, lambda p: abs(p[1]) < _LARGEST) if ok]
        path = "".join("M" + " ".join(f"{x(a)},{y(b)}" for a, b in run) for run in runs)
        parts.append(f"<g {line.style}>{_band(line, x, y)}")
        parts.append(f'<path class="line" d="{path}"><title>{name}</title></path>')
        dotted = len(each) <= _MAX_DOTS and not (line.faint or line.band)
        for a, b in (p for run in runs if dotted or len(run) == 1 for p in run):
            tip = f"<title>{name}: {short(b, 6)} at iteration {a:,}</title>"
            parts.append(f'<circle cx="{x(a)}" cy="{y(b)}" r="2.2">{tip}</circle>')
        for a in line.curve.breaks()[: 1 if line.faint else None]:
            tip = f"<title>{name}: not finite at iteration {a:,}</title>"
            parts.append(f'<text class="break" x="{x(a)}" y="{_TOP + 4}">×{tip}</text>')
        parts.append("</g>")
    keys = "".join(
        f'<li><svg viewBox="0 0 26 8"><g {line.style}><path class="line" d="M0 4H26"/></g></svg>'
        f"{escape(printable(line.label))}</li>"
        for line in lines
        if not line.faint and (len(lines) > 1 or line.label != "training")
    )
    return figure(title, y, "".join(parts), keys)
