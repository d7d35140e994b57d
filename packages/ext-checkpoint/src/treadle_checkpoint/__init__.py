"""Checkpoints that never lose a run, and resume bit for bit."""

from treadle_checkpoint._plugin import Checkpoint

__all__ = ["Checkpoint"]
