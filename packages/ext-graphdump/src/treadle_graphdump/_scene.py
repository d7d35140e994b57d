"""A flow with each run reduced to one repetition. Views are made from it."""

import functools
from collections import Counter
from collections.abc import Iterator

from treadle_graphdump import _labels
from treadle_graphdump._flow import LEAF, Flow
from treadle_graphdump._outline import Box, start_of


class Scene:
    """`brief` is for a picture, which may shorten names and merge what is alike."""

    def __init__(self, flow: Flow, top: Box, *, brief: bool) -> None:
        self.flow, self.top, self.brief = flow, top, brief
        self.closed = functools.cache(functools.partial(_labels.closed, flow=flow))
        #: The position of the operation that is drawn for each one.
        self.twin = list(range(len(flow.operations)))
        #: The runs that a drawn operation lies in, outermost first.
        self.runs: list[tuple[Box, ...]] = [()] * len(flow.operations)
        self._leads: dict[int, tuple[int, Box]] = {}
        self._reduce(top, ())
        #: How many leaves each drawn leaf stands for.
        self.copies: Counter[int] = Counter()
        #: The values that a run reads after its first repetition.
        self.reread: set[int] = set()
        #: A value, the position of its user, and the run whose repetitions it passes between.
        self.links = list(dict.fromkeys(self._links()))
        self.chained = {run for _, _, run in self.links if run}

    def _reduce(self, box: Box, runs: tuple[Box, ...]) -> None:
        end = box.start + box.unit
        if box.times > 1:
            runs += (box,)
            self.runs[box.start : end] = [runs] * box.unit
        for item in box.items:
            if isinstance(item, Box):
                self._reduce(item, runs)
        if box.count > 1:
            self.twin[box.start : box.stop] = self.twin[box.start : end] * box.count
        for position, counterpart in enumerate(box.lead, start_of(box)):
            self.twin[position] = self.twin[counterpart]
            self._leads[position] = counterpart, box

    def _links(self) -> Iterator[tuple[int, int, Box | None]]:
        flow, twin = self.flow, self.twin
        leaves: dict[int, int] = {}
        seats: dict[tuple[int, str, int], int] = {}  # leaves in one seat are drawn as one
        for position, operation in enumerate(flow.operations):
            user, runs = twin[position], self.runs[twin[position]]
            taken: dict[str, int] = {}  # by kind: a first step may lack other inputs
            for source in operation.inputs:
                run = None
                if (maker := flow.maker[source]) != LEAF:
                    source = flow.outputs[twin[maker]][flow.slot[source]]
                    run = self._carrier(maker, position, runs) if runs else None
                else:
                    kind = flow.nodes[source].kind
                    taken[kind] = seat = taken.get(kind, 0) + 1
                    if source not in leaves:
                        drawn = seats.setdefault((user, kind, seat), source) if runs else source
                        leaves[source] = drawn
                        self.copies[drawn] += 1
                    source = leaves[source]
                if position > user:
                    self.reread.add(source)
                yield source, user, run

    def _carrier(self, maker: int, user: int, runs: tuple[Box, ...]) -> Box | None:
        if maker in self._leads:
            maker, run = self._leads[maker]
            if user >= run.start:
                return run if user < run.stop else None
        if user in self._leads:
            user = self._leads[user][0]
        for run in runs:
            if maker < run.start:
                return None
            shift = (user - run.start) // run.unit * run.unit
            maker, user = maker - shift, user - shift
            if maker < run.start:
                return run
        return None
