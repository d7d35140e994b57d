"""`statistics`: one step's gradients, update and batch."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import ConfigError, Trainer, Trigger, TriggerSpec, arrays, hookimpl
from treadle_monitoring._keys import Globs, Keys, check_globs, matches, prefixed
from treadle_monitoring._media import histogram
from treadle_monitoring._moments import gather_lists, is_real, measure, numbers, pool, real_batches
from treadle_monitoring._monitor import record_measured

_logger = logging.getLogger("treadle")
_OF_FIELDS = ("mean", "std", "min", "max", "nonfinite")


class Statistics:
    """Log the gradient norm, the size of the update, the learning rate and the batch's statistics.

    Each row describes the one step at which the trigger fires. The gradient norm is taken before
    the updater's `clip_norm` applies.

    Args:
        trigger: Which steps to measure.
        parameters: Whether to log each parameter's norm, gradient norm and update ratio. Give globs
            of names to log only some.
        batches: Whether to log the shape, mean, standard deviation, range and number of non-finite
            values of each array in the batch.
        histograms: Whether to log histograms of the parameters and their gradients. Give globs of
            names to log only some.
        prefix: Put in front of each logged key.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> trainer = tiny_trainer(plugins=[Statistics(parameters=False, batches=False)])
        >>> trainer.run()
        >>> sorted(trainer.log.last)
        ['lr', 'total_gradient_norm', 'total_step_norm']
    """

    observer = True

    def __init__(
        self,
        trigger: TriggerSpec = "1 epoch",
        *,
        parameters: bool | Globs = True,
        batches: bool = True,
        histograms: bool | Globs = False,
        prefix: str | None = None,
    ) -> None:
        self.trigger, self._prefix = Trigger(trigger, reads_row=False), prefix
        self._batches, self._has_rate = batches, True
        self._chosen = Keys(None if parameters is True else parameters) if parameters else None
        self._binned = Keys(None if histograms is True else histograms) if histograms else None
        self._forget()

    def _forget(self) -> None:
        self._due = False
        self._values: dict[str, Any] = {}
        self._histograms: dict[str, Any] = {}
        self._before: dict[str, Any] = {}
        self._gradient_norms: dict[str, float] = {}

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("gradients", "parameters")

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        if self.trigger.ahead(trainer):
            self._due = True
            if self._batches:  # now, as the step may write to its batch
                self._values = _describe(trainer, batch)

    @hookimpl
    def before_update(self, trainer: Trainer) -> None:
        """With several optimizers, this comes once for each."""
        if not self._due:
            return
        self._gradient_norms |= _norms(gradients := trainer.updater.gradients())
        self._bin("gradient_histogram", gradients)
        for name, value in trainer.updater.parameters().items():
            if name not in self._before:
                self._before[name] = arrays.copy(value)
        if self._has_rate:
            try:
                knobs = trainer.updater.hyperparameters()
            except ConfigError as error:
                self._has_rate, knobs = False, {}
                if trainer.world.rank == 0:
                    _logger.info("the learning rate is not logged: %s", error)
            for name, value in knobs.items():
                if name.rpartition("/")[2] == "lr":
                    self._values.setdefault(name, arrays.copy(value))

    @hookimpl
    def after_step(self, trainer: Trainer, batch: Any) -> None:
        for keys in filter(None, [self._chosen, self._binned]) if trainer.iteration == 1 else ():
            _check_names(trainer, keys.wanted)
        if not self._due:
            return
        values = self._values | (self._compare(trainer) if self._before else {})
        self._bin("histogram", self._before)
        trainer.log.record(self._histograms)  # a monitor cannot aggregate these
        self._forget()
        record_measured(trainer, {prefixed(self._prefix, k): value for k, value in values.items()})

    def _bin(self, kind: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name in (self._binned or ()):
                key = prefixed(self._prefix, f"parameters/{name}/{kind}")
                self._histograms[key] = histogram(value)

    def _compare(self, trainer: Trainer) -> dict[str, float]:
        after = trainer.updater.parameters()
        before = {name: value for name, value in self._before.items() if name in after}
        # One difference at a time, so that there is never a third copy of the model.
        lengths = [arrays.reduce(after[name] - old, "norm") for name, old in before.items()]
        steps = dict(zip(before, numbers(lengths), strict=True))
        values = {
            "total_gradient_norm": math.hypot(*self._gradient_norms.values()),
            "total_step_norm": math.hypot(*steps.values()),
        }
        chosen = {name: old for name, old in before.items() if name in (self._chosen or ())}
        for name, norm in _norms(chosen).items():
            values[f"parameters/{name}/norm"] = norm
            if name in self._gradient_norms:
                values[f"parameters/{name}/gradient_norm"] = self._gradient_norms[name]
            unbounded = steps[name] and steps[name] * math.inf
            values[f"parameters/{name}/update_ratio"] = steps[name] / norm if norm else unbounded
        return values

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        self._forget()


def _check_names(trainer: Trainer, globs: Sequence[str]) -> None:
    """A parameter that a plugin has frozen is missing from `parameters()`, but may train later."""
    updater, known = trainer.updater, list(trainer.updater.parameters())
    missing = [glob for glob in globs if not any(matches(name, glob) for name in known)]
    if missing and updater.implements("unfreeze"):
        # The saved names are the framework's own, in which a lone model has no "main/".
        saved = updater.state_dict()["model"].keys() - set(updater.frozen())
        names = [top + name.replace(".", "/") for name in saved for top in ("", "main/")]
        missing = [glob for glob in missing if not any(matches(name, glob) for name in names)]
    check_globs(missing, known, sure=True)


def _norms(values: Mapping[str, Any]) -> dict[str, float]:
    norms = numbers([arrays.reduce(value, "norm") for value in values.values()])
    return dict(zip(values, norms, strict=True))


def _describe(trainer: Trainer, batch: Any) -> dict[str, Any]:
    """The fields of all that the step trains on: every accumulated batch of every rank."""
    mine: dict[str, list[Any]] = {}
    for part in real_batches(trainer, batch):
        for name, array in arrays.fields(part):
            moments = measure(array, _OF_FIELDS) if is_real(array) else {"size": 0}
            mine.setdefault(name, []).append((list(array.shape), moments))
    values: dict[str, Any] = {}
    for name, found in gather_lists(trainer.world, mine).items():
        shapes, parts = zip(*found, strict=True)
        sizes = list(zip(*shapes, strict=False))
        values[f"batch/{name}/shape"] = [*map(sum, sizes[:1]), *map(max, sizes[1:])]
        values |= {f"batch/{name}/{k}": v for k, v in pool(parts, _OF_FIELDS).items()}
    return values
