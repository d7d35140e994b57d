"""What the module finds at `self.trainer`."""

import math
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import treadle
from treadle import ConfigError
from treadle_torch import _ranks, _tensors
from treadle_torch.lightning._logs import Logs
from treadle_torch.lightning._module import Hooks


class Unavailable(ConfigError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class TooEarly(ConfigError):
    """The module has asked for something that only a `Trainer` knows."""


class _Part(SimpleNamespace):
    """A part of the Trainer, with these few of its attributes."""

    def __getattr__(self, name: str) -> Any:
        raise _unavailable(f"{vars(self).get('path')}.{name}")


def _unavailable(path: str) -> Unavailable:
    return Unavailable(
        f"self.trainer.{path} is a part of Lightning's Trainer that Treadle does not offer: take "
        "that line out of the module, or do its work in a plugin"
    )


class Strategy:
    """What `manual_backward`, `self.optimizers()` and `all_gather` call."""

    def __init__(self, hooks: Hooks, device: torch.device) -> None:
        self._hooks, self.lightning_module, self.root_device = hooks, hooks.module, device
        self.optimizers: list[Optimizer] = []
        self.scaler: torch.amp.GradScaler | None = None
        self.clip: Callable[[Optimizer], object] = len  # type: ignore[assignment]
        self.steps = 0
        self._wrapped: list[Any] = []

    @property
    def _lightning_optimizers(self) -> list[Any]:
        if not self._wrapped:
            wrapper = self._hooks.lightning("core.optimizer").LightningOptimizer
            wrap = wrapper._to_lightning_optimizer  # noqa: SLF001
            self._wrapped = [wrap(optimizer, self) for optimizer in self.optimizers]
        return self._wrapped

    def backward(self, loss: Tensor, _: Any, *args: Any, **kwargs: Any) -> None:
        loss = self.scaler.scale(loss) if self.scaler else loss
        self._hooks.call("on_before_backward", loss)
        self._hooks.module.backward(loss, *args, **kwargs)
        self._hooks.call("on_after_backward")

    def optimizer_step(self, optimizer: Optimizer, closure: Any, **kwargs: Any) -> Any:
        automatic, calls = self.lightning_module.automatic_optimization, 0

        def gradients() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            if self.scaler and not (loss is None and automatic):
                self.scaler.unscale_(optimizer)
            self._hooks.call("on_before_optimizer_step", optimizer)
            if calls > 1:  # the first are clipped after the gradient hooks
                self.clip(optimizer)
            return loss

        if self.scaler is None:
            result = optimizer.step(closure=gradients, **kwargs)
        elif (result := gradients()) is not None or not automatic:
            self.scaler.step(optimizer, **kwargs)
            self.scaler.update()
        self.steps += not automatic
        return result

    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> None:
        if limit > 0:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            clip = nn.utils.clip_grad_value_ if algorithm == "value" else _tensors.clip_norm
            clip(parameters, limit)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if _ranks.join().size == 1:
            return tensor
        fabric = self._hooks.lightning("strategies.parallel")
        return fabric._all_gather_ddp_if_available(tensor, group, sync_grads)  # type: ignore[no-any-return] # noqa: SLF001

    def reduce(self, value: Any, group: Any = None, reduce_op: str = "mean") -> Any:
        if _ranks.join().size == 1 or not isinstance(value, Tensor):
            return value
        return getattr(self.all_gather(value, group), reduce_op.replace("avg", "mean"))(0)

    def broadcast(self, value: Any, src: int = 0) -> Any:
        return _ranks.join().gather(value)[src]

    def barrier(self, name: str | None = None) -> None:
        _ranks.join().barrier()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_wrapped": []}


class StandIn:
    """The attributes of Lightning's `Trainer` that modules read. Any other is refused by name."""

    barebones = fast_dev_run = sanity_checking = False
    callbacks = checkpoint_callbacks = early_stopping_callbacks = ()
    checkpoint_callback = early_stopping_callback = progress_bar_callback = ckpt_path = None
    min_epochs = min_steps = gradient_clip_algorithm = None
    limit_train_batches = limit_val_batches = limit_test_batches = val_check_interval = 1.0
    check_val_every_n_epoch = log_every_n_steps = 1

    def __init__(
        self, hooks: Hooks, strategy: Strategy, logger: Any, options: dict[str, Any]
    ) -> None:
        self.model = self.lightning_module = hooks.module
        self.datamodule, self._hooks = hooks.datamodule, hooks
        self.strategy = self.precision_plugin = strategy
        self.logger, self.loggers = logger, [] if logger is None else [logger]
        self.accumulate_grad_batches: int = options["accumulate"]
        self.gradient_clip_val: float | None = options["clip_norm"]
        names = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
        self.precision = names[options["precision"]]
        world = _ranks.join()
        self.global_rank, self.world_size = world.rank, world.size
        self.is_global_zero = world.rank == 0
        place = os.environ if world.size > 1 else {}
        self.local_rank, self.node_rank = (
            int(place.get(x, 0)) for x in ("LOCAL_RANK", "GROUP_RANK")
        )
        self.num_devices = int(place.get("LOCAL_WORLD_SIZE", world.size))
        self.num_nodes = world.size // self.num_devices
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Tensor] = {}
        self.logged_metrics = self.progress_bar_metrics = self.callback_metrics
        self.current_epoch, self.is_last_batch, self.should_stop = 0, False, False
        #: Treadle's own, once there is one, and where `self.log` sends values now.
        self.treadle: treadle.Trainer | None = None
        self.logs = Logs(hooks.module, self.callback_metrics, training=True)
        self.stage = "train"
        # `self.log` reads these, and `_results`.
        self._logger_connector = SimpleNamespace(should_reset_tensors=bool)
        self._accelerator_connector = SimpleNamespace(is_distributed=world.size > 1)

    _results = property(lambda self: self.logs)
    optimizers = property(lambda self: self.strategy.optimizers)
    global_step = property(lambda self: self.strategy.steps)
    scaler = property(lambda self: self.strategy.scaler)
    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "validation")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    evaluating = property(lambda self: self.validating or self.testing)
    train_dataloader = property(lambda self: self._run.data)
    log_dir = default_root_dir = property(lambda self: str(self._run.out))
    val_dataloaders = property(lambda self: _alone(self.streams("validation")))
    test_dataloaders = property(lambda self: _alone(self.streams("test")))
    num_val_batches = property(lambda self: [*map(_length, self.streams("validation").values())])
    num_test_batches = property(lambda self: [*map(_length, self.streams("test").values())])

    @property
    def _run(self) -> "treadle.Trainer":
        if self.treadle is None:
            raise TooEarly("the budget and the data are not known until the Trainer runs")
        return self.treadle

    @property
    def state(self) -> Any:
        states = self._hooks.lightning("trainer.states")
        stage = self.stage.replace("validation", "validate")
        task = states.TrainerFn(stage if stage in ("test", "predict") else "fit")
        return states.TrainerState(states.TrainerStatus.RUNNING, task, states.RunningStage(stage))

    @property
    def enable_validation(self) -> bool:
        return self._hooks.has("validation_step") and bool(self.streams("validation"))

    @property
    def fit_loop(self) -> Any:
        """Modules reach in here for the budget, and to ask whether there is validation data."""
        source = SimpleNamespace(is_defined=lambda: bool(self.streams("validation")))
        validation = _Part(path="fit_loop.epoch_loop.val_loop", _data_source=source)
        epoch = _Part(path="fit_loop.epoch_loop", val_loop=validation)
        budget = {"max_epochs": self.max_epochs, "max_steps": self.max_steps}
        return _Part(path="fit_loop", epoch_loop=epoch, setup_data=lambda: None, **budget)

    @property
    def max_epochs(self) -> int:
        budget = self._run.budget
        return math.ceil(budget.amount) if budget and budget.unit == "epoch" else -1

    @property
    def max_steps(self) -> int:
        budget = self._run.budget
        return math.ceil(budget.amount) if budget and budget.unit == "iteration" else -1

    @property
    def num_training_batches(self) -> float:
        data = self._run.data
        if not isinstance(data, treadle.SerialIterator) or self._run.epoch_length:
            return self._run.epoch_length or _length(data)
        whole, rest = divmod(len(data), self.world_size)  # it has not yet been shared out
        return whole + bool(rest and not data.drop_last)

    @property
    def estimated_stepping_batches(self) -> float:
        budget, batches = self._run.budget, self.num_training_batches
        if budget is None or self.max_epochs == -1:
            return math.inf if self.max_steps == -1 else self.max_steps
        if batches == math.inf:
            return -1  # as Lightning answers
        return math.ceil(math.ceil(batches / self.accumulate_grad_batches) * budget.amount)

    def stage_of(self, stream: str) -> str:
        """A stream whose name begins with "test" is for `test_step`, if there is one."""
        testing = stream.startswith("test") or not self._hooks.has("validation_step")
        return "test" if testing and self._hooks.has("test_step") else "validation"

    def streams(self, stage: str) -> dict[str, Any]:
        return {k: v for k, v in self._run.eval_data.items() if self.stage_of(k) == stage}

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.local_rank == 0:
            print(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise _unavailable(name)


def _length(data: Any) -> float:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return math.inf


def _alone(streams: dict[str, Any]) -> Any:
    return list(streams.values()) if len(streams) > 1 else next(iter(streams.values()), None)
