"""A log's numbers as curves that take a fixed amount of memory."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from treadle_monitoring._keys import POSITION, Keys

Point: TypeAlias = tuple[float, float]
_MAX_SPANS, _MAX_ELEMENTS = 512, 32


def scalars(row: Mapping[str, Any], keys: Keys) -> Iterator[tuple[str, str, float]]:
    """Each number of the chosen keys, with its key and, in a short list or a table, its place."""
    for key, value in row.items():
        if key in POSITION or key not in keys:
            continue
        if isinstance(value, int | float):
            yield key, "", value
        elif isinstance(value, list | dict) and len(value) <= _MAX_ELEMENTS:
            for place, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, int | float):
                    yield key, str(place), item


@dataclass
class Curve:
    """A long curve keeps the lowest and highest point of each span, so that spikes stay visible."""

    last: Point = (0, math.nan)
    #: The first place at which a span holds a value that is not finite.
    _spans: list[tuple[Point | None, Point | None, float | None]] = field(default_factory=list)
    _sums: list[complex] = field(default_factory=list)  # of each span's points, as x + iy
    _first: Point | None = None
    _size: int = 1
    _count: int = 0

    def add(self, x: float, y: float) -> None:
        point = self.last = (x, y)
        self._first = self._first or point
        span = (point, point, None) if math.isfinite(y) else (None, None, x)
        spans = self._spans
        if self._count % self._size:
            spans[-1] = _joined(spans[-1], span)
            self._sums[-1] += complex(x, y)
        else:
            if len(spans) == _MAX_SPANS:
                spans[:] = map(_joined, spans[::2], spans[1::2])
                self._sums[:] = map(operator.add, self._sums[::2], self._sums[1::2])
                self._size *= 2
            spans.append(span)
            self._sums.append(complex(x, y))
        self._count += 1

    def points(self) -> list[Point]:
        """In order, with NaN where the curve is broken."""
        found = {p for span in self._spans for p in span[:2] if p}
        found |= {p for p in (self._first, self.last) if p and math.isfinite(p[1])}
        return sorted([*found, *((x, math.nan) for x in self.breaks())], key=lambda p: p[0])

    def means(self) -> list[Point]:
        """Each span's mean point. Unlike extremes, these can be averaged over runs."""
        sizes = (min(self._size, self._count - n) for n in range(0, self._count, self._size))
        return [(z.real / n, z.imag / n) for z, n in zip(self._sums, sizes, strict=True)]

    def breaks(self) -> list[float]:
        return [x for _, _, x in self._spans if x is not None]

    def extremes(self) -> tuple[Point, Point] | None:
        """The first lowest and the first highest finite point."""
        points = [p for span in self._spans for p in span[:2] if p]
        return (min(points, key=_height), max(points, key=_height)) if points else None


def _height(point: Point) -> float:
    return point[1]


def _joined(a: Any, b: Any) -> Any:
    low = b[0] if a[0] is None or (b[0] and b[0][1] < a[0][1]) else a[0]
    high = b[1] if a[1] is None or (b[1] and b[1][1] > a[1][1]) else a[1]
    return low, high, b[2] if a[2] is None else a[2]


class Curves:
    """`curves[key][place]`, where the place is "" but for an element of an array."""

    def __init__(self, keys: Keys, x: str = "iteration") -> None:
        self.curves: dict[str, dict[str, Curve]] = {}
        self._keys, self._x = keys, x

    def add(self, row: Mapping[str, Any]) -> None:
        for key, place, value in scalars(row, self._keys):
            places = self.curves.setdefault(key, {})
            if place not in places:
                places[place] = Curve()
            places[place].add(row[self._x], value)


def panels(keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys of each quantity, whose curves share an axis: "main/loss", "test/main/loss"."""
    listed = list(keys)
    known = set(listed)
    found: dict[str, list[str]] = {}
    for key in listed:
        parts = key.split("/")
        ends = ["/".join(parts[start:]) for start in range(len(parts) - 1)]
        quantity = next((end for end in reversed(ends) if end in known), key)
        if quantity.split("/")[1:2] == ["main"] and quantity.count("/") == 2:
            quantity = quantity.partition("/")[2]
        found.setdefault(quantity, []).append(key)
    return found


def legend(key: str, place: str, quantity: str) -> str:
    """What tells a curve from the others of its quantity."""
    stream = key.removesuffix(quantity).rstrip("/")
    return f"{stream} [{place}]".lstrip() if place else stream or "training"
