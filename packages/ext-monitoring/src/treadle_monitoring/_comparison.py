"""The report's view of many runs: a ranking, score against each varied key, and bands."""

import json
import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

from treadle_monitoring import _chart
from treadle_monitoring._chart import COLOURS, Axis, Line
from treadle_monitoring._groups import Group, goal_of, groups_of, ranked, sweep_goals, varied
from treadle_monitoring._markup import folded, row, table, text
from treadle_monitoring._runs import Run
from treadle_monitoring._text import short

_OPEN_ROWS, _OPEN_CHARTS, _MAX_LABELS = 12, 6, 8
_FAR = 100  # times the median score
_FAINT = 'style="color:var(--faint)" opacity="0.45"'


class Comparison:
    """The best groups have a colour each, the same in every part. The rest are grey."""

    def __init__(self, runs: Sequence[Run], keys: Sequence[str], asked: bool) -> None:
        self._runs, self._keys = runs, keys
        groups, goal = groups_of(runs), goal_of(runs, keys, asked)
        self._goal, self._way = goal or ("", "")
        self._groups = ranked(groups, *goal) if goal else groups
        self._varied = varied(groups)
        ends = [key.rpartition(".")[2] for key in self._varied]
        pairs = zip(self._varied, ends, strict=True)
        self._headings = [end if ends.count(end) == 1 else key for key, end in pairs]

    @property
    def needed(self) -> bool:
        """Otherwise each run can have a colour of its own."""
        count = len(self._runs)
        return count > min(len(self._groups), COLOURS) or (
            count > 1 and bool(sweep_goals(self._runs))
        )

    @property
    def examples(self) -> list[Run]:
        """A run of each coloured group."""
        return [group.runs[0] for group in self._groups[:COLOURS]]

    def _name(self, group: Group) -> str:
        others = len(group.runs) - 1
        return group.runs[0].name + f" and {others} more" * bool(others)

    def _label(self, group: Group) -> str:
        pairs = zip(self._headings, self._varied, strict=True)
        label = " ".join(f"{name}={_shown(group, key)}" for name, key in pairs)
        twins = sum(other.settings == group.settings for other in self._groups) > 1
        return label if 0 < len(label) <= 60 and not twins else self._name(group)

    def _score(self, group: Group) -> str:
        if not (finals := group.finals(self._goal)):
            return "not finite" if all(self._goal in run.last for run in group.runs) else "missing"
        digits = 3 - math.floor(math.log10(max(map(abs, finals)) or 1))  # those shown of the mean
        spread = f" ± {round(statistics.stdev(finals), digits):.3g}" if finals[1:] else ""
        return short(float(statistics.mean(finals))) + spread

    def ranking(self) -> str:
        rows = []
        for place, group in enumerate(self._groups):
            dot = f'class="dot c{place}"' if place < COLOURS else 'class="dot" style="opacity:.2"'
            ends = [run.last.get("iteration", 0) for run in group.runs]
            iterations = " to ".join(dict.fromkeys(f"{end(ends):,}" for end in (min, max)))
            cells = [f"<span {dot}></span>{place + 1}"]
            cells += (text(_shown(group, key)) for key in self._varied)
            cells += [self._score(group)] * bool(self._goal)
            cells.append(iterations + " <small>unfinished</small>" * group.unfinished)
            names = text(", ".join(run.name for run in group.runs))
            cells.append(f'<span title="{names}">{text(self._name(group))}</span>')
            rows.append(row(cells))
        titles = [*self._headings, *[self._goal] * bool(self._goal), "iterations", "runs"]
        header = ["", *map(text, titles)]
        note = "Runs that differ only by seed share a row."
        if self._goal:
            note += " The score is the mean ± standard deviation of their last values; "
            note += f"{'lower' if self._way == 'min' else 'higher'} is better."
        more = len(rows) - _OPEN_ROWS
        rest = folded(f"{more} more", table(header, rows[_OPEN_ROWS:])) * (more > 0)
        return f"<p><small>{note}</small></p>{table(header, rows[:_OPEN_ROWS])}{rest}"

    def scores(self) -> str:
        scored = [(n, group) for n, group in enumerate(self._groups) if group.finals(self._goal)]
        pairs = zip(self._varied, self._headings, strict=True)
        figures = [self._scatter(key, heading, scored) for key, heading in pairs if scored]
        note = "A point for each row of the table, with its deviation."
        note += " Triangles are off the scale." * any('class="break"' in each for each in figures)
        note += " Hollow ones are unfinished." * any(group.unfinished for _, group in scored)
        return f"<p><small>{note}</small></p>{_grid(figures)}" if figures else ""

    def _scatter(self, key: str, heading: str, scored: Sequence[tuple[int, Group]]) -> str:
        x, places, ticks = _across(key, [group for _, group in scored])
        finals = [group.finals(self._goal) for _, group in scored]
        bars = [(statistics.mean(f), statistics.stdev(f) if f[1:] else 0) for f in finals]
        # A trial that diverged would flatten all the others.
        limit = _FAR * statistics.median_low(abs(mean) for mean, _ in bars) or math.inf
        near = [bar for n, bar in enumerate(bars) if abs(bar[0]) <= limit or n == 0]
        y = _chart.upright([m for m, _ in near], [m + s * k for m, s in near for k in (-1, 1)], 50)
        beside: dict[float, list[str]] = {}
        for at, (_, group) in zip(places, scored, strict=True):
            beside.setdefault(at, []).append(group.runs[0].name)
        parts = []
        for index, (number, group) in enumerate(scored):
            (mean, spread), at = bars[index], places[index]
            # Points of one value stand side by side: by name, as their ranks would draw a slope.
            names = sorted(beside[at])
            shift = names.index(group.runs[0].name) - (len(names) - 1) / 2
            at += shift * min(8, 28 / len(names))
            style = f'class="c{number}"' if number < COLOURS else _FAINT
            fill = "var(--paper)" if group.unfinished else "currentColor"
            mark = (
                f'<path class="line" d="M{at:.1f} {y(mean - spread)}V{y(mean + spread)}"/>'
                f'<circle cx="{at:.1f}" cy="{y(mean)}" r="3.6" '
                f'style="fill:{fill};stroke:currentColor;stroke-width:1.5"/>'
                if (mean, spread) in near
                else f'<text class="break" x="{at:.1f}" y="{y(mean) + 4}">{"▼▲"[mean > 0]}</text>'
            )
            tip = f"<title>{text(self._label(group))}: {self._score(group)}</title>"
            parts.append(f"<g {style}>{tip}{mark}</g>")
        drawn = _chart.frame(x, y, ticks, text(key[-60:]) + ", log scale" * x.log)
        return _chart.figure(f"{self._goal} by {heading}", y, drawn + "".join(reversed(parts)))

    def curves(self) -> str:
        keys = sorted(self._keys, key=lambda key: key != self._goal)
        found = (
            (key, place)
            for key in keys
            for run in self._runs
            for place in run.curves.curves.get(key, ())
        )
        figures: list[str] = []
        for key, place in dict.fromkeys(found):
            lines = []
            # The folded charts leave the grey lines out, which keeps the file small.
            groups = self._groups[: None if len(figures) < _OPEN_CHARTS else COLOURS]
            for number, group in enumerate(groups):
                if (band := group.band(key, place)) is not None:
                    faint, edges = number >= COLOURS, band[1] if number < COLOURS else []
                    lines.append(Line(self._label(group), band[0], number, 0, edges, faint))
            figures.append(_chart.chart(f"{key} [{place}]" if place else key, lines))
        note = "Each line is a mean over seeds, in a band of one standard deviation."
        note += f" Rows after the first {COLOURS} are grey, and may be off the scale." * (
            len(self._groups) > COLOURS
        )
        return f"<p><small>{note}</small></p>{_grid(figures)}" if figures else ""

    def config(self) -> str:
        """What the ranking doesn't show: the keys that all runs share."""
        shared = self._groups[0].settings.items()
        rows = [row(map(text, pair)) for pair in shared if pair[0] not in self._varied]
        return table(["key", "all runs"], rows) if rows else ""


