"""Plugins that see everything in a run and change nothing."""

from treadle_monitoring._evaluator import Evaluator
from treadle_monitoring._monitor import TrainingDataMonitoring
from treadle_monitoring._print import Print

__all__ = [
    "Evaluator",
    "Print",
    "TrainingDataMonitoring",
]
