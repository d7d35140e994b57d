"""`nan-guard`: keep what is not finite out of the weights."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from treadle import Report, Tag, Trainer, arrays, hookimpl
from treadle_monitoring._filter import PARAMETERS
from treadle_monitoring._keys import Globs, Keys, check_globs
from treadle_monitoring._moments import is_real, real_batches
from treadle_monitoring._skip_steps import is_listed
from treadle_monitoring._skipping import (
    Buffers,
    NotFiniteError,
    check_limits,
    fields_of,
    keep_batch,
    named,
    not_finite,
)
from treadle_monitoring._text import short

_logger = logging.getLogger("treadle")


@dataclass
class _Evidence:
    """What one rank saw."""

    faults: list[str]
    causes: list[str]
    origin: str


class NanGuard:
    """Stop the run, or skip the step, when a loss or a gradient is NaN or infinite.

    The check comes before the update, so the value reaches neither the weights nor a checkpoint.
    The error is a `NotFiniteError`, and the batch is saved in `<out>/nan-guard/`.

    Args:
        keys: Globs of the reported keys to check. By default, `"*loss*"`.
        skip: Skip the update and continue training, instead of raising an error.
        max_skips: With `skip`, stop the run if more than this many steps in a row are not finite.
        keep: With `skip`, how many of the first skipped batches to save, or `"all"`.

    Example:
        >>> data = [(np.full((2, 3), np.nan), np.zeros(2))]
        >>> updater = tiny_trainer().updater
        >>> trainer = treadle.Trainer(updater, data, "1 epoch", plugins=[NanGuard(skip=True)])
        >>> trainer.run()
        >>> trainer.log.last
        {'nan-guard/skipped': 1}
    """

    replicated = True

    def __init__(
        self,
        keys: Globs | None = None,
        *,
        skip: bool = False,
        max_skips: int = 100,
        keep: int | Literal["all"] = 3,
    ) -> None:
        check_limits(max_skips, keep)
        self._keys, self._unmatched = Keys(keys or "*loss*"), Keys(keys).wanted
        self._skip, self._max_skips = skip, max_skips
        self.observer = not skip
        self._keep = math.inf if keep == "all" else keep
        self._skipped = self._in_a_row = 0
        self._guarded: dict[str, bool] = {}
        self._buffers: Buffers | None = None
        self._forget()

    def _forget(self) -> None:
        self._batch: Any = None
        self._checked: dict[str, Report] = {}
        self._skipping = self._updated = False

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        if self._skip:
            trainer.require("gradients")
            self._buffers = Buffers() if trainer.updater.implements("state_dict") else None

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        self._batch = batch
        if self._buffers:
            self._buffers.remember(trainer)

    @hookimpl
    def before_update(self, trainer: Trainer) -> None:
        updater = trainer.updater
        gradients = updater.gradients() if updater.implements("gradients") else {}
        if self._skipping or self._found_fault(
            trainer, trainer.iteration + 1, trainer.observation, gradients
        ):
            trainer.skip_update()
        else:
            self._updated = True

    @hookimpl
    def on_report(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        if self._unmatched:
            seen = {key for keys in trainer.world.gather(list(observation)) for key in keys}
            seen.update(self._guarded)
            self._unmatched = check_globs(self._unmatched, seen, sure=trainer.epoch > 0)
        # What was reported after the gradient hooks can still be kept from a checkpoint.
        if not self._skipping and self._found_fault(trainer, trainer.iteration, observation, {}):
            self.after_step(trainer, None)  # the updater skipped it unasked, as a loss scaler does
        if self._skipping:
            trainer.log.record({f"{trainer.name_of(self)}/skipped": self._skipped})
        else:
            self._in_a_row = 0
        self._forget()

    @hookimpl
    def after_step(self, trainer: Trainer, batch: Any) -> None:
        if self._skipping and self._buffers:
            self._buffers.put_back(trainer)

    def _found_fault(
        self,
        trainer: Trainer,
        step: int,
        observation: Mapping[str, Report],
        gradients: Mapping[str, Any],
    ) -> bool:
        """Whether the step is to be skipped. It raises if the run is to stop. A collective."""
        if is_listed(trainer, step):  # skip-steps is there to get past just such a step
            return False
        faults = self._faulty_reports(observation)
        if bad := not_finite(gradients):
            faults.append(f"the gradient is not finite for {named(list(bad))}")
        world = trainer.world
        if not (world.sum(np.array([float(len(faults))]))[0] if world.size > 1 else faults):
            return False
        skips = self._skip and not (self._updated and not gradients)
        skips = skips and self._in_a_row < self._max_skips
        if not skips or self._skipped < self._keep:
            message = f"iteration {step}: {self._explain(trainer, step, faults, last=not skips)}"
            if not skips:
                raise NotFiniteError(message + self._advice())
            if world.rank == 0:
                more = " Later skips are only logged." * (self._skipped + 1 == self._keep)
                _logger.warning("skipping %s%s", message, more)
        self._skipping = True
        self._skipped, self._in_a_row = self._skipped + 1, self._in_a_row + 1
        return True

    def _faulty_reports(self, observation: Mapping[str, Report]) -> list[str]:
        faults = []
        for key, report in observation.items():
            if key not in self._guarded:
                self._guarded[key] = key in self._keys
            if self._guarded[key] and self._checked.get(key) is not report and is_real(report[0]):
                self._checked[key] = report
                value = arrays.to_host(report.value)
                if not (finite := np.isfinite(value)).all():
                    counted = ~finite & (arrays.to_host(report.weight) != 0)
                    if counted.any():
                        faults.append(f"{key} is {short(value.tolist())}")
        return faults

    def _explain(self, trainer: Trainer, step: int, faults: list[str], last: bool) -> str:
        parts = real_batches(trainer, self._batch)
        fields = fields_of(trainer, parts)
        causes = [
            f"field {name!r} of the batch holds {count} non-finite value{'s' * (count > 1)}"
            + _first_row(fields[name], count)
            for name, count in not_finite(fields).items()
        ]
        if trainer.updater.implements("parameters") and (
            bad := not_finite(trainer.updater.parameters())
        ):
            causes.append(f"the parameters are not finite in {named(list(bad))}")
        # Only when the run ends here: the model is run in the middle of a step.
        rerun = last and bool(faults) and not causes
        with trainer.isolated() if trainer.world.sharded else nullcontext():
            if trainer.world.sharded:  # all ranks run it, or none
                rerun = last and not any(trainer.world.gather(bool(causes)))
            origin = self._origin(trainer, parts) if rerun else ""
            ranks = trainer.world.gather(_Evidence(faults, causes, origin))
        lines = []
        for rank, seen in enumerate(ranks):
            if seen.faults or seen.causes:
                where = f" on rank {rank}" * (len(ranks) > 1)
                lines += [f"{'; '.join(seen.faults + seen.causes)}{where}."]
        if not any(seen.causes for seen in ranks):
            lines.append("The batch's arrays and the parameters are finite.")
            lines += [seen.origin for seen in ranks if seen.origin][:1]
        return "\n".join([*lines, *keep_batch(trainer, self, step, fields)])

    def _origin(self, trainer: Trainer, parts: list[Any]) -> str:
        """Where in the model it begins, if running the batch again shows the fault again."""
        # Training mode is kept, since batch norm gives other values without it: that leaves only
        # such traces as the failed step has left. But ranks might wait for each other in that mode.
        mode = trainer.isolated() if trainer.world.size > 1 else nullcontext()
        # Whatever goes wrong here, such as a lack of memory, must not hide the fault itself.
        with suppress(Exception), mode:
            for part in parts:
                with trainer.updater.watch(lambda tag: tag.role not in PARAMETERS) as found:
                    reports = trainer.observe(part, "")
                values = {key.removeprefix("/"): report.value for key, report in reports.items()}
                if not_finite({key: v for key, v in values.items() if key in self._keys}):
                    return _first_not_finite(found)
        return ""

    def _advice(self) -> str:
        if not self._skip:
            return (
                "\nFix the data or the model, lower the learning rate, or set skip = true to skip "
                "such steps."
            )
        if self._in_a_row < self._max_skips:
            return "\nIt is too late to skip: report the value before gradient_hooks() is called."
        return f"\nThe {self._in_a_row} steps before were skipped too, so max_skips is reached."

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        self._buffers = None
        self._forget()

    def state_dict(self) -> dict[str, Any]:
        """Return the counts of skipped steps and the keys seen so far, for a checkpoint."""
        return {"skipped": self._skipped, "in_a_row": self._in_a_row, "seen": list(self._guarded)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume.

        Args:
            state: What `state_dict` returned.
        """
        self._skipped, self._in_a_row = state["skipped"], state["in_a_row"]
        self._guarded = {key: key in self._keys for key in state["seen"]}


def _first_row(array: Any, count: int) -> str:
    places = np.argwhere(~np.isfinite(arrays.to_host(array)))
    return f" ({'the first ' * (count > 1)}in row {places[0, 0]})" if places.size else ""


def _first_not_finite(found: list[tuple[Tag, Any]]) -> str:
    """Values come as they are made, so a module's output comes before that of its parent."""
    made = [(tag, value) for tag, value in found if tag.role != "input"]
    bad = next((tag for tag, value in made if not_finite({"": value})), None)
    if bad is None:
        return (
            "On a rerun, its inner values are finite too: check the loss function." if made else ""
        )
    if bad.role == "tagged":
        return f"On a rerun, the first value that is not finite is {bad.name!r} in {bad.path}."
    kind = "" if bad.module is None else f" ({type(bad.module).__name__})"
    given = (value for tag, value in found if (tag.path, tag.role) == (bad.path, "input"))
    spoilt = ", whose input is not finite either" if not_finite({"": next(given, 0)}) else ""
    return f"On a rerun, the first output that is not finite is of {bad.path}{kind}{spoilt}."
