"""Plugins that log, evaluate, inspect, display and guard a training run, on any engine."""

from treadle_monitoring._evaluator import Evaluator
from treadle_monitoring._filter import VariableFilter
from treadle_monitoring._monitor import TrainingDataMonitoring
from treadle_monitoring._nan_guard import NanGuard
from treadle_monitoring._plot import Plot
from treadle_monitoring._print import Print
from treadle_monitoring._probe import Probe
from treadle_monitoring._progress import Progress
from treadle_monitoring._show import Show
from treadle_monitoring._skip_steps import SkipSteps
from treadle_monitoring._skipping import NotFiniteError
from treadle_monitoring._spike_guard import SpikeGuard
from treadle_monitoring._statistics import Statistics
from treadle_monitoring._tensorboard import TensorBoard
from treadle_monitoring._timing import Timing
from treadle_monitoring._watchdog import Watchdog

__all__ = [
    "Evaluator",
    "NanGuard",
    "NotFiniteError",
    "Plot",
    "Print",
    "Probe",
    "Progress",
    "Show",
    "SkipSteps",
    "SpikeGuard",
    "Statistics",
    "TensorBoard",
    "Timing",
    "TrainingDataMonitoring",
    "VariableFilter",
    "Watchdog",
]
