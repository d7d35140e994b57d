"""The DAG of Treadle's NumPy engine."""

from treadle_dag._wired import Wired
from treadle_dag._wiring import Wiring
from treadle_numpy import Module
from treadle_numpy.initializers import Initializer

__all__ = ["DAG"]


class DAG(Wired, Module):
    """A `treadle_numpy.Module` made of modules and functions: `connect` them, then call it."""

    _module_type = Module

    def __init__(
        self, *, weight_init: Initializer | None = None, bias_init: Initializer | None = None
    ) -> None:
        super().__init__(weight_init=weight_init, bias_init=bias_init)
        self._wiring = Wiring()
