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
    exclusive: bool  # and none is read anywhere else


class Plan(NamedTuple):
    batches: list[Batch]  # in the order they run
    members: dict[int, Array]  # each kind's needed nodes, in order of depth
    reads: dict[int, list[Read]]  # for each kind and argument, a row for each member
    writes: dict[int, list[int]]  # for each kind and output, the row of its first member
    sizes: list[int]  # the rows in each type's pool
    outputs: list[Read]


def needed(nodes: Nodes) -> Array | None:
    """The nodes that some output depends on, or None if that is all of them."""
    makers = nodes.makers()
    wanted = np.zeros(len(nodes.kinds), bool)
    for values in nodes.outputs:
        wanted[makers[values]] = True
    sources, used = makers[nodes.arguments], wanted.copy()
    used[sources] = True
    if np.count_nonzero(used) == len(used):  # with no cycles, a run of uses ends at an output
        return None
    marks, takes, edges = wanted.tolist(), sources.tolist(), nodes.argument_edges().tolist()
    for node in range(len(marks) - 1, -1, -1):
        if marks[node]:
            for source in takes[edges[node] : edges[node + 1]]:
                marks[source] = True
    return np.flatnonzero(marks)


def group(nodes: Nodes) -> tuple[list[Batch], dict[int, Array]]:
    """The batches in the order they run, and each kind's needed nodes in order of depth."""
    levels = int(nodes.depths.max(initial=0)) + 1
    keys = nodes.kinds * levels + nodes.depths
    if levels * len(nodes.signature.kinds) < 2**16:
        keys = keys.astype(np.uint16)  # which NumPy sorts by radix
    live = needed(nodes)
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
    batches, members = group(nodes)
    value_edges, argument_edges = nodes.value_edges(), nodes.argument_edges()
    row_of, type_of = np.empty((2, value_edges[-1]), np.int64)
    sizes = [0] * len(signature.types)
    writes: dict[int, list[int]] = {kind: [] for kind in members}
    taken: dict[int, list[Array]] = {}
    for kind, own in members.items():
        first_values, first_arguments = value_edges[own], argument_edges[own]
        for i, t in enumerate(signature.kinds[kind].outputs):
            values = first_values + i
            row_of[values], type_of[values] = np.arange(sizes[t], sizes[t] + len(own)), t
            writes[kind].append(sizes[t])
            sizes[t] += len(own)
        arity = len(signature.kinds[kind].inputs)
        taken[kind] = [nodes.arguments[first_arguments + i] for i in range(arity)]
    for i, values in enumerate(nodes.outputs):
        if not len(values):
            raise LoomError(f"list {i} of outputs is empty, so there is nothing to stack")
        if np.count_nonzero(type_of[values] != type_of[values[0]]):
            raise mixed_outputs(type_of[values], signature)
    every = [*nodes.outputs, *(values for each in taken.values() for values in each)]
    shared = np.bincount(np.concatenate(every), minlength=len(row_of)) > 1
    last_seen = np.empty_like(row_of)

    def read(values: Array) -> Read:
        distinct = exclusive = not np.count_nonzero(shared[values])
        if not exclusive:
            last_seen[values] = positions = np.arange(len(values))
            distinct = not np.count_nonzero(last_seen[values] != positions)
        return Read(int(type_of[values[0]]), row_of[values], distinct, exclusive)

    reads = {kind: [read(values) for values in each] for kind, each in taken.items()}
    return Plan(batches, members, reads, writes, sizes, [read(each) for each in nodes.outputs])
