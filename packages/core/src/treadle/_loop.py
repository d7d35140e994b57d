"""The loop."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from treadle._consensus import Consensus
from treadle._errors import logger
from treadle._hooks import Hook

if TYPE_CHECKING:
    from treadle._reports import Report
    from treadle._trainer import Trainer


def train(trainer: Trainer) -> None:
    """Run the loop. However it ends, another `run()` loses and repeats no batch and no record."""
    log = trainer.log
    if trainer._read_failed:  # a generator that has raised gives no more
        trainer._feed.suspend()
    if trainer._cut_short:
        logger.warning(
            "iteration %d failed after its update, so some plugins never saw it", trainer.iteration
        )
        if not trainer._feed.index:
            trainer.updater.end_epoch()
    trainer._cut_short = trainer._read_failed = False
    log._open, log._early = log._early, {}
    try:
        _iterate(trainer)
    finally:
        if not trainer._cut_short:
            log._open, log._early = {}, log._open


def _iterate(trainer: Trainer) -> None:
    feed, log, collector, hook = trainer._feed, trainer.log, trainer._collector, trainer.hook
    take = trainer._timed("data", feed.take)
    settle = trainer._timed("data", feed.settle)
    update = trainer._timed("update", trainer.updater.update)
    before_step, after_step = _caller(hook.before_step), _caller(hook.after_step)
    on_report, should_stop = _caller(hook.on_report), _caller(hook.should_stop)
    after_iteration = _caller(hook.after_iteration)
    ranks = Consensus(trainer) if trainer.world.size > 1 else None
    began = perf_counter() - trainer.elapsed
    observation: dict[str, Report]

    while trainer.stop_reason is None and not trainer._spent(trainer):
        trainer._turn = trainer.iteration + 1
        collector.observation = observation = {}
        collector.batch = collector.weight = None
        if not feed.begun:
            hook.before_epoch._call(trainer)
            feed.begun = True
            feed.measure()
            if ranks:
                ranks.begin_together()
        count = trainer.updater.batches_per_step
        try:
            batches = take(count)
        except BaseException as error:
            if _read_died_of_signal(trainer, error):
                break
            raise
        if not batches:  # a failure had kept the end of this epoch from being seen
            settle()
            trainer.updater.end_epoch()
            continue
        collector.batch = batch = list(batches) if count > 1 else batches[0]
        collector.weight = sum(map(feed.examples, batches)) if count > 1 or ranks else None
        if ranks and trainer.iteration == 0:
            ranks.compare(batch)

        if before_step:
            before_step(trainer, batch)
        update(batch)
        trainer.iteration += 1
        trainer._cut_short = True
        trainer._elapsed_before = trainer.elapsed
        trainer.elapsed = ranks.elapsed if ranks else perf_counter() - began
        feed.advance()
        if after_step:
            after_step(trainer, batch)
        if not feed.index or feed.length is None:
            try:
                settle()
            except BaseException as error:
                if not _read_died_of_signal(trainer, error):
                    raise
            if ranks and feed.length is None:
                ranks.end_together()

        collector.observation = None
        if on_report:
            on_report(trainer, observation)
        if not feed.index:
            hook.after_epoch._call(trainer)
        log._closed = trainer._turn
        if log._open:
            hook.on_log._call(trainer, log._complete())
        trainer._cut_short = False
        if not feed.index:
            trainer.updater.end_epoch()
        if should_stop:
            for reason in should_stop(trainer):
                trainer._stop_for(reason)
        if ranks:
            ranks.agree(perf_counter() - began)
        if after_iteration:
            after_iteration(trainer)


def _caller(hook: Hook) -> Callable[..., Any] | None:
    return hook._call if hook else None


def _read_died_of_signal(trainer: Trainer, error: BaseException) -> bool:
    """Note a failed read. Is it just the stop signal's doing? Other ranks would not know of it."""
    trainer._read_failed = True
    signalled = trainer.stop_signal is not None and isinstance(error, Exception)
    return signalled and trainer.world.size == 1
