"""A plain `loss.backward()` and `optimizer.step()`, given what an updater's own step has."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from treadle import ConfigError, World
from treadle_torch import _ranks
from treadle_torch._internals import after_backward, next_node_number
from treadle_torch._optimizers import Drive
from treadle_torch._sharding import Sharding

Progress = Literal["untouched", "begun", "updated"]


class _Skipped(Exception):
    """Leaves an optimizer's step from its closure, before any weight has moved."""


class OwnLoop:
    """Stands in for each optimizer's `step` while the body of a hand-written loop runs.

    `ready` runs the gradient hooks and clips, and says whether to go on. `finish` makes the
    update of gradients that the updater's own `backward` holds.
    """

    def __init__(
        self,
        drives: Mapping[str, Drive],
        ready: Callable[[Drive], bool],
        finish: Callable[[str], object],
    ) -> None:
        self._drives, self._ready, self._finish = drives, ready, finish
        self.open = False

    @contextmanager
    def body(self) -> Iterator[Callable[[], Progress]]:
        drives, first_node = self._drives.values(), next_node_number()
        for name, drive in self._drives.items():
            if getattr(drive.optimizer.step, "treadle_loop", None) is not self:
                self._stand_in(name, drive)
            drive.keeps_gradients = True
        before = [(drive.attempts, _position(drive)) for drive in drives]

        def progress() -> Progress:
            if any(d.attempts > attempts for d, (attempts, _) in zip(drives, before, strict=True)):
                return "updated"
            return "untouched" if next_node_number() == first_node else "begun"

        self.open = True
        try:
            yield progress
        finally:
            self.open = False
        for drive, (attempts, position) in zip(drives, before, strict=True):
            ours = 0 if not drive.schedule or drive.schedule.by_epoch else drive.attempts - attempts
            if _position(drive) - position > ours:
                raise ConfigError(
                    "the updater steps its scheduler, and so does your loop: remove the loop's "
                    "scheduler.step(), or do not give the updater that scheduler"
                )

    def _stand_in(self, name: str, drive: Drive) -> None:
        """It stays for good, as a scheduler's does, so compiled code sees one function."""
        original = drive.optimizer.step

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if not self.open or drive.applying:
                return original(*args, **kwargs)
            if drive.accumulating:
                self._finish(name)
                return None
            drive.attempts, drive.applying = drive.attempts + 1, True
            try:
                return self._step(drive, original, *args, **kwargs)
            finally:
                drive.applying = False

        vars(step).update(getattr(original, "__dict__", {}), treadle_loop=self)
        drive.optimizer.step = MethodType(step, drive.optimizer)  # type: ignore[method-assign]

    def _step(self, drive: Drive, original: Any, closure: Any = None, **kwargs: Any) -> Any:
        losses: list[Any] = []

        def checked() -> Any:
            losses.append(closure())
            if len(losses) == 1 and not self._ready(drive):
                raise _Skipped
            return losses[-1]

        if closure is None and not (_unscale(drive) and self._ready(drive)):
            return None
        try:
            result = original(**kwargs) if closure is None else original(closure=checked, **kwargs)
        except _Skipped:
            return losses[0]
        drive.stepped()
        return result


def _position(drive: Drive) -> int:
    return getattr(drive.schedule.scheduler, "last_epoch", 0) if drive.schedule else 0


def _unscale(drive: Drive) -> bool:
    """A GradScaler leaves this to a fused optimizer. False means that the gradients overflowed."""
    optimizer: Any = drive.optimizer
    if (overflows := getattr(optimizer, "found_inf", None)) is None:
        return True
    if (scale := optimizer.grad_scale) is not None:
        for gradient in (p.grad for p in drive.parameters() if p.grad is not None):
            gradient.div_(scale.to(gradient.device))
        optimizer.grad_scale = None
    return not overflows


@contextmanager
def averaging(
    world: World,
    roots: Mapping[str, nn.Module],
    drives: Mapping[str, Drive],
    weight: Callable[[], float],
    sharding: Sharding | None,
) -> Iterator[None]:
    """Average the ranks' gradients as each backward pass ends, as DistributedDataParallel does.

    So the loop's own clipping and loss scaling see the gradients of all ranks.
    """
    modules = (module for root in roots.values() for module in root.modules())
    wrapped = [each for each in modules if isinstance(each, DistributedDataParallel)]
    theirs = {id(p) for each in wrapped for p in each.parameters()}
    every = {id(p): p for drive in drives.values() for p in drive.parameters()}
    # A subclass, such as a sharded tensor, has its own way to be averaged.
    own: list[Tensor] = [
        p for key, p in every.items() if key not in theirs and type(p) is nn.Parameter
    ]
    own, queued = list(every.values()) if sharding else own, False

    def average() -> None:
        nonlocal queued
        queued = False
        if sharding:
            sharding.average(own)
        else:
            _ranks.average_gradients(world, own, weight())

    def reached(_: Tensor) -> None:
        nonlocal queued
        if not (queued or any(drive.accumulating for drive in drives.values())):
            queued = True
            after_backward(average)

    with ExitStack() as hooks:
        if sharding:
            hooks.enter_context(sharding.weighing())
        for p in (each for each in own if each.is_floating_point() or each.is_complex()):
            trained = p.requires_grad  # the body may unfreeze it, but a frozen one takes no hook
            handle = p.requires_grad_().register_post_accumulate_grad_hook(reached)  # type: ignore[no-untyped-call]
            hooks.enter_context(handle)
            p.requires_grad_(trained)
        yield
