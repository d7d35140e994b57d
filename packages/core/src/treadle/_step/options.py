"""What every engine's updater takes, checked and named in one way."""

import glob
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from treadle import arrays
from treadle._errors import ConfigError


class StepOptions:
    """For engine authors: checks the options that all engines share, and names hyperparameters.

    Args:
        weight: A function that says how much a batch's loss counts, such as its number of tokens.
        clip_norm: The limit on the gradients' joint norm.

    Attributes:
        clip_norm: The limit, or None if there is none. Infinity becomes None.

    Example:
        >>> options = StepOptions(weight=len, clip_norm=float("inf"))
        >>> options.weigh([7, 8, 9]), options.clip_norm
        (3.0, None)
        >>> StepOptions.hyperparameters({"critic": {"lr": 0.1}, "actor": {"lr": 0.2}})
        {'critic/lr': 0.1, 'actor/lr': 0.2}
    """

    def __init__(self, *, weight: Any = None, clip_norm: Any = None) -> None:
        if weight is not None and not callable(weight):
            raise ConfigError(f"weight is a function of the batch, not {weight!r}")
        if isinstance(clip_norm, Real) and not isinstance(clip_norm, int | float):
            clip_norm = float(clip_norm)
        if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
            raise ConfigError(f"clip_norm is a number above 0, or None, not {clip_norm!r}")
        self._weight = weight
        self.clip_norm: float | None = None if clip_norm == math.inf else clip_norm

    def weigh(self, batch: Any) -> float | None:
        """Return `weight(batch)` as a float, or None if there is no `weight`.

        Args:
            batch: The batch.
        """
        if self._weight is None:
            return None
        given = self._weight(batch)
        with suppress(TypeError, ValueError, RuntimeError):  # each framework has its own
            if 0 <= (weight := float(given.item() if arrays.is_array(given) else given)) < math.inf:
                return weight
        raise ConfigError(f"weight(batch) must give one number, 0 or more, not {given!r}")

    @staticmethod
    def hyperparameters(by_optimizer: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return all hyperparameters in one dict: as "lr", or "NAME/lr" with several optimizers.

        Args:
            by_optimizer: Each optimizer's values, under the optimizer's name.
        """
        return {name: by_optimizer[at][key] for name, (at, key) in _places(by_optimizer).items()}

    @staticmethod
    def locate(name: str, by_optimizer: Mapping[str, Mapping[str, Any]]) -> tuple[str, str]:
        """Return the optimizer and key that a hyperparameter's name stands for.

        Args:
            name: A name as `hyperparameters` gives it. An unknown one raises `ConfigError`.
            by_optimizer: As for `hyperparameters`.
        """
        if name not in (places := _places(by_optimizer)):
            raise ConfigError.unknown("hyperparameter", name, places)
        return places[name]

    @staticmethod
    def select(names: str | Iterable[str], known: Collection[str]) -> list[str]:
        """Return the names of the parameters that `freeze(names)` refers to.

        Args:
            names: Parameter names, module paths or globs. One without a match raises `ConfigError`.
            known: The names of all parameters.
        """
        chosen: set[str] = set()
        for name in [names] if isinstance(names, str) else names:
            if not isinstance(name, str):
                raise ConfigError(f"parameters are chosen by name, not by a {type(name).__name__}")
            patterns = [each + end for each in (name, glob.escape(name)) for end in ("", "/*")]
            found = [key for key in known if any(fnmatchcase(key, each) for each in patterns)]
            if not found:
                raise ConfigError.unknown("parameter", name, known)
            chosen.update(found)
        return [key for key in known if key in chosen]


def _places(by_optimizer: Mapping[str, Mapping[str, Any]]) -> dict[str, tuple[str, str]]:
    return {
        f"{optimizer}/{key}" if len(by_optimizer) > 1 else key: (optimizer, key)
        for optimizer, values in by_optimizer.items()
        for key in values
    }
