"""Treadle's PyTorch engine."""

from treadle_torch._graph import trace
from treadle_torch._ranks import join
from treadle_torch._standard import StandardUpdater
from treadle_torch._updater import TorchUpdater

__all__ = ["StandardUpdater", "TorchUpdater", "join", "trace"]
