"""The DAG of Treadle's NumPy engine."""

from treadle_dag._wired import Wired
from treadle_dag._wiring import Wiring
from treadle_numpy import Module
from treadle_numpy.initializers import Initializer

__all__ = ["DAG"]


class DAG(Wired, Module):
    """A NumPy module made by connecting modules and functions, with no `forward` to write.

    Wire it with `connect`, `set_input` and `set_output`, then call it.

    Args:
        weight_init: The weight initialiser for every layer inside that has none of its own.
        bias_init: The same for biases.

    Example:
        >>> from treadle_numpy import Linear
        >>> first = Linear(4)
        >>> dag = DAG().connect(first, Linear(4), sum).connect(first, sum)  # a skip connection
        >>> dag = dag.set_input(first).set_output(sum)
        >>> dag(np.ones((2, 3), np.float32)).shape
        (2, 4)
    """

    _module_type = Module

    def __init__(
        self, *, weight_init: Initializer | None = None, bias_init: Initializer | None = None
    ) -> None:
        super().__init__(weight_init=weight_init, bias_init=bias_init)
        self._wiring = Wiring()
