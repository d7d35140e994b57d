"""Recurrent layers, attention, sequence generation and beam search. Arrays are batch first."""

from ._attention import ContentAttention
from ._beam import Hypothesis, beam_search
from ._generator import Samples, SequenceGenerator
from ._padding import pad
from ._recurrent import Bidirectional, Recurrent

__all__ = [
    "Bidirectional",
    "ContentAttention",
    "Hypothesis",
    "Recurrent",
    "Samples",
    "SequenceGenerator",
    "beam_search",
    "pad",
]
