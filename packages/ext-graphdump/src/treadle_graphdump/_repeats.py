"""Finds the stretches of a sequence that repeat back to back, in linear time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_RETURNS = 6  # periods tried at each place, beyond 1 to 3: where its next four tokens come again
_LONGEST = 4096


class Repeat(NamedTuple):
    """`tokens[start:stop]` has this period. It may end partway through one."""

    start: int
    stop: int
    period: int


def repeats(tokens: Sequence[int], worthwhile: Callable[[Repeat], bool]) -> list[Repeat]:
    """From left to right, the longest worthwhile repeat that begins at each free place."""
    size = len(tokens)
    again, latest = [size] * size, dict[tuple[int, ...], int]()
    grams = list(zip(*(tokens[shift:] for shift in range(4)), strict=False))
    for place in reversed(range(len(grams))):
        again[place] = latest.get(grams[place], size)
        latest[grams[place]] = place

    breaks: dict[int, int] = {}  # where each period last failed, so that nothing is scanned twice
    result: list[Repeat] = []
    start = 0
    while start < size:
        periods, place = [1, 2, 3], start
        for _ in range(_RETURNS):
            place = again[place]
            if place == size or place - start > _LONGEST:
                break
            periods.append(place - start)
        best = None
        for period in periods:
            last = start + 2 * period - 1
            if last >= size or tokens[last] != tokens[last - period]:
                continue
            place = max(breaks.get(period, 0), start + period)
            while place < size and tokens[place] == tokens[place - period]:
                place += 1
            breaks[period] = place
            if place - start >= 2 * period and (best is None or place > best.stop):
                found = Repeat(start, place, period)
                best = found if worthwhile(found) else best
        if best:
            result.append(_widened(best, tokens, result))
        start = best.stop if best else start + 1
    return result


def _widened(repeat: Repeat, tokens: Sequence[int], earlier: list[Repeat]) -> Repeat:
    """An outer loop shows only after its first inner loop, which it takes back from `earlier`."""
    start, stop, period = repeat
    while start > max(repeat.start - period, 0) and tokens[start - 1] == tokens[start - 1 + period]:
        start -= 1
    while earlier and earlier[-1].start >= start:
        earlier.pop()
    return Repeat(max(start, earlier[-1].stop) if earlier else start, stop, period)
