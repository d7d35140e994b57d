"""What one drawing shows: its shapes, the frames around them and the arrows between them."""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from treadle_graphdump import _labels
from treadle_graphdump._flow import LEAF, Flow, role_of
from treadle_graphdump._labels import Label
from treadle_graphdump._outline import Box, Item

#: The boxes whose inside is drawn, and the items to draw in each. Any other is one node.
Plan = Mapping[Box, list[Item]]


class Detail(enum.IntEnum):
    """Which variables get a node of their own. Inputs and roots always do."""

    NONE = 0
    PARAMETERS = 1
    ALL = 2


@dataclass(eq=False, slots=True)
class Frame:
    kind: str
    label: Label
    shapes: list[int] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)


@dataclass
class View:
    top: Frame
    detail: Detail
    #: Each shape's style and label.
    shapes: list[tuple[str, Label]] = field(default_factory=list)
    arrows: dict[tuple[int, int], None] = field(default_factory=dict)
    #: Arrows from one repetition of a run to a later one.
    carries: dict[tuple[int, int], None] = field(default_factory=dict)
    closed: list[Box] = field(default_factory=list)
    has_runs: bool = False

    def add(self, frame: Frame, kind: str, label: Label) -> int:
        frame.shapes.append(len(self.shapes))
        self.shapes.append((kind, label))
        return len(self.shapes) - 1


def plan_to(depth: int | None, top: Box) -> dict[Box, list[Item]]:
    """The plan that opens every box above `depth`."""
    plan, todo = {}, [top]
    while todo:
        box = todo.pop()
        plan[box] = box.items
        todo += (x for x in box.items if isinstance(x, Box) and can_open(x, depth))
    return plan


def can_open(box: Box, depth: int | None) -> bool:
    if box.kind == "module":
        return depth is None or box.depth < depth
    return box.kind == "steps" and box.unit > 1


class Scene:
    """A flow with each run reduced to its first repetition, from which views are made."""

    def __init__(self, flow: Flow, top: Box, *, short_names: bool) -> None:
        self.flow, self.top, self.short_names = flow, top, short_names
        self.opened = functools.cache(functools.partial(_labels.opened, flow=flow))
        self.closed = functools.cache(functools.partial(_labels.closed, flow=flow))
        #: The position of the operation that is drawn for each one.
        self.twin = list(range(len(flow.operations)))
        #: The runs that a drawn operation lies in, outermost first.
        self.runs: list[tuple[Box, ...]] = [()] * len(flow.operations)
        self._reduce(top, ())
        #: How many leaves each drawn leaf stands for.
        self.copies: Counter[int] = Counter()
        #: A value, the position of its user, and the run whose repetitions it passes between.
        self.links = list(dict.fromkeys(self._links()))

    def _reduce(self, box: Box, runs: tuple[Box, ...]) -> None:
        end = box.start + box.unit
        if box.count > 1:
            runs += (box,)
            self.runs[box.start : end] = [runs] * box.unit
        for item in box.items:
            if isinstance(item, Box):
                self._reduce(item, runs)
        if box.count > 1:
            self.twin[box.start : box.stop] = self.twin[box.start : end] * box.count

    def _links(self) -> Iterator[tuple[int, int, Box | None]]:
        flow, twin = self.flow, self.twin
        leaves: dict[int, int] = {}
        seats: dict[tuple[int, str, int], int] = {}  # leaves that take one seat are drawn as one
        for position, operation in enumerate(flow.operations):
            user, runs = twin[position], self.runs[twin[position]]
            for seat, source in enumerate(operation.inputs):
                if (maker := flow.maker[source]) != LEAF:
                    value = flow.outputs[twin[maker]][flow.slot[source]]
                    yield value, user, _carrier(maker, position, runs) if runs else None
                    continue
                if source not in leaves:
                    key = (user, flow.nodes[source].kind, seat)
                    leaves[source] = seats.setdefault(key, source) if runs else source
                    self.copies[leaves[source]] += 1
                yield leaves[source], user, None

    def view(self, plan: Plan, detail: Detail) -> View:
        return _Staging(self, plan, detail).view


def _carrier(maker: int, user: int, runs: tuple[Box, ...]) -> Box | None:
    for run in runs:
        if maker < run.start:
            return None
        shift = (user - run.start) // run.unit * run.unit
        maker, user = maker - shift, user - shift
        if maker < run.start:
            return run
    return None


