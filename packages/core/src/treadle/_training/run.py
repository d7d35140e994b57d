"""A run's beginning and end, around the loop."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from treadle._data.generators import diverge
from treadle._engine.world import check_joined, launcher
from treadle._errors import ConfigError, TreadleError, logger, warn
from treadle._plugins.triggers import durations_of
from treadle._step.reports import context, switched
from treadle._step.updater import attach
from treadle._training import out
from treadle._training.loop import Loop
from treadle._training.parts import Parts
from treadle._training.stop import stopping_on_signals


@contextmanager
def steps(parts: Parts, restart: bool) -> Iterator[Iterator[Any]]:
    """A whole run, as a block that is given the batches and makes the updates."""
    at, log, trainer = parts.position, parts.log, parts.trainer
    if restart and at.iteration:
        raise ConfigError("only a trainer that has not trained yet can restart")
    with stopping_on_signals(parts.stop), prepared(parts):
        hook = parts.plugins.hook
        hook.claim_out(trainer=trainer, restart=restart)
        if restart and parts.world.rank == 0:
            out.move_aside(log.path.parent, out.configs.get(trainer))
        parts.world.barrier()
        if parts.unpickled_random:
            parts.feed.unpickled()
            parts.random.set(parts.unpickled_random)
            parts.unpickled_random = None
        if at.iteration == 0:
            diverge(parts.world.rank)
            hook.restore(trainer=trainer)
        first = at.iteration
        _begin(parts)
        with closing(Loop(parts).steps()) as batches:
            yield batches
        at.turn = parts.collector.observation = None
        if parts.stop.signal is not None:
            parts.feed.suspend()
        hook.after_training(trainer=trainer)
        for key in sorted(log.missed - log.last.keys()) if at.spent() else ():
            warn(f"a trigger never fired: {ConfigError.unknown('log key', key, log.last)}")
        if at.iteration > first and parts.updater.has_gradient_hooks > parts.saw_gradients:
            warn("plugins waited for gradients, but update() never called gradient_hooks()")


@contextmanager
def prepared(parts: Parts) -> Iterator[None]:
    if parts.active:
        raise TreadleError("this trainer is running already")
    plugins, trainer = parts.plugins, parts.trainer
    parts.stop.request = parts.stop.reason = parts.stop.signal = None
    parts.position.claims.clear()
    hook, errors = plugins.hook, []
    parts.active = True
    try:
        attach(parts.updater, parts, trainer)
        if parts.world.size == 1 and not launcher():  # else a rank's share is not yet known
            parts.feed.measure(may_be_empty=True)
        hook.setup(trainer=trainer)
        with switched(context, world=parts.world, report=parts.collector.add, isolation=0):
            _check(parts)
            yield
    except BaseException as error:
        errors += [error, *plugins.call_each("on_error", trainer=trainer, error=error)]
    errors += plugins.call_each("finalize", trainer=trainer)
    parts.active = parts.position.unsettled = False
    parts.position.turn = parts.collector.observation = parts.collector.batch = None
    parts.log.close()
    parts.feed.rest()
    for later in errors[1:]:
        where = "".join(f" {note}" for note in getattr(later, "__notes__", ()))
        errors[0].add_note(f"Then clean-up failed too: {later!r}{where}")
    if errors:
        raise errors[0]


def _check(parts: Parts) -> None:
    check_joined(parts.world)
    out.check_out(parts.log.path.parent)
    parts.feed.measure()
    triggers = (each for plugin in parts.plugins.named.values() for each in durations_of(plugin))
    for duration in (parts.position.budget, *triggers):
        if duration and duration.unit == "epoch" and duration.amount.denominator != 1:
            parts.position.length_for(duration)
    _ = parts.random.held  # found now, so that a run and its resume find the same ones


def _begin(parts: Parts) -> None:
    """With the state restored, open the log and tell the plugins."""
    at, log, stop, hook = parts.position, parts.log, parts.stop, parts.plugins.hook
    # An unbroken run would not be doing any of this now, so it must use up no random numbers.
    random = parts.random.get() if at.iteration else {}
    parts.updater.begin()
    with out.writing_to(log.path.parent):
        log.open(parts.world, parts.settings)
    at.turn = at.iteration
    hook.before_training(trainer=parts.trainer)
    if row := log.complete():
        hook.on_log(trainer=parts.trainer, row=row)
    restored, parts.restored = parts.restored, False
    if restored:
        stop.heed(hook.should_stop(trainer=parts.trainer))
    parts.random.set(random)
    if stop.request is None and not at.spent():
        with out.writing_to(log.path.parent):
            log.describe(parts.settings)
    elif restored and parts.world.rank == 0 and stop.signal is None:
        why = stop.request or f"its budget is {at.budget}"
        fix = "Let it go further, or restart it, or choose another out."
        ended = f"the run in {log.path.parent} has ended already ({why})"
        logger.warning("nothing was trained: %s. %s", ended, fix)
