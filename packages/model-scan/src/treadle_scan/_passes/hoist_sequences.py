"""Compute for many steps at once what no later step waits for.

That is what depends only on the sequences, and what only the outputs depend on.
"""

from __future__ import annotations

from collections import Counter

from .._ir import CALLS, VIEWS, Loop, Node, Place, Varies, ordered
from ._regroup import regroup

_LARGE = 2048  # past this many elements, the cache is worth more than the calls saved


def gather(loop: Loop) -> list[str]:
    """Bring together what `run` can move, before the invariants are placed."""
    if not loop.until:
        regroup(loop, Varies.WITH_SEQUENCES)
    return []


def run(loop: Loop) -> list[str]:
    nodes, users = loop.nodes(), loop.users()
    movable = [node for node in nodes if node.place is Place.STEP and _can_batch(node)]
    # With `until`, a step that is never reached could fail, or warn.
    for node in movable if not loop.until else ():
        if max(arg.place for arg in node.args) is Place.BEFORE:
            node.place = Place.BEFORE
    for node in reversed(movable):
        wanted = any(user and user.place is Place.BEFORE for user in users[node])
        if node.place is Place.BEFORE and not wanted and not _gains(_viewed(node)):
            node.place = Place.STEP

    awaited = [carry.next for carry in loop.carries.values()]
    awaited += [node for node in nodes if node.op in CALLS or node is loop.until]
    waits = set(ordered(awaited))
    for node in reversed(movable):
        later = all(not user or user.place >= Place.AFTER for user in users[node])
        if node.place is Place.STEP and node.varies and later and node not in waits:
            node.place = Place.AFTER
    for node in movable:
        forced = any(arg.place is Place.AFTER for arg in node.args)
        if node.place is Place.AFTER and not forced and not _gains(node):
            node.place = Place.STEP

    moved = Counter(
        (node.op, node.place.name.lower())
        for node in movable
        if node.place is not Place.STEP and node.op not in VIEWS
    )
    return [f"{op}, {when} the loop: {count}" for (op, when), count in moved.items()]


def _can_batch(node: Node) -> bool:
    if node.op == "take":
        return node.args[0].place is Place.ONCE
    return bool(node.args) and node.op not in CALLS and node.op != "scatter"


def _viewed(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.args[0]
    return node


def _gains(node: Node) -> bool:
    if node.op in ("pointwise", "slope"):  # a call costs far more than one of NumPy's
        return True
    if node.op == "matmul" and len(node.shape) == 2 and node.args[1].place is Place.ONCE:
        return True
    changing = [each for each in (node, *node.args) if each.place is not Place.ONCE]
    return node.op in VIEWS or not node.args or max(each.size for each in changing) <= _LARGE
