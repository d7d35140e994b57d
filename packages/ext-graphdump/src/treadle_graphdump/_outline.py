"""A flow's operations as a tree of boxes: calls of modules, and runs of like steps.

A box always spans consecutive operations. That tells two calls of one module apart, and means
that drawing any box as a single node can never close a cycle.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, TypeAlias

from treadle_graphdump._flow import Flow
from treadle_graphdump._repeats import Repeat, repeats

MAX_NESTING = 32  # deeper scopes share a box, which also bounds every recursion over boxes
_CROWD = 40  # among more items than this, steps count as alike even if their sizes differ
_PASSES = 4  # each finds runs of the runs that the last one found

#: A box, or the position of an operation.
Item: TypeAlias = "Box | int"


@dataclass(eq=False, slots=True)
class Box:
    """With a `count`, `items` are the first of that many equal spans from `start` to `stop`."""

    kind: Literal["module", "steps", "stretch"]
    start: int
    stop: int
    depth: int
    name: str = ""
    type: str = ""
    items: list[Item] = field(default_factory=list)
    count: int = 1
    sizes_vary: bool = False
    #: Equal for like boxes: with their shapes compared, and without.
    tokens: tuple[int, int] = (0, 0)

    @property
    def unit(self) -> int:
        """The number of operations in one repetition."""
        return (self.stop - self.start) // self.count


def start_of(item: Item) -> int:
    return item if isinstance(item, int) else item.start


def stop_of(item: Item) -> int:
    return item + 1 if isinstance(item, int) else item.stop


def calls(flow: Flow) -> Box:
    """The tree of module calls, under one nameless box."""
    total = len(flow.operations)
    stack = [Box("module", 0, total, -1)]
    scope = ""
    for position, operation in enumerate(flow.operations):
        if operation.scope != scope:
            scope = operation.scope
            names = scope.split("/", MAX_NESTING)[:MAX_NESTING] if scope else []
            kept = 0
            while kept < min(len(names), len(stack) - 1) and stack[kept + 1].name == names[kept]:
                kept += 1
            while len(stack) > kept + 1:
                stack.pop().stop = position
            for depth in range(kept, len(names)):
                kind = flow.graph.modules.get("/".join(names[: depth + 1]), "")
                box = Box("module", position, total, depth, names[depth], kind)
                stack[-1].items.append(box)
                stack.append(box)
        stack[-1].items.append(position)
    return stack[0]


class Runs:
    """Rewrites a tree of calls so that each run of like steps or blocks is one box."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._numbers: dict[Hashable, int] = {}
        self._operations: tuple[list[int], list[int]] = ([], [])
        nodes = flow.nodes
        for operation, outputs in zip(flow.operations, flow.outputs, strict=True):
            made = tuple([(nodes[i].shape, nodes[i].dtype) for i in outputs])
            read = tuple([nodes[i].shape for i in operation.inputs if nodes[i].kind == "parameter"])
            self._operations[0].append(self._number((operation.name, made, read)))
            self._operations[1].append(self._number((operation.name, len(made), len(read))))

    def fold(self, box: Box) -> Box:
        items: list[Item] = [x if isinstance(x, int) else self.fold(x) for x in box.items]
        items = self._folded(items, box.depth)
        stem = re.sub(r"\d+", "", box.name)  # "block1" is like "block2"; "query" isn't like "key"
        exact, loose = (self._number((stem, box.type, *self._tokens(items, k))) for k in (0, 1))
        return replace(box, items=items, tokens=(exact, loose))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _tokens(self, items: Sequence[Item], loose: int) -> list[int]:
        operations = self._operations[loose]
        return [operations[x] if isinstance(x, int) else x.tokens[loose] for x in items]

    def _folded(self, items: list[Item], depth: int) -> list[Item]:
        for loose in (False, True):
            for _ in range(_PASSES):
                if (before := len(items)) <= (_CROWD if loose else 1):
                    break
                items = self._pass(items, depth, loose)
                if len(items) == before:
                    break
        return items

    def _pass(self, items: list[Item], depth: int, loose: bool) -> list[Item]:
        result: list[Item] = []
        done = 0

        def worthwhile(repeat: Repeat) -> bool:
            start, stop, period = repeat
            return _worthwhile(items, start, period, (stop - start) // period)

        for start, stop, period in repeats(self._tokens(items, loose), worthwhile):
            # Of the places where a step could be said to begin, take the one fewest values cross.
            slack = min((stop - start) % period, 16)
            firsts = range(start, start + slack + 1)
            start = min(firsts, key=lambda i: len(self._crossing(items[i : i + period])))
            steps = range(start, stop - period + 1, period)
            for _, group in itertools.groupby(steps, partial(self._wiring, items, period)):
                first, *others = group
                if _worthwhile(items, first, period, len(others) + 1):
                    result += items[done:first]
                    done = others[-1] + period
                    result.append(self._run(items[first:done], period, depth, loose))
        return result + items[done:]

    def _crossing(self, step: Sequence[Item]) -> Sequence[object]:
        return self._flow.results(start_of(step[0]), stop_of(step[-1]))

    def _wiring(self, items: Sequence[Item], period: int, first: int) -> list[tuple[int, int, int]]:
        """The edges inside a step. Steps of the same operations, wired otherwise, are not alike."""
        start, stop = start_of(items[first]), stop_of(items[first + period - 1])
        maker, slot = self._flow.maker, self._flow.slot
        return [
            (maker[source] - start, slot[source], offset)
            for offset, operation in enumerate(self._flow.operations[start:stop])
            for source in operation.inputs
            if maker[source] >= start
        ]

    def _run(self, items: list[Item], period: int, depth: int, loose: bool) -> Box:
        first, last, count = items[0], items[-1], len(items) // period
        exact = self._tokens(items, False)
        if period == 1 and isinstance(first, Box) and isinstance(last, Box) and first.count == 1:
            name = first.name if first.name == last.name else f"{first.name}…{last.name}"
            run = replace(first, name=name)
        else:
            step = self._folded(items[:period], depth)
            run = Box("steps", start_of(first), 0, depth, items=step)
        run.stop, run.count = stop_of(last), count
        run.sizes_vary = loose and exact != exact[:period] * count
        run.tokens = (
            self._number(("run", *exact)),
            self._number(("run", count, *self._tokens(items[:period], True))),
        )
        return run


def _worthwhile(items: Sequence[Item], first: int, period: int, count: int) -> bool:
    """A mere pair is easier to read written out, unless it is of two modules or two long steps."""
    if count != 2:
        return count > 2
    size = stop_of(items[first + period - 1]) - start_of(items[first])
    return size >= (5 if period == 1 else 12)


def bundled(box: Box) -> list[Item]:
    """A box's items, with three or more bare operations in a row as one stretch."""
    result: list[Item] = []
    for bare, group in itertools.groupby(box.items, lambda item: isinstance(item, int)):
        items = list(group)
        result += [_stretch(items, box)] if bare and len(items) > 2 else items
    return result


def divided(box: Box, parts: int, flow: Flow) -> list[Item]:
    """A box's items in so many stretches, cut where few values cross."""
    items, width = box.items, len(box.items) / parts
    if width < 2:
        return items
    changes = [0] * (box.unit + 1)
    for offset, values in enumerate(flow.outputs[box.start : box.start + box.unit]):
        for value in values:
            changes[offset] += 1
            changes[min(flow.last_use[value] - box.start, box.unit)] -= 1
    alive = list(itertools.accumulate(changes))
    cuts = [0]
    for part in range(1, parts):
        places = range(round((part - 0.5) * width), round((part + 0.5) * width))
        costs = (
            (alive[start_of(items[i]) - box.start - 1], abs(i - part * width), i) for i in places
        )
        cuts.append(min(costs)[-1])
    spans = (items[a:b] for a, b in itertools.pairwise([*cuts, len(items)]))
    return [span[0] if len(span) == 1 else _stretch(span, box) for span in spans]


def _stretch(items: list[Item], box: Box) -> Box:
    return Box("stretch", start_of(items[0]), stop_of(items[-1]), box.depth, items=items)
