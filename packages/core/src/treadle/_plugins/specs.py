"""The hooks, in the order in which a run calls them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import pluggy

from treadle._step.reports import Report

Function: TypeAlias = Callable[..., Any]
Trainer: TypeAlias = Any  # `treadle.Trainer`, which is built on this module
hookspec = pluggy.HookspecMarker("treadle")
hookimpl = pluggy.HookimplMarker("treadle")


@hookspec
def setup(trainer: Trainer) -> None:
    """Called first. Check requirements here, and write nothing: `treadle check` calls it too."""


@hookspec
def claim_out(trainer: Trainer, restart: bool) -> None:
    """The run is about to use `out`, or with `restart` to move it aside. Raise to refuse that."""


@hookspec
def restore(trainer: Trainer) -> None:
    """Load a saved state. It is called only when the trainer is at iteration 0."""


@hookspec
def before_training(trainer: Trainer) -> None:
    """Called at the start of every run, after any restore. On a resume, `iteration` is above 0."""


@hookspec
def before_epoch(trainer: Trainer) -> None:
    """Called once at the start of each epoch. A resume in mid-epoch does not call it again."""


@hookspec
def transform_batch(trainer: Trainer, batch: Any) -> Any:
    """Return a new batch to train on, or None to keep it. Accumulated batches come one by one."""


@hookspec
def before_step(trainer: Trainer, batch: Any) -> None:
    """Called before the update. Set hyperparameters or switch `config` here."""


@hookspec
def transform_gradients(trainer: Trainer) -> None:
    """Change the gradients. They have been unscaled and averaged over ranks."""


@hookspec
def before_update(trainer: Trainer) -> None:
    """Read the gradients or call `skip_update()`, before clipping and the optimizer's step."""


@hookspec
def after_step(trainer: Trainer, batch: Any) -> None:
    """Called after the update, with `iteration` increased. Plugins can still `report`."""


@hookspec
def on_report(trainer: Trainer, observation: Mapping[str, Report]) -> None:
    """The step's reports are complete. Aggregate, evaluate and `record` here."""


@hookspec
def after_epoch(trainer: Trainer) -> None:
    """Called after an epoch's last batch. Plugins can still `record`."""


@hookspec
def on_log(trainer: Trainer, row: Mapping[str, Any]) -> None:
    """The log's row is complete and not empty. Print, plot or send it here."""


@hookspec
def should_stop(trainer: Trainer) -> str | None:
    """Return a reason to stop, or None."""


@hookspec
def after_iteration(trainer: Trainer) -> None:
    """The state will not change again in this iteration. Save it here."""


@hookspec
def on_error(trainer: Trainer, error: BaseException) -> None:
    """The run has failed. The error is raised again afterwards."""


@hookspec
def after_training(trainer: Trainer) -> None:
    """The run ended without an error."""


@hookspec
def finalize(trainer: Trainer) -> None:
    """Clean up. It is always called, even after an error or if this plugin's `setup` never ran."""


CORE = {name: value for name, value in dict(vars()).items() if hasattr(value, "treadle_spec")}
