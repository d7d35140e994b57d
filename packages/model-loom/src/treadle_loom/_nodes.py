"""A graph of calls as flat arrays, and the check of arrays that come from outside."""

from typing import NamedTuple

import numpy as np

from treadle_loom._signature import Signature
from treadle_loom._types import Array, LoomError


class Nodes(NamedTuple):
    """Nodes in the order they were made. Their outputs, end to end, are the numbered values."""

    signature: Signature
    kinds: Array  # for each node, an index into `signature.kinds`
    depths: Array  # for each node
    arguments: Array  # the values that the nodes take, end to end
    rows: Array  # for each node that is a batch input, its row
    constants: dict[int, Array]  # for each type that has any, its constants in order
    outputs: tuple[Array, ...]  # the values in each list of outputs

    def value_edges(self) -> Array:
        """Node `i` makes the values from `edges[i]` up to `edges[i + 1]`."""
        return edges(self.signature.output_counts[self.kinds])

    def argument_edges(self) -> Array:
        return edges(self.signature.input_counts[self.kinds])

    def makers(self) -> Array:
        """The node that makes each value."""
        return np.arange(len(self.kinds)).repeat(self.signature.output_counts[self.kinds])

    def rows_of(self, members: Array) -> Array:
        """The rows that these nodes, all batch inputs, stand for."""
        inputs = np.flatnonzero(self.signature.is_batch_input[self.kinds])
        return self.rows[inputs.searchsorted(members)]

    def constants_of(self, kind: int, members: Array) -> Array:
        """The values of these nodes, which are constants of one type, in the order made."""
        values = self.constants[kind]
        if len(members) == len(values):
            return values
        return values[np.flatnonzero(self.kinds == kind).searchsorted(members)]

    def value_types(self) -> Array:
        return _spread([kind.outputs for kind in self.signature.kinds], self.kinds)


def edges(counts: Array) -> Array:
    result = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=result[1:])
    return result


def _spread(lists: list[tuple[int, ...]], picks: Array) -> Array:
    """The picked lists, end to end."""
    lengths = np.array([len(each) for each in lists])
    flat = np.array([item for each in lists for item in each], np.int64)
    counts = lengths[picks]
    shifts = (edges(lengths)[picks] - edges(counts)[:-1]).repeat(counts)
    positions: Array = shifts + np.arange(len(shifts))
    return flat[positions]


def _within(array: Array, limit: int) -> bool:
    return not len(array) or bool(array.min() >= 0 and array.max() < limit)


def fault(nodes: Nodes) -> str | None:
    """What is wrong with arrays that no weaver vouches for, if anything."""
    signature, kinds, depths, arguments, rows, constants, outputs = nodes
    type_count = len(signature.types)
    for kind in signature.kinds:
        known = all(type(t) is int and 0 <= t < type_count for t in kind.inputs + kind.outputs)
        shaped = kind.inputs if kind.role == "op" else not kind.inputs and len(kind.outputs) == 1
        if not (known and shaped and kind.outputs and isinstance(kind.name, str)):
            return f"its signature misdescribes {kind.name!r}"
    if not _within(kinds, len(signature.kinds)):
        return "'kinds' holds an unknown kind of node"
    counts = signature.input_counts[kinds]
    if len(depths) != len(kinds) or not _within(depths, len(kinds)) or depths[counts == 0].any():
        return "'depths' does not fit the nodes"
    types = nodes.value_types()
    if len(arguments) != counts.sum() or not _within(arguments, len(types)):
        return "'arguments' does not fit the nodes"
    makers, takers = nodes.makers()[arguments], np.arange(len(kinds)).repeat(counts)
    if (makers >= takers).any() or (depths[makers] >= depths[takers]).any():
        return "a call takes a value that is made after it"
    if (types[arguments] != _spread([kind.inputs for kind in signature.kinds], kinds)).any():
        return "a call takes a value of the wrong type"
    if len(rows) != signature.is_batch_input[kinds].sum() or (rows < 0).any():
        return "'rows' does not fit the nodes"
    wanted = np.bincount(kinds, minlength=type_count).tolist()
    for t, each in enumerate(signature.types):
        held = (constants[t].dtype.name, constants[t].shape) if t in constants else None
        if held != ((each.dtype, (wanted[t], *each.shape)) if wanted[t] else None):
            return f"'constants.{t}' should hold {wanted[t]} of {each}"
    if not outputs or not all(_within(values, len(types)) for values in outputs):
        return "its outputs are missing, or are not its values"
    return None


def mixed_outputs(types: Array, signature: Signature) -> LoomError:
    other = int((types != types[0]).argmax())
    return LoomError(
        f"outputs are stacked, so a list of them has one type, but output 0 is "
        f"{signature.types[types[0]]} and output {other} is {signature.types[types[other]]}; pass "
        "a list for each type, as in run(states, scores)"
    )
