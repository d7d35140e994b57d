"""The small network of the conformance suite, worked out by hand, and a run's other parts."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle import arrays
from treadle._engine.world import World
from treadle._plugins.specs import hookimpl

T = TypeVar("T")
Weights = dict[str, NDArray[Any]]
Batch = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
LR, MOMENTUM = 0.125, 0.5
SHAPES = {"l1/weight": (3, 5), "l1/bias": (5,), "l2/weight": (5, 2), "l2/bias": (2,)}


def initial(seed: int = 0) -> Weights:
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.5, shape).astype("float32") for name, shape in SHAPES.items()}


@dataclass(frozen=True)
class EngineCase:
    """Describes the network that `EngineConformance.standard` should build for one test.

    Args:
        weights: Float32 values for "l1/weight", "l1/bias", "l2/weight" and "l2/bias".
        noisy: Whether the network has dropout and a running mean.
        finish: Makes the loss from its terms, which are one of the engine's arrays.
        options: Keyword arguments for the updater: `accumulate`, `weight` and `clip_norm`.
        lr: The learning rate of SGD.
        momentum: Its momentum.

    Example:
        >>> EngineCase().weights["l1/weight"].shape
        (3, 5)
    """

    weights: Weights = field(default_factory=initial)
    noisy: bool = False
    finish: Callable[[Any], Any] = lambda terms: terms.sum()
    options: Mapping[str, Any] = field(default_factory=dict)
    lr: float = LR
    momentum: float = MOMENTUM


def dataset(count: int, *, masked: bool = False) -> Batch:
    """Inputs, targets, and a mask of the targets that count, as padding is masked in a text."""
    random = np.random.default_rng(count)
    x, y = random.normal(size=(count, 3)), random.normal(size=(count, 2))
    mask = np.ones((count, 2))
    if masked:
        mask[::3, 1] = mask[1::5, 1] = 0
    return x.astype("float32"), y.astype("float32"), mask.astype("float32")


def batches(data: Batch, size: int) -> list[Batch]:
    x, y, mask = data
    return [(x[i : i + size], y[i : i + size], mask[i : i + size]) for i in range(0, len(x), size)]


@dataclass(frozen=True)
class Pass:
    """The network on one batch, forward and backward."""

    l1: NDArray[Any]
    hidden: NDArray[Any]
    size: float
    loss: float
    gradients: Weights


def forward(weights: Weights, batch: Batch) -> Pass:
    x, y, mask = (part.astype("float64") for part in batch)
    l1 = x @ weights["l1/weight"] + weights["l1/bias"]
    hidden = np.tanh(l1)
    output = hidden @ weights["l2/weight"] + weights["l2/bias"]
    d_output = 2 * (output - y) * mask / mask.sum()
    d_l1 = d_output @ weights["l2/weight"].T * (1 - hidden**2)
    gradients = {"l1/weight": x.T @ d_l1, "l1/bias": d_l1.sum(0)}
    gradients |= {"l2/weight": hidden.T @ d_output, "l2/bias": d_output.sum(0)}
    loss = ((output - y) ** 2 * mask).sum() / mask.sum()
    return Pass(l1, hidden, (output**2).mean(), loss, gradients)


def descend(
    data: Sequence[Batch], change: Callable[[Weights], Weights] = dict
) -> tuple[Weights, list[Pass]]:
    """The weights after a step on each batch with its gradients changed, and each step's pass."""
    weights, passes = initial(), []
    velocity: dict[str, Any] = dict.fromkeys(weights, 0.0)
    for batch in data:
        passes.append(forward(weights, batch))
        for name, gradient in change(passes[-1].gradients).items():
            velocity[name] = MOMENTUM * velocity[name] + gradient
            weights[name] = weights[name] - LR * velocity[name]
    return weights, passes


def clipped(gradients: Weights, limit: float) -> Weights:
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    return {name: gradient * min(1, limit / norm) for name, gradient in gradients.items()}


def plugin(**hooks: Callable[..., Any]) -> Any:
    """A plugin whose hooks are these functions of the trainer, or of what their hook offers."""
    methods = {name: staticmethod(hookimpl(function)) for name, function in hooks.items()}
    return type("-".join(hooks), (), methods)()


def stored(state: Any, path: str = "state") -> Any:
    """`state` as it comes back from a file: arrays by their bits, and else only plain values."""
    if arrays.is_array(state):
        bits = arrays.to_bits(state)
        return arrays.from_bits(bits._replace(array=bits.array.copy()))
    if isinstance(state, Mapping):
        return {key: stored(value, f"{path}/{key}") for key, value in state.items()}
    if isinstance(state, list | tuple):
        items = [stored(value, f"{path}/{i}") for i, value in enumerate(state)]
        return getattr(type(state), "_make", type(state))(items)
    if not isinstance(state, int | float | str | bytes | None):
        raise AssertionError(f"{path} is a {type(state).__name__}, which only pickle could save")
    return state


class _ThreadWorld(World):
    def __init__(self, rank: int, slots: list[Any], barrier: threading.Barrier) -> None:
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def gather(self, value: T) -> list[T]:
        self._slots[self.rank] = value
        self._barrier.wait()
        values = copy.deepcopy(self._slots)  # as between processes, which share nothing
        self._barrier.wait()
        return values

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.sum(self.gather(array), axis=0)  # type: ignore[no-any-return]


def on_ranks(size: int, function: Callable[[World], T]) -> list[T]:
    """What `function` gives on each rank of a world of threads."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def run(rank: int) -> T:
        try:
            return function(_ThreadWorld(rank, slots, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()  # the cause, before what it did to the other ranks
    return [future.result() for future in futures]
