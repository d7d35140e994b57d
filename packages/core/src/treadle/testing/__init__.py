"""Tools for testing plugins and engines. They need no particular test runner."""

from treadle.testing._conformance import EngineConformance
from treadle.testing._reference import EngineCase

__all__ = ["EngineCase", "EngineConformance"]
