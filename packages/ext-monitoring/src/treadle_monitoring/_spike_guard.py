"""`spike-guard`: leave out a step whose loss or gradient leaps."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from treadle import ConfigError, Trainer, arrays, hookimpl
from treadle_monitoring import _skipping
from treadle_monitoring._keys import Globs, Keys, check_globs, warn
from treadle_monitoring._moments import is_real, numbers, real_batches
from treadle_monitoring._monitor import record_skip
from treadle_monitoring._skip_steps import is_listed
from treadle_monitoring._text import short

_logger = logging.getLogger("treadle")
_WARM_UP = 20  # values that a history needs before it judges
_LEAST_SPREAD = 0.1  # of the median, so that a flat curve does not make every ripple a spike


class SpikeGuard:
    """Skip an update when the loss or the gradient norm jumps far above its recent values.

    A value is a spike if it is not finite, or if `value - median > threshold * (largest - median)`
    over the recent steps. The batch is saved in `<out>/spike-guard/`.

    Args:
        keys: Globs of the reported keys to check. By default, `"*loss*"`.
        gradients: Whether to also check the gradient norm, before clipping.
        window: How many recent steps to compare with, 20 or more. Skipped steps do not count.
        threshold: How large a jump must be to count as a spike, 1 or more. Lower values skip more.
        max_skips: After this many skips in a row, warn and accept the new level. If the value is
            not finite, raise `NotFiniteError` instead.
        keep: How many of the first skipped batches to save, or `"all"`.

    Example:
        >>> good, bad = (np.eye(3), np.ones(3)), (np.eye(3), np.full(3, 1000.0))
        >>> data, updater = [good] * 30 + [bad], tiny_trainer().updater
        >>> trainer = treadle.Trainer(updater, data, "1 epoch", plugins=[SpikeGuard()])
        >>> trainer.run()
        >>> trainer.log[31]["spike-guard/skipped"]
        1
    """

    observer = False

    def __init__(
        self,
        keys: Globs | None = None,
        *,
        gradients: bool = True,
        window: int = 200,
        threshold: float = 6.0,
        max_skips: int = 10,
        keep: int | Literal["all"] = 3,
    ) -> None:
        _skipping.check_limits(max_skips, keep)
        if type(window) is not int or window < _WARM_UP:
            raise ConfigError(f"window must be {_WARM_UP} steps or more, not {window!r}")
        if not threshold >= 1:
            raise ConfigError(f"threshold must be 1 or more, not {threshold!r}")
        self._keys, self._unmatched = Keys(keys or "*loss*"), Keys(keys).wanted
        self._gradients, self._window, self._threshold = gradients, window, threshold
        self._max_skips, self._keep = max_skips, math.inf if keep == "all" else keep
        self._histories: dict[str, deque[float]] = {}  # of this rank's own values
        self._skipped = self._in_a_row = 0
        self._buffers: _skipping.Buffers | None = None
        self._forget()

    def _forget(self) -> None:
        self._batch: Any = None
        self._values: dict[str, float] = {}
        self._skipping = False

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("gradients")
        self._buffers = _skipping.Buffers() if trainer.updater.implements("state_dict") else None

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        self._batch = batch
        if self._buffers:
            self._buffers.remember(trainer)

    @hookimpl
    def before_update(self, trainer: Trainer) -> None:
        """With several optimizers, this comes once for each."""
        if not (self._skipping or is_listed(trainer, trainer.iteration + 1)):
            values = self._measure(trainer)
            self._values |= values
            spikes = [text for key, value in values.items() if (text := self._spike(key, value))]
            world = trainer.world
            if world.sum(np.array([float(len(spikes))]))[0] if world.size > 1 else spikes:
                self._skipping = self._decide(trainer, spikes, values)
        if self._skipping:
            trainer.skip_update()

    @hookimpl
    def after_step(self, trainer: Trainer) -> None:
        if self._skipping:
            if self._buffers:
                self._buffers.put_back(trainer)
            self._skipped, self._in_a_row = self._skipped + 1, self._in_a_row + 1
            record_skip(trainer, self, self._skipped)
        else:
            self._in_a_row = 0
            for key, value in self._values.items():
                self._histories.setdefault(key, deque(maxlen=self._window)).append(value)
        if self._unmatched:
            ranks = trainer.world.gather([*trainer.observation, *self._histories])
            seen = {key for keys in ranks for key in keys}
            self._unmatched = check_globs(self._unmatched, seen, sure=trainer.epoch > 0)
        self._forget()

    @hookimpl
    def finalize(self) -> None:
        self._buffers = None
        self._forget()

    def _measure(self, trainer: Trainer) -> dict[str, float]:
        values = {}
        for key, (value, weight) in trainer.observation.items():
            if key in self._keys and is_real(value):
                counted = np.broadcast_arrays(arrays.to_host(value), arrays.to_host(weight) != 0)
                if counted[1].any():  # a rank's filler counts for nothing
                    values[key] = float(counted[0][counted[1]].mean(dtype=np.float64))
        if self._gradients and (gradients := trainer.updater.gradients()):
            norms = numbers([arrays.reduce(each, "norm") for each in gradients.values()])
            values[f"the gradient norm of {min(gradients).partition('/')[0]}"] = math.hypot(*norms)
        return values

    def _spike(self, key: str, value: float) -> str | None:
        if not math.isfinite(value):
            return f"{key} is {value}"
        history = self._histories.get(key, ())
        if len(history) < _WARM_UP or value <= (top := max(history)):
            return None
        middle = statistics.median(history)
        spread = max(top - middle, _LEAST_SPREAD * abs(middle))
        if not spread or value - middle <= self._threshold * spread:  # a term that was off till now
            return None
        return (
            f"{key} is {short(value)}, after a median of {short(middle)} and at most {short(top)}"
        )

    def _decide(self, trainer: Trainer, spikes: list[str], values: Mapping[str, float]) -> bool:
        """Some rank has a spike: say so, and return whether to skip. A collective."""
        step, world = trainer.iteration + 1, trainer.world
        gives_up = self._in_a_row >= self._max_skips
        if not gives_up and self._skipped >= self._keep:
            return True
        ranks = world.gather((spikes, all(map(math.isfinite, values.values()))))
        where = [f" on rank {rank}" * (len(ranks) > 1) for rank in range(len(ranks))]
        found = "; ".join(text + where[n] for n, (texts, _) in enumerate(ranks) for text in texts)
        if gives_up:
            found = f"iteration {step}: {found}. The {self._in_a_row} steps before were skipped"
            if not all(finite for _, finite in ranks):
                raise _skipping.NotFiniteError(f"{found}, so max_skips is reached.")
            if world.rank == 0:
                warn(f"{found}, so max_skips is reached. Training continues at this level.")
            self._histories.clear()
            return False
        fields = _skipping.fields_of(trainer, real_batches(trainer, self._batch))
        lines = [f"{found}.", *_skipping.keep_batch(trainer, self, step, fields)]
        if world.rank == 0:
            more = " Later skips are only logged." * (self._skipped + 1 == self._keep)
            _logger.warning("skipping iteration %d: %s%s", step, "\n".join(lines), more)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the recent values and the counts of skipped steps, for a checkpoint."""
        histories = {key: list(values) for key, values in self._histories.items()}
        return {"skipped": self._skipped, "in_a_row": self._in_a_row, "histories": histories}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume.

        Args:
            state: What `state_dict` returned.
        """
        self._skipped, self._in_a_row = state["skipped"], state["in_a_row"]
        self._histories = {k: deque(v, self._window) for k, v in state["histories"].items()}
