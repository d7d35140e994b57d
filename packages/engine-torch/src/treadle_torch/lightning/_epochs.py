"""The hooks around a LightningModule's steps, which only a plugin is told of."""

import copy
from collections.abc import Mapping
from typing import Any

from treadle import ConfigError, Trainer, hookimpl
from treadle_torch._checks import logger
from treadle_torch._schedulers import copied
from treadle_torch.lightning._module import Hooks
from treadle_torch.lightning._stand_in import StandIn


class Epochs:
    """`LightningUpdater` adds it to its trainer. It holds the counts that a resume needs."""

    def __init__(self, hooks: Hooks, stand_in: StandIn) -> None:
        self._hooks, self._stand_in, self._logs = hooks, stand_in, stand_in.logs
        #: Of the next batch in its epoch.
        self.index = 0
        self._stepped = False

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        starts = [name for name in ("on_fit_start", "on_train_start") if self._hooks.has(name)]
        # An unbroken run would not call them now, so what they do to the weights must not last.
        parts: Any = (trainer.updater, self) if starts and trainer.iteration else ()
        states = [copied(part.state_dict()) for part in parts]
        for name in starts:
            self._hooks.call(name)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        if not trainer.iteration:
            self._hooks.module.zero_grad()

    @hookimpl
    def before_epoch(self) -> None:
        self.index = 0
        self._hooks.call("on_train_epoch_start")

    def after_optimizer(self) -> None:
        self._stepped = True
        self._step_schedulers("step", plateau=False)
        if self._stand_in.is_last_batch:
            self._step_schedulers("epoch", plateau=False)

    @hookimpl
    def after_epoch(self, trainer: Trainer) -> None:
        if not self._stand_in.is_last_batch:  # data without a length shows its end only now
            self._step_schedulers("epoch", plateau=False)
        self._hooks.call("on_train_epoch_end")
        trainer.log.record(self._logs.close(trainer.world))
        self._step_schedulers("epoch", plateau=True)
        self._stand_in.current_epoch += 1

    @hookimpl
    def should_stop(self) -> str | None:
        if self._stepped:  # the first hook that is sure to follow an evaluation
            self._stepped = False
            self._step_schedulers("step", plateau=True)
        return "the module set trainer.should_stop" if self._stand_in.should_stop else None

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        if trainer.stop_signal is None:
            self._hooks.call("on_train_end")
            self._hooks.call("on_fit_end")
            if self._hooks.datamodule is not None:
                self._hooks.datamodule.teardown("fit")
            self._hooks.call("teardown", "fit")

    def _step_schedulers(self, interval: str, plateau: bool) -> None:
        stand_in = self._stand_in
        count = self.index if interval == "step" else stand_in.current_epoch + 1
        for config in stand_in.lr_scheduler_configs:
            due = (config.interval, config.reduce_on_plateau) == (interval, plateau)
            if not due or count % config.frequency or not stand_in.model.automatic_optimization:
                continue
            if plateau and config.monitor not in stand_in.callback_metrics:
                unknown = ConfigError.unknown("monitor", config.monitor, stand_in.callback_metrics)
                fix = "One that validation_step logs needs eval_data and the evaluate plugin."
                if config.strict:
                    raise ConfigError(f"{unknown} {fix}")
                logger.warning("a scheduler was not stepped: %s %s", unknown, fix)
            else:
                value = stand_in.callback_metrics[config.monitor] if plateau else None
                self._hooks.call("lr_scheduler_step", config.scheduler, value)

    def state_dict(self) -> dict[str, Any]:
        stand_in, logs = self._stand_in, self._logs
        return {
            "epoch": stand_in.current_epoch,
            "steps": stand_in.strategy.steps,
            "index": self.index,
            "should_stop": bool(stand_in.should_stop),
            "latest": dict(stand_in.callback_metrics),
            "logs": [dict(logs.sums), sorted(logs.reported), sorted(logs.hidden)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state, stand_in, logs = copy.deepcopy(dict(state)), self._stand_in, self._logs
        stand_in.current_epoch, stand_in.strategy.steps = state["epoch"], state["steps"]
        self.index, stand_in.should_stop = state["index"], state["should_stop"]
        stand_in.callback_metrics.clear()
        stand_in.callback_metrics.update(state["latest"])
        logs.sums, (logs.reported, logs.hidden) = state["logs"][0], map(set, state["logs"][1:])
