"""A run's beginning and end, around the loop."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from treadle._engine.world import check_joined, launcher
from treadle._errors import ConfigError, TreadleError, logger, warn
from treadle._plugins.triggers import durations_of
from treadle._state.generators import diverge
from treadle._step.reports import context, switched
from treadle._training import out
from treadle._training.loop import Loop
from treadle._training.parts import Parts
from treadle._training.ranks import reporting_waits
from treadle._training.stop import heed, stopping_on_signals
from treadle.files._streams import dropping_failed_output


@contextmanager
def steps(parts: Parts, restart: bool) -> Iterator[Iterator[Any]]:
    """A whole run, as a block that is given the batches and makes the updates."""
    at, log, trainer = parts.position, parts.log, parts.trainer
    if restart and at.iteration:
        raise ConfigError("only a trainer that has not trained yet can restart")
    with (
        dropping_failed_output(),
        stopping_on_signals(parts.stop, trainer.request_stop),
        ExitStack() as held,  # until after `finalize`, in which plugins finish writing
        trainer.prepared(),
    ):
        hook = parts.plugins.hook
        if parts.world.size > 1:
            held.enter_context(reporting_waits(parts.world, at, parts.stop))
        out.claim(trainer.out, parts.world, held)
        hook.claim_out(trainer=trainer, restart=restart)
        if restart and parts.world.rank == 0:
            out.move_aside(trainer.out, parts.config)
        parts.world.barrier()
        if parts.unpickled_random:
            parts.feed.unpickled()
            parts.random.set(parts.unpickled_random)
            parts.unpickled_random = None
        if at.iteration == 0:
            diverge(parts.world, parts.random)
            hook.restore(trainer=trainer)
        first = at.iteration
        held.enter_context(out.recording_failure(trainer.out, parts.world.rank, at))
        _begin(parts)
        with closing(Loop(parts).steps()) as batches:
            yield batches
        if parts.half_done:  # as after an error, nothing may be saved
            return
        at.turn = parts.collector.observation = None
        if parts.stop.signal is not None:
            parts.feed.suspend()
        log.check()
        hook.after_training(trainer=trainer)
        for key in sorted(log.missed - log.last.keys()) if at.spent() else ():
            warn(f"a trigger never fired: {ConfigError.unknown('log key', key, log.last)}")
        if at.iteration > first and parts.updater.has_gradient_hooks and not parts.saw_gradients:
            warn("plugins waited for gradients, but update() never called gradient_hooks()")


@contextmanager
def prepared(parts: Parts) -> Iterator[None]:
    if parts.active:
        raise TreadleError("this trainer is running already")
    plugins, trainer = parts.plugins, parts.trainer
    parts.stop.request = parts.stop.reason = parts.stop.signal = None
    parts.position.claims.clear()
    _, errors, parts.half_done = plugins.hook, [], False
    try:
        parts.updater.attach(trainer)
        parts.active = True
        if parts.world.size == 1 and not launcher():  # else a rank's share is not yet known
            parts.feed.measure(may_be_empty=True)
        plugins.hook.setup(trainer=trainer)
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
    out.check_out(parts.trainer.out)
    parts.feed.measure()
    triggers = (each for plugin in parts.plugins.named.values() for each in durations_of(plugin))
    for duration in (parts.position.budget, *triggers):
        if duration and duration.unit == "epoch" and duration.amount.denominator != 1:
            parts.position.length_for(duration)
    _ = parts.memory.sides  # found now, so that a run and its resume find the same objects


def _begin(parts: Parts) -> None:
    """With the state restored, open the log and tell the plugins."""
    at, log, stop, trainer = parts.position, parts.log, parts.stop, parts.trainer
    hook = parts.plugins.hook
    # An unbroken run would not be doing any of this now, so it must use up no random numbers.
    random = parts.random.get() if at.iteration else {}
    parts.updater.begin()
    with out.writing_to(trainer.out):
        log.open(parts.world, trainer.settings)
    at.turn = at.iteration
    restored, parts.restored = parts.restored, False
    with parts.memory.beginning(resumed=restored):
        hook.before_training(trainer=trainer)
    if row := log.complete():
        hook.on_log(trainer=trainer, row=row)
    if restored:
        heed(hook.should_stop(trainer=trainer), trainer.request_stop)
    parts.random.set(random)
    if stop.request is None and not at.spent():
        with out.writing_to(trainer.out):
            log.describe(trainer.settings)
    elif restored and parts.world.rank == 0 and stop.signal is None:
        why = stop.request or f"its budget is {at.budget}"
        ended = f"nothing was trained: the run in {trainer.out} has ended already ({why})"
        logger.warning("%s. Raise its budget, restart it, or set `out` to a new folder.", ended)
