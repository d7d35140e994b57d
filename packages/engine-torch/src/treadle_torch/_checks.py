"""Telling what is wrong with what an updater was handed."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle import ConfigError
from treadle_torch._dtensors import whole
from treadle_torch._refusals import check_classes

logger = logging.getLogger("treadle")


def check_parts(modules: Any, optimizers: Any) -> None:
    for what, parts in (("modules", modules), ("optimizers", optimizers)):
        if not isinstance(parts, Mapping) or not parts:
            raise ConfigError(
                f'{what} must be a non-empty dict that gives each a name, as in {{"main": ...}}'
            )
    check_classes([*modules.values(), *optimizers.values()])
    for name, module in modules.items():
        if not isinstance(module, nn.Module):
            raise ConfigError(
                f"the model {name!r} must be an instance of torch.nn.Module, "
                f"not a {type(module).__name__}"
            )


def check_schedulers(
    schedulers: Mapping[str, Any], optimizers: Mapping[str, Any], step: Any, metric: str | None
) -> None:
    if step not in ("iteration", "epoch", None):
        raise ConfigError.unknown("scheduler_step", step, ("iteration", "epoch"))
    plateau = any(isinstance(each, ReduceLROnPlateau) for each in schedulers.values())
    if plateau != bool(metric):
        raise ConfigError(
            "a ReduceLROnPlateau scheduler needs scheduler_metric, the log key to follow, as in "
            'scheduler_metric="validation/main/loss". No other scheduler takes it.'
        )
    for name in schedulers:
        if name not in optimizers:
            raise ConfigError.unknown("optimizer for a scheduler", name, optimizers)


def check_sized(parameters: Mapping[str, Tensor]) -> None:
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        raise ConfigError(
            f"{lazy[0]} is lazy and has no values yet, but all ranks must start from the same "
            "weights: call the model once in the factory"
        )


def warn_of_cudnn_dropout(modules: Mapping[str, nn.Module]) -> None:
    for path, module in modules.items():
        drops = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
        if drops and module.training and cudnn.enabled and next(module.parameters()).is_cuda:
            logger.warning(
                "the resume is not exact: cuDNN keeps the state of the dropout in %s where it "
                "cannot be saved. For an exact resume, stack single layers with nn.Dropout "
                "between them.",
                path,
            )
            return


def checked_metric(row: Mapping[str, Any], key: str) -> float:
    if key not in row:
        error = ConfigError.unknown("scheduler_metric", key, row)
        raise ConfigError(f"{error} It must be logged at the end of every epoch.")
    return float(row[key])


def checked_loss(loss: Any, what: str, fix: str = "") -> Tensor:
    if not isinstance(loss, Tensor):
        got = "None" if loss is None else f"a {type(loss).__name__}"
        raise ConfigError(f"{what} must be a scalar tensor, and is {got}. {fix}".strip())
    loss = whole(loss)
    if loss.dim() == 0:
        return loss  # type: ignore[no-any-return]
    if loss.numel() != 1:
        raise ConfigError(
            f"{what} must be a scalar, and has the shape {tuple(loss.shape)}. "
            f"{fix or 'Take its mean.'}"
        )
    return loss.reshape(())  # type: ignore[no-any-return]
