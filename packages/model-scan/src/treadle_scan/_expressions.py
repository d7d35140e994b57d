"""The NumPy expression for one node, at one step or for a block of `n` steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ._ir import ELEMENTWISE, UFUNCS, Node, Place
from ._ops import Ranges

Expression = Callable[[Node, Sequence[str], str | None], str]
_REDUCERS = {"sum": "add", "max": "maximum", "min": "minimum"}


def shape_text(shape: Sequence[int | str], block: bool = False) -> str:
    sizes = [*["n"] * block, *map(str, shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def _key(ranges: Ranges) -> str:
    cuts = [f"{a}:{b if b >= 0 else ''}{f':{step}' * (step != 1)}" for a, b, step in ranges]
    return f"[..., {', '.join(cuts)}]"


def expression(node: Node, names: Sequence[str], out: str | None) -> str:
    """`names` are the operands'. In a block, all but those computed once have a time axis."""
    op, param, args = node.op, node.param, list(names)
    block = node.place in (Place.BEFORE, Place.AFTER)
    timed = [block and arg.place is not Place.ONCE for arg in node.args]
    shape, into = shape_text(node.shape, block), f", {out}" if out else ""
    if op in ELEMENTWISE or op in ("broadcast", "copy"):
        for i, arg in enumerate(node.args):
            if timed[i] and (missing := len(node.shape) - len(arg.shape)):
                args[i] += f"[:{', None' * missing}]"
    if op in UFUNCS:
        named = f", out={out}" if out and op in ("maximum", "minimum") else into
        return f"{op}({', '.join(args)}{named})"
    x = args[0] if args else ""
    match op:
        case "where":
            return f"where({', '.join(args)})"
        case "cast":
            return f"{x}.astype({node.dtype.name!r})"
        case "bits":
            return f"{x}.view({node.dtype.name}_)"
        case "reshape":
            return f"{x}.reshape({shape})"
        case "transpose":
            return f"{x}.transpose({shape_text([0] * block + [a + block for a in param])})"
        case "broadcast":
            return f"broadcast_to({x}, {shape})"
        case "copy":
            return f"{out}[...] = {x}" if out else f"spread({x}, {shape})"
        case "identity":
            return f"identity({node.shape[0]}, {node.dtype.name}_)"
        case "order":
            return f"row_order{param}"
        case "shuffle":
            return f"{x}.take({args[1]}, 0, {out}, 'clip')"  # which, unlike 'raise', needs no copy
        case "row_dots":
            return f"vecdot({x}, {args[1]}{into}, keepdims=True)"
        case "index":
            return f"{x}{_key(param)}"
        case "row":
            return f"{x}[{':, ' * block}{param}]"
        case "pad":
            return f"pad({x}, {shape}, s_{_key(param)})"
        case "concat":
            for i, arg in enumerate(node.args):
                if block and not timed[i]:
                    args[i] = f"broadcast_to({args[i]}, {shape_text(arg.shape, True)})"
            return f"concatenate(({', '.join(args)},), {param}{into})"
        case "sum" | "max" | "min":
            return f"{_REDUCERS[op]}.reduce({x}, {param}, None, {out}, True)"
        case "softmax" | "log_softmax":
            return f"{op}({x}, {param}{into})"
        case "matmul":
            return _product(node, x, args[1], timed, out)
        case "add_up":
            return f"{x}.dot({args[1]}, {out})"
        case "take":
            return f"take({x}, {args[1]}, {param})"
        case "scatter":
            return f"add_rows(zeros({shape}, {node.dtype.name!r}), {x}, {args[1]})"
        case "pick":
            return f"{x}.results[{param}]"
        case "call":
            # The callee may hold on to what it is given, so it never gets a buffer.
            given = [
                a if n.op == "input" else f"array({a})"
                for n, a in zip(node.args, args, strict=True)
            ]
            return f"run.calls[{param}]({', '.join(given)})"
        case "pointwise" | "slope":
            return f"run.calls[{param}].{op}(array({x}))"
        case "pull":
            grads = ", ".join(f"{i}: array({g})" for i, g in zip(param, args[1:], strict=True))
            return f"{x}.pull({{{grads}}})"
    raise AssertionError(f"{op} has no expression")


def _product(node: Node, a: str, b: str, timed: list[bool], out: str | None) -> str:
    into, inner = f", {out}" if out else "", node.args[0].shape[-1]
    if inner == 1:
        return f"multiply({a}, {b}{into})"
    if len(node.shape) > 2 or timed[1]:
        return f"matmul({a}, {b}{into})"
    if not timed[0]:
        return f"{a}.dot({b}{into})"  # the method costs half of what the function does
    rows, columns = f"n * {node.shape[0]}", node.shape[1]
    into = into and f"{into}.reshape({rows}, {columns})"
    return f"{a}.reshape({rows}, {inner}).dot({b}{into}).reshape({shape_text(node.shape, True)})"
