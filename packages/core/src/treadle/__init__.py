"""A training loop and nothing else: every feature is a plugin."""

from treadle import arrays, files
from treadle._config.loading import load_config
from treadle._data.generators import seed
from treadle._data.iterator import SerialIterator
from treadle._durations import Duration
from treadle._engine.options import StepOptions
from treadle._engine.engines import Engine
from treadle._engine.graph import Graph, Node
from treadle._engine.world import World
from treadle._errors import ConfigError, TreadleError, TreadleWarning, printable
from treadle._log.file import read_log
from treadle._log.rows import Log
from treadle._plugins.specs import hookimpl, hookspec
from treadle._plugins.triggers import FinishAfter, Trigger, TriggerSpec
from treadle._step.reports import Report, config, intercept, report, tag, using_config
from treadle._step.updater import Tag, Updater
from treadle._training.trainer import Trainer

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
