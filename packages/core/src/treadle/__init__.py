"""A training loop and nothing else: every feature is a plugin."""

from treadle import arrays, files
from treadle._config import load_config
from treadle._durations import Duration
from treadle._engine.options import StepOptions
from treadle._engines import Engine
from treadle._errors import ConfigError, TreadleError, TreadleWarning, printable
from treadle._graph import Graph, Node
from treadle._hookspecs import hookimpl, hookspec
from treadle._iterator import SerialIterator
from treadle._log import Log
from treadle._logfile import read_log
from treadle._random import seed
from treadle._reports import Report, config, intercept, report, tag, using_config
from treadle._trainer import Trainer
from treadle._triggers import FinishAfter, Trigger, TriggerSpec
from treadle._updater import Tag, Updater
from treadle._world import World

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "Duration",
    "Engine",
    "FinishAfter",
    "Graph",
    "Log",
    "Node",
    "Report",
    "SerialIterator",
    "StepOptions",
    "Tag",
    "Trainer",
    "TreadleError",
    "TreadleWarning",
    "Trigger",
    "TriggerSpec",
    "Updater",
    "World",
    "arrays",
    "config",
    "files",
    "hookimpl",
    "hookspec",
    "intercept",
    "load_config",
    "printable",
    "read_log",
    "report",
    "seed",
    "tag",
    "using_config",
]
