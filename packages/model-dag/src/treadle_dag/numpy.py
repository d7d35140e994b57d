"""The DAG of Treadle's NumPy engine."""

from treadle_dag._wired import Wired
from treadle_numpy import Module

__all__ = ["DAG"]


class DAG(Wired, Module):
    """A `treadle_numpy.Module` made of modules and functions: `connect` them, then call it."""

    _module_type = Module
