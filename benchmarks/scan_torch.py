"""Custom cells in PyTorch, forward and backward: scan against the eager loop and its peers.

Each contender runs a GRU from plain operations, or an LSTM with three `layer_norm`s, over 100 steps
in float32 on one thread, sums the squares of all the states, and gets the gradient of every weight;
the gradients are compared first. Scan's time includes tracing, as every call does. The peers are
`torch.compile` on the step, TorchScript on the whole loop, and PyTorch's experimental `scan` under
`torch.compile`. "Device path" is the code that scan runs on other devices, here on the CPU.

A compile time is that of the first three calls, with an empty cache on disk, less the quickest of
three more runs of three.
Memory is the growth of the peak resident size in a fresh process's first call, at 1,000 steps.
At the small size, a time is the mean of four calls in a row, so that no contender pays for the
caches and the heap that the one before it left.

Compiling the peers takes most of the run: `BENCH_PEERS=0` leaves them out. The best peer is the
quickest of the three with default options. PyTorch's scan also runs with Inductor's `cpp_wrapper`,
which moves its loop to C++, and that has a ratio of its own.
"""

import harness  # isort: skip  (first: it sets the threads)

import multiprocessing
import os
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from treadle_scan import scan
from treadle_scan._torch import libraries

harness.pin()
BARS = {(8, 32): (0.2, 0.4), (32, 128): (0.6, 0.7)}
PEERS = os.environ.get("BENCH_PEERS")
CPP = "with `cpp_wrapper`"
Run = Callable[[], Any]


def gru(w: list[Tensor], state: list[Tensor], x: Tensor) -> list[Tensor]:
    h = state[0]
    z = torch.sigmoid(x @ w[0] + h @ w[3] + w[6])
    r = torch.sigmoid(x @ w[1] + h @ w[4] + w[7])
    candidate = torch.tanh(x @ w[2] + (r * h) @ w[5] + w[8])
    return [(1 - z) * h + z * candidate]


