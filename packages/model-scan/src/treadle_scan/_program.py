"""From loops to code: the order of the passes, and the code for each pattern of gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

from ._gradient import active_nodes, differentiate
from ._ir import Loop, Node
from ._ops import expand
from ._passes import (
    accumulate,
    history,
    hoist_invariants,
    hoist_sequences,
    in_place,
    merge_loops,
    simplify,
)
from ._runtime import NUMPY, Code, Library

PASSES = (
    "simplify",
    "hoist-invariants",
    "hoist-sequences",
    "accumulate",
    "merge-loops",
    "history",
    "in-place",
)

Stage = tuple[str, Callable[[Loop], list[str]]]
Notes = dict[str, list[str]]  # what each pass did
_BEFORE_GRADIENT: list[Stage] = [
    ("simplify", simplify.run),
    ("hoist-invariants", hoist_invariants.cut_weights),
]
_EACH_LOOP: list[Stage] = [
    ("simplify", simplify.mask_bits),
    ("simplify", simplify.run),
    ("simplify", simplify.move_scales),
    ("accumulate", accumulate.run),
    ("hoist-sequences", hoist_sequences.gather),
    ("hoist-invariants", hoist_invariants.run),
    ("hoist-sequences", hoist_sequences.run),
    ("hoist-invariants", hoist_invariants.lay_out),
    ("history", history.run),
    ("in-place", in_place.run),
]


class Compiled(NamedTuple):
    code: Code
    notes: Notes
    fixed: Sequence[int] = ()  # in a backward loop, the slots that its results belong to
    sequences: Sequence[int] = ()  # and those that its stacks belong to


class Program:
    """Loops that run as one, reading `slots` arrays between them."""

    def __init__(
        self, loops: Sequence[Loop], slots: int, off: frozenset[str], library: Library = NUMPY
    ) -> None:
        self._slots, self._off, self._library = slots, off, library
        self._notes: Notes = {}
        for loop in loops:
            loop.on_numpy = library.on_numpy
            self._apply(_BEFORE_GRADIENT, loop, self._notes)
        self._loop, self._merged = merge_loops.run(loops)
        self.outputs = len(self._loop.results) + len(self._loop.stacks)
        # `_kept` numbers what each forward loop holds for its backward loops.
        self._kept: dict[frozenset[int], list[Node]] = {}
        self._forward: dict[frozenset[int], Compiled] = {}
        self._backward: dict[tuple[frozenset[int], tuple[bool, ...]], Compiled] = {}

    def forward(self, wanted: frozenset[int]) -> Compiled:
        """`wanted` are the slots whose gradients may be asked for."""
        if wanted not in self._forward:
            loop = copy(self._loop)
            loop.kept = kept = list[Node]()
            if wanted:
                differentiate(self._loop, wanted, [True] * self.outputs, self._slots, kept)
            self._kept[wanted] = kept
            self._forward[wanted] = Compiled(*self._finish(loop, self._notes))
        return self._forward[wanted]

    def backward(self, wanted: frozenset[int], given: tuple[bool, ...]) -> Compiled:
        """`given` says which outputs have a gradient."""
        if (wanted, given) not in self._backward:
            self.forward(wanted)
            loop, *slots = differentiate(self._loop, wanted, given, self._slots, self._kept[wanted])
            unused = [f"dropped outputs with no gradient: {given.count(False)}"] * (not all(given))
            self._backward[wanted, given] = Compiled(
                *self._finish(loop, {"simplify": unused}), *slots
            )
        return self._backward[wanted, given]

    def slopes(self, wanted: frozenset[int]) -> tuple[list[bool], dict[int, list[bool]]]:
        """Which outputs depend on the wanted slots, and which operands of each opaque call."""
        loop, active = self._loop, active_nodes(self._loop, wanted)
        calls = {n.param: [arg in active for arg in n.args] for n in loop.extra if n.op == "call"}
        return [node in active for node in (*loop.results, *loop.stacks)], calls

    def explain(self, wanted: frozenset[int], which: str) -> str:
        """What each pass did, and the code. `which` goes in the titles."""
        loops = {"Forward": self.forward(wanted)}
        if wanted:
            loops["Backward"] = self.backward(wanted, (True,) * self.outputs)
        sections = []
        for title, (code, notes, *_) in loops.items():
            lines = [f"{title} loop{which}, in blocks of {code.block_size} steps"]
            for name in PASSES:
                did = "off" if name in self._off else "; ".join(notes.get(name, ()))
                lines.append(f"  {name + ':':18}{did or 'nothing to do'}")
            sections.append("\n".join([*lines, "", code.source]))
        return "\n\n".join(sections)

    def _finish(self, loop: Loop, earlier: Notes) -> tuple[Code, Notes]:
        notes = {name: list(lines) for name, lines in earlier.items()}
        notes["merge-loops"] = self._merged
        loop.on_numpy = self._library.on_numpy
        loop.may_overflow = any(node.op == "sigmoid" for node in loop.nodes())
        self._apply([("simplify", simplify.shorten_gates)], loop, notes)
        loop.rewrite(lambda old, new: expand(new))  # a copy, as the passes change the nodes
        self._apply(_EACH_LOOP, loop, notes)
        return Code(loop, self._library), notes

    def _apply(self, stages: list[Stage], loop: Loop, notes: Notes) -> None:
        for name, stage in stages:
            if name not in self._off:
                notes.setdefault(name, []).extend(stage(loop))
