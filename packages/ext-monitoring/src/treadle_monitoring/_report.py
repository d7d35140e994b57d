"""One HTML page about finished or running runs. It holds no script and loads nothing."""

import base64
import json
import math
import os
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from pathlib import Path

from treadle_monitoring._chart import Line, chart
from treadle_monitoring._comparison import Comparison
from treadle_monitoring._curves import legend, panels
from treadle_monitoring._gallery import gallery, histograms
from treadle_monitoring._keys import POSITION, Keys
from treadle_monitoring._markup import badge, folded, row, table, text
from treadle_monitoring._runs import Run, better_ways, leaves
from treadle_monitoring._starts import provenance
from treadle_monitoring._text import clock, short

_OPEN_CHARTS, _OPEN_KEYS, _MAX_GRAPH_BYTES = 6, 12, 8 * 2**20
_COPYING = 2  # seconds by which copying a folder may put its files' times out of order
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(runs: Sequence[Run], keys: Keys) -> str:
    title = text(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs"
    listed = keys.choose({key for run in runs for key in run.last if key not in POSITION})
    media = {key for run in runs for key in run.media}
    numbers = [key for key in listed if key not in media]
    values, many = _values(runs, numbers), Comparison(runs, numbers, bool(keys.wanted))
    shown = runs
    if grouped := many.needed:
        shown, values = many.examples, folded("Each run", _overview(runs) + values)
    sections = {
        "Score by setting": many.scores() if grouped else "",
        "Curves": many.curves() if grouped else _charts(runs, listed),
        "Pictures and text": gallery(shown, keys.choose(media)),
        "Histograms": histograms(shown, keys.choose(media)),
        "Final and best values": values,
        "Config": many.config() if grouped else _config(runs),
        "Provenance": provenance(runs),
        "Graph": _graphs(shown),
    }
    style = resources.files(__package__).joinpath("_report.css").read_text("utf-8")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Treadle: {title}</title><style>{style}</style></head><body><h1>{title}</h1>",
            many.ranking() if grouped else _overview(runs),
            *(f"<h2>{name}</h2>\n{content}" for name, content in sections.items() if content),
            "</body></html>\n",
        ]
    )


def _overview(runs: Sequence[Run]) -> str:
    rows = []
    for number, run in enumerate(runs):
        iteration, epoch, elapsed = (run.last.get(key, 0) for key in POSITION)
        cells = [f"{iteration:,}", text(epoch), clock(elapsed)] if run.last else ["no rows yet"]
        rows.append(row([badge(number, run), *cells]))
    return table(["run", "iterations", "epochs", "time"], rows)


def _charts(runs: Sequence[Run], keys: Sequence[str]) -> str:
    drawn = [key for key in keys if any(key in run.curves.curves for run in runs)]
    figures = []
    for quantity, members in panels(drawn).items():
        lines = []
        kinds: dict[str, int] = {}
        for number, run in enumerate(runs):
            for key in members:
                for place, curve in run.curves.curves.get(key, {}).items():
                    name = legend(key, place, quantity)
                    kind = kinds.setdefault(name, len(kinds))
                    if len(runs) == 1:
                        lines.append(Line(name, curve, kind, kind // 8))
                    else:
                        lines.append(Line(f"{run.name}: {name}", curve, number, kind))
        figures.append(chart(quantity, lines))
    first, rest = (
        f'<div class="charts">{"".join(part)}</div>'
        for part in (figures[:_OPEN_CHARTS], figures[_OPEN_CHARTS:])
    )
    more = len(figures) - _OPEN_CHARTS
    return first * bool(figures) + folded(f"{more} more quantities", rest) * (more > 0)


def _values(runs: Sequence[Run], keys: Sequence[str]) -> str:
    ways = better_ways(runs, keys)

    def rows(key: str) -> Iterator[str]:
        way = ways.get(key)
        having = [(number, run) for number, run in enumerate(runs) if key in run.last]
        extremes = [run.extremes(key) for _, run in having]
        bests = [each[way == "max"] if each and way else None for each in extremes]
        winner = (max if way == "max" else min)((b[1] for b in bests if b), default=math.nan)
        for (number, run), ends, best in zip(having, extremes, bests, strict=True):
            shown = short(best[1]) if best else ""
            if best:
                shown = f"<b>{shown}</b>" if best[1] == winner and len(having) > 1 else shown
                shown += f" <small>at {best[0]:,}</small>"
            yield row(
                [
                    text(key) if run is having[0][1] else "",
                    *([badge(number, run)] if len(runs) > 1 else []),
                    text(short(run.last[key])[:200]),
                    shown,
                    f"{short(ends[0][1])} to {short(ends[1][1])}" if ends else "",
                ]
            )

    header = ["key", *["run"] * (len(runs) > 1), "final", "best", "range"]
    first, rest = (
        table(header, (each for key in part for each in rows(key)))
        for part in (keys[:_OPEN_KEYS], keys[_OPEN_KEYS:])
    )
    more = len(keys) - _OPEN_KEYS
    return first * bool(keys) + folded(f"{more} more keys", rest) * (more > 0)


def _config(runs: Sequence[Run]) -> str:
    tables = [
        {".".join(path): json.dumps(v, ensure_ascii=False) for path, v in leaves(run.settings)}
        for run in runs
    ]
    rows = []
    for key in dict.fromkeys(key for each in tables for key in each):
        cells = [each.get(key, "") for each in tables]
        rows.append(row(map(text, [key, *cells]), differs=len(set(cells)) > 1))
    return table(["key", *map(badge, range(len(runs)), runs)], rows) if rows else ""


def _picture_of(dot: Path) -> Path | None:
    """A picture is written after its DOT file, so an older one is of an earlier run's graph."""
    since = dot.stat().st_mtime - _COPYING
    pictures = filter(Path.is_file, map(dot.with_suffix, (".svg", ".png")))
    newest = max(pictures, key=os.path.getmtime, default=None)
    return newest if newest and newest.stat().st_mtime >= since else None


def _graphs(runs: Sequence[Run]) -> str:
    """Each distinct graph once. As an image, an SVG file can run nothing."""
    owners: dict[str, list[str]] = {}
    for run in runs:
        for source in sorted(run.folder.glob("*.dot")):
            path = _picture_of(source) or source
            if path.stat().st_size > _MAX_GRAPH_BYTES:
                content = f"<p>{text(path.name)} is too large for this page.</p>"
            elif path is source:
                content = f"<pre>{escape(path.read_text('utf-8', 'replace'))}</pre>"
            else:
                kind = "svg+xml" if path.suffix == ".svg" else "png"
                data = f"data:image/{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
                content = f'<div class="graph"><img alt="The graph" src="{data}"></div>'
            owners.setdefault(content, []).append(f"{run.name}/{path.name}")
    return "".join(f"<h3>{text(', '.join(names))}</h3>{each}" for each, names in owners.items())
