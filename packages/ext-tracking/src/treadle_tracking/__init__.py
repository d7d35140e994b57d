"""Plugins that record where a run came from, and send it to an experiment tracker."""

from treadle_tracking._provenance import Provenance
from treadle_tracking._trackers import MLflow, WandB

__all__ = ["MLflow", "Provenance", "WandB"]
