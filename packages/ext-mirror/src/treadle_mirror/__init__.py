"""A copy of the run in an object store or on another disk, from which a new machine goes on."""

from treadle_mirror._plugin import Mirror

__all__ = ["Mirror"]
