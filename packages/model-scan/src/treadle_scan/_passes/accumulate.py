"""Turn a product that is added up over the steps into one product after the loop.

Weight gradients are of this form. So are those of biases and embeddings, which go the same way.
"""

from __future__ import annotations

from collections import Counter
from functools import reduce

from .. import _ops as ops
from .._ir import Loop, Node, Users, Varies

_LARGE = 16_384  # holding every step's term costs more than adding a large one up in place


def run(loop: Loop) -> list[str]:
    users = loop.users()
    done: Counter[str] = Counter()
    totals: dict[int, list[Node]] = {}
    for k, carry in list(loop.carries.items()):
        states = [node for node in users if node.op == "state" and node.param == k]
        terms = _terms(carry.next, users)
        if len(states) != 1 or states[0] not in terms or len(users[states[0]]) != 1:
            continue
        moved = [(term, term is not states[0] and _total(term, users)) for term in terms]
        totals[k] = [total for _, total in moved if total]
        done.update((t.args[0] if t.op == "reshape" else t).op for t in totals[k])
        left = [term for term, total in moved if not total]
        if len(left) > 1:
            loop.carries[k] = carry._replace(next=reduce(ops.add, left))
        else:
            totals[k].append(loop.carries.pop(k).first)

    def whole(final: Node) -> Node:
        parts = totals[final.param] + [final] * (final.param in loop.carries)
        return reduce(ops.add, [part for part in parts if not _is_zero(part)])

    ends = {node: whole(node) for node in users if node.op == "final" and node.param in totals}
    for node in loop.nodes():
        node.args = tuple(ends.get(arg, arg) for arg in node.args)
    loop.results = [ends.get(node, node) for node in loop.results]
    names = {"total": "sums", "total_product": "products", "total_rows": "sums of rows"}
    return [f"{names[op]} taken after the loop: {count}" for op, count in done.items()]


def _sums(node: Node, users: Users) -> list[Node]:
    """The additions that make up `node`, and that nothing else reads."""
    sums, todo = [], [node]
    while todo:
        each = todo.pop()
        alike = all((arg.shape, arg.dtype) == (node.shape, node.dtype) for arg in each.args)
        if each.op == "add" and len(users[each]) == 1 and alike:
            sums.append(each)
            todo += each.args
    return sums


def _terms(node: Node, users: Users) -> list[Node]:
    sums = _sums(node, users)
    inner = set(sums)
    return [arg for each in sums for arg in each.args if arg not in inner]


def _is_zero(node: Node) -> bool:
    node = node.args[0] if node.op == "broadcast" else node
    return node.op == "literal" and node.param == 0


def _total(term: Node, users: Users) -> Node | None:
    """The sum of `term` over the steps, if that is better taken afterwards."""
    if term.varies is Varies.NEVER or not term.is_float:
        return None
    if len(users[term]) == 1 and all(arg.varies for arg in term.args):
        if term.op == "reshape":
            inner = _total(term.args[0], users)
            return inner and ops.reshape(inner, term.shape)
        if term.op == "matmul" and term.args[0].shape[:-2] == term.args[1].shape[:-2]:
            return Node("total_product", term.args, term.shape, term.dtype)
        if term.op == "scatter":
            return Node("total_rows", term.args, term.shape, term.dtype)
        if term.op == "sum" and term.args[0].size <= _LARGE // 4:
            return Node("total", term.args, term.shape, term.dtype)
    return Node("total", (term,), term.shape, term.dtype) if term.size <= _LARGE else None
