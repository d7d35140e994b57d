"""What the benchmarks share: interleaved rounds, and a Markdown table of ratios beside their bars.

Import it before NumPy or a framework: it sets their threads. `BENCH_THREADS` (default 1) is how
many they get, and `BENCH_CLOCK=cpu` counts CPU time, for tuning on a busy machine.
"""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

THREADS = int(os.environ.get("BENCH_THREADS", "1"))
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[name] = str(THREADS)
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # where set, they slow NumPy down
    os.environ.pop(name, None)

clock = time.process_time if os.environ.get("BENCH_CLOCK") == "cpu" else time.perf_counter


def pin() -> None:
    """Keep this process on `THREADS` cores. JAX has no other limit on its threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-THREADS:])


def timed(function: Callable[[], object], per: float = 1) -> Callable[[], float]:
    """A contender that times one call of `function`, which does `per` units of work."""

    def contender() -> float:
        start = clock()
        function()
        return (clock() - start) / per

    return contender


def race(contenders: Mapping[str, Callable[[], float]], rounds: int = 9) -> dict[str, float]:
    """Each contender's median seconds. They take turns, after one round of warming up.

    A shared machine's speed drifts, so each time is taken as a ratio to the first contender's in
    the same round. The median ratio is then multiplied by that contender's median.
    """
    times = [[contender() for contender in contenders.values()] for _ in range(rounds + 1)][1:]
    first = statistics.median(each[0] for each in times)
    return {
        name: first * statistics.median(each[place] / each[0] for each in times)
        for place, name in enumerate(contenders)
    }


def seconds(value: float) -> str:
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value * scale:.3g} {unit}"


def bar(
    ratio: float, *, at_most: float | None = None, at_least: float | None = None, digits: int = 2
) -> str:
    """A ratio, with its bar and whether it meets it."""
    shown = f"{ratio:.{digits}f}"
    if at_most is not None:
        return f"{shown} (bar ≤ {at_most}: {'met' if ratio <= at_most else '**missed**'})"
    if at_least is not None:
        return f"{shown} (bar ≥ {at_least}: {'met' if ratio >= at_least else '**missed**'})"
    return shown


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
