"""One model, one loss, one optimizer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from treadle import ConfigError, report, using_config
from treadle_torch import _graph, _ranks
from treadle_torch._calls import Caller
from treadle_torch._checks import checked_loss, logger
from treadle_torch._optimizers import Drive
from treadle_torch._updater import Interval, Precision, TorchUpdater

_DDP = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
#: Bytes of gradients that would fill no more than PyTorch's first bucket. Nothing can overlap
#: their exchange, so they take a single one, which also says which parameters were used.
_ONE_BUCKET = 1 << 20
_NO_LOSS = "Have the model return its mean loss, or give the updater a loss function."


class StandardUpdater(TorchUpdater):
    """Trains one PyTorch model with one optimizer.

    With a `loss` function, a batch `(x, y)` gives `loss(model(x), y)`. Without one, the model
    returns its own loss from `model(*batch)`, or from `model(**batch)` for a mapping. The loss is
    reported as `main/loss`. It may also be a mapping with a "loss" key, whose other scalars are
    reported too.

    Args:
        model: The module to train.
        optimizer: An optimizer for the model's parameters.
        loss: A function or module that takes the model's output and the target, and returns the
            batch's mean loss.
        device: Where to move the model and each batch: "cpu", "cuda", "cuda:1", "mps", or "auto"
            for the best available. Under torchrun, "cuda" is the local rank's GPU. By default,
            the device that the model is on.
        precision: "fp32", or "bf16" or "fp16" for mixed precision with autocast.
        accumulate: The number of batches in one step. The result equals that of one batch that
            many times as large, also in an epoch's short last step.
        weight: A function of a batch that says how much its loss counts, such as its number of
            tokens. By default, its number of examples. A batch of weight 0 is left out.
        clip_norm: The largest allowed norm of all gradients together. Clipping comes after the
            gradient hooks. `None` and `inf` mean no limit.
        scheduler: A scheduler from `torch.optim.lr_scheduler`. Plugins may then not set `lr`.
        scheduler_step: When the scheduler steps: "iteration" or "epoch". Required, except for
            `OneCycleLR` and `CyclicLR`, which step by iteration, and `ReduceLROnPlateau`.
        scheduler_metric: For `ReduceLROnPlateau`, the log key to read at the end of each epoch,
            such as "validation/main/loss".
        ddp: Keyword arguments for `DistributedDataParallel`, used under torchrun.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        >>> updater = StandardUpdater(model, optimizer, torch.nn.MSELoss())
        >>> batches = [(torch.ones(4, 1), torch.full((4, 1), 3.0))]
        >>> treadle.Trainer(updater, batches, "20 epochs").run()
        >>> round(model.weight.item(), 3)
        3.0
    """

    treadle_ignore = ("_ddp_options", "_replica")

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Callable[[Any, Any], Any] | None = None,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "fp32",
        accumulate: int = 1,
        weight: Callable[[Any], Any] | None = None,
        clip_norm: float | None = None,
        scheduler: Any = None,
        scheduler_step: Interval | None = None,
        scheduler_metric: str | None = None,
        ddp: Mapping[str, Any] | None = None,
    ) -> None:
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise ConfigError(f"loss must be a function or a callable instance, not {loss!r}")
        modules = {"main": model}
        if isinstance(loss, nn.Module) and loss.state_dict():
            modules["loss"] = loss
        super().__init__(
            modules,
            {"main": optimizer},
            device=device,
            precision=precision,
            accumulate=accumulate,
            weight=weight,
            clip_norm=clip_norm,
            schedulers={"main": scheduler},
            scheduler_step=scheduler_step,
            scheduler_metric=scheduler_metric,
        )
        # A loss's own weights are kept apart, so that the model's load without Treadle.
        sections = {"model" if name == "main" else name: {"": m} for name, m in modules.items()}
        self._parts.sections, self._model, self._loss_function = sections, model, loss
        if device is not None and isinstance(loss, nn.Module):
            loss.to(self.device)  # it may have buffers that are not saved
        self._caller = Caller(model)
        self._ddp_options = None if ddp is None else {**_DDP, **ddp}
        self._replica: _Replica | None = None
        if not any(module.training for module in model.modules()) and not _ranks.join().rank:
            logger.warning(
                "the model is in eval mode, and will train in that mode: call model.train() first"
            )

    @property
    def model(self) -> nn.Module:
        """The model that was passed in."""
        return self._model

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that was passed in."""
        return self._drives["main"].optimizer

    def update(self, batch: Any) -> None:
        drive = self._drives["main"]
        self._learn(drive, functools.partial(self._differentiate, drive, batch))

    def _differentiate(self, drive: Drive, batch: Any) -> bool:
        if self._sharding:
            return self._accumulate(drive, functools.partial(self._loss, self._model))
        if self.batches_per_step == 1 and self._weight is None and self._world.size == 1:
            self._backward(drive, self._loss(self._model, batch, None))
            return True
        if isinstance(self._world, _ranks.TorchWorld):
            return self._accumulate_with_ddp(drive, self._world)
        return self._accumulate(drive, functools.partial(self._loss, self._model))

    def evaluate(self, batch: Any) -> None:
        weight = self._step_options.weigh(batch)
        with torch.no_grad():
            self._loss(self._unshared_model(), batch, weight, self._caller.call_and_tag)

    def predict(self, batch: Any) -> Any:
        """Return the model's outputs, computed in evaluation mode.

        Args:
            batch: One batch. If it has a target, the target is ignored.
        """
        model, batch = self._unshared_model(), self.to_device(batch)
        route = self._sharding.route.checked() if self._sharding else nullcontext()
        with self.isolated(), using_config("train", False), self.autocast(), route:
            if self._loss_function is None:
                return self._caller.own_outputs(model, batch)
            return self._caller.outputs(model, batch, self.trainer)

    def _unshared_model(self) -> nn.Module:
        model = self._model  # ranks may have unequal shares of a stream
        return model.module if isinstance(model, DistributedDataParallel) else model

    def _loss(self, model: nn.Module, batch: Any, weight: float | None, call: Any = None) -> Tensor:
        """Run the model on one batch, and report its loss."""
        batch, call = self.to_device(batch), call or self._caller.call
        if self._half:
            with self.autocast():
                result = call(model, self._loss_function, batch)
        else:
            result = call(model, self._loss_function, batch)
        if result.__class__ is not Tensor or result.dim():
            result = self._unpacked(result, counts=weight != 0)
        if self._relay:
            self._relay.flush()
        if weight != 0:
            report({"loss": result}, "main", weight)
        return result

    def _unpacked(self, result: Any, counts: bool) -> Tensor:
        own = self._loss_function is None
        source, fix = ("the model", _NO_LOSS) if own else ("the loss function", "")
        if isinstance(result, Mapping):
            if result.get("loss") is None:
                raise ConfigError(
                    f"{source} returned {list(result)} and no 'loss'. A Hugging Face model gives "
                    "one when the batch has 'labels'."
                )
            if counts:  # a mean over nothing is NaN
                report({k: v for k, v in result.items() if k != "loss" and _is_scalar(v)}, "main")
            result = result["loss"]
        return checked_loss(result, f"the loss from {source}", fix)

    def _accumulate_with_ddp(self, drive: Drive, world: _ranks.TorchWorld) -> bool:
        """`_accumulate`, with the exchange inside the last backward pass."""
        weights, replica = self._weights(), self._replicated()
        # The others' weights arrive during the forward pass.
        pending = None if self._equal_weights else world._start_sum(np.array([sum(weights)], float))
        total = sum(weights)  # the mean over ranks
        for number, (part, examples) in enumerate(self.micro_batches(self._batch)):
            weight, last = weights[number], number == len(weights) - 1
            with nullcontext() if last else replica.no_sync():
                loss = replica.run(self._model, part, weight if self._weight else None)
                if pending and not number:
                    total = float(pending()[0]) / world.size
                if weight or not examples:  # a filler's loss is a real batch's
                    share = weight and weight / total
                    with nullcontext() if share else _no_sparse_rows(drive.parameters()):
                        self._backward(drive, loss if share == 1 else loss * share)
                elif last:  # a mean over nothing is NaN, but the others are waiting
                    self._backward(drive, replica.nothing(loss))
        if replica.ddp is None:
            _ranks.average_gradients(world, drive.parameters(), 1)
        drive.accumulating = False
        return bool(total)

    def _replicated(self) -> _Replica:
        trainable = [p.requires_grad for p in self._drives["main"].parameters()]
        if self._replica is None or self._replica.trainable != trainable:
            self._replica = None  # the old one must let go of the parameters first
            self._replica = _Replica(
                self.model, self._roots, self._loss, trainable, self.device, self._ddp_options
            )
        return self._replica

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replica": None}


