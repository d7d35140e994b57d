"""`nan-guard`: keep what is not finite out of the weights."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from treadle import ConfigError, Report, Tag, Trainer, TreadleError, arrays, hookimpl
from treadle.files import write_npz
from treadle_monitoring._aggregations import Array
from treadle_monitoring._filter import PARAMETERS
from treadle_monitoring._keys import Globs, Keys, check_globs, folder_of
from treadle_monitoring._moments import is_real, numbers, real_batches
from treadle_monitoring._text import short

_logger = logging.getLogger("treadle")
_MAX_NAMED = 5


class NotFiniteError(TreadleError):
    """A loss or a gradient is NaN or infinite."""


@dataclass
class _Evidence:
    """What one rank saw."""

    faults: list[str]
    causes: list[str]
    fields: dict[str, Array]
    origin: str


class NanGuard:
    """Stop on a loss or gradient that is not finite, before it reaches the weights or a checkpoint.

    `keys` are the reports to check, by default those with "loss" in their name. With `skip`, such
    a step is left out and training goes on, unless there are more than `max_skips` in a row. The
    batch is kept in <out>/nan-guard/; when skipping, only the first `keep` are, or "all".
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
        if type(max_skips) is not int or max_skips < 1:
            raise ConfigError(f"max_skips is a whole number, 1 or more, not {max_skips!r}")
        if keep != "all" and (type(keep) is not int or keep < 0):
            raise ConfigError(f'keep is a number of files, 0 or more, or "all", not {keep!r}')
        self._keys, self._unmatched = Keys(keys or "*loss*"), Keys(keys).wanted
        self._skip, self._max_skips = skip, max_skips
        self.observer = not skip
        self._keep = math.inf if keep == "all" else keep
        self._skipped = self._in_a_row = 0
        self._guarded: dict[str, bool] = {}
        self._buffers: _Buffers | None = None
        self._forget()

    def _forget(self) -> None:
        self._batch: Any = None
        self._checked: dict[str, Report] = {}
        self._skipping = self._updated = False

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        if self._skip:
            trainer.require("gradients")
            self._buffers = _Buffers() if trainer.updater.implements("state_dict") else None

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
        faults = self._faulty_reports(observation)
        if bad := _not_finite(gradients):
            faults.append(f"the gradient is not finite for {_named(list(bad))}")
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
        fields = {
            f"{number}/{name}" if trainer.updater.batches_per_step > 1 else name: array
            for number, part in enumerate(parts)
            for name, array in arrays.fields(part)
        }
        causes = [
            f"field {name!r} of the batch holds {count} non-finite value{'s' * (count > 1)}"
            + _first_row(fields[name], count)
            for name, count in _not_finite(fields).items()
        ]
        if trainer.updater.implements("parameters") and (
            bad := _not_finite(trainer.updater.parameters())
        ):
            causes.append(f"the parameters are not finite in {_named(list(bad))}")
        saved = {k: arrays.to_host(v) for k, v in fields.items() if is_real(v) or _is_text(v)}
        # Only when the run ends here: the model is run in the middle of a step.
        origin = self._origin(trainer, parts) if last and faults and not causes else ""
        ranks = trainer.world.gather(_Evidence(faults, causes, saved, origin))
        lines = []
        for rank, seen in enumerate(ranks):
            if seen.faults or seen.causes:
                where = f" on rank {rank}" * (len(ranks) > 1)
                lines += [f"{'; '.join(seen.faults + seen.causes)}{where}."]
        if not any(seen.causes for seen in ranks):
            lines.append("The batch's arrays and the parameters are finite.")
            lines += [seen.origin for seen in ranks if seen.origin][:1]
        folder = folder_of(trainer, self)
        for rank, seen in enumerate(ranks):
            if seen.fields and trainer.world.rank == 0:
                path = folder / f"batch-{step}{f'-rank-{rank}' * (len(ranks) > 1)}.npz"
                lines.append(_keep(path, seen.fields))
        return "\n".join(lines)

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
                if _not_finite({key: v for key, v in values.items() if key in self._keys}):
                    return _first_not_finite(found)
        return ""

    def _advice(self) -> str:
        if not self._skip:
            return (
                "\nMend the data or the model, lower the rate, or set skip = true to leave it out."
            )
        if self._in_a_row < self._max_skips:
            return "\nIt is too late to skip: report the value before gradient_hooks() is called."
        return f"\nThe {self._in_a_row} steps before were skipped too, which is max_skips."

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        self._buffers = None
        self._forget()

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self._skipped, "in_a_row": self._in_a_row, "seen": list(self._guarded)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skipped, self._in_a_row = state["skipped"], state["in_a_row"]
        self._guarded = {key: key in self._keys for key in state["seen"]}


