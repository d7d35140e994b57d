"""All of the seam but the step itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

import treadle
from treadle import ConfigError, StepOptions, config
from treadle_torch import (
    _checks,
    _devices,
    _graph,
    _internals,
    _loaders,
    _meshes,
    _modules,
    _ranks,
    _refusals,
    _taps,
    _tensors,
)
from treadle_torch._checks import checked_loss, logger
from treadle_torch._dtensors import is_sharded
from treadle_torch._optimizers import Drive
from treadle_torch._own_loop import OwnLoop, Progress, averaging
from treadle_torch._parts import Parts
from treadle_torch._relay import Relay, lasting
from treadle_torch._sharding import Sharding

Precision = Literal["fp32", "bf16", "fp16"]
Interval = Literal["iteration", "epoch"]
_HALVES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NO_BATCH = ...  # outside `update`


class TorchUpdater(treadle.Updater):
    """Holds PyTorch modules and optimizers, for a custom step or your own training loop.

    For a custom step, subclass it, define `update(batch)`, and call `step(name, loss)` there.
    For your own loop over `trainer.steps()`, use it as it is.

    Args:
        modules: The modules, by name. Each name begins the paths of that module's parameters.
        optimizers: The optimizers, by name.
        device: As for `StandardUpdater`.
        precision: As for `StandardUpdater`.
        accumulate: The number of batches in one step. Above 1, `update` gets a list of batches,
            and must give `step` a function of one batch.
        weight: As for `StandardUpdater`.
        clip_norm: As for `StandardUpdater`.
        schedulers: Learning rate schedulers, each under the name of its optimizer.
        scheduler_step: As for `StandardUpdater`.
        scheduler_metric: As for `StandardUpdater`.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> class Shrink(TorchUpdater):
        ...     def update(self, batch):
        ...         self.step("sgd", model(self.to_device(batch)).square().mean())
        >>> updater = Shrink({"net": model}, {"sgd": torch.optim.SGD(model.parameters(), 0.5)})
        >>> treadle.Trainer(updater, [torch.ones(1, 1)], "1 epoch").run()
        >>> model.weight.item()
        0.0
    """

    treadle_ignore: Sequence[str] = (
        *("_step_options", "_roots", "_drives", "_parts", "_at_hand", "_trace", "_relay", "_world"),
        *("_buffers", "_batch", "_said_opaque", "_said_padded", "_own_loop"),
        *("_sharding", "_equal_weights", "_context_parallel"),
    )

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
        *,
        device: str | torch.device | None = None,
        precision: Precision = "fp32",
        accumulate: int = 1,
        weight: Callable[[Any], Any] | None = None,
        clip_norm: float | None = None,
        schedulers: Mapping[str, Any] | None = None,
        scheduler_step: Interval | None = None,
        scheduler_metric: str | None = None,
    ) -> None:
        schedulers = schedulers or {}
        _checks.check_parts(modules, optimizers)
        _refusals.check_modules(modules)
        _checks.check_schedulers(schedulers, optimizers, scheduler_step, scheduler_metric)
        if precision not in _HALVES:
            raise ConfigError.unknown("precision", precision, _HALVES)
        self._step_options = StepOptions(weight=weight, clip_norm=clip_norm)
        self.batches_per_step = accumulate
        # Checkpoints name a generator in `weight` by its path through this attribute.
        self._weight = weight
        self._device, self._half = _devices.choose(device, modules.values()), _HALVES[precision]
        self._metric = scheduler_metric
        self._roots = dict(modules)
        self._drives = {
            name: Drive(
                optimizer,
                schedulers.get(name),
                scheduler_step,
                torch.amp.GradScaler(self._device.type) if precision == "fp16" else None,
            )
            for name, optimizer in optimizers.items()
        }
        for drive in self._drives.values() if self._makes_the_step() else ():
            drive.check_needs_no_closure()
        self._own_loop = OwnLoop(self._drives, self._ready, self.step)
        self._parts = Parts(self._roots, self._drives)
        trained = {id(p) for drive in self._drives.values() for p in drive.parameters()}
        named = self._parts.parameters().items()
        _refusals.check_materialized({n: p for n, p in named if id(p) in trained or is_sharded(p)})
        _devices.make_current(self._device)
        if device is not None:
            self._parts.move(self._device)
        self._parts.names()
        self._at_hand: Drive | None = None
        self._trace: _graph.Trace | None = None
        self._relay: Relay | None = None
        self._world = treadle.World()  # the trainer's, once a run has begun
        self._sharding: Sharding | None = None
        self._equal_weights = False  # all ranks' batches are sure to weigh the same
        self._context_parallel = _refusals.ContextParallelCheck()
        self._buffers: list[tuple[nn.Module, str]] = []  # those that ranks share
        self._batch: Any = _NO_BATCH
        self._said_opaque = self._said_padded = False
        _ranks.join()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if update := vars(cls).get("update"):
            cls.update = _surrounded(update)  # type: ignore[method-assign, assignment]
        if evaluate := vars(cls).get("evaluate"):
            cls.evaluate = _relayed(evaluate)  # type: ignore[method-assign, assignment]

    def _makes_the_step(self) -> bool:
        return self.implements("update")

    @property
    def device(self) -> torch.device:
        """The device that the updater trains on."""
        return self._device

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers, by name."""
        return {name: drive.optimizer for name, drive in self._drives.items()}

    # What a subclass's `update` calls.

    def to_device(self, batch: Any) -> Any:
        """Return the batch with its tensors on `device`. NumPy arrays become tensors.

        Args:
            batch: A tensor, an array, or a container of them.
        """
        if batch.__class__ in (tuple, list) and self._trace is None:
            for item in batch:  # the usual batch is there already
                if item.__class__ is not Tensor or item.device != self._device:
                    break
            else:
                return batch
        batch = _tensors.to_device(batch, self.device)
        if self._trace and self._batch is not _NO_BATCH:
            self._trace.name_inputs(batch)
        return batch

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context manager that runs a forward pass in the updater's `precision`."""
        return torch.autocast(self.device.type, self._half) if self._half else nullcontext()

    def backward(self, name: str, loss: Tensor) -> None:
        """Add to the gradients that the next `step(name)` applies.

        Args:
            name: The optimizer's name.
            loss: A scalar tensor.
        """
        self._backward(self._drive(name), checked_loss(loss, f"the loss for {name!r}"), held=True)

    def step(self, name: str, loss: Tensor | Callable[[Any], Tensor] | None = None) -> bool:
        """Update the weights with one optimizer.

        This runs the backward pass, averages the gradients over ranks, calls the gradient hooks,
        clips the gradients, and steps the optimizer and its scheduler.

        Args:
            name: The optimizer's name.
            loss: A scalar tensor, or a function that returns one for a batch. A function is
                called on each of the step's batches, with `device` and `precision` applied, and
                the gradients are accumulated. It may be left out after `backward`.

        Returns:
            Whether the weights were updated. A plugin or an fp16 overflow can skip the update.
        """
        drive, outside = self._drive(name), self._batch is _NO_BATCH
        if callable(loss):
            if outside:
                raise ConfigError(
                    "step accepts a function of the batch as its loss only inside update(): pass "
                    "the loss as a tensor"
                )

            def of(part: Any, weight: float | None) -> Tensor:
                with self.autocast():
                    return checked_loss(loss(self.to_device(part)), f"the loss for {name!r}")

            return self._learn(drive, functools.partial(self._accumulate, drive, of))
        self.repeatable(None, ())
        if loss is not None or not drive.accumulating:
            self._backward(drive, checked_loss(loss, f"the loss for {name!r}"))
        weighed = not outside and (self._weight or self._world.size > 1)
        return self._average(drive, sum(self._weights()) if weighed else 1) and self._apply(drive)

    def _learn(self, drive: Drive, compute: Callable[[], bool]) -> bool:
        """Step on the gradients that `compute` leaves, unless it says that they weigh nothing."""
        again = functools.partial(self._again, drive, compute)
        weights = (p for root in self._roots.values() for p in nn.Module.parameters(root))
        self.repeatable(None if drive.accumulating else again, weights)
        return compute() and self._apply(drive)

    def _again(self, drive: Drive, compute: Callable[[], bool]) -> None:
        if scaler := drive.scaler:  # which unscales only once between two updates
            scaler.update(scaler.get_scale())
        compute()
        drive.accumulating = False
        if scaler and self.trainer:
            scaler.unscale_(drive.optimizer)
            if drive.overflowed():  # as in the first pass, that is not for plugins to see
                self.trainer.skip_update()
                drive.optimizer.zero_grad(set_to_none=False)

    def _weights(self) -> list[float]:
        weights: list[float] = []
        for part, examples in self.micro_batches(self._batch):
            weight = self._step_options.weigh(part) if examples else None
            weights.append(examples if weight is None else weight)
        return weights

    def _accumulate(self, drive: Drive, loss_of: Callable[[Any, float | None], Tensor]) -> bool:
        """Leave the gradient of the weighted mean of the batches' losses."""
        total = sum(weights := self._weights())
        for (part, _), weight in zip(self.micro_batches(self._batch), weights, strict=True):
            loss = loss_of(part, weight if self._weight else None)
            if weight:  # a mean over nothing is NaN
                self._backward(drive, loss if weight == total else loss * (weight / total))
            elif self._sharding:
                self._backward(drive, loss / len(weights), counts=False)
        return self._average(drive, total)

    def _average(self, drive: Drive, weight: float) -> bool:
        """Leave the mean of the ranks' gradients. False means that none has any weight."""
        if self._sharding:
            weight = self._sharding.average(drive.parameters())
        elif self._world.size > 1:
            if drive.scaler and not weight:  # it cannot unscale before it has ever scaled
                drive.scaler.scale(torch.zeros((), device=self._device))
            weight = _ranks.average_gradients(self._world, drive.parameters(), weight)
        drive.accumulating = False
        return bool(weight)

    def _drive(self, name: str) -> Drive:
        if name not in self._drives:
            raise ConfigError.unknown("optimizer", name, self._drives)
        return self._drives[name]

    def _backward(
        self, drive: Drive, loss: Tensor, *, held: bool = False, counts: bool = True
    ) -> None:
        """With `held`, or under accumulation, the model may run again before the update."""
        if not loss.requires_grad:
            raise ConfigError(
                "no trainable parameter affects the loss: it was detached or computed under "
                "no_grad, or every parameter is frozen"
            )
        if self._relay:
            self._relay.flush()
        inputs = None
        if len(self._drives) > 1 and any(
            other.accumulating for other in self._drives.values() if other is not drive
        ):
            inputs = [p for p in drive.parameters() if p.requires_grad]
        if not drive.accumulating:
            drive.zero_grad()
            drive.accumulating, drive.keeps_gradients = True, False
        at_risk = self._relay and (held or self.batches_per_step > 1)
        new = [p for p in drive.parameters() if p.grad is None] if at_risk else ()
        if self._sharding:
            self._sharding.backward(loss, counts, inputs)
        else:
            (drive.scaler.scale(loss) if drive.scaler else loss).backward(inputs=inputs)  # type: ignore[no-untyped-call]
        for parameter in new:
            parameter.grad = lasting(parameter.grad)

    def _apply(self, drive: Drive) -> bool:
        optimizer, scaler = drive.optimizer, drive.scaler
        drive.accumulating = False
        if not drive.has_stepped:
            drive.check_gradients()
        if scaler:
            scaler.unscale_(optimizer)
        drive.attempts, drive.applying = drive.attempts + 1, True
        try:
            # An overflow is how the scaler finds its scale, so it is not for plugins to see.
            if (scaler and drive.overflowed()) or not self._ready(drive):
                return False
            optimizer.step()
        finally:
            drive.applying = False
            if scaler:  # after an error too, or it would refuse to unscale again
                scaler.update()
        drive.stepped()
        return True

    def _ready(self, drive: Drive) -> bool:
        """The gradient hooks and clipping. False means: skip the update."""
        self._at_hand = drive
        if self._sharding:  # or a forward pass since would keep its copy of the old weights
            self._sharding.reshard()
        if not self.gradient_hooks():
            return False
        if (limit := self._step_options.clip_norm) is not None:
            (self._sharding.clip if self._sharding else _tensors.clip_norm)(
                drive.parameters(), limit
            )
        return True

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Callable[[], Progress]]:
        with ExitStack() as stack:
            self._batch, self._trace = batch, None
            stack.callback(vars(self).update, _batch=_NO_BATCH, _at_hand=None)
            if config.keep_graph_on_report or self._relay or self._world.size > 1 or self._sharding:
                stack.enter_context(self._unusual_step(batch))
            yield self._take_plain_steps(stack)

    def _take_plain_steps(self, stack: ExitStack) -> Callable[[], Progress]:
        if self._world.size > 1:
            stack.enter_context(
                averaging(self._world, self._roots, self._drives, self._share, self._sharding)
            )
        return stack.enter_context(self._own_loop.body())

    def _share(self) -> float:
        """How much this rank's gradients count in a plain backward pass."""
        return sum(self._weights())

    # The run.

    def attach(self, trainer: treadle.Trainer) -> None:
        if "_drives" not in vars(self):
            raise ConfigError(
                f"{type(self).__name__}.__init__ must call super().__init__(modules, optimizers)"
            )
        super().attach(trainer)
        _refusals.check_modules(self._roots)
        _ = self._parts.first_switches
        self._parts.names()
        compiled = any(place.compiled for place in self._parts.places())
        if compiled or any(map(_internals.is_compiled, vars(self).values())):
            self._relay = self._relay or Relay()
        # A plain World is the user's own choice: separate runs.
        chosen = type(trainer.world) is treadle.World or trainer.world.size > 1
        if not chosen and (world := _ranks.join()).size > 1:
            trainer.world = world
        outside = [each for each in vars(self).values() if isinstance(each, nn.Module)]
        if _meshes.any_sharded(models := [*self._roots.values(), *outside]):
            _refusals.check_sharded(trainer.world, _ranks.join(), self._half)
            trainer.world = _ranks.join(*models) if trainer.world.size > 1 else trainer.world
            self._sharding = Sharding(trainer.world, self._parts, outside)
        self._unpad(trainer)

    def _unpad(self, trainer: treadle.Trainer) -> None:
        if trainer.world.size > 1 and not self._said_padded:
            self._said_padded = _loaders.unpad(trainer)

    def begin(self) -> None:
        assert self.trainer is not None
        self._world, self._buffers = self.trainer.world, []
        self._unpad(self.trainer)  # again, as a plugin may have brought the world
        if self._world.size > 1:
            parameters = self._parts.parameters()
            _checks.check_sized(parameters)
            _refusals.check_one_model(self._world, parameters)
            buffers = _modules.saved_buffers(self._roots)
            self._buffers = [each for each in buffers if not is_sharded(getattr(*each))]
            if self._sharding:
                _refusals.check_sharded(self._world, self._sharding.world, self._half)
                self._sharding.begin(fresh=not self.trainer.iteration)
            else:
                _ranks.broadcast(self._world, list(parameters.values()))
            self._share_buffers()
            # Where the weights are known to be equal, a step needs one exchange less.
            share = None if self._weight else _loaders.equal_share(self.trainer.data)
            self._equal_weights = set(self._world.gather(share)) == {share} and share is not None

    def _share_buffers(self) -> None:
        if self._sharding:
            self._sharding.check_buffers()
        _ranks.broadcast(self._world, [getattr(module, name) for module, name in self._buffers])

    @contextmanager
    def _unusual_step(self, batch: Any) -> Iterator[None]:
        """What a step takes besides for its graph, for compiled code, or with several ranks."""
        if self._world.size > 1:
            self._context_parallel.before_step(batch)
        with ExitStack() as stack:
            if self._sharding:
                stack.enter_context(self._sharding.step(sum(self._weights()), self._equal_weights))
            if self._relay:
                stack.enter_context(self._relay.open())
            if config.keep_graph_on_report:
                self._trace = _graph.Trace(self._parts.places())
                self._trace.name_inputs(batch)
                stack.enter_context(self._trace.recording())
            yield
        if self._world.size > 1:
            self._context_parallel.after_step(self._world)
        if self._buffers:  # after the step, so that every rank evaluates the model that is saved
            self._share_buffers()

    def end_epoch(self) -> None:
        for schedule in filter(None, (drive.schedule for drive in self._drives.values())):
            if schedule.follows_metric:
                assert self.trainer is not None and self._metric is not None
                row = self.trainer.log[self.trainer.iteration]
                schedule.step(_checks.checked_metric(row, self._metric))
            elif schedule.by_epoch:
                schedule.step()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with _modules.evaluating(self._roots), torch.no_grad():
            yield
        if self._sharding:  # a plugin may have called the model itself
            self._sharding.reshard()

    # Parameters and gradients.

    def modules(self) -> dict[str, nn.Module]:
        return {place.path: place.module for place in self._parts.places()}

    def parameters(self) -> dict[str, Tensor]:
        found = self._parts.parameters().items()
        return {name: p.detach() for name, p in found if p.requires_grad and not is_lazy(p)}

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        with torch.no_grad():
            for parameter, value in self._parts.matched(values):
                parameter.copy_(value)

    def recompute_gradients(self) -> None:
        super().recompute_gradients()

    def freeze(self, names: str | Iterable[str]) -> None:
        self._parts.switch(names, trains=False)

    def unfreeze(self, names: str | Iterable[str]) -> None:
        self._parts.switch(names, trains=True)

    def gradients(self) -> dict[str, Tensor]:
        drives = [self._at_hand] if self._at_hand else self._drives.values()
        own = {id(parameter) for drive in drives for parameter in drive.parameters()}
        found = self._parts.parameters().items()
        return {name: p.grad for name, p in found if p.grad is not None and id(p) in own}

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        for parameter, value in self._parts.matched(values):
            if not parameter.requires_grad:  # with a gradient, a frozen one would move
                continue
            if value.layout == torch.strided:  # laid out as the parameter, as fused steps expect
                parameter.grad = torch.empty_like(parameter).copy_(value)
            else:
                parameter.grad = value.to(parameter)

    def _knobs(self) -> dict[str, dict[str, Any]]:
        return {name: drive.hyperparameters() for name, drive in self._drives.items()}

    def hyperparameters(self) -> dict[str, Any]:
        return StepOptions.hyperparameters(self._knobs())

    def set_hyperparameter(self, name: str, value: Any) -> None:
        optimizer, key = StepOptions.locate(name, self._knobs())
        self._drives[optimizer].set_hyperparameter(key, value)

    # Looking inside.

    def graph(self, value: Any) -> treadle.Graph:
        values = value if isinstance(value, list | tuple) else [value]
        trace = self._trace or _graph.Trace(self._parts.places())
        names = self._parts.names()
        names |= {id(each): names[key] for key, each in self._parts.gathered().items()}
        return _graph.build(values, names, trace)

    def tapped(self) -> AbstractContextManager[Any]:
        places = self._parts.places()
        regions = [place.path for place in places if place.compiled]
        if regions and not self._said_opaque and not _ranks.join().rank:
            self._said_opaque = True
            logger.warning(
                "a compiled region is opaque, so probes cannot see the values inside %s",
                ", ".join(regions),
            )
        return _taps.tapping(places, self.offer)

    # State.

    def state_dict(self) -> dict[str, Any]:
        return self._parts.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._parts.load_state_dict(state)
        saved = state.get("optimizers", {}).values()
        held = any("gradients" in each and "plain_gradients" not in each for each in saved)
        if held and self.trainer and self.trainer.world.rank == 1:
            logger.warning(
                "the resume is not exact: only rank 0's accumulated gradients were saved"
            )
        if "optimizers" in state and self.trainer and self.trainer.world.rank == 0:
            if state.get("unsynced_gradients"):
                logger.warning(
                    "the resume is not exact: the gradients that set_requires_gradient_sync(False) "
                    "held back were not saved. Remove that call, or save checkpoints only after "
                    "steps that synchronize the gradients."
                )
            _checks.warn_of_cudnn_dropout(self.modules())

    def state_roots(self) -> dict[str, Any]:
        modules = {f"modules/{path}": module for path, module in self.modules().items()}
        optimizers = {f"optimizers/{name}": each for name, each in self.optimizers.items()}
        schedules = ((name, drive.schedule) for name, drive in self._drives.items())
        return modules | optimizers | {f"schedulers/{n}": s.scheduler for n, s in schedules if s}

    def state_holds(self) -> list[object]:
        return [*self.state_roots().values(), *self._parts.held()]

    def frozen(self) -> Sequence[str]:
        return self._parts.frozen()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trace": None, "_paths": {}}


def _surrounded(update: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(update)
    def surrounded(self: TorchUpdater, batch: Any) -> None:
        outer, self._batch = self._batch, batch
        try:
            if outer is not _NO_BATCH:  # a subclass called super().update
                return update(self, batch)
            self._trace = None
            if config.keep_graph_on_report or self._relay or self._world.size > 1 or self._sharding:
                with self._unusual_step(batch):
                    return update(self, batch)
            return update(self, batch)
        except BaseException:
            for drive in self._drives.values():  # its gradients are no use to the next
                drive.accumulating = False
            raise
        finally:
            self._batch, self._at_hand = outer, None

    return surrounded


def _relayed(evaluate: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(evaluate)
    def relayed(self: TorchUpdater, batch: Any) -> None:
        with (
            self._sharding.running() if self._sharding else nullcontext(),
            self._relay.open() if self._relay else nullcontext(),
        ):
            return evaluate(self, batch)

    return relayed
