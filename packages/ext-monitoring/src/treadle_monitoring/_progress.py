"""`progress`: how far the run is, and how long it has to go."""

import math
from collections import deque
from time import perf_counter

from treadle import Trainer, Trigger, TriggerSpec, hookimpl, printable
from treadle_monitoring._keys import Globs, Keys, warn_at_end
from treadle_monitoring._screens import Bar, Screen, open_screen
from treadle_monitoring._text import clock, short

_SPEED_OVER = 30.0  # seconds
_MAX_VALUES = 4


class Progress:
    """Show progress bars for the run and the epoch, with the speed, time left and latest scores.

    The bars go to standard error. If that is a file or a pipe, each update is one plain line.

    Args:
        keys: Globs of the logged keys whose latest values to show. By default, up to four, starting
            with the model's own reports.
        trigger: When to redraw. By default, every 0.1 seconds in a terminal, every 0.5 seconds in a
            notebook, and every 30 seconds in a file or a pipe.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`, or None.

    Example:
        >>> tiny_trainer(plugins=[TrainingDataMonitoring(), Progress("main/loss")]).run()
    """

    observer = True

    def __init__(self, keys: Globs | None = None, trigger: TriggerSpec | None = None) -> None:
        self._keys, self.trigger = Keys(keys), None if trigger is None else Trigger(trigger)
        self._screen: Screen | None = None
        self._next = math.inf
        self._samples: deque[tuple[float, int]] = deque()  # elapsed, iteration
        self._epoch = 0  # the newest one seen to begin
        self._epoch_start: int | None = None  # its first iteration
        self._epoch_steps: int | None = None  # how many the one before had
        self._shown: list[str] = []
        self._known = 0
        self._evaluation_began, self._evaluation_took = 0.0, math.inf

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0:
            self._samples.clear()
            self._next, self._known = trainer.elapsed, 0

    @hookimpl
    def before_epoch(self, trainer: Trainer) -> None:
        if self._epoch_start is not None:
            self._epoch_steps = trainer.iteration - self._epoch_start
        self._epoch_start, self._epoch = trainer.iteration, trainer.epoch

    @hookimpl
    def after_iteration(self, trainer: Trainer) -> None:
        if trainer.elapsed >= self._next:
            if self._screen is None:
                self._screen = open_screen()
            elif self.trigger and not self.trigger(trainer):
                return
            self._draw(trainer)
            if self.trigger is None:
                self._next = trainer.elapsed + self._screen.interval

    @hookimpl(optionalhook=True)
    def evaluate_started(self, trainer: Trainer) -> None:
        if self._screen and self._screen.redraws and self._evaluation_took > 0.2:
            self._draw(trainer, "evaluating")
        self._evaluation_began = perf_counter()

    @hookimpl(optionalhook=True)
    def evaluate_finished(self, trainer: Trainer) -> None:
        # A quick evaluation isn't worth a drawing.
        self._evaluation_took = perf_counter() - self._evaluation_began

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        if self._screen is not None:
            self._draw(trainer)
            warn_at_end(trainer, self, self._keys.wanted)

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        screen, self._screen, self._next = self._screen, None, math.inf
        if screen is not None:
            screen.close()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_screen": None}

    def _draw(self, trainer: Trainer, doing: str = "") -> None:
        assert self._screen is not None
        last = trainer.log.last
        if len(last) != self._known:
            self._keys.check(last)
            self._known, self._shown = len(last), self._keys.choose(last)
            if not self._keys.wanted:
                self._shown = self._shown[:_MAX_VALUES]
        values = [(printable(key), short(last[key])) for key in self._shown]
        self._screen.draw(self._bars(trainer, doing), values)

    def _speed(self, trainer: Trainer) -> float:
        """Iterations a second, lately. A run's first, which may compile or replay, is left out."""
        samples = self._samples
        if not samples or trainer.elapsed > samples[-1][0] + 0.01:
            samples.append((trainer.elapsed, trainer.iteration))
        while len(samples) > 2 and samples[1][0] < trainer.elapsed - _SPEED_OVER:
            samples.popleft()
        seconds = trainer.elapsed - samples[0][0]
        return (trainer.iteration - samples[0][1]) / seconds if seconds > 0 else 0.0

    def _bars(self, trainer: Trainer, doing: str) -> list[Bar]:
        speed, length, epochs = self._speed(trainer), trainer.epoch_length, trainer.epoch_detail
        steps = self._epoch_steps
        if length:
            steps = math.ceil(length / trainer.updater.batches_per_step)
            # An epoch that has just ended is shown full, rather than the next one empty.
            number = max(math.ceil(epochs), 1)
            part = epochs - number + 1
            epoch = Bar(f"epoch {number}", part, f"batch {round(part * length):,} of {length:,}")
        else:
            taken = trainer.iteration - (self._epoch_start or 0)
            ended = self._epoch_start is not None and trainer.epoch > self._epoch
            guess = 1.0 if ended else min(taken / steps, 0.99) if steps else None
            detail = "" if self._epoch_start is None else f"step {taken:,}"
            epoch = Bar(f"epoch {trainer.epoch + (not ended)}", guess, detail)
            epochs += 0 if ended else guess or 0

        done = left = None
        if budget := trainer.budget:
            amount = float(budget.amount)
            if budget.unit == "second":
                done, left = trainer.elapsed / amount, amount - trainer.elapsed
            elif budget.unit == "iteration":
                done, left = trainer.iteration / amount, (amount - trainer.iteration) / (speed or 1)
            elif steps or trainer.is_last:
                done, left = epochs / amount, (amount - epochs) * (steps or 0) / (speed or 1)
        rate = (
            f"{speed:,.{int(speed < 100)}f} it/s" if not 0 < speed < 1 else f"{1 / speed:.1f} s/it"
        )
        details = [f"iteration {trainer.iteration:,}", *[rate] * bool(speed)]
        if left is not None and speed and not (trainer.is_last or trainer.stop_reason):
            details.append(f"{clock(max(left, 0))} left")
        else:
            details.append(f"{clock(trainer.elapsed)} elapsed")
        run = Bar("total", done and min(done, 1.0), ", ".join(details))
        return [run, Bar(epoch.label, epoch.done, ", ".join(filter(None, (epoch.detail, doing))))]
