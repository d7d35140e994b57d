"""Save a run while it trains, and resume it bit for bit."""

from treadle_checkpoint._plugin import Checkpoint

__all__ = ["Checkpoint"]