def lstm(w: list[Tensor], state: list[Tensor], x: Tensor) -> list[Tensor]:
    h, c = state
    read = F.layer_norm(x @ w[0], w[2].shape, w[2], w[3])
    own = F.layer_norm(h @ w[1], w[4].shape, w[4], w[5])
    i, f, g, o = (read + own).chunk(4, 1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return [torch.sigmoid(o) * torch.tanh(F.layer_norm(c, w[6].shape, w[6], w[7])), c]


def problem(cell: Any, batch: int, size: int, steps: int) -> tuple[Any, ...]:
    torch.manual_seed(0)
    shapes = [(size, size)] * 6 + [(size,)] * 3
    if cell is lstm:
        shapes = [(size, 4 * size)] * 2 + [(4 * size,)] * 4 + [(size,)] * 2
    weights = [torch.randn(shape) * size**-0.5 for shape in shapes]
    for gain in weights[2::2] if cell is lstm else ():
        gain += 0.5
    state = [torch.zeros(batch, size) for _ in range(1 + (cell is lstm))]
    return [w.requires_grad_() for w in weights], state, torch.randn(steps, batch, size)


def looped(cell: Any) -> Any:
    def loop(w: list[Tensor], state: list[Tensor], xs: Tensor) -> Tensor:
        ys = []
        for x in xs.unbind(0):
            state = cell(w, state, x)
            ys.append(state[0])
        return torch.stack(ys)

    return loop


def scanned(cell: Any, scan: Any = scan, copy: Any = lambda x: x) -> Any:
    def loop(w: list[Tensor], state: list[Tensor], xs: Tensor) -> Any:
        def step(state: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
            h, *others = cell(w, state, x)
            return [h, *map(copy, others)], copy(h)

        return scan(step, state, xs)[1]

    return loop


def device_path(cell: Any) -> Any:
    library = libraries.OnDevice(torch.device("cpu"))
    return mock.patch.object(libraries, "library_for", lambda _: library)(scanned(cell))


def peers(cell: Any) -> dict[str, Callable[[], Any]]:
    from torch._higher_order_ops.scan import scan as theirs

    def compiled(**options: bool) -> Any:
        # It refuses a carry that is also an output, or that the backward pass saves.
        loop = scanned(cell, theirs, torch.clone)
        return torch.compile(loop, dynamic=False, fullgraph=True, options=options)

    torch.compiler.reset()
    return {
        "`torch.compile`": lambda: looped(torch.compile(cell, dynamic=False)),
        "TorchScript": lambda: torch.jit.script(looped(cell)),
        "PyTorch's scan": compiled,
        CPP: lambda: compiled(cpp_wrapper=True),
    }


def gradients(loop: Any, given: tuple[Any, ...]) -> Run:
    return lambda: torch.autograd.grad(loop(*given).square().sum(), given[0])


def repeated(run: Run, times: int) -> Callable[[], float]:
    return harness.timed(lambda: [run() for _ in range(times)], per=times)


def built(make: Callable[[], Any], given: tuple[Any, ...]) -> tuple[Run, float]:
    start = harness.clock()
    run = gradients(make(), given)
    thrice = harness.timed(lambda: [run() for _ in range(3)])
    thrice()
    first = harness.clock() - start
    return run, first - min(thrice() for _ in range(3))


def peak(cell: Any, size: tuple[int, int], ours: bool) -> float:
    def resident(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3

    loop = scanned(cell) if ours else looped(cell)
    gradients(loop, problem(cell, 2, 4, 3))()  # loads the libraries' code
    run = gradients(loop, problem(cell, *size, 1000))
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before


def main() -> None:
    cases = [(cell, size) for cell in (gru, lstm) for size in BARS]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        peaks = [pool.starmap(peak, [(*case, True), (*case, False)], 1) for case in cases]
    speeds, waits = [], []
    for (cell, size), (our_peak, their_peak) in zip(cases, peaks, strict=True):
        given, label = problem(cell, *size, 100), f"{cell.__name__.upper()}, {size[0]} × {size[1]}"
        others = peers(cell) if PEERS != "0" else {}
        runs, compiling = {"eager": gradients(looped(cell), given)}, {}
        wanted = runs["eager"]()
        for name, make in {"scan": lambda cell=cell: scanned(cell), **others}.items():
            try:
                runs[name], compiling[name] = built(make, given)
            except Exception as error:
                if name == "scan":
                    raise
                print(f"{name} failed on {label}: {str(error).splitlines()[0]}\n")
        runs["device path"] = gradients(device_path(cell), given)
        for run in runs.values():
            for a, b in zip(run(), wanted, strict=True):
                torch.testing.assert_close(a, b, rtol=0, atol=1e-3 * float(b.abs().max()))
        times = harness.race({name: repeated(run, 32 // size[0]) for name, run in runs.items()}, 7)
        best = min((times[name] for name in others.keys() & times.keys() - {CPP}), default=None)
        names = ["eager", "scan", "device path", *others]
        speeds.append(
            [
                label,
                *(harness.seconds(times[name]) if name in times else "fails" for name in names),
                harness.bar(times["scan"] / times["eager"], at_most=BARS[size][0]),
                harness.bar(times["scan"] / best, at_most=BARS[size][1]) if best else "",
                harness.bar(times["scan"] / times[CPP]) if CPP in times else "",
            ]
        )
        waits.append(
            [
                label,
                harness.bar(compiling["scan"], at_most=0.2),
                *(f"{compiling[name]:.1f}" if name in compiling else "fails" for name in others),
                f"{our_peak:.0f} MB",
                harness.bar(our_peak / their_peak, at_most=1.0),
            ]
        )
    harness.table(
        ["Batch × size", *names, "scan / eager", "scan / best peer", "scan / `cpp_wrapper`"], speeds
    )
    harness.table(
        ["Seconds to compile", "scan", *others, "scan's memory", "over the loop's"], waits
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        main()
