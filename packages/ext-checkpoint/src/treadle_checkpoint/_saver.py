"""When one `checkpoint` instance saves, and what. The instance that leads reads them all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ConfigError, Trainer, Trigger, TriggerSpec
from treadle_checkpoint._keeper import Keeper, Series


class Occasions:
    """A trigger, and what its parts say about the files that it chooses."""

    def __init__(self, spec: TriggerSpec) -> None:
        self.trigger, parts = Trigger(spec), list(_parts(spec))
        # Such an instance's files are the chosen ones, which the run's last must not push out.
        self.selective = bool(parts) and all(map(_reads_row, parts))
        self._ranks_may_differ = any(_reads_row(part) or callable(part) for part in parts)

    def due(self, trainer: Trainer) -> bool:
        fires = self.trigger(trainer)
        if self._ranks_may_differ and trainer.world.size > 1:  # saving is a collective
            return bool(trainer.world.sum(np.array([float(fires)]))[0])
        return fires


@dataclass
class Saver:
    """An instance's options, and what the leading instance gives it for a run."""

    occasions: Occasions
    keep: int | None
    background: bool
    separately: frozenset[str]
    sources: dict[str, Path]
    frozen: bool | None  # None: stored, unless another instance leaves them out
    allow_changes: tuple[str, ...]
    replay: bool
    pretrained: dict[str, str] = field(default_factory=dict)  # digests of a fresh start's weights
    keeper: Keeper | None = None

    treadle_ignore = ("keeper",)  # or every save would search the last one for random generators

    def series(self, name: str, last: bool = False) -> Series:
        name, keep = (last_of(name), 1) if last else (name, self.keep)
        return Series(name, keep, self.separately, self.pretrained)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"keeper": None}


def last_of(name: str) -> str:
    return f"last-of-{name}"


def _parts(spec: Any) -> Iterator[Any]:
    if isinstance(spec, list | tuple) and not (spec and isinstance(spec[0], Real)):
        for item in spec:
            yield from _parts(item)
    else:
        yield spec


def _reads_row(spec: Any) -> bool:
    try:
        Trigger(spec, reads_row=False)
    except ConfigError:
        return True
    return False
