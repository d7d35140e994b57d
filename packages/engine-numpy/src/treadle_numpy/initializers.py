"""Initialisers for parameters. Any function `(shape, generator) -> array` can serve as one.

A weight is shaped (out, in, *kernel). `Glorot` and `He` read its fan-in and fan-out from that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

__all__ = ["Constant", "Gaussian", "Glorot", "He", "Initializer", "Orthogonal", "Uniform"]

Initializer: TypeAlias = Callable[[tuple[int, ...], np.random.Generator], npt.ArrayLike]
"""The type of an initializer: any function from a shape and a random generator to an array."""


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    kernel = math.prod(shape[2:])
    return math.prod(shape[1:2]) * kernel or 1, math.prod(shape[:1]) * kernel or 1


@dataclass(frozen=True)
class Constant:
    """Fill a parameter with a constant.

    Args:
        value: A number, or an array that is broadcast to the shape.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> Constant(0.5)((2,), generator)
        array([0.5, 0.5])
    """

    value: npt.ArrayLike = 0.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return np.broadcast_to(self.value, shape)


@dataclass(frozen=True)
class Gaussian:
    """Draw values from a normal distribution.

    Args:
        std: The standard deviation.
        mean: The mean.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> print(Gaussian(0.1)((100, 100), generator).std().round(2))
        0.1
    """

    std: float = 1.0
    mean: float = 0.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return generator.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Uniform:
    """Draw values uniformly from `-limit` to `limit`.

    Args:
        limit: The largest absolute value.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> print(Uniform(0.5)((100, 100), generator).max().round(2))
        0.5
    """

    limit: float = 0.05

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return generator.uniform(-self.limit, self.limit, shape)


@dataclass(frozen=True)
class Orthogonal:
    """Draw a matrix with orthonormal rows, or orthonormal columns if it has fewer of those.

    All axes after the first count as one.

    Args:
        gain: A factor on all values.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> weight = Orthogonal()((2, 5), generator)
        >>> np.allclose(weight @ weight.T, np.eye(2))
        True
    """

    gain: float = 1.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.copysign(self.gain, np.diag(r))  # QR's own choice of signs is not uniform
        return np.asarray(q if rows >= columns else q.T).reshape(shape)


@dataclass(frozen=True)
class Glorot:
    """Draw values uniformly, with variance `2 * gain**2 / (fan_in + fan_out)`.

    Args:
        gain: A factor on all values.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> print(Glorot()((100, 100), generator).var().round(3))
        0.01
    """

    gain: float = 1.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return Uniform(self.gain * math.sqrt(6 / sum(_fans(shape))))(shape, generator)


@dataclass(frozen=True)
class He:
    """Draw values from a normal distribution, with variance `2 * gain**2 / fan_in`.

    Args:
        gain: A factor on all values.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> print(He()((100, 100), generator).var().round(3))
        0.02
    """

    gain: float = 1.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return Gaussian(self.gain * math.sqrt(2 / _fans(shape)[0]))(shape, generator)
