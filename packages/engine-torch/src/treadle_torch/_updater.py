"""All of the seam but the step itself."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

import treadle
from treadle import ConfigError, config
from treadle_torch import _devices, _graph, _loaders, _modules, _ranks, _taps, _tensors
from treadle_torch._checks import check_parts, check_schedulers, checked_loss
from treadle_torch._optimizers import Drive
from treadle_torch._relay import Relay

Precision = Literal["fp32", "bf16", "fp16"]
Interval = Literal["iteration", "epoch"]
_HALVES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
logger = logging.getLogger("treadle")


class TorchUpdater(treadle.Updater):
    """The base for a step of your own: define `update(batch)`, and call `step(name, loss)` in it.

    A key of `modules` begins the paths of that module's parts. `schedulers` has the keys of the
    `optimizers` that have one.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
        *,
        device: str | torch.device | None = None,
        precision: Precision = "fp32",
        clip_norm: float | None = None,
        schedulers: Mapping[str, Any] | None = None,
        scheduler_step: Interval = "iteration",
        scheduler_metric: str | None = None,
    ) -> None:
        schedulers = schedulers or {}
        check_parts(modules, optimizers)
        check_schedulers(schedulers, optimizers, scheduler_step, scheduler_metric)
        if precision not in _HALVES:
            raise ConfigError.unknown("precision", precision, _HALVES)
        if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
            raise ConfigError(f"clip_norm is a number above 0, not {clip_norm!r}")
        self.device = _devices.choose(device, modules.values())
        self.clip_norm, self._half = clip_norm, _HALVES[precision]
        self._by_epoch = scheduler_step == "epoch"
        self._metric = scheduler_metric
        self._roots = dict(modules)
        # The parts of the state that hold weights, each with its modules by their keys' prefix.
        self._sections = {"model": {f"{n}." * (len(modules) > 1): m for n, m in modules.items()}}
        self._drives = {
            name: Drive(
                optimizer,
                schedulers.get(name),
                torch.amp.GradScaler(self.device.type) if precision == "fp16" else None,
            )
            for name, optimizer in optimizers.items()
        }
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if device is not None:
            self._move()
        self._names()
        self._frozen = {name for name, p in self._all().items() if not p.requires_grad}
        self._at_hand: Drive | None = None
        self._trace: _graph.Trace | None = None
        self._relay: Relay | None = None
        self._world = treadle.World()  # the trainer's, once a run has begun
        self._examples: float = 1
        self._updating = self._has_buffers = self._said_opaque = False
        _ranks.join()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if update := vars(cls).get("update"):
            cls.update = _surrounded(update)  # type: ignore[method-assign, assignment]
        if evaluate := vars(cls).get("evaluate"):
            cls.evaluate = _relayed(evaluate)  # type: ignore[method-assign, assignment]

    def _move(self) -> None:
        for root in self._roots.values():
            root.to(self.device)
        for optimizer in self.optimizers.values():
            if optimizer.state:  # loading puts each tensor beside its parameter
                optimizer.load_state_dict(optimizer.state_dict())

    # What a subclass's `update` calls.

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: drive.optimizer for name, drive in self._drives.items()}

    def to_device(self, batch: Any) -> Any:
        """The batch with its tensors on `device`, and NumPy's arrays as tensors."""
        if batch.__class__ in (tuple, list) and self._trace is None:
            for item in batch:  # the usual batch is there already
                if item.__class__ is not Tensor or item.device != self.device:
                    break
            else:
                return batch
        batch = _tensors.to_device(batch, self.device)
        if self._trace and self._updating:
            self._trace.name_inputs(batch)
        return batch

    def autocast(self) -> AbstractContextManager[Any]:
        """A block for the forward pass, in the updater's `precision`."""
        return torch.autocast(self.device.type, self._half) if self._half else nullcontext()

    def backward(self, name: str, loss: Tensor) -> None:
        """Add to the gradients that the next `step(name, ...)` applies."""
        self._backward(self._drive(name), checked_loss(loss, f"the loss for {name!r}"))

    def step(self, name: str, loss: Tensor | None = None) -> bool:
        """The backward pass, the gradient hooks, clipping, and the update by that optimizer.

        It returns whether the weights were updated.
        """
        drive = self._drive(name)
        if loss is not None or not drive.accumulating:
            self.backward(name, loss)  # type: ignore[arg-type]
        if self._world.size > 1:
            _ranks.average_gradients(self._world, drive.parameters(), self._examples)
        return self._apply(drive)

    def _drive(self, name: str) -> Drive:
        if name not in self._drives:
            raise ConfigError.unknown("optimizer", name, self._drives)
        return self._drives[name]

    def _backward(self, drive: Drive, loss: Tensor) -> None:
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
            drive.accumulating = True
        (drive.scaler.scale(loss) if drive.scaler else loss).backward(inputs=inputs)  # type: ignore[no-untyped-call]

    def _apply(self, drive: Drive) -> bool:
        optimizer, scaler = drive.optimizer, drive.scaler
        drive.accumulating, self._at_hand = False, drive
        if not drive.has_stepped:
            drive.check_gradients()
        if scaler:
            scaler.unscale_(optimizer)
        # An overflow is how the scaler finds its scale, so it is not for plugins to see.
        go = not (scaler and drive.overflowed()) and self.gradient_hooks()
        if go:
            if self.clip_norm is not None:
                nn.utils.clip_grad_norm_(drive.parameters(), self.clip_norm)
            optimizer.step()
            drive.has_stepped = True
            if drive.scheduler is not None and not (self._by_epoch or drive.follows_metric):
                drive.scheduler.step()
        if scaler:
            scaler.update()
        return go

    # The run.

    def attach(self, trainer: treadle.Trainer) -> None:
        if "_drives" not in vars(self):
            raise ConfigError(
                f"{type(self).__name__}.__init__ must call super().__init__(modules, optimizers)"
            )
        super().attach(trainer)
        _ = self._first_switches
        self._names()
        compiled = any(place.compiled for place in _modules.walk(self._roots))
        if compiled or any(map(_modules.is_compiled, vars(self).values())):
            self._relay = self._relay or Relay()
        # A plain World is the user's own choice: separate runs.
        chosen = type(trainer.world) is treadle.World or trainer.world.size > 1
        if not chosen and (world := _ranks.join()).size > 1:
            trainer.world = world
        if trainer.world.size > 1:
            _loaders.unpad(trainer)

    def begin(self) -> None:
        assert self.trainer is not None
        self._world = self.trainer.world
        if self._world.size > 1:
            if lazy := [name for name, p in self._all().items() if is_lazy(p)]:
                raise ConfigError(
                    f"{lazy[0]} is lazy, and ranks must start from the same weights: call the "
                    "model once in the factory"
                )
            buffers = _modules.saved_buffers(self._roots)
            self._has_buffers = bool(buffers)
            _ranks.broadcast(self._world, [*self._all().values(), *buffers])
            _loaders.unpad(self.trainer)  # again, as a plugin may have brought the world

    @contextmanager
    def _unusual_step(self, batch: Any) -> Iterator[None]:
        """What a step takes besides for its graph, for compiled code, or with several ranks."""
        world = self._world
        if world.size > 1:
            self._examples = sum(examples for _, examples in self.micro_batches(batch))
        with ExitStack() as stack:
            if self._relay:
                stack.enter_context(self._relay.open())
            if config.keep_graph_on_report:
                self._trace = _graph.Trace(list(_modules.walk(self._roots)))
                self._trace.name_inputs(batch)
                stack.enter_context(self._trace.recording())
            yield
        if world.size > 1 and self._has_buffers:
            # After the step, so that every rank evaluates the very model that is saved.
            _ranks.broadcast(world, _modules.saved_buffers(self._roots))

    def end_epoch(self) -> None:
        for drive in self._drives.values():
            if drive.follows_metric:
                drive.scheduler.step(self._latest_metric())
            elif drive.scheduler is not None and self._by_epoch:
                drive.scheduler.step()

    def _latest_metric(self) -> float:
        assert self.trainer is not None and self._metric is not None
        row = self.trainer.log[self.trainer.iteration]
        if self._metric not in row:
            error = ConfigError.unknown("scheduler_metric", self._metric, row)
            raise ConfigError(f"{error} It must be logged at the end of every epoch.")
        return float(row[self._metric])

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with _modules.evaluating(self._roots), torch.no_grad():
            yield

    # Parameters and gradients.

    def modules(self) -> dict[str, nn.Module]:
        return {place.path: place.module for place in _modules.walk(self._roots)}

    def _all(self) -> dict[str, nn.Parameter]:
        return _modules.named_parameters(self._roots)

    def _names(self) -> dict[int, str]:
        """Each parameter's name by its id. Every optimizer's parameters must be among them."""
        names = {id(parameter): name for name, parameter in self._all().items()}
        for key, drive in self._drives.items():
            own = drive.parameters()
            if foreign := sum(id(parameter) not in names for parameter in own):
                which = f" {key!r}" if len(self._drives) > 1 else ""
                raise ConfigError(
                    f"the optimizer{which} is over other parameters: {foreign} of its {len(own)} "
                    f"are not in {' or '.join(self._roots)}. Make it from the parameters of the "
                    "very modules that the updater gets, after any layer has been replaced."
                )
        return names

    def parameters(self) -> dict[str, Tensor]:
        found = self._all().items()
        return {name: p.detach() for name, p in found if p.requires_grad and not is_lazy(p)}

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        with torch.no_grad():
            for parameter, value in self._matched(values):
                parameter.copy_(value)

    def gradients(self) -> dict[str, Tensor]:
        drives = [self._at_hand] if self._at_hand else self._drives.values()
        own = {id(parameter) for drive in drives for parameter in drive.parameters()}
        found = self._all().items()
        return {name: p.grad for name, p in found if p.grad is not None and id(p) in own}

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        for parameter, value in self._matched(values):
            if value.layout == torch.strided:  # laid out as the parameter, as fused steps expect
                parameter.grad = torch.empty_like(parameter).copy_(value)
            else:
                parameter.grad = value.to(parameter)

    def _matched(self, values: Mapping[str, Any]) -> list[tuple[nn.Parameter, Tensor]]:
        parameters, pairs = self._all(), []
        for name, given in values.items():
            if name not in parameters:
                raise ConfigError.unknown("parameter", name, parameters)
            parameter, value = parameters[name], _tensors.as_tensor(given)
            if value.shape != parameter.shape:
                raise ConfigError(
                    f"{name} has the shape {tuple(parameter.shape)}, not {tuple(value.shape)}"
                )
            pairs.append((parameter, value))
        return pairs

    def hyperparameters(self) -> dict[str, Any]:
        return {
            f"{key}/{name}" if len(self._drives) > 1 else name: value
            for key, drive in self._drives.items()
            for name, value in drive.hyperparameters().items()
        }

    def set_hyperparameter(self, name: str, value: Any) -> None:
        if name not in (known := self.hyperparameters()):
            raise ConfigError.unknown("hyperparameter", name, known)
        key, _, name = name.rpartition("/")
        self._drives[key or next(iter(self._drives))].set_hyperparameter(name, value)

    # Looking inside.

    def graph(self, value: Any) -> treadle.Graph:
        values = value if isinstance(value, list | tuple) else [value]
        trace = self._trace or _graph.Trace(list(_modules.walk(self._roots)))
        return _graph.build(values, self._names(), trace)

    def tapped(self) -> AbstractContextManager[Any]:
        places = list(_modules.walk(self._roots))
        regions = [place.path for place in places if place.compiled]
        if regions and not self._said_opaque and not _ranks.join().rank:
            self._said_opaque = True
            logger.warning(
                "a compiled region is opaque, so probes see no value inside %s", ", ".join(regions)
            )
        return _taps.tapping(places, self.offer)

    # State.

    @functools.cached_property
    def _first_switches(self) -> dict[str, bool]:
        """As the first run found them. Only what it changes is saved, so the factory may change."""
        return _modules.switches(self._roots)

    def state_dict(self) -> dict[str, Any]:
        names = self._names()
        state = {key: _modules.weights(roots) for key, roots in self._sections.items()}
        if switched := _modules.switches(self._roots).items() - self._first_switches.items():
            state["switched"] = dict(sorted(switched))
        return state | {"optimizers": {k: d.state_dict(names) for k, d in self._drives.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        names, saved = self._names(), state.get("optimizers", {})
        sections = {key: roots for key, roots in self._sections.items() if key in state or saved}
        for key, roots in sections.items():
            _modules.check_weights(roots, state.get(key, {}), key, cast=not saved)
        if saved and set(saved) != set(self._drives):
            raise ConfigError(
                f"the optimizers have changed: they were {sorted(saved)}, and are now "
                f"{sorted(self._drives)}"
            )
        for key, each in saved.items():
            self._drives[key].check_state(each, names, f"optimizers/{key}")
        if saved:
            _modules.set_switches(self._roots, self._first_switches | state.get("switched", {}))
        for key, roots in sections.items():
            _modules.load_weights(roots, state.get(key, {}))
        for key, each in saved.items():
            self._drives[key].load_state_dict(each, self._all())
            if "gradients" in each and self.trainer and self.trainer.world.rank == 1:
                logger.warning("the resume is not exact: only rank 0's open gradients were saved")

    def frozen(self) -> Sequence[str]:
        # Only what has been frozen from the start is sure to come out of the factory again.
        trained = {id(p) for d in self._drives.values() for p, s in d.optimizer.state.items() if s}
        still = {id(p) for n, p in self._all().items() if n in self._frozen and not p.requires_grad}
        weights = _modules.live_weights(self._sections["model"])
        return [key for key, value in weights.items() if id(value) in still - trained]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trace": None, "_paths": {}}


def _surrounded(update: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(update)
    def surrounded(self: TorchUpdater, batch: Any) -> None:
        if self._updating:  # a subclass called super().update
            return update(self, batch)
        self._updating, self._trace = True, None
        try:
            if config.keep_graph_on_report or self._relay or self._world.size > 1:
                with self._unusual_step(batch):
                    return update(self, batch)
            return update(self, batch)
        except BaseException:
            for drive in self._drives.values():  # its gradients are no use to the next
                drive.accumulating = False
            raise
        finally:
            self._updating, self._at_hand = False, None

    return surrounded


def _relayed(evaluate: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(evaluate)
    def relayed(self: TorchUpdater, batch: Any) -> None:
        with self._relay.open() if self._relay else nullcontext():
            return evaluate(self, batch)

    return relayed