class _Staging:
    def __init__(self, scene: Scene, plan: Plan, detail: Detail) -> None:
        self.scene, self.flow, self.plan = scene, scene.flow, plan
        self.view = View(Frame("", Label("")), detail)
        self.owner = [0] * len(self.flow.operations)  # the shape that stands for each operation
        self.homes: list[Frame | None] = [None] * len(self.owner)  # of those drawn as themselves
        self.values: dict[int, int] = {}  # the shapes of values and leaves
        self.visible: set[Box] = set()
        self._items(plan[scene.top], self.view.top, "")
        self._connect()
        self._roots()

    def _items(self, items: list[Item], frame: Frame, prefix: str) -> None:
        for item in items:
            if isinstance(item, int):
                self._operation(item, frame)
            else:
                self._box(item, frame, prefix + item.name)

    def _box(self, box: Box, frame: Frame, name: str) -> None:
        view, items = self.view, self.plan.get(box)
        self.visible.add(box)
        view.has_runs |= box.count > 1
        if items is None:
            kind = "run" if box.count > 1 else box.kind
            shape = view.add(frame, kind, self.scene.closed(box, name))
            self.owner[box.start : box.start + box.unit] = [shape] * box.unit
            view.closed.append(box)
        elif self.scene.short_names and is_wrapper(box, items):
            self._items(items, frame, f"{name}/")
        else:
            inner = Frame("run" if box.count > 1 else "module", self.scene.opened(box, name))
            frame.frames.append(inner)
            self._items(items, inner, "")

    def _operation(self, position: int, frame: Frame) -> None:
        flow, view = self.flow, self.view
        name, outputs = flow.operations[position].name, flow.outputs[position]
        self.homes[position] = frame
        if view.detail < Detail.ALL:
            results = _labels.arrays([flow.nodes[value] for value in outputs])
            self.owner[position] = view.add(
                frame, "operation", Label(name, results and f"→ {results}")
            )
            return
        self.owner[position] = shape = view.add(frame, "operation", Label(name))
        for value in outputs:
            node = flow.nodes[value]
            is_root = value in flow.roots and not self.scene.runs[position]
            label = Label(flow.roots[value] if is_root else node.name, _labels.array(node))
            self.values[value] = view.add(frame, "root" if is_root else "value", label)
            view.arrows[shape, self.values[value]] = None

    def _connect(self) -> None:
        view, owner, values, maker = self.view, self.owner, self.values, self.flow.maker
        users: dict[int, list[int]] = {}
        for source, user, run in self.scene.links:
            if maker[source] == LEAF:
                users.setdefault(source, []).append(user)
                continue
            ends = values.get(source, owner[maker[source]]), owner[user]
            if run is None:
                if ends[0] != ends[1]:
                    view.arrows[ends] = None
            elif run in self.visible:
                view.carries[ends] = None
        inputs: dict[tuple[int, ...], list[int]] = {}
        for leaf, positions in users.items():
            role = role_of(self.flow.nodes[leaf])
            least = Detail.PARAMETERS if role == "parameter" else Detail.ALL
            if role == "input":
                inputs.setdefault(self._owners(positions), []).append(leaf)
            elif view.detail >= least:
                for position in positions:
                    if home := self.homes[position]:
                        scope = self.flow.operations[position].scope
                        self._leaf([leaf], role, home, self._owners(positions), scope)
                        break
        for shapes, leaves in inputs.items():
            crowded = self.scene.short_names and len(leaves) > 3
            for group in [leaves] if crowded else ([leaf] for leaf in leaves):
                self._leaf(group, "input", view.top, shapes, "")

    def _owners(self, positions: list[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.owner[position] for position in positions))

    def _leaf(
        self, leaves: list[int], role: str, frame: Frame, users: tuple[int, ...], scope: str
    ) -> None:
        nodes = [self.flow.nodes[leaf] for leaf in leaves]
        name = (len(nodes) == 1 and nodes[0].name) or role
        if role == "input" and name[0].isdigit():  # a place in the batch
            name = f"input {name}"
        if self.scene.short_names:
            name = name.removeprefix(f"{scope}/").removeprefix("main/")
        copies = sum(self.scene.copies[leaf] for leaf in leaves)
        detail = _labels.arrays(nodes) if nodes[1:] else _labels.array(nodes[0])
        shape = self.view.add(frame, role, Label(_labels.times(copies, name), detail))
        for user in users:
            self.view.arrows[shape, user] = None

    def _roots(self) -> None:
        flow, view = self.flow, self.view
        for root, name in flow.roots.items():
            if root in self.values and view.shapes[self.values[root]][0] == "root":
                continue
            label = Label(name or "output", _labels.array(flow.nodes[root]))
            shape = view.add(view.top, "root", label)
            if flow.maker[root] != LEAF:
                view.arrows[self.owner[self.scene.twin[flow.maker[root]]], shape] = None


def is_wrapper(box: Box, items: list[Item]) -> bool:
    """Whether a module holds only another, so that one frame with a longer name does for both."""
    only = items[0] if len(items) == 1 else None
    return box.count == 1 and isinstance(only, Box) and only.kind == "module"
