"""Dynamic batching: write a model one node at a time, and run it one depth at a time."""

from treadle_loom._loom import Loom
from treadle_loom._schedule import Schedule
from treadle_loom._types import Handle, LoomError, LoomOp, TypeShape
from treadle_loom._weaver import Weaver

__all__ = ["Handle", "Loom", "LoomError", "LoomOp", "Schedule", "TypeShape", "Weaver"]
