"""Initialisers. Any callable `(shape, generator) -> array` is one.

A weight is shaped (out, in, *kernel), which is how Glorot and He find its fans.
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


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    kernel = math.prod(shape[2:])
    return math.prod(shape[1:2]) * kernel or 1, math.prod(shape[:1]) * kernel or 1


@dataclass(frozen=True)
class Constant:
    """One number everywhere, or an array broadcast to the shape."""

    value: npt.ArrayLike = 0.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return np.broadcast_to(self.value, shape)


@dataclass(frozen=True)
class Gaussian:
    std: float = 1.0
    mean: float = 0.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return generator.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Uniform:
    """Uniform from `-limit` to `limit`."""

    limit: float = 0.05

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return generator.uniform(-self.limit, self.limit, shape)


@dataclass(frozen=True)
class Orthogonal:
    """Orthonormal rows, or columns if those are fewer, with all axes after the first as one."""

    gain: float = 1.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.copysign(self.gain, np.diag(r))  # QR's own choice of signs is not uniform
        return np.asarray(q if rows >= columns else q.T).reshape(shape)


@dataclass(frozen=True)
class Glorot:
    """Uniform, with variance `2 * gain**2 / (fan_in + fan_out)`."""

    gain: float = 1.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return Uniform(self.gain * math.sqrt(6 / sum(_fans(shape))))(shape, generator)


@dataclass(frozen=True)
class He:
    """Gaussian, with variance `2 * gain**2 / fan_in`."""

    gain: float = 1.0

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> npt.ArrayLike:
        return Gaussian(self.gain * math.sqrt(2 / _fans(shape)[0]))(shape, generator)
