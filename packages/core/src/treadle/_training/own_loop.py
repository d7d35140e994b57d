"""`trainer.steps()`: the one loop, with the user's code as its body."""

import signal
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from treadle import arrays
from treadle._errors import ConfigError, TreadleError, logger, warn
from treadle._state import frames, values
from treadle._state.kinds import CONTAINERS
from treadle._step.updater import Progress
from treadle._training import run
from treadle._training.parts import Parts

_LEFT = "the loop was left"


@contextmanager
def steps(
    parts: Parts, restart: bool, ignore: Collection[str], opener: FrameType
) -> Iterator[Iterator[Any]]:
    if isinstance(ignore, str):
        raise ConfigError(f'ignore is a list of variables\' names: write ["{ignore}"]')
    _check_gradients(parts)
    with run.steps(parts, restart) as batches, ExitStack() as body:
        own = Steps(parts, batches, body, ignore, opener)
        try:
            yield own
            own.leave()
        finally:
            own.release()


def _check_gradients(parts: Parts) -> None:
    hook: Any = parts.plugins.hook
    updater = parts.updater
    wanting = [*hook.transform_gradients.plugins, *hook.before_update.plugins]
    if wanting and not (updater.implements("update") or updater.implements("stepping")):
        raise ConfigError(
            f"the plugin {wanting[0]!r} needs gradients, but a plain Updater cannot see your "
            "loop's. Remove it, or give the Trainer an engine's updater. On JAX, the step then "
            "becomes one line: updater.step(name, loss, batch)"
        )


class Steps:
    """The batches. An iteration is completed when the next batch is asked for."""

    def __init__(
        self,
        parts: Parts,
        batches: Iterator[Any],
        body: ExitStack,
        ignore: Collection[str],
        opener: FrameType,
    ) -> None:
        self._parts, self._batches, self._body, self._ignore = parts, batches, body, ignore
        self._opener: tuple[FrameType, int] | None = (opener, opener.f_lasti)
        self._progress: Callable[[], Progress] | None = None  # while the body runs
        self._reported = self._bodies = 0
        self._ended = self._released = self._updated = False
        # An unbroken run would not run the code before the loop now.
        resumed = parts.variables.pending is not None
        self._as_restored = (parts.random.get(), self._fingerprint()) if resumed else None

    def __iter__(self) -> "Steps":
        if self._ended and not self._released:
            warn(
                "the loop over steps has ended already, because it runs through all epochs. Remove "
                "the outer loop, and use trainer.epoch for the epoch's number."
            )
        return self

    def __next__(self) -> Any:
        if self._released:
            raise TreadleError("the loop over steps belongs inside `with trainer.steps()`")
        parts = self._parts
        if self._opener:
            self._begin(*self._opener, sys._getframe(1))  # noqa: SLF001
        batch = self._advance()
        parts.variables.mark()
        self._reported = len(parts.collector.observation or ())
        if parts.plugins.seconds is not None:
            self._body.callback(parts.plugins.stop_clock, "update", *parts.plugins.start_clock())
        self._progress = self._body.enter_context(parts.updater.stepping(batch))
        return batch

    def leave(self) -> None:
        """The block ends without an error, perhaps in mid-iteration, as after a `break`."""
        parts = self._parts
        if self._progress:
            progress = self._progress()
            begun = len(parts.collector.observation or ()) > self._reported
            begun = begun or bool(parts.plugins.hook.transform_batch)  # it may have drawn
            parts.stop.ask(_LEFT)
            if progress == "updated":
                with suppress(StopIteration):
                    self._advance()
                    raise TreadleError("only some ranks left the loop: use trainer.request_stop")
            elif progress == "untouched" and not begun:
                self._body.close()
                parts.variables.close(at_mark=True)
            else:
                parts.half_done = True
        if parts.half_done:
            logger.warning(
                "the loop was left in the middle of an iteration, so nothing new is saved. To end "
                "a run, break after the update, or call trainer.request_stop."
            )
        elif self._bodies > 1 and not self._updated:
            logger.warning("the loop never updated the weights that the updater holds")
        if parts.stop.signal and parts.world.rank == 0 and not parts.position.spent():
            logger.warning(
                "%s stopped the loop at iteration %d. The code after the loop will now run on a "
                "partly trained model. To skip it, check trainer.stop_signal.",
                signal.Signals(parts.stop.signal).name,
                parts.position.iteration,
            )

    def release(self) -> None:
        self._released, self._opener = True, None
        self._parts.variables.close()

    def _advance(self) -> Any:
        if self._progress:
            self._updated = self._updated or self._progress() == "updated"
            self._progress, self._bodies = None, self._bodies + 1
        try:
            self._body.close()
            return next(self._batches)
        except StopIteration:
            self._ended = True
            raise
        except BaseException:  # the user may catch it inside the block
            self._parts.half_done = True
            raise

    def _begin(self, opener: FrameType, start: int, caller: FrameType) -> None:
        parts, self._opener = self._parts, None
        scopes = frames.scopes(opener, start, caller)
        searches = (side.search for side in parts.memory.sides.values())
        others = [found for search in searches for found in search.by_id.values()]
        ours = (self, parts, parts.trainer, parts.updater, *parts.plugins.named.values())
        parts.variables.open(scopes, self._ignore, others, ours)
        if self._as_restored is None:
            return
        (random, fingerprint), self._as_restored = self._as_restored, None
        parts.random.set(random)
        if fingerprint != self._fingerprint():
            warn(
                "the resume is not exact: the code between steps() and its loop has changed the "
                "restored model or optimizer, as making a scheduler does. Move it above the block."
            )
        for words in (scope.words_of_statement() for scope in scopes.values()):
            if words & {"enumerate", "count", "range"} and "iteration" not in words:
                logger.warning(
                    "the loop's counter begins again, so the resume is not exact if training "
                    "depends on it: write enumerate(steps, trainer.iteration)"
                )

    def _fingerprint(self) -> Any:
        return _checksums(self._parts.updater.state_dict())


def _checksums(tree: Any) -> Any:
    if arrays.is_array(tree):
        return values.checksum(tree)
    if isinstance(tree, CONTAINERS):
        return [_checksums(item) for item in (tree.values() if isinstance(tree, dict) else tree)]
    return repr(tree) if isinstance(tree, int | float) else None
