"""Additive attention, as in Bahdanau, Cho and Bengio (2015)."""

from __future__ import annotations

import numpy as np

from treadle_numpy import Linear, Module, ShapeError, Variable
from treadle_numpy import functions as F
from treadle_numpy.extend import Operand, as_variable

from ._padding import checked_mask, cleared


class ContentAttention(Module):
    """`glimpse, weights = attention(state, annotations, mask)`.

    Annotation j scores `v · tanh(W state + U annotation_j + b)`, with `hidden_size` terms. The
    weights (batch, time) are the softmax of the scores where the mask is True, or zeros if it never
    is. The glimpse is the annotations' weighted sum. One example's annotations serve many states.

    In a scan, `U annotation + b` is hoisted out of the loop. In a plain loop, compute it once as
    `attention.key(annotations)`, and pass that as `keys`; the padding must then be finite.
    """

    def __init__(self, hidden_size: int) -> None:
        self.query = Linear(hidden_size, bias=False)
        self.key = Linear(hidden_size)
        self.score = Linear(1, bias=False)

    def forward(
        self,
        state: Operand,
        annotations: Operand,
        mask: Operand | None = None,
        *,
        keys: Operand | None = None,
    ) -> tuple[Variable, Variable]:
        state, annotations = as_variable(state), as_variable(annotations)
        if state.ndim != 2 or annotations.ndim != 3 or len(annotations) not in (1, len(state)):
            raise ShapeError(
                f"the state has shape {state.shape} and the annotations {annotations.shape}, but "
                "they need (batch, features) and (batch, time, features)"
            )
        mask = checked_mask(mask, annotations.shape)
        if keys is None:
            annotations = cleared(annotations, mask)
            keys = self.key(annotations)
        scores = self.score(F.tanh(self.query(state)[:, None] + keys))[..., 0]
        weights = F.softmax(scores if mask is None else F.where(mask, scores, -np.inf))
        return (weights[:, None] @ annotations)[:, 0], weights
