"""For packages that build on the engine: layers that take any operand, and tracers."""

from ._tape import Operand, as_array, as_variable
from ._trace import Trace, in_this_module, is_recording, options

__all__ = [
    "Operand",
    "Trace",
    "as_array",
    "as_variable",
    "in_this_module",
    "is_recording",
    "options",
]
