"""Additive attention, as in Bahdanau, Cho and Bengio (2015)."""

from __future__ import annotations

import numpy as np

from treadle_numpy import Linear, Module, ShapeError, Variable
from treadle_numpy import functions as F
from treadle_numpy.extend import Operand, as_variable

from ._padding import checked_mask, cleared


class ContentAttention(Module):
    """Additive attention over a sequence of annotations, such as an encoder's outputs.

    Annotation `j` gets the score `v · tanh(W state + U annotation_j + b)`. The weights are the
    softmax of the scores, and the glimpse is the weighted sum of the annotations.

    Args:
        hidden_size: The size of the vector inside the `tanh`.

    Attributes:
        query: The `Linear` layer for W.
        key: The `Linear` layer for U and b.
        score: The `Linear` layer for v.

    Example:
        >>> glimpse, weights = ContentAttention(8)(np.ones((2, 4)), np.ones((2, 5, 3)))
        >>> glimpse.shape, weights.shape
        ((2, 3), (2, 5))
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
        """Return the glimpse (batch, features) and the weights (batch, time).

        Args:
            state: Shaped (batch, features).
            annotations: Shaped (batch, time, features). A batch of 1 is used for every state.
            mask: True where there is data, shaped (batch, time). A row that is all false gives
                zeros.
            keys: `attention.key(annotations)`, so that a plain loop computes it only once. The
                padding must then be finite. A scan moves it out of the loop by itself.
        """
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
