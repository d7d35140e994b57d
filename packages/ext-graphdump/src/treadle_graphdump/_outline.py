"""A flow's operations as a tree of boxes: calls of modules, and runs of like steps.

A box always spans consecutive operations. That tells two calls of one module apart, and means
that drawing any box as a single node can never close a cycle.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from treadle_graphdump._flow import Flow

MAX_NESTING = 32  # deeper scopes share a box, which also bounds every recursion over boxes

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
    #: A block just before `start` that is one more repetition, though some of its operations went
    #: unrecorded: for each of the others, the position of its counterpart.
    lead: Sequence[int] = ()

    @property
    def times(self) -> int:
        return self.count + bool(self.lead)

    @property
    def unit(self) -> int:
        """The number of operations in one repetition."""
        return (self.stop - self.start) // self.count


def start_of(item: Item) -> int:
    return item if isinstance(item, int) else item.start - len(item.lead)


def stop_of(item: Item) -> int:
    return item + 1 if isinstance(item, int) else item.stop


def calls(flow: Flow) -> Box:
    """The tree of module calls, under one nameless box."""

    @functools.cache
    def boxes_of(scope: str) -> list[tuple[str, str]]:
        names = scope.split("/", MAX_NESTING)[:MAX_NESTING] if scope else []
        paths = itertools.accumulate(names, "{}/{}".format)
        return [(n, flow.graph.modules.get(p, "")) for n, p in zip(names, paths, strict=True)]

    total = len(flow.operations)
    stack = [Box("module", 0, total, -1)]
    scope = ""
    for position, operation in enumerate(flow.operations):
        if operation.scope != scope:
            scope = operation.scope
            names = boxes_of(scope)
            kept = 0
            while kept < min(len(names), len(stack) - 1) and stack[kept + 1].name == names[kept][0]:
                kept += 1
            while len(stack) > kept + 1:
                stack.pop().stop = position
            for depth in range(kept, len(names)):
                box = Box("module", position, total, depth, *names[depth])
                stack[-1].items.append(box)
                stack.append(box)
        stack[-1].items.append(position)
    return stack[0]


def _is_bare(item: Item) -> bool:
    if isinstance(item, int):
        return True
    return item.kind == "steps" and item.stop - item.start < 12 and all(map(_is_bare, item.items))


def bundled(box: Box) -> list[Item]:
    """A box's items, with three or more bare operations in a row as one stretch."""
    result: list[Item] = []
    for bare, group in itertools.groupby(box.items, _is_bare):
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
