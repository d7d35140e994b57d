"""A step on a model that the user has sharded. PyTorch moves the shards; this weighs the ranks."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import treadle
from treadle import ConfigError
from treadle_torch import _internals, _meshes, _ranks
from treadle_torch._dtensors import is_sharded, laid_like, local, whole
from treadle_torch._parts import Parts

_SAMPLE = 64  # numbers by which to recognise a shard


class Sharding:
    """`outside` are modules that the step runs and does not train, such as a teacher."""

    def __init__(self, world: treadle.World, parts: Parts, outside: Sequence[nn.Module]) -> None:
        self.world, self._parts = world, parts
        self._units = _meshes.units([*parts.roots.values(), *outside])
        self._averaged = _meshes.averaged_over(parts.roots.values())
        self._parameters = list(parts.parameters().values())
        self._unaveraged: list[tuple[Any, set[int]]] = []
        self._unchecked: dict[int, str] = {}
        self._weight = self._mean = 1.0  # this rank's in this step, and the mean over ranks
        self._total: Callable[[], Any] | None = None
        self._weighed = False  # the backward pass under way is of a loss that has its weight

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def begin(self, fresh: bool) -> None:
        """Make each copy of a part the first rank's, and find what FSDP does not average."""
        world, parameters, self._unaveraged = self.world, self._parts.parameters(), []
        if fresh:
            _warn_of_equal_shards(world, parameters)
        for group, tensors in _meshes.copies(world, parameters):
            _ranks.broadcast(world, list(map(local, tensors)), group)
            left = {id(p) for p in tensors if len(self._averaged.get(id(p), [0])) < world.data_size}
            self._unaveraged += [(group, left)] * bool(left)
        if world.data_size < world.size:
            self._unchecked = {id(p): name for name, p in parameters.items()}

    @contextmanager
    def running(self) -> Iterator[None]:
        """A block that runs the model. What it reports is whole, so that any rank can read it."""

        def report(values: Any, observer: Any, weight: Any) -> None:
            if isinstance(values, Mapping):
                values = {key: _plain(value) for key, value in values.items()}
            if outer.report is not None:
                outer.report(values, observer, _plain(weight))

        with treadle.intercept(report=report) as outer:
            yield
        self.reshard()

    @contextmanager
    def step(self, weight: float, equal: bool) -> Iterator[None]:
        """A block for one step. The other ranks' weights arrive during the forward pass."""
        self._weight = self._mean = weight
        if not equal and self.world.data_size > 1:
            self._total = self.world.start_sum(np.array([weight], float))
        try:
            with self.running():
                yield
        finally:
            self._weight, self._mean, self._total = 1.0, 1.0, None

    def _mean_weight(self) -> float:
        if self._total is not None:
            self._mean, self._total = float(self._total()[0]) / self.world.size, None
        return self._mean

    def _share(self) -> float:
        mean = self._mean_weight()
        return self._weight and self._weight / mean

    @contextmanager
    def weighing(self) -> Iterator[None]:
        """A block in which a plain backward pass is weighted too, as its gradients arrive."""
        hooked: set[int] = set()

        def weigh(grad: Tensor) -> Tensor:
            share = 1 if self._weighed else self._share()
            return grad if share == 1 else grad * share if share else torch.zeros_like(grad)

        def hook(parameters: Iterable[Tensor | None]) -> None:
            for each in parameters:
                if each is not None and each.requires_grad and id(each) not in hooked:
                    hooked.add(id(each))
                    hooks.enter_context(each.register_hook(weigh))  # type: ignore[no-untyped-call]

        def after_forward(unit: nn.Module, *_: Any) -> None:  # which makes the gathered ones
            hook(each.gathered for each in _internals.fsdp_parameters(unit))

        with ExitStack() as hooks:
            if self._total is not None:  # else all ranks weigh the same
                hook(p for p in self._parameters if id(p) not in self._averaged)
                for unit in self._parts.units:
                    hooks.enter_context(unit.register_forward_hook(after_forward))
            yield

    def backward(self, loss: Tensor, counts: bool, inputs: Sequence[Tensor] | None) -> None:
        """Go back through the model. With `inputs`, other parameters' gradients gain only zeros.

        FSDP takes a plain mean over ranks, so the loss is weighted here. A rank whose loss does
        not count must take part too. That may be a mean over nothing, so its NaNs are dropped.
        """
        share = self._share() if counts else 0
        kept = set(map(id, inputs or ())) if share else ()
        muted = (
            [] if share and inputs is None else [p for p in self._parameters if id(p) not in kept]
        )
        with ExitStack() as hooks:
            gathered, self._weighed = self._parts.gathered() if muted else {}, True
            hooks.callback(setattr, self, "_weighed", False)
            for parameter in (gathered.get(id(p), p) for p in muted):
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))  # type: ignore[no-untyped-call]
            (loss if share == 1 else loss * share).backward()  # type: ignore[no-untyped-call]

    def average(self, parameters: Sequence[Tensor]) -> float:
        """Average the gradients that FSDP has not, and return the ranks' mean weight."""
        for parameter in parameters:  # a sum over tensor-parallel ranks may be pending
            if id(parameter) not in self._averaged and is_sharded(parameter.grad):
                parameter.grad = laid_like(parameter.grad, parameter)
        if self._unchecked:
            self._check_copies(parameters)
        for group, ids in self._unaveraged:
            _ranks.average_gradients(self.world, [p for p in parameters if id(p) in ids], 1, group)
        return self._mean_weight()

    def _check_copies(self, parameters: Sequence[Tensor]) -> None:
        names = {id(p): self._unchecked.pop(id(p), None) for p in parameters}
        mine = {
            (name, self.world.data_rank, _meshes.place(p)): float(local(p.grad).abs().sum())
            for p in parameters
            if (name := names[id(p)]) and p.grad is not None and not p.grad.is_sparse
        }
        if not any(names.values()):
            return
        first: dict[Any, float] = {}
        for sizes in self.world.gather(mine):
            for key, size in sizes.items():
                other = first.setdefault(key, size)
                if abs(size - other) > 1e-2 * max(size, other) + 1e-6:
                    raise ConfigError(
                        f"the tensor-parallel ranks have copies of {key[0]}, but get different "
                        "gradients for it, so each has only a part of the true one. Put its "
                        "module in the parallel plan, as SequenceParallel does for a norm."
                    )

    @torch.no_grad()
    def clip(self, parameters: Sequence[Tensor], limit: float) -> None:
        """`clip_grad_norm_` takes only gradients that are all on one mesh."""
        grads = [(local(p.grad), _meshes.pieces(p.grad)) for p in parameters if p.grad is not None]
        if not grads:
            return
        dtype, size = torch.promote_types(grads[0][0].dtype, torch.float32), self.world.size
        # Each rank that has a copy of a part adds its share of that part's square.
        squares = [
            torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, dtype)).square()
            * (pieces / size)
            for grad, pieces in grads
        ]
        total = torch.stack(squares).sum()
        if isinstance(self.world, _ranks.TorchWorld):
            with _ranks.exchanging():
                dist.all_reduce(total, group=self.world.group_for(total))
        scale = (limit / (total.sqrt() + 1e-6)).clamp(max=1.0)
        for grad, _ in grads:
            grad.mul_(scale)


def _plain(value: Any) -> Any:
    return _internals.awaited(whole(value))


def _warn_of_equal_shards(world: treadle.World, parameters: Mapping[str, Tensor]) -> None:
    """On CPUs, each rank fills its shard from its own generator, which one seed makes the same."""
    samples = {}
    for name, parameter in parameters.items():
        if _meshes.pieces(parameter) > 1:
            sample = local(parameter).flatten()[:_SAMPLE].tolist()
            if len(set(sample)) > math.sqrt(_SAMPLE):
                samples[name, hash(tuple(sample))] = _meshes.place(parameter)
    first: dict[Any, Any] = {}
    for key, place in (item for each in world.gather(samples) for item in each.items()):
        if first.setdefault(key, place) != place and world.rank == 0:
            warnings.warn(
                f"different shards of {key[0]} hold the same random numbers, so its units start "
                "as copies of each other. Seed each shard's rank differently before you "
                "initialize a model that is already sharded.",
                treadle.TreadleWarning,
                stacklevel=2,
            )
            return
