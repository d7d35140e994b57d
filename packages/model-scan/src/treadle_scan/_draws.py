"""Noticing that a step drew random numbers from NumPy."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable

import numpy as np


def random_position() -> Hashable:
    """A value that changes with each draw from NumPy's global generator."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    # `state` takes 50 µs. The address is public, but not that it holds 624 words and a position.
    if type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, 625 * 4)
    return repr(generator.state)
