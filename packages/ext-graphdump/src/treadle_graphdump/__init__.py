"""Readable pictures of a model's computation."""

from treadle_graphdump._drawing import Drawing, dump_graph
from treadle_graphdump._plugin import DumpGraph

__all__ = ["Drawing", "DumpGraph", "dump_graph"]
