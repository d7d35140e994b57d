"""The scheduler: which calls run together, and which rows they read and write.

All values of one type live in one array, their pool. A batched call gathers its arguments from
the pools and stores each output in a slice, so a value can feed any later depth without being
carried through the ones between.
"""

from typing import NamedTuple

import numpy as np

from treadle_loom._nodes import Nodes, mixed_outputs
from treadle_loom._types import Array, LoomError


class Batch(NamedTuple):
    """The nodes of one kind at one depth: `start` to `stop` of that kind's, in order of depth."""

    depth: int
    kind: int
    start: int
    stop: int


class Read(NamedTuple):
    """Rows of one pool. How they are shared decides how cheaply gradients can be sent back."""

    type: int
    rows: Array
    distinct: bool  # no row is here twice
    exclusive: bool  # and no row of the pool is read twice anywhere


class Plan(NamedTuple):
    batches: list[Batch]  # in the order they run
    members: dict[int, Array]  # each kind's needed nodes, in order of depth
    reads: dict[int, list[Read]]  # for each kind and argument, a row for each member
    writes: dict[int, list[int]]  # for each kind and output, the row of its first member
    sizes: list[int]  # the rows in each type's pool
    outputs: list[Read]


def needed(nodes: Nodes, value_edges: Array) -> Array | None:
    """The nodes that some output depends on, or None if that is all of them."""
    used = np.zeros(value_edges[-1], bool)
    for values in (nodes.arguments, *nodes.outputs):
        used[values] = True
    # With no cycles, a run of uses ends at an output. Mostly, the first values settle it.
    firsts = value_edges[:-1]
    if np.count_nonzero(used[firsts]) == len(firsts) or np.logical_or.reduceat(used, firsts).all():
        return None
    makers, wanted = nodes.makers(), np.zeros(len(firsts), bool)
    wanted[makers[np.concatenate(nodes.outputs)]] = True
    sources = makers[nodes.arguments]
    marks, takes, edges = wanted.tolist(), sources.tolist(), nodes.argument_edges().tolist()
    for node in range(len(marks) - 1, -1, -1):
        if marks[node]:
            for source in takes[edges[node] : edges[node + 1]]:
                marks[source] = True
    return np.flatnonzero(marks)


def group(nodes: Nodes, value_edges: Array) -> tuple[list[Batch], dict[int, Array]]:
    """The batches in the order they run, and each kind's needed nodes in order of depth."""
    levels = int(nodes.depths.max(initial=0)) + 1
    keys = nodes.kinds * levels + nodes.depths
    if levels * len(nodes.signature.kinds) < 2**16:
        keys = keys.astype(np.uint16)  # which NumPy sorts by radix
    live = needed(nodes, value_edges)
    live = keys.argsort(kind="stable") if live is None else live[keys[live].argsort(kind="stable")]
    if not len(live):
        return [], {}
    keys = keys[live]
    starts = [0, *((keys[1:] != keys[:-1]).nonzero()[0] + 1).tolist()]
    batches, firsts, lasts = [], dict[int, int](), {}
    for key, start, stop in zip(
        keys[starts].tolist(), starts, [*starts[1:], len(keys)], strict=True
    ):
        kind, depth = divmod(key, levels)
        first, lasts[kind] = firsts.setdefault(kind, start), stop
        batches.append(Batch(depth, kind, start - first, stop - first))
    return sorted(batches), {kind: live[first : lasts[kind]] for kind, first in firsts.items()}


def plan(nodes: Nodes) -> Plan:
    signature = nodes.signature
    value_edges, argument_edges = nodes.value_edges(), nodes.argument_edges()
    batches, members = group(nodes, value_edges)
    count = int(value_edges[-1])
    row_of, type_of = np.empty(count, np.int64), np.zeros(count, np.int64)
    sizes = [0] * len(signature.types)
    writes: dict[int, list[int]] = {kind: [] for kind in members}
    for kind, own in members.items():
        firsts = value_edges[own]
        for i, t in enumerate(signature.kinds[kind].outputs):
            row_of[i:][firsts] = np.arange(sizes[t], sizes[t] + len(own))
            type_of[i:][firsts] = t
            writes[kind].append(sizes[t])
            sizes[t] += len(own)
    taken = np.bincount(nodes.arguments, minlength=count)
    given = np.bincount(np.concatenate(nodes.outputs), minlength=count)
    shared = np.bincount(type_of[taken + given > 1], minlength=len(sizes)).tolist()

    def read(t: int, values: Array, all_distinct: bool) -> Read:
        distinct = all_distinct or not shared[t] or np.bincount(values).max() == 1
        return Read(t, row_of[values], distinct, not shared[t])

    reads, all_distinct = {}, np.count_nonzero(taken) == len(nodes.arguments)  # as in a tree
    for kind, own in members.items():
        if inputs := signature.kinds[kind].inputs:
            firsts = argument_edges[own]
            reads[kind] = [
                read(t, nodes.arguments[i:][firsts], all_distinct) for i, t in enumerate(inputs)
            ]
    outputs, all_distinct = [], np.count_nonzero(given) == sum(map(len, nodes.outputs))
    for i, values in enumerate(nodes.outputs):
        if not len(values):
            raise LoomError(f"list {i} of outputs is empty, so there is nothing to stack")
        types = type_of[values]
        if np.count_nonzero(types - types[0]):
            raise mixed_outputs(types, signature)
        outputs.append(read(int(types[0]), values, all_distinct))
    return Plan(batches, members, reads, writes, sizes, outputs)
