"""Recurrent cells and attention. They are made of plain operations, which a tracer can optimise."""

from __future__ import annotations

import math

import numpy as np

from treadle import ConfigError

from ._activations import check_ratio, dropout, sigmoid, softmax, tanh
from ._arithmetic import where
from ._context import ShapeError
from ._layers import Linear, check_sizes
from ._module import Module
from ._shaping import split
from ._tape import Operand, Variable, alike, as_array, as_variable
from .initializers import Initializer


class _Cell(Module):
    _gates: int

    def __init__(
        self,
        out_size: int,
        *,
        in_size: int | None = None,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        check_sizes(self, out_size=out_size, in_size=in_size)
        self._size = out_size
        self.input = Linear(self._gates * out_size, in_size=in_size)
        self.hidden = Linear(self._gates * out_size, in_size=in_size and out_size)
        super().__init__(weight_init=weight_init, bias_init=bias_init)

    @property
    def out_size(self) -> int:
        """The size of the state."""
        return self._size

    def _state(self, given: Operand | None, gates: Variable) -> Variable:
        shape = (*gates.shape[:-1], self._size)
        state = alike(gates, np.zeros(shape, gates.dtype) if given is None else given)[1]
        if state.shape != shape:
            raise ShapeError(f"the state has shape {state.shape}, but this input needs {shape}")
        return state


class GRUCell(_Cell):
    """One step of a GRU: `h = cell(x, h)`. Without `h`, the state starts as zeros.

    The weights hold the gates in the order reset, update, candidate.

    Args:
        out_size: The size of the state.
        in_size: The number of input features. By default, taken from the first input.
        weight_init: The initialiser of the weights, as for `Linear`.
        bias_init: The initialiser of the biases, as for `Linear`.

    Attributes:
        input: The `Linear` layer applied to the input.
        hidden: The `Linear` layer applied to the state.

    Example:
        >>> cell, x = GRUCell(8), np.ones((2, 3), np.float32)
        >>> cell(x, cell(x)).shape
        (2, 8)
    """

    _gates = 3

    def forward(self, x: Operand, h: Operand | None = None) -> Variable:
        gates = self.input(x)
        h = self._state(h, gates)
        (xr, xz, xn), (hr, hz, hn) = split(gates, 3, -1), split(self.hidden(h), 3, -1)
        candidate = tanh(xn + sigmoid(xr + hr) * hn)
        return candidate + sigmoid(xz + hz) * (h - candidate)


class LSTMCell(_Cell):
    """One step of an LSTM: `h, c = cell(x, (h, c))`. Without a state, it starts from zeros.

    The weights hold the gates in the order input, forget, candidate, output.

    Args:
        out_size: The size of the state.
        in_size: The number of input features. By default, taken from the first input.
        weight_init: The initialiser of the weights, as for `Linear`.
        bias_init: The initialiser of the biases, as for `Linear`.

    Attributes:
        input: The `Linear` layer applied to the input.
        hidden: The `Linear` layer applied to the state.

    Example:
        >>> h, c = LSTMCell(8)(np.ones((2, 3), np.float32))
        >>> h.shape
        (2, 8)
    """

    _gates = 4

    def forward(
        self, x: Operand, state: tuple[Operand, Operand] | None = None
    ) -> tuple[Variable, Variable]:
        if state is not None and (not isinstance(state, tuple | list) or len(state) != 2):
            raise ShapeError(f"the state must be a pair (h, c), not a {type(state).__name__}")
        gates = self.input(x)
        h, c = (self._state(part, gates) for part in state or (None, None))
        i, f, g, o = split(gates + self.hidden(h), 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(c), c


class MultiHeadAttention(Module):
    """Scaled dot-product attention with several heads.

    Args:
        out_size: The number of output features. It must be a multiple of `heads`.
        heads: The number of heads.
        dropout: The dropout ratio of the attention weights.
        weight_init: The initialiser of the weights, as for `Linear`.
        bias_init: The initialiser of the biases, as for `Linear`.

    Attributes:
        query: The `Linear` layer applied to the queries.
        key: The same for the keys.
        value: The same for the values.
        output: The `Linear` layer applied to the joined heads.

    Example:
        >>> attention = MultiHeadAttention(8, heads=2)
        >>> attention(np.ones((2, 5, 3), np.float32), causal=True).shape
        (2, 5, 8)
    """

    def __init__(
        self,
        out_size: int,
        heads: int,
        *,
        dropout: float = 0.0,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        check_sizes(self, out_size=out_size, heads=heads)
        if out_size % heads:
            raise ConfigError(
                f"MultiHeadAttention: out_size {out_size} must divide into {heads} heads"
            )
        self._size, self._heads, self._dropout = out_size, heads, check_ratio(dropout)
        self.query, self.key, self.value, self.output = (Linear(out_size) for _ in range(4))
        super().__init__(weight_init=weight_init, bias_init=bias_init)

    def forward(
        self,
        query: Operand,
        key: Operand | None = None,
        value: Operand | None = None,
        *,
        mask: Operand | None = None,
        causal: bool = False,
    ) -> Variable:
        """Attend to the keys, and return an array shaped (batch, queries, out_size).

        Args:
            query: Shaped (batch, queries, features).
            key: Shaped (batch, keys, features). By default, `query`.
            value: Shaped (batch, keys, features). By default, `key`.
            mask: True where a key may be seen. Shaped (batch, keys) or (batch or 1, queries, keys).
            causal: If true, query `i` sees no key after position `i`.
        """
        key = query if key is None else key
        value = key if value is None else value
        shapes = [as_array(x).shape for x in (query, key, value)]
        if any(len(s) != 3 or s[0] != shapes[0][0] for s in shapes) or shapes[1][1] != shapes[2][1]:
            raise ShapeError(
                f"query, key and value have shapes {shapes[0]}, {shapes[1]} and {shapes[2]}, but "
                "need (batch, time, features), with one batch size and as many values as keys"
            )
        (batch, queries, _), keys, width = shapes[0], shapes[1][1], self._size // self._heads
        q = (self.query(query) * (1 / math.sqrt(width))).reshape(batch, queries, self._heads, width)
        k = self.key(key).reshape(batch, keys, self._heads, width)
        v = self.value(value).reshape(batch, keys, self._heads, width)
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
        if mask is not None:
            scores = where(_per_head(as_variable(mask), batch, queries, keys), scores, -np.inf)
        if causal:
            scores = where(np.tri(queries, keys, dtype=bool), scores, -np.inf)
        mixed = dropout(softmax(scores), self._dropout) @ v.transpose(0, 2, 1, 3)
        return self.output(mixed.transpose(0, 2, 1, 3).reshape(batch, queries, self._size))  # type: ignore[no-any-return]


def _per_head(mask: Variable, batch: int, queries: int, keys: int) -> Variable:
    allowed = (batch, keys), (batch, queries, keys), (1, queries, keys)
    if mask.dtype != bool or mask.shape not in allowed:
        raise ShapeError(
            f"the mask is {mask.dtype} {mask.shape}, but must be bool, with shape "
            f"{allowed[0]}, {allowed[1]} or {allowed[2]}"
        )
    return mask.reshape(len(mask), 1, queries if mask.ndim == 3 else 1, keys)
