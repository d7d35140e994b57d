"""What one drawing shows: its shapes, the frames around them and the arrows between them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle_graphdump import _labels
from treadle_graphdump._flow import LEAF, role_of
from treadle_graphdump._labels import Label
from treadle_graphdump._outline import Box, Item
from treadle_graphdump._scene import Scene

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


def view_of(scene: Scene, plan: Plan, detail: Detail) -> View:
    return _Staging(scene, plan, detail).view


class _Staging:
    def __init__(self, scene: Scene, plan: Plan, detail: Detail) -> None:
        self.scene, self.flow, self.plan = scene, scene.flow, plan
        self.view = View(Frame("", Label("")), detail)
        self.owner = [0] * len(self.flow.operations)  # the shape that stands for each operation
        self.homes: list[Frame | None] = [None] * len(self.owner)  # of those drawn as themselves
        self.values: dict[int, int] = {}  # the shapes of values and leaves
        self.frames: dict[Box, Frame] = {}
        #: For each value that an open run hands to its next repetition, the shapes that read it.
        self.carried: dict[tuple[Box, int], dict[int, None]] = {}
        #: Likewise for each value that only a run's first repetition may read.
        self.initial: dict[int, dict[int, None]] = {}
        self._items(plan[scene.top], self.view.top, "")
        self._connect()
        self._carry()
        self._roots()

    def _items(self, items: list[Item], frame: Frame, prefix: str) -> None:
        for item in items:
            if isinstance(item, int):
                self._operation(item, frame)
            else:
                self._box(item, frame, prefix + item.name)

    def _box(self, box: Box, frame: Frame, name: str) -> None:
        view, items = self.view, self.plan.get(box)
        view.has_runs |= box.times > 1
        if items is None:
            kind = "run" if box.times > 1 else box.kind
            parallel = box.times > 1 and box not in self.scene.chained
            shape = view.add(frame, kind, self.scene.closed(box, name, parallel))
            self.owner[box.start : box.start + box.unit] = [shape] * box.unit
            view.closed.append(box)
        elif self.scene.brief and is_wrapper(box, items):
            self._items(items, frame, f"{name}/")
        else:
            inner = Frame(
                "run" if box.times > 1 else "module", _labels.opened(box, name, self.flow)
            )
            frame.frames.append(inner)
            self.frames[box] = inner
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

    def _shape(self, value: int) -> int:
        return self.values[value] if value in self.values else self.owner[self.flow.maker[value]]

    def _connect(self) -> None:
        view, owner, maker, runs = self.view, self.owner, self.flow.maker, self.scene.runs
        users: dict[int, list[int]] = {}
        for source, user, run in self.scene.links:
            if runs[user] and source not in self.scene.reread:
                self.initial.setdefault(source, {})[owner[user]] = None
            if maker[source] == LEAF:
                users.setdefault(source, []).append(user)
            elif run is None:
                if (shape := self._shape(source)) != owner[user]:
                    view.arrows[shape, owner[user]] = None
            elif run in self.frames:
                self.carried.setdefault((run, source), {})[owner[user]] = None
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
            crowded = self.scene.brief and len(leaves) > 3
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
        if self.scene.brief:
            name = name.removeprefix(f"{scope}/").removeprefix("main/")
        copies = sum(self.scene.copies[leaf] for leaf in leaves)
        detail = _labels.arrays(nodes)
        shape = self.view.add(frame, role, Label(_labels.times(copies, name), detail))
        self.values[leaves[0]] = shape
        for user in users:
            self.view.arrows[shape, user] = None

    def _carry(self) -> None:
        """Where several shapes read a carried value, it meets its initial value in one point."""
        view, flow = self.view, self.flow
        for (run, value), users in self.carried.items():
            if len(users) == 1:
                view.carries[self._shape(value), next(iter(users))] = None
                continue
            point = view.add(self.frames[run], "junction", Label(""))
            view.carries[self._shape(value), point] = None
            view.arrows.update(((point, user), None) for user in users)
            for first, readers in self.initial.items():
                drawn = first in self.values or flow.maker[first] != LEAF
                alike = flow.nodes[first].shape == flow.nodes[value].shape
                before = flow.maker[first] < run.start and flow.nodes[first].kind != "parameter"
                if drawn and alike and before and readers.keys() <= users.keys():
                    for reader in readers:
                        view.arrows.pop((self._shape(first), reader), None)
                    view.arrows[self._shape(first), point] = None
                    break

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
    return box.times == 1 and isinstance(only, Box) and only.kind == "module"