def _grid(figures: Sequence[str]) -> str:
    first, rest = (
        f'<div class="charts">{"".join(part)}</div>'
        for part in (figures[:_OPEN_CHARTS], figures[_OPEN_CHARTS:])
    )
    more = len(figures) - _OPEN_CHARTS
    return first + folded(f"{more} more", rest) * (more > 0)


def _shown(group: Group, key: str) -> str:
    written = group.settings.get(key, '"not set"')
    return (json.loads(written) if written.startswith('"') else written)[:200]


def _across(key: str, groups: Sequence[Group]) -> tuple[Axis, list[float], list[tuple[float, str]]]:
    """An axis for a key's values, each group's place on it, and its ticks."""
    values = [json.loads(group.settings.get(key, "null")) for group in groups]
    if all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        x = _chart.level(values, margin=0.08, span=9)
        ticks = [(x(value), f"{value:.6g}") for value in sorted(set(values))]
        gaps = (b[0] - a[0] for a, b in pairwise(ticks))
        if min(gaps, default=math.inf) < 44:
            x = _chart.level(values, margin=0.08, span=100)  # so that it has several ticks
            ticks = x.ticks(smallest=all(type(value) is int for value in values))
        return x, [x(value) for value in values], ticks
    shown = [_shown(group, key) for group in groups]
    names = sorted(set(shown), key=lambda name: (len(name), name))
    x = _chart.level([-0.5, len(names) - 0.5], margin=0)
    room, every = 56 // min(len(names), _MAX_LABELS), math.ceil(len(names) / _MAX_LABELS)
    labels = [name if len(name) <= room else f"…{name[1 - room :]}" for name in names]
    ticks = [(x(place), text(label)) for place, label in enumerate(labels)][::every]
    return x, [x(names.index(name)) for name in shown], ticks
