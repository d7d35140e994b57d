"""The report's pictures, texts and histograms."""

import base64
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from treadle_monitoring._markup import badge, folded, text
from treadle_monitoring._media import IMAGE_TYPES, TEXT_TYPES, attached, is_histogram, suffix_of
from treadle_monitoring._runs import Run
from treadle_monitoring._text import short

_MAX_BYTES, _MAX_TEXT = 16 * 2**20, 4000  # of all pictures; characters of one text
_MAX_HISTOGRAMS, _OPEN = 120, 6
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM, _PEAK = 480, 270, 20, 58, 8, 24, 60


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    """Evenly from the first to the last, which is always among them."""
    last = len(items) - 1
    places = {last - round(n * last / max(most - 1, 1)) for n in range(most)}
    return [items[place] for place in sorted(places)]


def _series(runs: Sequence[Run], key: str, histograms: bool) -> Iterator[tuple[int, Run, Any]]:
    for number, run in enumerate(runs):
        moments = run.media[key].all() if key in run.media else []
        if chosen := [each for each in moments if is_histogram(each[1]) == histograms]:
            yield number, run, chosen


def gallery(runs: Sequence[Run], keys: Sequence[str]) -> str:
    """The fewer the runs, the more moments of each."""
    most = max(8 // len(runs), 1)
    chosen = {
        (key, number): [(at, run.media_folder / str(attached(v))) for at, v in _spread(found, most)]
        for key in keys
        for number, run, found in _series(runs, key, histograms=False)
    }
    room, contents = _MAX_BYTES, {}
    for age in range(most):  # every key's and run's newest comes before any older one
        for _, path in (each[-1 - age] for each in chosen.values() if age < len(each)):
            contents[path], size = _content(path, room)
            room -= size
    figures: dict[str, list[str]] = {}
    for (key, number), moments in chosen.items():
        who = f"{badge(number, runs[number])}, " * (len(runs) > 1)
        figures.setdefault(key, []).extend(
            f"<figure>{contents[path]}<small>{who}iteration {at:,}</small></figure>"
            for at, path in moments
        )
    style = "gallery one" if len(runs) == 1 else "gallery"  # one run's newest picture is larger
    blocks = [
        f'<h3>{text(key)}</h3><div class="{style}">{"".join(each)}</div>'
        for key, each in figures.items()
    ]
    more = len(blocks) - _OPEN
    return "".join(blocks[:_OPEN]) + folded(f"{more} more", "".join(blocks[_OPEN:])) * (more > 0)


def _content(path: Path, room: int) -> tuple[str, int]:
    """Its markup, and how much of the room that takes. As an image, an SVG file can run nothing."""
    suffix, name = suffix_of(path), text(f"{path.parent.name}/{path.name}")
    if not path.is_file():
        return f"<p>{name} is missing.</p>", 0
    if suffix in TEXT_TYPES:
        with path.open(encoding="utf-8", errors="replace") as file:
            start = file.read(_MAX_TEXT)
            return f"<pre>{escape(start)}</pre>" + f"<p>More in {name}.</p>" * len(file.read(1)), 0
    if suffix not in IMAGE_TYPES:
        return f"<p>See {name}.</p>", 0
    if path.stat().st_size > room:
        return f"<p>This page has no room for {name}.</p>", 0
    content = path.read_bytes()
    source = f"data:image/{IMAGE_TYPES[suffix]};base64,{base64.b64encode(content).decode()}"
    small = suffix == "png" and int.from_bytes(content[16:20]) < 280  # its width
    return f'<img alt="{name}"{" class=pixels" * small} src="{source}">', len(content)


def histograms(runs: Sequence[Run], keys: Sequence[str]) -> str:
    found = [(key, *each) for key in keys for each in _series(runs, key, histograms=True)]
    figures = [
        _ridges(text(key) + f" <small>{text(run.name)}</small>" * (len(runs) > 1), number, moments)
        for key, number, run, moments in found[:_MAX_HISTOGRAMS]
    ]
    first, rest = (
        f'<div class="charts">{"".join(part)}</div>' for part in (figures[:_OPEN], figures[_OPEN:])
    )
    if (left := len(found) - len(figures)) > 0:
        rest += f"<p>{left:,} more are in the log: --keys picks them.</p>"
    more = len(found) - _OPEN
    return first * bool(figures) + folded(f"{more:,} more histograms", rest) * (more > 0)


def _ridges(title: str, colour: int, moments: Sequence[tuple[int, Any]]) -> str:
    """An outline for each moment, the earliest at the back. Each is scaled to its own peak."""
    moments = _spread(moments, 12)
    low = min(value["range"][0] for _, value in moments)
    high = max(value["range"][1] for _, value in moments)
    floor, span = _HEIGHT - _BOTTOM, _WIDTH - _LEFT - _RIGHT

    def x(value: float) -> float:
        half = high / 2 - low / 2
        return _LEFT + span * ((value / 2 - low / 2) / half if half else 0.5)

    gap = (floor - _TOP - _PEAK) / max(len(moments) - 1, 1)
    parts = []
    for age, (at, value) in reversed(list(enumerate(reversed(moments)))):
        base, counts = floor - age * gap, value["histogram"]
        start, end = map(x, value["range"])
        step, peak = (end - start) / len(counts), max(counts) or 1
        tops = (
            f"{start + (n + 0.5) * step:.1f},{base - _PEAK * count / peak:.1f}"
            for n, count in enumerate(counts)
        )
        tip = f"iteration {at:,}: {' to '.join(map(short, value['range']))}"
        outline = f"M{start:.1f},{base:.1f} {' '.join(tops)} {end:.1f},{base:.1f}"
        parts.append(
            f'<path class="grid" d="M{_LEFT} {base:.1f}h{span}"/>'
            f'<path class="ridge" d="{outline}"><title>{tip}</title></path>'
            f'<text x="{_LEFT + span + 6}" y="{base + 4:.1f}">{at:,}</text>'
        )
    ticks = [(low, "start"), (high, "end")] if low < high else [(low, "middle")]
    ticks += [(0, "middle")] * (low < 0 < high and _LEFT + 70 < x(0) < _LEFT + span - 70)
    for value, anchor in ticks:
        place = f'x="{x(value):.1f}" y="{floor + 16}" text-anchor="{anchor}"'
        parts.append(f"<text {place}>{short(value, 3)}</text>")
    return (
        f'<figure><figcaption>{title}</figcaption><svg class="c{colour % 8}" role="img" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg></figure>'
    )
