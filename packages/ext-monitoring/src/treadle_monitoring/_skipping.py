"""What the plugins that leave updates out share: putting buffers back, and keeping the batch."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ConfigError, Trainer, TreadleError, arrays
from treadle.files import write_npz
from treadle_monitoring._aggregations import Array
from treadle_monitoring._keys import folder_of
from treadle_monitoring._moments import is_real, numbers

_MAX_NAMED = 5


class NotFiniteError(TreadleError):
    """Raised by `nan-guard` and `spike-guard` when a loss or a gradient is NaN or infinite.

    Example:
        >>> data = [(np.full((2, 3), np.nan), np.zeros(2))]
        >>> updater = tiny_trainer().updater
        >>> try:
        ...     treadle.Trainer(updater, data, "1 epoch", plugins=[NanGuard()]).run()
        ... except NotFiniteError as error:
        ...     print(str(error).partition(";")[0])
        iteration 1: main/loss is nan
    """


def check_limits(max_skips: object, keep: object) -> None:
    if type(max_skips) is not int or max_skips < 1:
        raise ConfigError(f"max_skips must be a whole number, 1 or more, not {max_skips!r}")
    if keep != "all" and (type(keep) is not int or keep < 0):
        raise ConfigError(f'keep must be a number of files, 0 or more, or "all", not {keep!r}')


class Buffers:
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
        if bad := not_finite({k: v for k, v in model.items() if k not in self._known}):
            raise NotFiniteError(
                f"iteration {trainer.iteration} cannot be skipped: {named(list(bad))} had no "
                "finite value before it. Give lazy modules their sizes, or fix this batch."
            )
        if self._values:
            trainer.updater.load_state_dict(state | {"model": model})


def not_finite(values: Mapping[str, Any]) -> dict[str, int]:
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


def named(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return ", ".join(names[:_MAX_NAMED]) + more


def fields_of(trainer: Trainer, parts: list[Any]) -> dict[str, Any]:
    """The arrays of a step's batches, by name."""
    return {
        f"{number}/{name}" if trainer.updater.batches_per_step > 1 else name: array
        for number, part in enumerate(parts)
        for name, array in arrays.fields(part)
    }


def keep_batch(trainer: Trainer, plugin: object, step: int, fields: Mapping[str, Any]) -> list[str]:
    """Write every rank's fields to the plugin's folder, and say where they are. A collective."""
    saved = {k: arrays.to_host(v) for k, v in fields.items() if is_real(v) or _is_text(v)}
    ranks, folder = trainer.world.gather(saved), folder_of(trainer, plugin)
    return [
        _keep(folder / f"batch-{step}{f'-rank-{rank}' * (len(ranks) > 1)}.npz", each)
        for rank, each in enumerate(ranks)
        if each and trainer.world.rank == 0
    ]


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "SU"


def _keep(path: Path, fields: Mapping[str, Array]) -> str:
    try:
        write_npz(path, fields)
    except OSError as error:  # it must not hide the fault itself
        return f"The batch could not be kept in {path}: {error.strerror}."
    return f"The batch is kept in {path}."
