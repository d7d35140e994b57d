"""A LightningModule's steps, in the order in which Lightning's own loops take them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import treadle
from treadle import ConfigError, StepOptions
from treadle_torch import _ranks
from treadle_torch._optimizers import Drive
from treadle_torch._updater import Precision, TorchUpdater
from treadle_torch.lightning._epochs import Epochs
from treadle_torch.lightning._logs import Logs
from treadle_torch.lightning._module import Hooks
from treadle_torch.lightning._stand_in import StandIn, Strategy, TooEarly

_PROCESS_OWN = ("_trainer", "_current_fx_name", "_metric_attributes")  # of a LightningModule


@dataclass
class _Pass:
    stage: str  # "validation", "test" or "predict"
    loader: tuple[int, ...] = ()  # the `dataloader_idx`, if the step is given one
    index: int = 0


class LightningUpdater(TorchUpdater):
    """Trains a LightningModule without changes to it.

    If the module defines a hook that Treadle would not call, this raises an error.

    Args:
        module: A module from `lightning` or `pytorch_lightning`. Its `prepare_data` and `setup`
            are called here, so you can ask for its loaders next.
        datamodule: A `LightningDataModule`, which becomes `self.trainer.datamodule`. It is set up
            too, and its batch transfer hooks are called.
        device: As for `StandardUpdater`.
        precision: "fp32", or "bf16" or "fp16" for Lightning's "bf16-mixed" and "16-mixed".
        accumulate: Lightning's `accumulate_grad_batches`.
        clip_norm: Lightning's `gradient_clip_val`.
        logger: What the module gets as `self.logger`. `self.log` does not write to it.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> module = BoringModel()
        >>> updater = LightningUpdater(module)
        >>> treadle.Trainer(updater, module.train_dataloader(), "3 iterations").run()
        >>> module.global_step
        3
    """

    treadle_ignore = ("_hooks", "_options", "_stand_in", "_epochs", "_pass", "_examples", "_stage")

    def __init__(
        self,
        module: Any,
        *,
        datamodule: Any = None,
        device: str | torch.device | None = None,
        precision: Precision = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        logger: Any = None,
    ) -> None:
        self._hooks = Hooks(module, datamodule)
        if not module.automatic_optimization and (accumulate != 1 or clip_norm):
            raise ConfigError(
                "with manual optimization, training_step must accumulate and clip by itself: "
                "remove the options accumulate and clip_norm"
            )
        self._options: dict[str, Any] = {"precision": precision, "accumulate": accumulate}
        self._options["device"] = device
        self._build([])  # the optimizers may depend on the budget, so they come with the trainer
        options = self._options | {"clip_norm": StepOptions(clip_norm=clip_norm or None).clip_norm}
        strategy = Strategy(self._hooks, self.device)
        self._stand_in, strategy.clip = StandIn(self._hooks, strategy, logger, options), self._clip
        self._epochs = Epochs(self._hooks, self._stand_in)
        self._datamodule = datamodule  # here, the search for changed values finds it
        self._schedulers: list[Any] = []
        self._pass: _Pass | None = None
        self._examples, self._stage = 0, "new"
        self._connect()
        random = torch.get_rng_state()
        try:
            self._set_up()
        except TooEarly:
            torch.set_rng_state(random)

    @property
    def model(self) -> Any:
        """The LightningModule that was passed in."""
        return self._hooks.module

    # Setting up.

    def _build(self, optimizers: list[Optimizer]) -> None:
        named = {f"optimizer{i}": each for i, each in enumerate(optimizers)}
        if len(optimizers) < 2:
            named = {"main": optimizers[0] if optimizers else torch.optim.SGD([{"params": []}])}
        TorchUpdater.__init__(self, {"main": self.model}, named, **self._options)

    def _makes_the_step(self) -> bool:
        return False

    def _connect(self) -> None:
        for owner in (self.model, *filter(None, [self._datamodule])):
            owner.trainer = self._stand_in
        for module in (each for each in self.model.modules() if "_current_fx_name" in vars(each)):
            _ = module.hparams  # it is made on first use, which would pass for a change
            ignored = vars(module).get("treadle_ignore", ())
            ignored = [ignored] if isinstance(ignored, str) else ignored
            module.treadle_ignore = tuple(dict.fromkeys([*ignored, *_PROCESS_OWN]))

    def _set_up(self) -> None:
        owners, stand_in = [*filter(None, [self._datamodule]), self.model], self._stand_in
        for owner in owners if self._stage == "new" else ():
            if not (stand_in.local_rank if owner.prepare_data_per_node else stand_in.global_rank):
                owner.prepare_data()
        self._stage = "downloaded"
        stand_in.strategy.barrier()
        for owner in owners:
            owner.setup("fit")
        self._hooks.call("configure_model")
        self._stage = "set up"

    def attach(self, trainer: treadle.Trainer) -> None:
        stand_in, strategy = self._stand_in, self._stand_in.strategy
        stand_in.treadle = trainer
        self._connect()
        if self._stage not in ("set up", "ready"):
            self._set_up()
        if self._stage != "ready":
            if self._options["device"] is not None:
                self.model.to(self.device)
            optimizers, stand_in.lr_scheduler_configs = self._hooks.optimizers()
            self._build(optimizers)
            self._schedulers = [config.scheduler for config in stand_in.lr_scheduler_configs]
            strategy.optimizers = list(self.optimizers.values())
            strategy.scaler = next(iter(self._drives.values())).scaler
            self._connect()
            self._stage = "ready"
        super().attach(trainer)
        if not any(plugin is self._epochs for plugin in trainer.plugins.values()):
            trainer.extend(self._epochs, "lightning")

    def begin(self) -> None:
        assert self.trainer is not None
        if self.trainer.world.size != _ranks.join().size:
            raise ConfigError("a LightningModule on several ranks needs torchrun to start them")
        super().begin()

    def implements(self, method: str) -> bool:
        if method == "evaluate":
            return self._hooks.has("validation_step") or self._hooks.has("test_step")
        return super().implements(method)

    # Training.

    def update(self, batch: Any) -> None:
        hooks, stand_in, epochs = self._hooks, self._stand_in, self._epochs
        parts, first = batch if self.batches_per_step > 1 else [batch], epochs.index
        with ExitStack() as stack:
            if not self._own_loop.open:
                self._take_plain_steps(stack)
            stack.callback(stand_in.logs.begin_batch, None)
            try:
                for number, (part, examples) in enumerate(self.micro_batches(batch), 1):
                    index, part = epochs.index, self._transferred(part, 0)
                    epochs.index, self._examples = index + 1, examples
                    stand_in.is_last_batch = epochs.index == stand_in.num_training_batches
                    stand_in.logs.begin_batch(part, filler=not examples)
                    if hooks.call("on_train_batch_start", part, index) == -1:
                        raise ConfigError(
                            "on_train_batch_start returned -1, and Treadle cannot skip the rest "
                            "of an epoch: give the Trainer an epoch_length"
                        )
                    if self.model.automatic_optimization:
                        outputs = self._optimize(part, index, number == 1, number == len(parts))
                    else:
                        outputs = self._training_step(part, index)
                    hooks.call("on_train_batch_end", outputs, part, index)
            except BaseException:  # the next run() is given the same batches
                epochs.index = first
                raise

    def _training_step(self, batch: Any, index: int) -> dict[str, Any]:
        with self.autocast():
            result = self._hooks.step("training_step", batch, index)
        if isinstance(result, Tensor | None):
            result = {} if result is None else {"loss": result}
        elif not isinstance(result, Mapping) or (
            self.model.automatic_optimization and result.get("loss") is None
        ):
            raise ConfigError(
                'training_step must return the loss, a mapping with a "loss", or None, not '
                f"{result!r:.60}"
            )
        self._stand_in.logs.returned(result := dict(result))
        return result

    def _optimize(self, batch: Any, index: int, first: bool, last: bool) -> dict[str, Any]:
        hooks, stand_in, strategy = self._hooks, self._stand_in, self._stand_in.strategy
        optimizer, results = strategy.optimizers[0], []

        def closure() -> Tensor | None:
            with torch.enable_grad():
                results.append(result := self._training_step(batch, index))
                if first:
                    hooks.call("on_before_zero_grad", optimizer)
                    hooks.call("optimizer_zero_grad", stand_in.current_epoch, index, optimizer)
                if "loss" not in result:
                    if self._world.size > 1:
                        raise ConfigError("on several ranks, training_step must return a loss")
                    return None
                loss = result["loss"]
                loss = loss / self.batches_per_step if self.batches_per_step > 1 else loss
                strategy.backward(loss, optimizer)
                result["loss"] = loss.detach()
                return loss.detach().clone()  # type: ignore[no-any-return]

        if not last:
            closure()
            return results[-1]
        wrapped = self.model.optimizers()
        hooks.call("optimizer_step", stand_in.current_epoch, index, wrapped, closure)
        if not results:
            raise ConfigError("optimizer_step, or the optimizer, never called the closure")
        # Unless the module does its own zeroing, the gradients are spent, and need no saving.
        self._drives["main"].keeps_gradients = hooks.has("optimizer_zero_grad")
        strategy.steps += 1
        self._epochs.after_optimizer()
        return results[-1]

    def _ready(self, drive: Drive) -> bool:
        if any(p.grad is not None for p in drive.parameters()) and not super()._ready(drive):
            return False
        self._clip(drive.optimizer)
        return True

    def _clip(self, optimizer: Optimizer) -> None:
        limit, own = (
            self._stand_in.gradient_clip_val,
            self._hooks.has("configure_gradient_clipping"),
        )
        if (limit or own) and self.model.automatic_optimization:
            self._hooks.call(
                "configure_gradient_clipping",
                optimizer,
                gradient_clip_val=limit,
                gradient_clip_algorithm=None,
            )

    def _share(self) -> float:
        return self._examples

    def _transferred(self, batch: Any, loader: int) -> Any:
        if self.trainer and isinstance(self.trainer.data, treadle.SerialIterator):
            batch = treadle.arrays.map_fields(_from_numpy, batch)  # as a DataLoader would
        return self._hooks.transferred(batch, self.device, loader)

    def autocast(self) -> AbstractContextManager[Any]:
        # A manual step changes the weights inside the block, so their casts must not be kept.
        half = self._half
        return (
            torch.autocast(self.device.type, half, cache_enabled=False) if half else nullcontext()
        )

    def set_hyperparameter(self, name: str, value: Any) -> None:
        optimizer, key = StepOptions.locate(name, self._knobs())
        driven = [getattr(scheduler, "optimizer", None) for scheduler in self._schedulers]
        if key == "lr" and any(each is self.optimizers[optimizer] for each in driven):
            raise ConfigError(
                "the learning rate is already driven by the module's scheduler: remove either "
                "that scheduler or the plugin that sets 'lr'"
            )
        super().set_hyperparameter(name, value)

    # Evaluating and predicting.

    @contextmanager
    def evaluating(self, stream: str, *, predicting: bool = False) -> Iterator[dict[str, Any]]:
        assert self.trainer is not None
        hooks, stand_in = self._hooks, self._stand_in
        stage = "predict" if predicting else stand_in.stage_of(stream)
        scores: dict[str, Any] = {}
        with self._passing(stage) as this:
            streams = [] if predicting else list(stand_in.streams(stage))
            arguments = inspect.signature(getattr(self.model, f"{stage}_step")).parameters
            if len(streams) > 1 and "dataloader_idx" in arguments:
                this.loader = (streams.index(stream),)
                stand_in.logs.suffix = f"/dataloader_idx_{this.loader[0]}"
            if stage == "validation":
                hooks.call("on_validation_model_zero_grad")
            if hooks.has(f"on_{stage}_model_eval"):
                self.model.train()  # the hook alone decides what leaves training mode
                hooks.call(f"on_{stage}_model_eval")
            hooks.call(f"on_{stage}_start")
            hooks.call(f"on_{stage}_epoch_start")
            yield scores
            hooks.call(f"on_{stage}_epoch_end")
            scores |= stand_in.logs.close(self.trainer.world)
            hooks.call(f"on_{stage}_end")
            if hooks.has(f"on_{stage}_model_train"):
                hooks.call(f"on_{stage}_model_train")
        self._keep_changes()  # such as the best score so far, which training may act on

    @contextmanager
    def _passing(self, stage: str) -> Iterator[_Pass]:
        stand_in = self._stand_in
        outer = self._pass, stand_in.stage, stand_in.logs
        logs = Logs(self.model, stand_in.callback_metrics, training=False)
        self._pass, stand_in.stage, stand_in.logs = (this := _Pass(stage)), stage, logs
        try:
            yield this
        finally:
            self._pass, stand_in.stage, stand_in.logs = outer

    def evaluate(self, batch: Any) -> None:
        self._one_batch(batch, self._stand_in.stage_of(""))

    def predict(self, batch: Any) -> Any:
        """Return the result of `predict_step`, called in evaluation mode.

        Args:
            batch: One batch.
        """
        with nullcontext() if self._pass else self.isolated():
            return self._one_batch(batch, "predict")

    def _one_batch(self, batch: Any, stage: str) -> Any:
        with nullcontext(self._pass) if self._pass else self._passing(stage) as this:
            assert this is not None
            hooks, logs, stage = self._hooks, self._stand_in.logs, this.stage
            batch = self._transferred(batch, sum(this.loader))
            logs.begin_batch(batch)
            hooks.call(f"on_{stage}_batch_start", batch, this.index, *this.loader)
            with self.autocast():
                output = hooks.step(f"{stage}_step", batch, this.index, *this.loader)
            hooks.call(f"on_{stage}_batch_end", output, batch, this.index, *this.loader)
            if stage != "predict":
                logs.returned(output)
            logs.begin_batch(None)
            this.index += 1
            return output

    # State.

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._hooks.has("on_save_checkpoint") or self._hooks.has("on_load_checkpoint"):
            state["module"] = self._hooks.saved(state["model"])
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "module" in state:
            self._hooks.load(state["model"], state["module"])
        super().load_state_dict(state)


def _from_numpy(array: Any) -> Any:
    numeric = not isinstance(array, Tensor) and array.dtype.kind in "biufc"
    return torch.tensor(array) if numeric else array
