"""Chooses the most detailed view that fits on the screen, as measured by laying it out."""

import graphlib
from collections.abc import Callable, Iterator

from treadle_graphdump._dot import NODE_HEIGHT, ROW_GAP
from treadle_graphdump._options import Options
from treadle_graphdump._outline import Box, Item, bundled, divided
from treadle_graphdump._scene import Scene
from treadle_graphdump._view import Detail, Plan, View, can_open, is_wrapper, plan_to, view_of

_LAYOUTS, _VIEWS = 24, 100  # the most that are tried
_PIXELS_A_SHAPE = 20_000  # more crowded than this, a picture fits but cannot be followed
_SMALL = 4  # operations
_SPARSE = 0.55  # below this share of the screen, a rough look inside a box is better than none


class Fitter:
    def __init__(
        self, scene: Scene, options: Options, measure: Callable[[View], tuple[float, float]]
    ) -> None:
        self._scene, self._options, self._measure = scene, options, measure
        self._layouts, self._views = _LAYOUTS, _VIEWS
        self._most = max(options.size[0] * options.size[1] // _PIXELS_A_SHAPE, 8)
        self._along = 0 if options.rankdir in ("LR", "RL") else 1
        self._detail = Detail.PARAMETERS if options.variables else Detail.NONE
        self._plan: dict[Box, list[Item]] = {}
        self._filled = 0.0

    def view(self) -> View:
        top, options = self._scene.top, self._options
        asked = plan_to(options.depth, top)
        inner = (x for items in asked.values() for x in items if isinstance(x, Box))
        cut = any(box.kind == "module" and box not in asked for box in inner)
        # A closed box has its output written on it, so the operations beside it do too.
        for detail in [Detail.ALL] * (options.variables and not cut) + [self._detail]:
            if self._fits(asked, detail):
                return view_of(self._scene, asked, detail)
        if not self._open(top):
            return view_of(self._scene, {top: divided(top, 1, self._scene.flow)}, Detail.NONE)

        # Outer boxes come before inner ones, and layers, which hold no other module, last of all.
        waiting, layers = self._inside([top]), list[Box]()
        while waiting or layers:
            layers += (box for box in waiting if _is_layer(box))
            boxes = [box for box in waiting if not _is_layer(box)]
            if not boxes:
                boxes, layers = list(filter(self._is_telling, layers)), []
            waiting = self._inside(self._open_some(boxes))
        return view_of(self._scene, self._plan, self._detail)

    def _is_most(self, box: Box) -> bool:
        return 2 * (box.stop - box.start) > self._scene.top.stop

    def _is_telling(self, layer: Box) -> bool:
        """The arithmetic of a small layer, a loss or a normalisation says less than its name."""
        learns = self._scene.flow.weights(layer.start, layer.start + layer.unit)
        return self._is_most(layer) or (layer.unit > _SMALL and learns > 0)

    def _inside(self, boxes: list[Box]) -> list[Box]:
        items = (item for box in boxes for item in self._plan[box])
        return [x for x in items if isinstance(x, Box) and can_open(x, self._options.depth)]

    def _open_some(self, boxes: list[Box]) -> list[Box]:
        """Open all if they fit; or else one of each design, the largest first."""
        if len(boxes) > 1 and self._adopt({box: box.items for box in boxes}):
            return boxes
        designs = {box.tokens[1]: box for box in reversed(boxes)}
        chosen = sorted(designs.values(), key=lambda box: (box.start - box.stop, box.start))
        return [box for box in chosen if self._open(box)]

    def _open(self, box: Box) -> bool:
        if is_wrapper(box, box.items):  # it takes no room
            self._plan[box] = box.items
            return True
        return any(self._adopt({box: items}) for items in self._ways(box))

    def _ways(self, box: Box) -> Iterator[list[Item]]:
        yield box.items
        if _is_layer(box) and not self._is_most(box):
            return
        fewest = len(box.items)
        if 1 < len(items := bundled(box)) < fewest:
            fewest = len(items)
            yield items
        for parts in (16, 10, 6, 3) if self._filled < _SPARSE and self._is_most(box) else ():
            if parts < fewest and len(box.items) >= 2 * parts:
                yield divided(box, parts, self._scene.flow)

    def _adopt(self, more: Plan) -> bool:
        if fits := self._fits({**self._plan, **more}, self._detail):
            self._plan.update(more)
        return fits

    def _fits(self, plan: Plan, detail: Detail) -> bool:
        size = self._options.size
        crowded = sum(map(len, plan.values())) - len(plan) >= self._most
        if crowded or self._views <= 0 or self._layouts <= 0:
            return False
        self._views -= 1
        view = view_of(self._scene, plan, detail)
        if len(view.shapes) > self._most or len(view.arrows) + len(view.carries) > 2 * self._most:
            return False
        if _rows(view) * (NODE_HEIGHT + ROW_GAP) * 96 / 72 > size[self._along]:
            return False
        self._layouts -= 1
        measured = self._measure(view)
        if fits := measured[0] <= size[0] and measured[1] <= size[1]:
            self._filled = measured[self._along] / size[self._along]
        return fits


def _is_layer(box: Box) -> bool:
    return box.kind == "module" and not _holds_modules(box)


def _holds_modules(box: Box) -> bool:
    return any(isinstance(x, Box) and (x.kind == "module" or _holds_modules(x)) for x in box.items)


def _rows(view: View) -> int:
    """The number of shapes on the longest path."""
    sources: dict[int, list[int]] = {shape: [] for shape in range(len(view.shapes))}
    for source, target in view.arrows:
        sources[target].append(source)
    rows: dict[int, int] = {}
    for shape in graphlib.TopologicalSorter(sources).static_order():
        rows[shape] = 1 + max((rows[source] for source in sources[shape]), default=0)
    return max(rows.values(), default=0)
