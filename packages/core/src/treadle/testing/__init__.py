"""Tools for testing plugins and engines. They need no particular test runner."""

from treadle.testing._conformance import EngineConformance
from treadle.testing._plugin_check import check_plugin
from treadle.testing._reference import EngineCase
from treadle.testing._tiny import HookRecorder, TinyUpdater, tiny_trainer

__all__ = [
    "EngineCase",
    "EngineConformance",
    "HookRecorder",
    "TinyUpdater",
    "check_plugin",
    "tiny_trainer",
]
