"""The loop."""

from collections.abc import Callable, Generator
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from pluggy import HookImpl

from treadle._errors import logger
from treadle._plugins.specs import CORE
from treadle._step.reports import context, examples_in
from treadle._training.parts import Parts
from treadle._training.ranks import Ranks
from treadle._training.stop import heed


class Loop:
    """However it ends, the next `run()` loses and repeats no batch and no record."""

    def steps(self) -> Generator[Any, None, None]:
        """Each batch to train on. The caller makes the update before it asks for the next."""
        parts, position, ranks, hook = self._parts, self._position, self._ranks, self._hook
        trainer, feed, log, stop = parts.trainer, parts.feed, parts.log, parts.stop
        collector, transforms = parts.collector, trainer.hook.transform_batch.get_hookimpls()[::-1]
        observation: dict[str, Any]
        with log.training():
            while stop.reason is None and not position.spent():
                position.turn = position.iteration + 1
                collector.observation = observation = {}
                collector.batch = collector.weight = None
                if not feed.begun:
                    hook.before_epoch(trainer=trainer)
                    self._begin_epoch()
                if not self._fetch():
                    continue
                batch = self._transform_batch(transforms) if transforms else collector.batch
                hook.before_step(trainer=trainer, batch=batch)
                yield batch  # the update, inside which come transform_gradients and before_update
                self._advance()
                hook.after_step(trainer=trainer, batch=batch)
                if not position.index or feed.reads_ahead:
                    self._find_end_of_epoch()
                collector.observation, ends_epoch = None, not position.index
                hook.on_report(trainer=trainer, observation=observation)
                if ends_epoch:
                    hook.after_epoch(trainer=trainer)
                if row := log.complete():
                    hook.on_log(trainer=trainer, row=row)
                position.updated = False
                if ends_epoch:
                    parts.updater.end_epoch()
                if answers := hook.should_stop(trainer=trainer):
                    heed(answers, trainer.request_stop)
                if ranks:
                    ranks.agree(perf_counter() - self._began)
                hook.after_iteration(trainer=trainer)

    def __init__(self, parts: Parts) -> None:
        self._parts, self._feed, self._position = parts, parts.feed, (at := parts.position)
        # A hook that nobody implements is its spec, which is empty, and far quicker to call.
        callers = vars(parts.plugins.hook)
        used = {name: callers[name].__call__ for name in CORE if callers[name]}
        self._hook = SimpleNamespace(**CORE | used)
        self._take = parts.plugins.timed("data", parts.feed.take)
        self._settle = parts.plugins.timed("data", parts.feed.settle)
        self._recover()
        several = parts.world.size > 1
        self._ranks = Ranks(parts.world, at, parts.stop, parts.feed.data) if several else None
        self._began = perf_counter() - at.elapsed

    def _recover(self) -> None:
        """Finish what an error in the last `run()` left undone."""
        at = self._position
        if self._feed.failed:  # a generator that has raised gives no more
            self._feed.suspend()
        if at.updated:
            message = "iteration %d failed after its update, so some plugins never saw it"
            logger.warning(message, at.iteration)
            if not at.index:
                self._parts.updater.end_epoch()
        at.updated = self._feed.failed = False

    def _begin_epoch(self) -> None:
        self._feed.begin_epoch()
        if self._ranks:
            self._ranks.begin_together()

    def _fetch(self) -> bool:
        """Give the collector the next step's batch, if there is one."""
        parts, ranks = self._parts, self._ranks
        count = parts.updater.batches_per_step
        batches = self._read(self._take, count)
        if (ranks and not ranks.all_read(batches is not None)) or batches is None:
            return False
        if not batches:  # a failure had kept the end of this epoch from being seen
            self._settle()
            parts.updater.end_epoch()
            return False
        parts.collector.batch = batch = list(batches) if count > 1 else batches[0]
        if count > 1 or ranks:
            parts.collector.weight = sum(map(examples_in, batches))
            if ranks and not ranks.compared:
                ranks.compare(self._feed.data, batch, parts.isolated)
        return True

    def _transform_batch(self, transforms: list[HookImpl]) -> Any:
        """Pass each of the step's batches through the plugins, which each get the last's result."""
        collector, several = self._parts.collector, self._parts.updater.batches_per_step > 1
        batches = collector.batch if several else [collector.batch]
        for place, batch in enumerate(batches):
            for each in transforms:
                collector.weight = examples_in(batch)
                given = {"trainer": self._parts.trainer, "batch": batch}
                if (new := each.function(*map(given.get, each.argnames))) is not None:
                    if batch is context.filler:
                        context.filler = new
                    batch = batches[place] = new
        collector.batch = batches if several else batches[0]
        collector.weight = sum(map(examples_in, batches))
        return collector.batch

    def _advance(self) -> None:
        at = self._position
        at.iteration += 1
        at.updated, at.elapsed_before = True, at.elapsed
        at.elapsed = self._ranks.elapsed if self._ranks else perf_counter() - self._began
        self._feed.advance()

    def _find_end_of_epoch(self) -> None:
        self._read(self._settle)
        ranks, feed = self._ranks, self._feed
        if ranks and feed.reads_ahead and ranks.end_together(feed.failed):
            feed.end_with_the_others()

    def _read(self, read: Callable[..., Any], *args: Any) -> Any:
        """What `read` returns, or None if it died of the stop signal, which ends the loop."""
        try:
            return read(*args)
        except BaseException as error:
            self._feed.failed = True
            if self._parts.stop.signal is None or not isinstance(error, Exception):
                raise
