"""Additive attention, as in Bahdanau, Cho and Bengio (2015)."""

from __future__ import annotations

import numpy as np

from treadle_numpy import Linear, Module, Variable, extend
from treadle_numpy import functions as F

from ._padding import checked_mask


class ContentAttention(Module):
    """`glimpse, weights = attention(state, annotations, mask)`.

    Annotation j scores `v · tanh(W state + U annotation_j + b)`, with `size` terms. The weights
    (batch, time) are the softmax of the scores where the mask is True, or zeros if it never is.
    The glimpse is the annotations' weighted sum. One example's annotations serve many states.

    In a scan, `U annotation + b` is hoisted out of the loop. In a plain loop, compute it once as
    `attention.key(annotations)`, and pass that as `keys`.
    """

    def __init__(self, size: int) -> None:
        self.query = Linear(size, bias=False)
        self.key = Linear(size)
        self.score = Linear(1, bias=False)

    def forward(
        self,
        state: extend.Operand,
        annotations: extend.Operand,
        mask: extend.Operand | None = None,
        *,
        keys: extend.Operand | None = None,
    ) -> tuple[Variable, Variable]:
        state, annotations = extend.as_variable(state), extend.as_variable(annotations)
        if state.ndim != 2 or annotations.ndim != 3 or len(annotations) not in (1, len(state)):
            raise extend.mistake(
                f"the state has shape {state.shape} and the annotations {annotations.shape}, but "
                "they need (batch, features) and (batch, time, features)"
            )
        mask = checked_mask(mask, annotations.shape)
        keys = self.key(annotations) if keys is None else keys
        scores = self.score(F.tanh(self.query(state)[:, None] + keys))[..., 0]
        weights = F.softmax(scores if mask is None else F.where(mask, scores, -np.inf))
        return (weights[:, None] @ annotations)[:, 0], weights
