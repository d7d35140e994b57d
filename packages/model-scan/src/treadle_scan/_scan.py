"""`scan`, and the ways to steer and to inspect it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

import numpy as np

from treadle import ConfigError
from treadle_numpy import Variable
from treadle_numpy import functions as F
from treadle_numpy.extend import as_variable, is_recording

from ._arguments import Arguments, Scan, arguments_of
from ._node import ScanNode
from ._passes import merge_loops
from ._program import PASSES
from ._tracing import Traced
from ._trees import leaves, refill

_off: ContextVar[frozenset[str]] = ContextVar("passes that are off", default=frozenset())


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any,
    *,
    length: int | None = None,
    reverse: bool = False,
    until: Callable[[Any], Any] | None = None,
    truncate_gradient: int | None = None,
) -> tuple[Any, Any]:
    """Run a recurrence along the first axis of `xs`, faster than a Python loop would.

    It gives the result and the gradients of `for x in xs: carry, y = step(carry, x)`. The step is
    traced, so its Python code runs only once or twice, and generated code runs the loop. A PyTorch
    step that cannot be traced runs as a plain loop, and `explain` says why.

    Args:
        step: A function of `(carry, x)` that returns `(carry, y)`. It may call modules, and use
            parameters and other variables from outside.
        carry: The first state. Like `xs` and `y`, it is a PyTorch tensor or a NumPy array, any
            nesting of them in tuples, lists and dicts, or None. The step must keep its structure,
            shapes and dtypes.
        xs: The inputs, with time as the first axis.
        length: The number of steps. It is needed only when there are no `xs`.
        reverse: Whether to start from the last `x`. `ys` still lines up with `xs`.
        until: A function of the new carry that returns one boolean. The loop stops after the first
            step that makes it true, and `ys` includes that step.
        truncate_gradient: If given, the gradient goes back through only this many of the last steps
            that ran. Earlier inputs get a gradient of zero, and earlier outputs pass none back.

    Returns:
        The last carry, and `ys`: each step's `y`, stacked along a new first axis.

    Example:
        >>> total, sums = scan(lambda total, x: (total + x, total + x), 0.0, np.arange(4.0))
        >>> total.item(), sums.data.tolist()
        (6.0, [0.0, 1.0, 3.0, 6.0])
    """
    options: Any = {"length": length, "reverse": reverse, "until": until}
    return scan_all(Scan(step, carry, xs, truncate_gradient=truncate_gradient, **options))[0]


def scan_all(*scans: Scan) -> list[tuple[Any, Any]]:
    """Run several independent scans, as one loop where that is possible.

    Args:
        *scans: One `Scan` for each loop.

    Returns:
        The `(carry, ys)` of each.

    Example:
        >>> step, xs = lambda total, x: (total + x, total + x), np.arange(3.0)
        >>> (_, ahead), (_, back) = scan_all(Scan(step, 0.0, xs), Scan(step, 0.0, xs, reverse=True))
        >>> ahead.data.tolist(), back.data.tolist()
        ([0.0, 1.0, 3.0], [3.0, 3.0, 2.0])
    """
    given = _arguments(scans)
    if _on_tensors(given):
        from ._torch import front

        return front.scan_all(given, _off.get())
    loops = [Traced(each) for each in given]
    found: dict[int, tuple[Any, Any]] = {}
    for group in _groups(loops):
        members = [loops[i] for i in group]
        if not members[0].length:
            found.update((i, _without_steps(loops[i])) for i in group)
            continue
        node = ScanNode(members, _off.get())
        outputs = iter(node.apply([x for loop in members for x in loop.inputs]))
        carries = [refill(loop.scan.carry, outputs) for loop in members]
        stacked = []
        for i, loop, carry in zip(group, members, carries, strict=True):
            found[i] = carry, refill(loop.y, outputs)
            stacked.append(dict(zip(loop.reported, outputs, strict=False)))
        for loop, reported in zip(members, stacked, strict=True):
            seen = dict(zip(loop.seen, islice(outputs, len(loop.seen)), strict=True))
            _pass_on(loop, reported, seen, node.steps)
    return [found[i] for i in range(len(loops))]


def _arguments(scans: Sequence[Scan]) -> list[Arguments]:
    for each in scans:
        if not isinstance(each, Scan):
            raise ConfigError(
                f"give each loop as Scan(step, carry, xs), not a {type(each).__name__}"
            )
    return [arguments_of(each) for each in scans]


def _on_tensors(scans: Sequence[Arguments]) -> bool:
    if (torch := sys.modules.get("torch")) is None:
        return False
    given = ({**leaves(each.carry, "carry"), **leaves(each.xs, "xs")} for each in scans)
    kinds = {any(isinstance(x, torch.Tensor) for x in each.values()) for each in given}
    if len(kinds) > 1:
        raise ConfigError(
            "scan_all: some loops have PyTorch tensors in their carry or xs, and some have none; "
            "give tensors to all of them, or run them separately"
        )
    return True in kinds


def _groups(loops: Sequence[Traced]) -> list[list[int]]:
    if len(loops) == 1 or "merge-loops" in _off.get():
        return [[i] for i in range(len(loops))]
    facts = [
        merge_loops.Facts(x.length, x.scan.truncate_gradient, bool(x.scan.until), x.effects)
        for x in loops
    ]
    return merge_loops.groups(facts)


def _without_steps(loop: Traced) -> tuple[Any, Any]:
    empty = (as_variable(np.empty((0, *y.shape), y.dtype)) for y in loop.ys)
    return refill(loop.scan.carry, iter(loop.inputs)), refill(loop.y, empty)


def _pass_on(
    loop: Traced, reported: dict[int, Variable], seen: dict[int, Variable], steps: int
) -> None:
    """Report and tag again what the step did, now with time as the first axis."""

    def stacked(value: Any, known: dict[int, Variable]) -> Any:
        if id(value) in known:
            return known[id(value)]
        array = isinstance(value, Variable | np.ndarray)
        return F.broadcast_to(value, (steps, *value.shape)) if array else value

    for values, observer, weight in loop.reports:
        assert loop.sinks.report is not None
        total = reported[id(weight)].sum() if id(weight) in reported else weight
        loop.sinks.report({k: stacked(v, reported) for k, v in values.items()}, observer, total)
    for value, show in loop.watched:
        show(stacked(value, seen))


@contextmanager
def without(*passes: str) -> Iterator[None]:
    """Switch off optimisations for the scans that start in a `with` block.

    Args:
        *passes: "tracing" makes a scan over tensors run as a plain loop, which has second
            derivatives. "all" switches off every pass. The names that `explain` shows switch off
            one pass each. Those names are for finding faults, and may change.

    Example:
        >>> with without("all"):
        ...     total, _ = scan(lambda total, x: (total + x, None), 0.0, np.ones(3))
        >>> total.item()
        3.0
    """
    for name in passes:
        if name not in ("all", "tracing", *PASSES):
            raise ConfigError.unknown("pass", name, ("all", *PASSES, "tracing"))
    token = _off.set(_off.get().union(passes, PASSES if "all" in passes else ()))
    try:
        yield
    finally:
        _off.reset(token)


def explain(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any,
    *,
    length: int | None = None,
    reverse: bool = False,
    until: Callable[[Any], Any] | None = None,
    truncate_gradient: int | None = None,
) -> str:
    """Describe how `scan` would run a loop, or say why it would run as a plain loop.

    The text shows what each pass did, and the generated code. Its form may change in any version.
    The backward loop in it is the one for a loss that uses every output.

    Args:
        step: As in `scan`. It is called, so its side effects happen.
        carry: As in `scan`.
        xs: As in `scan`.
        length: As in `scan`.
        reverse: As in `scan`.
        until: As in `scan`.
        truncate_gradient: As in `scan`.

    Example:
        >>> explain(lambda h, x: (h + x, None), 0.0, np.ones(3)).splitlines()[0]
        'Forward loop, in blocks of 128 steps'
    """
    options: Any = {"length": length, "reverse": reverse, "until": until}
    return explain_all(Scan(step, carry, xs, truncate_gradient=truncate_gradient, **options))


def explain_all(*scans: Scan) -> str:
    """Describe how `scan_all` would run these loops, as `explain` does for `scan`.

    Args:
        *scans: One `Scan` for each loop.

    Example:
        >>> loop = Scan(lambda h, x: (h + x, None), 0.0, np.ones(3))
        >>> explain_all(loop, loop).splitlines()[0]
        'Forward loop of scan 0 and 1, in blocks of 128 steps'
    """
    given = _arguments(scans)
    if _on_tensors(given):
        from ._torch import front

        return front.explain_all(given, _off.get())
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    drawn = generator.state
    loops = [Traced(each) for each in given]
    generator.state = drawn
    sections, off = [], _off.get()
    for group in _groups(loops):
        members = [loops[i] for i in group]
        program = ScanNode(members, off).program
        inputs = [x for loop in members for x in loop.inputs] if is_recording() else []
        wanted = frozenset(i for i, x in enumerate(inputs) if x.requires_grad)
        which = f" of scan {' and '.join(map(str, group))}" if len(loops) > 1 else ""
        sections.append(program.explain(wanted, which))
    return "\n\n".join(sections)
