"""The DAG of PyTorch."""

from typing import Any

from torch import compiler, nn

from treadle_dag._wired import Wired
from treadle_dag._wiring import Wiring

__all__ = ["DAG"]


class DAG(Wired, nn.Module):
    """A `torch.nn.Module` made by connecting modules and functions, with no `forward` to write.

    Wire it with `connect`, `set_input` and `set_output`, then call it.

    Example:
        >>> import torch
        >>> first = torch.nn.Linear(3, 4)
        >>> dag = DAG().connect(first, torch.relu, sum).connect(first, sum)  # a skip connection
        >>> dag = dag.set_input(first).set_output(sum)
        >>> dag(torch.ones(2, 3)).shape
        torch.Size([2, 4])
    """

    _module_type = nn.Module

    def __init__(self) -> None:
        super().__init__()
        self._wiring = Wiring()

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Run each node once, and return the outputs. This also works under `torch.compile`.

        Args:
            *inputs: The input, structured as in `set_input`. Several arguments count as one tuple.
            **named: Keyword arguments, which count as one dict.
        """
        if compiler.is_compiling() and not self._wiring.is_ordered:
            # Sorting cannot be traced.
            compiler.disable(self._wiring.steps)()  # type: ignore[no-untyped-call]
        return super().forward(*inputs, **named)
