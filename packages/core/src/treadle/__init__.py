"""A training loop and nothing else: every feature is a plugin.

Attributes:
    hookimpl: The decorator that marks a plugin's method as a hook, as in pluggy.
    hookspec: The decorator that declares a new hook, as in pluggy.
    TriggerSpec: The type of anything that `Trigger` accepts. Annotate a plugin's argument with it.
"""

from treadle import arrays, files
from treadle._config.loading import load_config
from treadle._data.iterator import SerialIterator
from treadle._durations import Duration
from treadle._engine.engines import Engine
from treadle._engine.graph import Graph, Node
from treadle._engine.world import World
from treadle._errors import ConfigError, TreadleError, TreadleWarning, printable
from treadle._log.file import read_log
from treadle._log.rows import Log
from treadle._plugins.specs import hookimpl, hookspec
from treadle._plugins.triggers import FinishAfter, Trigger, TriggerSpec
from treadle._state.generators import seed
from treadle._step.options import StepOptions
from treadle._step.reports import Report, config, intercept, report, tag, using_config
from treadle._step.updater import Tag, Updater
from treadle._training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [  # noqa: RUF022 (by topic)
    "Trainer", "SerialIterator", "Duration", "load_config", "seed",
    "hookimpl", "hookspec", "Trigger", "TriggerSpec", "FinishAfter",
    "report", "Report", "tag", "Tag", "intercept", "config", "using_config", "Log", "read_log",
    "Updater", "StepOptions", "Engine", "World", "Graph", "Node", "arrays", "files",
    "TreadleError", "ConfigError", "TreadleWarning", "printable",
]  # fmt: skip
