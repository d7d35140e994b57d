"""A run's beginning and end, around the loop."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from treadle import _loop, _out
from treadle._errors import ConfigError, TreadleError, logger, warn
from treadle._hooks import Hooks
from treadle._random import diverge
from treadle._reports import context, switched
from treadle._signals import stopping_on_signals
from treadle._triggers import Trigger
from treadle._world import check_joined, launcher

if TYPE_CHECKING:
    from treadle._trainer import Trainer


def run(trainer: Trainer, restart: bool) -> None:
    if restart and trainer.iteration:
        raise ConfigError("only a trainer that has not trained yet can restart")
    with stopping_on_signals(trainer), trainer.prepared():
        hook = trainer.hook
        hook.claim_out._call(trainer, restart)
        if restart and trainer.world.rank == 0:
            with _out.writing_to(trainer.out):
                _out.move_aside(trainer.out, trainer._config)
        trainer.world.barrier()
        if trainer._unpickled_random:
            trainer._feed.unpickled()
            trainer._generators.set(trainer._unpickled_random)
            trainer._unpickled_random = None
        if trainer.iteration == 0:
            diverge(trainer.world.rank)
            hook.restore._call(trainer)
        first = trainer.iteration
        _begin(trainer)
        _loop.train(trainer)
        trainer._turn = trainer._collector.observation = None
        if trainer.stop_signal is not None:
            trainer._feed.suspend()
        hook.after_training._call(trainer)
        if trainer.is_last:
            trainer.log._warn_of_missed_keys()
        if (
            trainer.iteration > first
            and trainer.updater.has_gradient_hooks > trainer._saw_gradients
        ):
            warn("plugins waited for gradients, but update() never called gradient_hooks()")


@contextmanager
def prepared(trainer: Trainer) -> Iterator[None]:
    if trainer._active:
        raise TreadleError("this trainer is running already")
    trainer.stop_reason = trainer.stop_signal = trainer._stop_request = None
    trainer._claims.clear()
    hook, errors = trainer.hook, []
    trainer._active = True
    try:
        trainer.updater.attach(trainer)
        if trainer.world.size == 1 and not launcher():  # else a rank's share is not yet known
            trainer._feed.measure(may_be_empty=True)
        hook.setup._call(trainer)
        if trainer._stopwatch:
            hook = trainer.hook = Hooks(trainer._plugins, trainer._stopwatch)
        with (
            switched(context, "world", trainer.world),
            switched(context, "report", trainer._collector.add),
            switched(context, "isolation", 0),
        ):
            _check(trainer)
            yield
    except BaseException as error:
        errors += [error, *hook.on_error._call_each(trainer, error)]
    errors += hook.finalize._call_each(trainer)
    trainer._active = False
    trainer._turn = trainer._collector.observation = trainer._collector.batch = None
    trainer.log._end()
    trainer._feed.rest()
    for later in errors[1:]:
        where = "".join(f" {note}" for note in getattr(later, "__notes__", ()))
        errors[0].add_note(f"Then clean-up failed too: {later!r}{where}")
    if errors:
        raise errors[0]


def _check(trainer: Trainer) -> None:
    check_joined(trainer.world)
    _out.check_out(trainer.out)
    trainer._feed.measure()
    durations = [trainer.budget] if trainer.budget else []
    for plugin in trainer._plugins.values():
        if isinstance(trigger := getattr(plugin, "trigger", None), Trigger):
            durations += trigger._durations()
    for duration in durations:
        if duration.unit == "epoch" and duration.amount.denominator != 1:
            trainer._feed.length_for(duration)
    _ = trainer._generators  # found now, so that a run and its resume find the same ones


def _begin(trainer: Trainer) -> None:
    """With the state restored, open the log and tell the plugins."""
    log, hook = trainer.log, trainer.hook
    # An unbroken run would not be doing any of this now, so it must use up no random numbers.
    random = trainer._generators.get() if trainer.iteration else {}
    trainer.updater.begin()
    with _out.writing_to(trainer.out):
        log._begin()
    trainer._turn = trainer.iteration
    hook.before_training._call(trainer)
    log._closed, log._going_on = trainer._turn, False
    if log._open:
        hook.on_log._call(trainer, log._complete())
    restored, trainer._restored = trainer._restored, False
    if restored:
        for reason in hook.should_stop._call(trainer):
            trainer._stop_for(reason)
    trainer._generators.set(random)
    if trainer._stop_request is None and not trainer.is_last:
        with _out.writing_to(trainer.out):
            log._describe()
    elif restored and trainer.world.rank == 0 and trainer.stop_signal is None:
        logger.warning(
            "nothing was trained: the run in %s has ended already (%s). Let it go further, or "
            "restart it, or choose another out.",
            trainer.out,
            trainer._stop_request or f"its budget is {trainer.budget}",
        )
