"""The DAG of PyTorch."""

from typing import Any

from torch import compiler, nn

from treadle_dag._wired import Wired
from treadle_dag._wiring import Wiring

__all__ = ["DAG"]


class DAG(Wired, nn.Module):
    """A `torch.nn.Module` made of modules and functions: `connect` them, then call it."""

    _module_type = nn.Module

    def __init__(self) -> None:
        super().__init__()
        self._wiring = Wiring()

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if compiler.is_compiling() and not self._wiring.is_ordered:
            # Sorting cannot be traced.
            compiler.disable(self._wiring.steps)()  # type: ignore[no-untyped-call]
        return super().forward(*inputs, **named)
