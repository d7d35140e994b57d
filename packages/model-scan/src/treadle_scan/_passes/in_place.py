"""Write results into buffers that are used again: by later operations, steps and calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .._ir import UFUNCS, VIEWS, Loop, Node, Place
from . import _join, _layout

_WRITERS = UFUNCS | {"matmul", "sum", "max", "min", "concat", "softmax", "row_dots"}
_WRITERS |= {"add_up", "copy", "shuffle"}


def run(loop: Loop) -> list[str]:
    loop.in_place = True
    done = {}
    if not loop.whole_history:  # which gives every value a buffer of its own
        done["gates that share their calls"] = _join.gates(loop)
        done["sums taken in one call"] = loop.backward and _join.sums(loop, writes)
        if loop.on_numpy:
            done["gates made contiguous"] = _join.cuts(loop)
            done["concatenations made in one call"] = _layout.concatenations(loop, writes)
            done["sums taken as products"] = _layout.sums(loop)
            done["operands copied to the result's shape"] = _layout.operands(loop)
    done["operations that write into a buffer"] = sum(writes(node) for node in loop.nodes())
    return [f"{what}: {count}" for what, count in done.items() if count]


def writes(node: Node) -> bool:
    """Whether the node's result can be sent to a given array."""
    return node.op in _WRITERS and Place.ONCE < node.place < Place.END


def share(
    order: Sequence[Node], own: Collection[Node], lasting: Collection[Node]
) -> dict[Node, Node]:
    """For each node in `own`, the first node that uses the same buffer.

    A buffer is free after the last reader of its value, or of a view of it. An element-wise
    operation may overwrite an operand that it is the last to read. `lasting` values are never
    overwritten.
    """
    base: dict[Node, Node] = {}
    end: dict[Node, int] = {}
    for at, node in enumerate(order):
        if node.op in VIEWS:
            base[node] = base.get(node.args[0], node.args[0])
        for value in (node, *node.args):
            end[base.get(value, value)] = at
    end.update((base.get(node, node), len(order)) for node in lasting)

    buffers: dict[Node, Node] = {}
    free: list[Node] = []
    for at, node in enumerate(order):
        read = dict.fromkeys(base.get(arg, arg) for arg in node.args)
        dying = [value for value in read if value in buffers and end[value] == at]
        viewed = {base[arg] for arg in node.args if arg in base}
        if node in own:
            over = [buffers[v] for v in dying if v not in viewed] if node.op in UFUNCS else []
            fits = (b for b in over + free[::-1] if (b.shape, b.dtype) == (node.shape, node.dtype))
            buffers[node] = next(fits, node)
        free = [b for b in free + [buffers[v] for v in dying] if b is not buffers.get(node)]
    return buffers
