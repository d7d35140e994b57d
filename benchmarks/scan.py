"""A GRU written from plain operations, forward and backward: scan against its peers.

Each contender runs the same nine-parameter GRU over 100 steps in float32 on one thread, sums the
squares of all the states, and gets the gradient of every parameter; the gradients are compared
first. PyTorch and the NumPy engine run it as a Python loop. JAX runs `jit(value_and_grad)` of
`lax.scan`, compiled beforehand. Treadle's time includes tracing the step, as every call does.

"NumPy's kernels" are only the matrix products, `exp` and `tanh` that the GRU needs, hoisted as far
as they can be and written into buffers, with no other arithmetic: a floor for code on NumPy.

The first call is timed in this process before any other scan has run, less a later call's time.
Growth is the time a step at 10,000 steps over that at 100 and at 1,000.
"""

import harness  # isort: skip  (first: it sets the threads)

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle_numpy import Parameter
from treadle_numpy import functions as F
from treadle_scan import scan

harness.pin()
BARS = {(8, 32): (0.2, 1.0), (32, 128): (0.45, 1.0)}
Gradients = Callable[[], list[Any]]


def gru(weights: Any, sigmoid: Any, tanh: Any) -> Any:
    wz, wr, wn, uz, ur, un, bz, br, bn = weights

    def step(h: Any, x: Any) -> tuple[Any, Any]:
        z = sigmoid(x @ wz + h @ uz + bz)
        r = sigmoid(x @ wr + h @ ur + br)
        candidate = tanh(x @ wn + (r * h) @ un + bn)
        h = (1 - z) * h + z * candidate
        return h, h

    return step


def problem(batch: int, size: int, steps: int) -> tuple[list[Any], Any, Any]:
    rng = np.random.default_rng(0)
    shapes = [(size, size)] * 6 + [(size,)] * 3
    weights = [rng.normal(0, size**-0.5, shape).astype(np.float32) for shape in shapes]
    xs = rng.normal(size=(steps, batch, size)).astype(np.float32)
    return weights, np.zeros((batch, size), np.float32), xs


def plain_loop(step: Any, h: Any, xs: Any, stack: Any) -> Any:
    ys = []
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return stack(ys)


def with_treadle(weights: list[Any], h: Any, xs: Any, scanned: bool = True) -> Gradients:
    parameters = [Parameter(w) for w in weights]
    step = gru(parameters, F.sigmoid, F.tanh)

    def run() -> list[Any]:
        for p in parameters:
            p.grad = None
        ys = scan(step, h, xs)[1] if scanned else plain_loop(step, h, xs, F.stack)
        F.square(ys).sum().backward()
        return [p.grad for p in parameters]

    return run


def with_torch(weights: list[Any], h: Any, xs: Any) -> Gradients:
    import torch

    torch.set_num_threads(harness.THREADS)
    parameters = [torch.tensor(w, requires_grad=True) for w in weights]
    step, h, xs = gru(parameters, torch.sigmoid, torch.tanh), torch.tensor(h), torch.tensor(xs)
    return lambda: list(
        torch.autograd.grad(plain_loop(step, h, xs, torch.stack).square().sum(), parameters)
    )


def with_jax(weights: list[Any], h: Any, xs: Any) -> Gradients:
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, h: Any, xs: Any) -> Any:
        return jnp.square(jax.lax.scan(gru(weights, jax.nn.sigmoid, jnp.tanh), h, xs)[1]).sum()

    compiled, arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put((weights, h, xs))
    return lambda: jax.block_until_ready(compiled(*arguments))[1]


def kernels(weights: list[Any], h: Any, xs: Any) -> Callable[[], None]:
    w, rows = weights[0], xs.reshape(-1, xs.shape[-1])
    whole, one, gradient = np.empty_like(rows), np.empty_like(h), np.empty_like(w)

    def run() -> None:
        for _ in range(3):
            rows.dot(w, whole)
        for x in xs:
            for function in (np.exp, np.exp, np.tanh):  # each gate's product, forward and back
                function(x.dot(w, one), one)
                x.dot(w, one)
        for _ in range(6):
            rows.T.dot(whole, gradient)

    return run


def repeated(run: Callable[[], object], times: int) -> Callable[[], float]:
    return harness.timed(lambda: [run() for _ in range(times)], per=times)


def main() -> None:
    first = harness.timed(with_treadle(*problem(8, 32, 100)))
    extra = first() - first()

    rows = []
    for (batch, size), (torch_bar, jax_bar) in BARS.items():
        given = problem(batch, size, 100)
        runs = {
            "scan": with_treadle(*given),
            "loop": with_treadle(*given, scanned=False),
            "torch": with_torch(*given),
            "jax": with_jax(*given),
        }
        for run in runs.values():
            for ours, theirs in zip(runs["scan"](), run(), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(ours).max())
        timed = {**runs, "kernels": kernels(*given)}
        times = harness.race({k: repeated(run, 64 // batch) for k, run in timed.items()}, 9)
        ours = times["scan"]
        rows.append(
            [
                f"batch {batch}, size {size}",
                *map(harness.seconds, times.values()),
                harness.bar(ours / times["torch"], at_most=torch_bar),
                harness.bar(ours / times["jax"], at_most=jax_bar),
            ]
        )
    header = ["GRU, 100 steps", "scan", "NumPy engine loop", "PyTorch loop", "`jax.lax.scan`"]
    harness.table([*header, "NumPy's kernels", "scan / PyTorch", "scan / JAX"], rows)

    lengths = (100, 1_000, 10_000)
    times = harness.race(
        {str(n): repeated(with_treadle(*problem(8, 32, n)), 10_000 // n) for n in lengths}, 5
    )
    each = [times[str(n)] / n for n in lengths]
    harness.table(
        ["First call, extra seconds", *(f"A step of {n:,}" for n in lengths), "Growth"],
        [
            [
                harness.bar(extra, at_most=0.1),
                *map(harness.seconds, each),
                f"{each[2] / each[0]:.2f} and {each[2] / each[1]:.2f}",
            ]
        ],
    )


if __name__ == "__main__":
    main()
