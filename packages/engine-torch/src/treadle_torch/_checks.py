"""Telling what is wrong with what an updater was handed."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle import ConfigError


def check_parts(modules: Any, optimizers: Any) -> None:
    for what, parts in (("modules", modules), ("optimizers", optimizers)):
        if not isinstance(parts, Mapping) or not parts:
            raise ConfigError(f'{what} is a dict of one or more by name, as in {{"main": ...}}')
    for name, module in modules.items():
        if not isinstance(module, nn.Module):
            raise ConfigError(
                f"the model {name!r} must be an instance of torch.nn.Module, "
                f"not a {type(module).__name__}"
            )


def check_schedulers(
    schedulers: Mapping[str, Any], optimizers: Mapping[str, Any], step: str, metric: str | None
) -> None:
    if step not in ("iteration", "epoch"):
        raise ConfigError.unknown("scheduler_step", step, ("iteration", "epoch"))
    plateau = any(isinstance(each, ReduceLROnPlateau) for each in schedulers.values())
    if plateau != bool(metric):
        raise ConfigError(
            "a ReduceLROnPlateau scheduler and the key of the log that it follows go together, "
            'as in scheduler_metric="validation/main/loss"'
        )
    for name in schedulers:
        if name not in optimizers:
            raise ConfigError.unknown("optimizer for a scheduler", name, optimizers)


def checked_loss(loss: Any, what: str, fix: str = "") -> Tensor:
    if not isinstance(loss, Tensor):
        got = "None" if loss is None else f"a {type(loss).__name__}"
        raise ConfigError(f"{what} must be a scalar tensor, and is {got}. {fix}".strip())
    if loss.dim() == 0:
        return loss
    if loss.numel() != 1:
        raise ConfigError(
            f"{what} must be a scalar, and has the shape {tuple(loss.shape)}. "
            f"{fix or 'Take its mean.'}"
        )
    return loss.reshape(())
