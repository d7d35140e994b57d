"""A loop as the source of one Python function, which takes a `_runtime.Run`.

The steps go in blocks: what was hoisted is computed for a block at a time, so it stays in the
cache and takes no more memory for a longer sequence. `x3` names a value at one step, `X3` the same
for the block's `n` steps, and `b3` its buffer. No text of the user's reaches the source.
"""

from __future__ import annotations

from collections.abc import Iterable

from ._expressions import Expression, shape_text
from ._ir import TOTALS, UFUNCS, VIEWS, Loop, Node, Place, is_dense, ordered
from ._passes.in_place import share, writes

_BLOCK_ELEMENTS, _FEWEST_STEPS, _MOST_STEPS = 131_072, 8, 128
_CONSTANT = 16_384  # up to this many elements, what is made of numbers alone is kept with the code
_OF_A_RUN = ("input", "pointwise", "slope")
_FLAT = ("add_up", "shuffle")  # these write into their result under another shape
_ADDERS = {"total": "add_steps", "total_product": "add_products", "total_rows": "add_rows"}


def emit(loop: Loop, expression: Expression) -> tuple[str, int]:
    """The source, and the number of steps in a block."""
    _settle(loop)
    writer = _Writer(loop, expression)
    return writer.source(), writer.size


def _settle(loop: Loop) -> None:
    """What is needed outside the steps is computed outside them, whichever passes ran."""
    outside = [carry.first for carry in loop.carries.values()] + loop.results
    outside += [node for node in loop.nodes() if node.place is Place.ONCE]
    for node in ordered(outside, lambda node: node.op not in TOTALS):
        if not node.varies:
            node.place = Place.ONCE


