"""`scan_all` and `explain_all` for tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

from .._arguments import Arguments
from .._passes import merge_loops
from .node import Loops
from .steps import Steps


def scan_all(scans: Sequence[Arguments], off: frozenset[str]) -> list[tuple[Any, Any]]:
    loops = [Steps(scan) for scan in scans]
    found: dict[Steps, tuple[Any, Any]] = {}
    for loop in loops:
        loop.trace(off)
        if loop.obstacle:
            found[loop] = loop.finish()
        elif loop.draws:  # at once, so that the next loop's draws come after its own
            found.update(_run([loop], off))
    for group in _groups([loop for loop in loops if loop not in found], off):
        found.update(_run(group, off))
    return [found[loop] for loop in loops]


def _run(group: list[Steps], off: frozenset[str]) -> dict[Steps, tuple[Any, Any]]:
    outputs = iter(Loops(group, off).run())
    records = [loop.record for loop in group if loop.record]
    carries = [list(islice(outputs, len(record.nexts))) for record in records]
    return {
        loop: loop.result(carry, list(islice(outputs, len(record.stacks))))
        for loop, record, carry in zip(group, records, carries, strict=True)
    }


def _groups(loops: list[Steps], off: frozenset[str]) -> list[list[Steps]]:
    if "merge-loops" in off or len({loop.device for loop in loops}) > 1:
        return [[loop] for loop in loops]
    facts = [
        merge_loops.Facts(x.length, x.scan.truncate_gradient, bool(x.scan.until) or x.draws, False)
        for x in loops
    ]
    return [[loops[i] for i in group] for group in merge_loops.groups(facts)]


def explain_all(scans: Sequence[Arguments], off: frozenset[str]) -> str:
    loops = [Steps(scan) for scan in scans]
    sections = []
    for i, loop in enumerate(loops):
        state = loop.random_state()
        loop.trace(off)
        loop.set_random_state(state)
        if loop.obstacle:
            which = f"Scan {i}" if len(loops) > 1 else "This scan"
            sections.append(f"{which} runs as a plain loop: {loop.obstacle}")
    for group in _groups([loop for loop in loops if not loop.obstacle], off):
        numbers = " and ".join(str(loops.index(loop)) for loop in group)
        merged = Loops(group, off)
        if names := [call.function.__name__ for call in merged.compiled.calls]:
            sections.append(f"Called through PyTorch at every step: {', '.join(names)}")
        which = f" of scan {numbers}" if len(loops) > 1 else ""
        sections.append(merged.compiled.program.explain(merged.wanted, which))
    return "\n\n".join(sections)
