"""Reorder sums and products, so that the parts which can be hoisted stand together.

`(x@W + h@U + b) / 2` becomes `(x@W + b) / 2 + h@(U/2)`, and `g*a - g*b` becomes `g * (a - b)`.
"""

from __future__ import annotations

from typing import NamedTuple

from .. import _ops as ops
from .._ir import Loop, Node, Varies


class _Term(NamedTuple):
    """`core` times the factors, which can be hoisted. So can a term with no core."""

    core: Node | None
    factors: tuple[Node, ...] = ()
    minus: bool = False


def regroup(loop: Loop, outside: Varies) -> None:
    """`outside` is the most that a value may vary and still be hoisted."""
    users = loop.users()
    sums: dict[Node, list[_Term]] = {}
    products: set[Node] = set()  # matrix products whose fixed factor can be scaled instead

    def rule(old: Node, node: Node) -> Node:
        if node.varies <= outside or node.varies is Varies.AT_END or not node.is_float:
            return node
        if node.op == "matmul" and len(users[old]) == 1 and not node.args[1].varies:
            products.add(node)
        if any(arg.dtype != node.dtype for arg in node.args):
            return node
        if node.op in ("add", "subtract") and any(not a.varies and not a.shape for a in node.args):
            return node  # in `1 - p + eps`, adding the numbers first would lose eps
        parts = [
            [_Term(None, (new,))] if new.varies <= outside else sums.get(arg, [_Term(new)])
            for arg, new in zip(old.args, node.args, strict=True)
        ]
        if node.op == "add":
            terms = parts[0] + parts[1]
        elif node.op in ("subtract", "negative"):
            terms = [*(parts[0] if len(parts) == 2 else ()), *map(_negated, parts[-1])]
        elif node.op == "multiply" and min(arg.varies for arg in node.args) <= outside:
            inner = int(node.args[0].varies <= outside)
            terms = _scaled(parts[inner], node.args[inner], node.args[1 - inner], products)
        else:
            return node
        terms = _collected(terms)
        # A user's difference may cancel, so in `x - h + eps` it is taken first, as written.
        cancels = not loop.backward and len(terms) > 1 and any(term.minus for term in terms)
        if len(users[old]) == 1 and len(terms) <= 16 and not cancels:
            sums[old] = terms
        return _built(terms, products)

    loop.rewrite(rule)


def _negated(term: _Term) -> _Term:
    return term._replace(minus=not term.minus)


def _scaled(terms: list[_Term], whole: Node, factor: Node, products: set[Node]) -> list[_Term]:
    # Only a literal is spread over a sum: with any other number, inf * (1 - 1) might be met.
    free = all(term.factors or term.core in products for term in terms)
    if len(terms) > 1 and not (free and factor.op == "literal"):
        return [_Term(whole, (factor,))]
    return [term._replace(factors=(*term.factors, factor)) for term in terms]


def _collected(terms: list[_Term]) -> list[_Term]:
    groups: dict[Node | None, list[_Term]] = {}
    for term in terms:
        groups.setdefault(term.core, []).append(term)
    collected = []
    for core, group in groups.items():
        if len(group) == 1 or not all(term.factors for term in group):
            collected += group
        else:
            total, minus = _signed_sum([(_product(term), term.minus) for term in group])
            collected.append(_Term(core, (total,), minus))
    return collected


def _product(term: _Term) -> Node:
    return ops.mul(*sorted(term.factors, key=lambda factor: factor.varies))


def _signed_sum(parts: list[tuple[Node, bool]]) -> tuple[Node, bool]:
    """Add up values, each perhaps to be negated, from the least varying to the most."""
    (total, minus), *rest = sorted(parts, key=lambda part: part[0].varies)
    for value, negative in rest:
        if negative == minus:
            total = ops.add(total, value)
        else:
            total, minus = ops.sub(*((value, total) if minus else (total, value))), False
    return total, minus


def _built(terms: list[_Term], products: set[Node]) -> Node:
    parts = []
    for term in terms:
        core, factor = term.core, _product(term) if term.factors else None
        if core and factor and core in products and factor.op == "literal":
            value = ops.matmul(core.args[0], ops.mul(core.args[1], factor))
        else:
            value = ops.mul(*filter(None, (core, factor)))
        parts.append((value, term.minus))
    total, minus = _signed_sum(parts)
    return ops.neg(total) if minus else total