class _Writer:
    def __init__(self, loop: Loop, expression: Expression) -> None:
        self.expression = expression
        self.loop, self.nodes, self.users = loop, loop.nodes(), loop.users()
        self.number = {node: i for i, node in enumerate(self.nodes)}
        self.at = {place: [node for node in self.nodes if node.place is place] for place in Place}
        self.totals = [node for node in self.at[Place.END] if node.op in TOTALS]
        later = [arg for node in (*self.at[Place.AFTER], *self.totals) for arg in node.args]
        self.read_last = [carry.next for carry in loop.carries.values()]  # at a step's end
        self.read_last += [loop.until] if loop.until else []
        self.kept = set(loop.kept)
        if loop.whole_history:
            self.kept.update(node for node in self.nodes if node.op not in VIEWS)
        # The values of single steps that are wanted again when the block is done.
        self.stored = {n for n in (*later, *loop.stacks, *self.kept) if n.place is Place.STEP}
        wide = [*self.stored, *self.at[Place.BEFORE], *self.at[Place.AFTER]]
        largest = max((node.size for node in wide), default=1)
        self.size = min(max(_BLOCK_ELEMENTS // (largest or 1), _FEWEST_STEPS), _MOST_STEPS)

        self.setup: list[str] = []  # before the first block
        self.opening: list[str] = []  # before each block's steps
        self.walked: dict[str, str] = {}  # the loop's variables, and what each runs through
        self.ending: list[str] = []  # at the end of each step
        self.closing: list[str] = []  # after each block's steps
        self.outs: dict[Node, str] = {}  # where a node's result is written
        self.rows: dict[Node, str] = {}  # the list of a block's rows, where there is one
        # Values whose arrays exist before the steps run: always the same one (None), or a row
        # of a view of a block's buffer (the buffer's name, and the view of an array called `x`).
        self.homes: dict[Node, tuple[str, str] | None] = {}
        self.flat: dict[Node, str] = {}  # the names of results under their other shape
        self.ready = {n for n in self.nodes if n.op == "state"}  # what takes no line in a step
        self.buffers: set[str] = set()
        self.owners: dict[Node, Node] = {}  # the first node in each node's block buffer
        self.kept_owners: set[Node] = set()

    def one(self, node: Node) -> str:
        return f"s{node.param}" if node.op in ("state", "final") else f"x{self.number[node]}"

    def many(self, node: Node) -> str:
        return self.one(node) if node.place is Place.ONCE else f"X{self.number[node]}"

    def writes(self, node: Node) -> bool:
        return self.loop.in_place and writes(node)

    def buffer(self, name: str, like: Node, kept: bool, rows: int | None) -> str:
        if name not in self.buffers:
            self.buffers.add(name)
            shape = shape_text(like.shape if rows is None else (rows, *like.shape))
            taken = f"take({shape}, {like.dtype.name}_){'.array' * (rows is None)}"
            lines, lease = (self.opening, "block.lease") if kept else (self.setup, "run.lease")
            lines.append(f"{name} = {lease}.{taken}")
        return name

    def block_buffer(self, node: Node) -> str:
        owner = self.owners.get(node, node)
        # One row more than is needed, so that the pool can swap it with a carry's.
        name = self.buffer(f"b{self.number[owner]}", node, owner in self.kept_owners, self.size + 1)
        self.rows[node] = f"{name}.rows"
        return name

    def walk(self, variable: str, rows: str) -> None:
        self.walked[variable] = f"{rows}[n - 1 :: -1]" if self.loop.backward else rows

    def line(self, node: Node) -> str:
        if node.op == "literal":
            return f"{self.one(node)} = array({node.param!r}, {node.dtype.name}_)"
        if node.op == "input":
            return f"{self.one(node)} = run.arrays[{node.param.at}]"
        if node.op == "sequence":
            steps = f"run.arrays[{node.param.at}][start : start + n]"
            return f"{self.many(node)} = ascontiguousarray({steps})"
        if node.op == "saved":
            self.rows[node] = f"r{self.number[node]}"
            return f"{self.many(node)}, {self.rows[node]} = block.values[{node.param}]"
        name = self.many if node.place in (Place.BEFORE, Place.AFTER) else self.one
        out, args = self.outs.get(node), [name(arg) for arg in node.args]
        if node in self.homes and node.op not in VIEWS:
            return self.expression(node, args, self.flat.get(node, out))
        if out and node.op in (*_FLAT, "copy"):
            out = f"({name(node)} := {out})"
            flat = f"{out}.reshape({_flat(node).shape})" if node.op in _FLAT else out
            return self.expression(node, args, flat)
        return f"{name(node)} = {self.expression(node, args, out)}"

    def house(self, node: Node, array: str) -> None:
        """The node is written into the same array at every step."""
        self.outs[node], self.homes[node] = array, None
        self.setup.append(f"{self.one(node)} = {array}")

    def overwrites(self, state: Node, new: Node) -> bool:
        """Whether nothing reads the carry's old value once its new one is being written."""
        position = self.number
        aliases = {state}
        for node in self.at[Place.STEP]:
            if node.op in VIEWS and node.args[0] in aliases:
                aliases.add(node)
        return all(
            user
            and user.place is Place.STEP
            and (
                position[user] < position[new] or (user is new and x is state and new.op in UFUNCS)
            )
            for x in aliases
            for user in self.users[x]
        )

    def plan_carries(self) -> set[Node]:
        """Returns the nodes that live in a carry's buffers."""
        loop, housed = self.loop, set[Node]()
        states = {node.param: node for node in self.nodes if node.op == "state"}
        for k, (first, new) in loop.carries.items():
            now, following, state = f"s{k}", f"t{k}", states.get(k)
            own = new.place is Place.STEP and new.op != "state" and new not in housed
            here = [node for node in (state, new if own else None) if node]
            housed.update(here)
            direct = own and self.writes(new)
            if not loop.in_place or self.stored.intersection(here):
                kept = not self.kept.isdisjoint(here)
                name = self.buffer(f"c{k}", first, kept, self.size + 1)
                self.setup.append(f"{now} = {self.one(first)}")
                start, end = ("n", "0") if loop.backward else ("0", "n")
                self.opening.append(f"{name}.rows[{start}][...] = {now}")
                for variable, node, shift in (
                    (now, state, 0),
                    (following, new if own else None, 1),
                ):
                    shifted = shift != loop.backward
                    self.walk(variable, f"{name}.rows{'[1:]' * shifted}")
                    if node in self.stored and node:
                        self.rows[node] = f"{name}.rows{'[1:]' * shifted}"
                        cut = "1 : n + 1" if shifted else ":n"
                        self.closing.append(f"{self.many(node)} = {name}.array[{cut}]")
                self.closing.append(f"{now} = {name}.rows[{end}]")
            else:
                self.buffer(now, first, False, None)
                self.setup.append(f"{now}[...] = {self.one(first)}")
                if direct and state and self.overwrites(state, new):
                    self.homes[state] = None
                    self.house(new, now)
                    continue
                self.buffer(following, first, False, None)
                self.ending.append(f"{now}, {following} = {following}, {now}")
            if direct:
                self.outs[new] = following
            else:
                self.ending.insert(0, f"{following}[...] = {self.one(new)}")
        return housed

    def plan_steps(self, housed: set[Node]) -> None:
        steps = self.at[Place.STEP]
        for node in steps:
            if node in self.stored and node not in housed:
                name = self.block_buffer(node)
                self.closing.append(f"{self.many(node)} = {name}.array[:n]")
                if self.writes(node):
                    self.outs[node] = row = self.one(node)
                    self.homes[node] = name, "x"
                else:
                    row = f"row{self.number[node]}"
                    self.ending.insert(0, f"{row}[...] = {self.one(node)}")
                self.walk(row, self.rows[node])
            elif node.op == "join":
                name = self.buffer(self.one(node), node, False, None)
                self.ready.add(node)
                self.homes[node] = None
                for i, part in enumerate(node.args):
                    self.outs[part], self.homes[part] = self.one(part), None
                    self.setup.append(f"{self.one(part)} = {name}[{i}].reshape({part.shape})")
        own = {node for node in steps if self.writes(node) and node not in self.outs}
        for node, owner in share(steps, own, [*self.stored, *self.read_last]).items():
            self.house(node, self.buffer(f"u{self.number[owner]}", node, False, None))

    def plan_views(self) -> None:
        """A view of an array that exists before the steps is made before them too."""
        for node in self.at[Place.STEP]:
            if node.op in _FLAT and node in self.homes:
                self.flat[node] = f"f{self.number[node]}"
                self.view(_flat(node), self.flat[node])
            elif node.op == "reshape" and not is_dense(node):
                continue  # it makes a copy
            elif node.op in VIEWS and node.args[0] in self.homes:
                self.view(node, self.one(node))
                self.ready.add(node)

    def view(self, node: Node, name: str) -> None:
        base = node.args[0]
        if (home := self.homes[base]) is None:
            self.homes[node] = None
            self.setup.append(f"{name} = {self.expression(node, [self.one(base)], None)}")
        else:
            for_block = node.with_args(node.args)
            for_block.place = Place.AFTER
            buffer, text = self.homes[node] = home[0], self.expression(for_block, [home[1]], None)
            self.walk(name, f"{buffer}.views({text!r}, lambda x, n: {text})")

    def share_blocks(self, housed: set[Node]) -> None:
        """A step may store its value in the row of a hoisted one that it has done with."""
        loop = self.loop
        order = [*self.at[Place.BEFORE], *self.at[Place.STEP], *self.at[Place.AFTER]]
        stored = self.stored - housed
        own = {n for n in order if self.writes(n) and (n.place is not Place.STEP or n in stored)}
        lasting = [*loop.stacks, *self.kept, *(arg for n in self.totals for arg in n.args)]
        self.owners = share(order, own, [*lasting, *self.read_last])
        self.kept_owners = {self.owners.get(node, node) for node in self.kept}

    def plan_blocks(self) -> None:
        read = [arg for node in self.at[Place.STEP] for arg in node.args] + self.read_last
        for node in (*self.at[Place.BEFORE], *self.at[Place.AFTER]):
            if self.writes(node):
                self.outs[node] = f"{self.block_buffer(node)}.array[:n]"
        self.opening += map(self.line, self.at[Place.BEFORE])
        for node in dict.fromkeys(read):
            if node.place is Place.BEFORE:
                self.walk(self.one(node), self.rows.get(node, f"rows_of({self.many(node)})"))

    def held(self, node: Node) -> str:
        values = self.many(node)
        if node.op in VIEWS and node.place is not Place.STEP:  # of a buffer, perhaps
            return f"(held := spread({values}, {values}.shape), rows_of(held))"
        rows = values if node.dtype.hasobject else self.rows.get(node, f"rows_of({values})")
        return f"({values}, {rows})"

    def source(self) -> str:
        loop = self.loop
        constants: dict[Node, str] = {}
        for node in self.at[Place.ONCE]:
            small = node.size <= _CONSTANT or node.op in VIEWS
            fixed = node.op not in _OF_A_RUN and all(arg in constants for arg in node.args)
            if loop.on_numpy and small and fixed:
                constants[node] = self.line(node)
            else:
                self.setup.append(self.line(node))
        for node in self.totals:
            self.setup.append(f"{self.one(node)} = zeros({node.shape}, {node.dtype.name}_)")
        housed = self.plan_carries()
        self.share_blocks(housed)
        self.plan_steps(housed)
        self.plan_views()
        self.plan_blocks()

        step = [self.line(node) for node in self.at[Place.STEP] if node not in self.ready]
        if loop.until:
            # It is read before the carries change places, as it may be one of them.
            step.append(f"done = bool({self.one(loop.until)})")
            self.ending += ["if done:", "    n = run.stop(i + 1)", "    break"]
            self.closing += [f"{x} = {x}[:n]" for x in map(self.many, self.at[Place.BEFORE])]
        step += self.ending
        variables = ", ".join(["i", *self.walked])
        header = f"for {variables}, in zip({', '.join(['range(n)', *self.walked.values()])}):"
        block = [*self.opening, *([header, *_indented(step)] if step else []), *self.closing]
        block += map(self.line, self.at[Place.AFTER])
        for node in self.totals:
            operands = ", ".join([self.one(node), *map(self.many, node.args)])
            block.append(f"{_ADDERS[node.op]}({operands})")
        if loop.stacks:
            block.append(f"run.give(start, n, [{', '.join(map(self.many, loop.stacks))}])")
        if loop.kept:
            block.append(f"block.values = [{', '.join(map(self.held, loop.kept))}]")

        ends = [node for node in self.at[Place.END] if node.op not in TOTALS | {"final"}]
        body = [
            *self.setup,
            "for block, start, n in run.blocks():",
            *_indented(block or ["pass"]),
            *map(self.line, ends),
            f"return [{', '.join(f'array({self.one(node)})' for node in loop.results)}]",
        ]
        title = f"def {'backward' if loop.backward else 'forward'}(run):"
        return "\n".join([*constants.values(), title, *_indented(body)])


def _flat(node: Node) -> Node:
    """The result of one of `_FLAT`, under the shape that it is written in."""
    shape = (node.size,) if node.op == "add_up" else (node.args[1].size, node.args[0].shape[1])
    return Node("reshape", (node,), shape, node.dtype)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
