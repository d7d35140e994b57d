"""A step on a model that the user has sharded. PyTorch moves the shards; this weighs the ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import treadle
from treadle_torch import _internals, _meshes, _ranks, _shard_checks
from treadle_torch._dtensors import is_sharded, laid_like, local, whole
from treadle_torch._parts import Parts


class Sharding:
    """`outside` are modules that the step runs and does not train, such as a teacher."""

    def __init__(self, world: treadle.World, parts: Parts, outside: Sequence[nn.Module]) -> None:
        self.world, self._parts = world, parts
        self._units = _meshes.units([*parts.roots.values(), *outside])
        self._averaged = _meshes.averaged_over(parts.roots.values())
        self._parameters = list(parts.parameters().values())
        #: Each group of ranks with copies: their parameters' ids, and those that FSDP leaves out.
        self._copies: list[tuple[Any, set[int], set[int]]] = []
        self._direct: set[int] = set()  # FSDP's parameters that this step's loss has used itself
        self._uneven, self._buffer_checks = False, 0  # whether the ranks' weights may differ
        self._unchecked: dict[int, str] = {}
        self.route = _shard_checks.SameRoute(world, self._units if world.data_size > 1 else [])
        self._weight = self._mean = 1.0  # this rank's in this step, and the mean over ranks
        self._total: Callable[[], Any] | None = None
        self._weighed = False  # the backward pass under way is of a loss that has its weight

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def begin(self, fresh: bool) -> None:
        """Make each copy of a part the first rank's, and find what FSDP does not average."""
        world, parameters = self.world, self._parts.parameters()
        self._copies, self._buffer_checks = [], 2
        if fresh:
            _shard_checks.warn_of_equal_shards(world, parameters)
            _shard_checks.warn_of_empty_buffers(world, self._parts.roots, self._parts.given_weights)
        for group, tensors in _meshes.copies(world, parameters):
            _ranks.broadcast(world, list(map(local, tensors)), group)
            left = {id(p) for p in tensors if len(self._averaged.get(id(p), [0])) < world.data_size}
            self._copies.append((group, set(map(id, tensors)), left))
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

        with treadle.intercept(report=report) as outer, self.route.checked():
            yield
        self.reshard()

    @contextmanager
    def step(self, weight: float, equal: bool) -> Iterator[None]:
        """A block for one step. The other ranks' weights arrive during the forward pass."""
        self._weight = self._mean = weight
        self._uneven = not equal and self.world.data_size > 1
        self._direct.clear()
        if self._uneven:
            self._total = self.world._start_sum(np.array([weight], float))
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

        def gathered(unit: int) -> None:
            hook(each.gathered for each in _internals.fsdp_parameters(self._parts.units[unit]))

        with ExitStack() as hooks:
            if self._total is not None:  # else all ranks weigh the same
                hook(p for p in self._parameters if id(p) not in self._averaged)
                hooks.enter_context(_internals.after_gathering(self._parts.units, gathered))
            yield

    def backward(self, loss: Tensor, counts: bool, inputs: Sequence[Tensor] | None) -> None:
        """Go back through the model. With `inputs`, other parameters' gradients gain only zeros.

        FSDP takes a plain mean over ranks, so the loss is weighted here. A rank whose loss does
        not count must take part too. That may be a mean over nothing, so its NaNs are dropped.

        A penalty on the weights reaches a shard directly, and FSDP takes no mean of that
        gradient. So it must not be weighted, and a rank without examples must keep it.
        """
        share = self._share() if counts else 0
        kept = None if inputs is None else set(map(id, inputs))

        def direct(number: int, grad: Tensor) -> Tensor:
            self._direct.add(number)
            return grad if share in (0, 1) else grad / share

        with ExitStack() as hooks:

            def hook(parameter: Any, function: Callable[[Tensor], Tensor]) -> None:
                if parameter is not None and parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(function))

            self._weighed = True
            hooks.callback(setattr, self, "_weighed", False)
            gathered = {} if share and kept is None else self._parts.gathered()
            for p in self._parameters if self._uneven or kept is not None or not share else ():
                wanted, managed = kept is None or id(p) in kept, id(p) in self._averaged
                if managed:
                    hook(p, functools.partial(direct, id(p)) if wanted else torch.zeros_like)
                if not (wanted and share):
                    hook(gathered.get(id(p)) if managed else p, torch.zeros_like)
            scale = share if self._weight else 1
            (loss if scale == 1 else loss * scale).backward()  # type: ignore[no-untyped-call]

    def average(self, parameters: Sequence[Tensor]) -> float:
        """Average the gradients that FSDP has not, and return the ranks' mean weight."""
        for parameter in parameters:  # a sum over tensor-parallel ranks may be pending
            if id(parameter) not in self._averaged and is_sharded(parameter.grad):
                parameter.grad = laid_like(parameter.grad, parameter)
        if first := [p for p in parameters if id(p) in self._unchecked and p.requires_grad]:
            _shard_checks.check_gradients(
                self.world, {self._unchecked.pop(id(p)): p for p in first}
            )
        for group, ids, unaveraged in self._copies:
            # Weighting rounds a direct gradient differently on each copy.
            chosen = unaveraged | (ids & self._direct if self._uneven else set())
            if own := [p for p in parameters if id(p) in chosen] if chosen else []:
                _ranks.average_gradients(self.world, own, 1, group)
        return self._mean_weight()

    def check_buffers(self) -> None:
        """Before the first step and after it: by then, statistics of slices have parted."""
        if self._buffer_checks and self.world.data_size < self.world.size:
            self._buffer_checks -= 1
            _shard_checks.check_buffers(self.world, self._parts.roots)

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