class _Buffers:
    """What a forward pass changes by itself, such as batch norm's running mean."""

    def __init__(self) -> None:
        self._count: int | None = None  # of parameters, which rises as lazy modules get sizes
        self._known: set[str] = set()
        self._values: dict[str, Any] = {}

    def remember(self, trainer: Trainer) -> None:
        updater = trainer.updater
        parameters = updater.parameters() if updater.implements("parameters") else {}
        settled = self._count == len(parameters)
        if settled and not self._values:
            return
        model, names = updater.state_dict().get("model", {}), list(self._values)
        if not settled or len(model) != len(self._known):
            # A saved name is the end of a parameter's path, with the framework's own separator.
            paths = [tuple(re.split("[./]", name)) for name in parameters]
            ends = {path[start:] for path in paths for start in range(len(path))}
            names = [name for name in model if tuple(re.split("[./]", name)) not in ends]
            names = sorted(set(names).difference(updater.frozen()))
            self._count, self._known = len(parameters) if trainer.iteration else None, set(model)
        self._values = {name: arrays.copy(model[name]) for name in names}

    def put_back(self, trainer: Trainer) -> None:
        state = trainer.updater.state_dict()
        model = state.get("model", {}) | self._values
        if bad := _not_finite({k: v for k, v in model.items() if k not in self._known}):
            raise NotFiniteError(
                f"iteration {trainer.iteration} cannot be skipped: {_named(list(bad))} had no "
                "finite value before it. Give lazy modules their sizes, or mend this batch."
            )
        if self._values:
            trainer.updater.load_state_dict(state | {"model": model})


def _not_finite(values: Mapping[str, Any]) -> dict[str, int]:
    """How many elements are not finite, for the arrays that have any."""
    # This runs at every step, so the count waits for a cheaper test to fail. A sum is finite only
    # if all its terms are, but it may overflow.
    real = {name: value for name, value in values.items() if is_real(value)}
    sums = {name: arrays.reduce(v, "sum") for name, v in real.items() if type(v) is not np.ndarray}
    suspects = [
        name
        for name, value in real.items()
        if not (
            math.isfinite(arrays.to_host(sums[name])) if name in sums else np.isfinite(value).all()
        )
    ]
    counts = {name: arrays.reduce(real[name], "nonfinite") for name in suspects}
    found = numbers(list(counts.values()))
    return {name: int(count) for name, count in zip(counts, found, strict=True) if count}


def _first_row(array: Any, count: int) -> str:
    places = np.argwhere(~np.isfinite(arrays.to_host(array)))
    return f" ({'the first ' * (count > 1)}in row {places[0, 0]})" if places.size else ""


def _first_not_finite(found: list[tuple[Tag, Any]]) -> str:
    """Values come as they are made, so a module's output comes before that of its parent."""
    made = [(tag, value) for tag, value in found if tag.role != "input"]
    bad = next((tag for tag, value in made if _not_finite({"": value})), None)
    if bad is None:
        return "On a rerun, its inner values are finite too: see the loss." if made else ""
    if bad.role == "tagged":
        return f"On a rerun, the first value that is not finite is {bad.name!r} in {bad.path}."
    kind = "" if bad.module is None else f" ({type(bad.module).__name__})"
    given = (value for tag, value in found if (tag.path, tag.role) == (bad.path, "input"))
    spoilt = ", whose input is not finite either" if _not_finite({"": next(given, 0)}) else ""
    return f"On a rerun, the first output that is not finite is of {bad.path}{kind}{spoilt}."


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "SU"


def _named(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return ", ".join(names[:_MAX_NAMED]) + more


def _keep(path: Path, fields: Mapping[str, Array]) -> str:
    try:
        write_npz(path, fields)
    except OSError as error:  # it must not hide the fault itself
        return f"The batch could not be kept in {path}: {error.strerror}."
    return f"The batch is kept in {path}."
