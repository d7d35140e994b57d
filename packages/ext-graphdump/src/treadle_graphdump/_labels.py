"""What is written on nodes and boxes: a title, and details in lighter type."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle import Node
from treadle_graphdump._flow import Flow
from treadle_graphdump._outline import Box, start_of


class Label(NamedTuple):
    title: str
    detail: str = ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def times(count: int, text: str) -> str:
    return text if count == 1 else f"{count:,} × {text}"


@functools.lru_cache(maxsize=1024)
def _array(shape: tuple[int, ...] | None, dtype: str | None) -> str:
    size = "" if shape is None else str(tuple(shape)) if shape else "scalar"
    return f"{size} {dtype or ''}".strip()


def array(node: Node) -> str:
    return _array(node.shape, node.dtype)


def arrays(nodes: Sequence[Node]) -> str:
    if len(nodes) == 1:
        return array(nodes[0])
    kinds = Counter(filter(None, map(array, nodes)))
    shown = [times(count, kind) for kind, count in list(kinds.items())[:2]]
    return ", ".join(shown + ["…"] * (len(kinds) > 2))


def _dotted(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def _weights(box: Box, flow: Flow) -> str:
    if not (each := flow.weights(box.start, box.start + box.unit)):
        return ""
    if box.times == 1:
        return counted(each, "parameter")
    total = flow.weights(start_of(box), box.stop)
    if total == each:
        return counted(each, "shared parameter")
    if total == each * box.times:
        return f"{counted(each, 'parameter')} each"
    return f"{counted(total, 'parameter')} in all"


def _heading(box: Box, name: str) -> tuple[str, str]:
    if box.times > 1 and box.type:  # a count in front of names like "1…4" would be hard to read
        return times(box.times, box.type), name
    return times(box.times, name), box.type


def opened(box: Box, name: str, flow: Flow) -> Label:
    """The heading of a box whose inside is drawn."""
    title, what = _heading(box, "step" if box.kind == "steps" else name)
    return Label(title, _dotted(what, _weights(box, flow), "sizes vary" * box.sizes_vary))


def closed(box: Box, name: str, parallel: bool, flow: Flow) -> Label:
    """The label of a box that is drawn as one node."""
    title, what = _heading(box, name)
    operations = flow.operations[box.start : box.start + box.unit]
    if box.kind != "module":
        names = [name for name, _ in Counter(each.name for each in operations).most_common(4)]
        title, what = counted(box.unit, "operation"), ", ".join(names[:3] + ["…"] * len(names[3:]))
        if box.unit <= 3:
            title, what = ", ".join(each.name for each in operations), ""
        title = times(box.count, f"({title})" if box.count > 1 and box.unit > 1 else title)
        if modules := [x.name for x in box.items if isinstance(x, Box) and x.name]:
            what = ", ".join(modules) if len(modules) < 4 else f"{modules[0]} … {modules[-1]}"
    elif len(box.items) == 1 and isinstance(only := box.items[0], Box) and only.times > 1:
        what = _dotted(what, times(only.times, only.type or "step"))
    elif not what and box.unit == 1:
        what = operations[0].name * (operations[0].name != box.name)
    results = arrays(flow.results(box.start, box.start + box.unit))
    remarks = ("side by side" * parallel, "sizes vary" * box.sizes_vary)
    detail = _dotted(what, _weights(box, flow), *remarks)
    return Label(title, f"{detail} → {results}".strip() if results else detail)
