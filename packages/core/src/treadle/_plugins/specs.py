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
    """First of all: `require` what is needed, set `world`. Write nothing: `check` calls it too."""


@hookspec
def claim_out(trainer: Trainer, restart: bool) -> None:
    """The run is about to use `out` and, with `restart`, to move it aside: lock it, or refuse."""


@hookspec
def restore(trainer: Trainer) -> None:
    """Only at iteration 0: load earlier state."""


@hookspec
def before_training(trainer: Trainer) -> None:
    """Each `run()`, with the state restored; `trainer.iteration > 0` on a resume."""


@hookspec
def before_epoch(trainer: Trainer) -> None:
    """Once an epoch, and not again on a resume inside it."""


@hookspec
def transform_batch(trainer: Trainer, batch: Any) -> Any:
    """Return the batch to train on, or None to leave it. Each accumulated batch comes by itself."""


@hookspec
def before_step(trainer: Trainer, batch: Any) -> None:
    """Set hyperparameters, switch `config`."""


@hookspec
def transform_gradients(trainer: Trainer) -> None:
    """Called by the updater, with gradients unscaled and averaged over ranks: change them."""


@hookspec
def before_update(trainer: Trainer) -> None:
    """Called by the updater before it clips and steps: read gradients, or `skip_update()`."""


@hookspec
def after_step(trainer: Trainer, batch: Any) -> None:
    """`iteration` has risen; plugins may still `report`."""


@hookspec
def on_report(trainer: Trainer, observation: Mapping[str, Report]) -> None:
    """The step's reports are complete: aggregate, evaluate, `record`."""


@hookspec
def after_epoch(trainer: Trainer) -> None:
    """After an epoch's last batch; plugins may still `record`."""


@hookspec
def on_log(trainer: Trainer, row: Mapping[str, Any]) -> None:
    """The row is complete and not empty: print, plot, send."""


@hookspec
def should_stop(trainer: Trainer) -> str | None:
    """Return a reason to stop, or None."""


@hookspec
def after_iteration(trainer: Trainer) -> None:
    """Nothing that is saved changes any more: save."""


@hookspec
def on_error(trainer: Trainer, error: BaseException) -> None:
    """The run failed; the error is raised again afterwards."""


@hookspec
def after_training(trainer: Trainer) -> None:
    """The run ended without an error."""


@hookspec
def finalize(trainer: Trainer) -> None:
    """Always, for every plugin, even when another's fails or its own `setup` never ran."""


CORE = {name: value for name, value in dict(vars()).items() if hasattr(value, "treadle_spec")}
