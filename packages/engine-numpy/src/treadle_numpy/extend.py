"""For packages that build on the engine: tracers, containers and operations of their own."""

from ._arithmetic import unbroadcast
from ._context import mistake
from ._module import members_of
from ._tape import Operand, as_array, as_variable
from ._trace import Trace, in_this_module, is_recording, options, trace

__all__ = [
    "Operand",
    "Trace",
    "as_array",
    "as_variable",
    "in_this_module",
    "is_recording",
    "members_of",
    "mistake",
    "options",
    "trace",
    "unbroadcast",
]