@contextmanager
def _no_sparse_rows(parameters: list[Tensor]) -> Iterator[None]:
    """A sparse optimizer would move the rows that a filler lists, though their gradient is zero."""

    def emptied(gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient) if gradient.is_sparse else gradient

    with ExitStack() as hooks:
        for parameter in (each for each in parameters if each.requires_grad):
            hooks.enter_context(parameter.register_hook(emptied))  # type: ignore[no-untyped-call]
        yield


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


class _Objective(nn.Module):
    """The model and its loss as one module, whose output is the loss alone."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.roots = nn.ModuleDict(roots)

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class _Replica:
    """This rank's DistributedDataParallel, or None for a model that is too small to gain by it."""

    ddp: DistributedDataParallel | None

    def __init__(
        self,
        model: nn.Module,
        roots: Mapping[str, nn.Module],
        loss: Callable[[nn.Module, Any, float | None], Tensor],
        trainable: list[bool],
        device: torch.device,
        options: Mapping[str, Any] | None,
    ) -> None:
        self.trainable, self._loss = trainable, loss
        self._given, self._spare = isinstance(model, DistributedDataParallel), None
        if isinstance(model, DistributedDataParallel):
            self.ddp = model
            return
        objective = _Objective(roots)
        trained = sum(p.nbytes for p in objective.parameters() if p.requires_grad)
        sparse = any(getattr(module, "sparse", None) is True for module in objective.modules())
        if options is None and trained <= _ONE_BUCKET and not sparse:
            self.ddp = None
            return
        options = options or _DDP
        if options["find_unused_parameters"]:
            # Searching lets any model work, and keeps the buckets, and so the order of the sums,
            # the same after a resume. PyTorch complains unless the search finds something.
            objective.spare = self._spare = nn.Parameter(torch.zeros((), device=device))
        # The updater shares the buffers itself. PyTorch has renamed this switch.
        known = inspect.signature(DistributedDataParallel).parameters
        switch = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options = {switch: False, **options}
        self.ddp = DistributedDataParallel(objective, **options)

    def run(self, model: nn.Module, batch: Any, weight: float | None) -> Tensor:
        if self._given or self.ddp is None:
            return self._loss(model, batch, weight)
        if self._spare is not None:
            # A rank that has not used a parameter waits to hear whether another has, and so does
            # its GPU. Used outside the search, the spare one is found, and never waited for.
            self._spare.backward(self._spare.detach())  # type: ignore[no-untyped-call]
        return self.ddp(lambda: self._loss(model, batch, weight))  # type: ignore[no-any-return]

    def no_sync(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.ddp is None else self.ddp.no_sync()

    def nothing(self, loss: Tensor) -> Tensor:
        """A loss that reaches the same parameters as `loss`, and gives each a zero gradient."""
        return torch.stack([p.sum() * 0 for p in _graph.leaves(loss)]).sum()
