"""Runs of like steps or blocks: the same operations, of the same sizes, wired the same way."""

import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from treadle_graphdump._flow import LEAF, Flow
from treadle_graphdump._outline import Box, Item, start_of, stop_of
from treadle_graphdump._repeats import Repeat, repeats

_CROWD = 40  # among more items than this, steps count as alike even if their sizes differ
_HOPELESS = 5000  # so many items after a pass that found little will not be drawn one by one
_PASSES = 4  # each finds runs of the runs that the last one found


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

    def fold(self, top: Box) -> Box:
        top = self._module(top)
        todo = [top]
        while todo:
            box = todo.pop()
            box.items = self._with_leads(box.items)
            todo += (x for x in box.items if isinstance(x, Box) and x.times == 1)
        return top

    def _module(self, box: Box) -> Box:
        items: list[Item] = [x if isinstance(x, int) else self._module(x) for x in box.items]
        items = self._folded(items, box.depth)
        head = _stem(box.name), box.type
        exact = self._number((head, *self._tokens(items, False)))
        tokens = exact, self._number((head, *self._tokens(items, True)))
        return Box(
            "module", box.start, box.stop, box.depth, box.name, box.type, items, tokens=tokens
        )

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _tokens(self, items: Sequence[Item], loose: int) -> list[int]:
        operations = self._operations[loose]
        return [operations[x] if isinstance(x, int) else x.tokens[loose] for x in items]

    def _folded(self, items: list[Item], depth: int) -> list[Item]:
        for loose in (False, True):
            if len(items) <= (_CROWD if loose else 1):
                break
            if loose and len({*self._tokens(items, True)}) == len({*self._tokens(items, False)}):
                break
            for _ in range(_PASSES):
                before, items = len(items), self._pass(items, depth, loose)
                if len(items) > 0.8 * before > _HOPELESS or len(items) in (before, 1):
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
            run = replace(first, name=_span(first.name, last.name))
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

    def _with_leads(self, items: list[Item]) -> list[Item]:
        result = items[:1]
        for before, box in itertools.pairwise(items):
            modules = isinstance(before, Box) and isinstance(box, Box) and result[-1] is before
            if modules and (lead := self._lead(before, box)):  # type: ignore[arg-type]
                result[-1] = lead
            else:
                result.append(box)
        return result

    def _lead(self, before: Box, box: Box) -> Box | None:
        """Autograd skips what no parameter affects, so a block fed by data may lack operations."""
        flow, tokens, last = self._flow, self._operations[0], box.name.rpartition("…")[2]
        alike = (_stem(before.name), before.type) == (_stem(last), box.type)
        if not (alike and before.kind == box.kind == "module" and before.count == 1):
            return None
        kept: dict[int, int] = {}
        for position in range(box.start, box.start + box.unit):
            sources = flow.operations[position].inputs
            learned = any(flow.nodes[i].kind == "parameter" for i in sources)
            makers = (flow.maker[i] for i in sources)
            if learned or any(maker in kept or LEAF < maker < before.start for maker in makers):
                kept[position] = before.start + len(kept)
        if len(kept) == box.unit or [tokens[i] for i in kept] != tokens[before.start : before.stop]:
            return None
        for position, counterpart in kept.items():
            wanted = {kept.get(flow.maker[i], LEAF) for i in flow.operations[position].inputs}
            found = {flow.maker[i] for i in flow.operations[counterpart].inputs}
            if {maker for maker in found if maker >= before.start} != wanted - {LEAF}:
                return None
        return replace(box, name=_span(before.name, last), lead=list(kept))


@lru_cache(maxsize=1024)
def _stem(name: str) -> str:
    """By this, "block1" is like "block2", and "query" is not like "key"."""
    return re.sub(r"\d+", "", name)


def _span(first: str, last: str) -> str:
    return first if first == last else f"{first}…{last}"


def _worthwhile(items: Sequence[Item], first: int, period: int, count: int) -> bool:
    """A mere pair is easier to read written out, unless it is of two modules or two long steps."""
    if count != 2:
        return count > 2
    size = stop_of(items[first + period - 1]) - start_of(items[first])
    return size >= (5 if period == 1 else 12)
