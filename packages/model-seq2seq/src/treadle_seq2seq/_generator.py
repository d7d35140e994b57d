"""A recurrent model of a sequence of symbols, which may attend to another sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from treadle import ConfigError
from treadle_numpy import (
    Embedding,
    FunctionNode,
    Linear,
    Module,
    Parameter,
    ShapeError,
    Variable,
    no_grad,
)
from treadle_numpy import functions as F
from treadle_numpy.extend import Operand, as_array
from treadle_scan import scan

from ._attention import ContentAttention
from ._beam import Hypothesis, beam_search
from ._padding import Array, checked_mask, cleared
from ._recurrent import checked_cell, output_of, zero_state

# From a state to the glimpse, as a list of one or none, and the attention's weights.
Look: TypeAlias = Callable[[Any], tuple[list[Variable], Variable | None]]


@dataclass(frozen=True)
class Samples:
    """Each is (batch, time). `mask` is True up to each sequence's end symbol, and at it; past
    that, `costs` (-log p) are 0. The attention's `weights` have the annotations as a third axis."""

    symbols: Array
    mask: Array
    costs: Array
    weights: Array | None


class SequenceGenerator(Module):
    """Gives each of `symbols` ids a probability, from the symbols before it and any annotations.

    At each step the attention takes a glimpse with the cell's state. The state, the glimpse and the
    previous symbol predict the next symbol, and the cell reads that symbol and the glimpse. The
    first state is learned. Calling the generator gives the teacher-forced cost.
    """

    def __init__(
        self,
        symbols: int,
        cell: Module,
        attention: Module | None = None,
        *,
        embedding_size: int = 64,
    ) -> None:
        self.readout = Linear(symbols)
        # The extra row stands for the symbol before the first.
        self.feedback = Embedding(symbols + 1, embedding_size)
        self._symbols, self.cell, self.attention = symbols, checked_cell(cell), attention
        zeros = zero_state(cell, 1, np.dtype(np.float32))
        several = isinstance(zeros, tuple | list)
        self.first_state = tuple(map(Parameter, zeros)) if several else Parameter(zeros)

    def forward(
        self,
        targets: Operand,
        mask: Operand | None = None,
        annotations: Operand | None = None,
        annotation_mask: Operand | None = None,
    ) -> Variable:
        """The mean over the batch of each sequence's summed `costs`."""
        return self.costs(targets, mask, annotations, annotation_mask).sum(1).mean()

    def costs(
        self,
        targets: Operand,
        mask: Operand | None = None,
        annotations: Operand | None = None,
        annotation_mask: Operand | None = None,
    ) -> Variable:
        """-log p of each of `targets` (batch, time), fed the true symbols; 0 where masked."""
        targets = as_array(targets)
        if targets.ndim != 2 or targets.dtype.kind not in "iu":
            raise ShapeError(
                f"the targets are {targets.dtype} {targets.shape}, but need to be symbol ids of "
                "shape (batch, time)"
            )
        kept = checked_mask(mask, targets.shape)
        ids = (targets if kept is None else targets * kept.data).T  # padding may hold any number
        look = self._looker(annotations, annotation_mask)

        def step(state: Any, fed: Variable) -> tuple[Any, Any]:
            glimpse, _ = look(state)
            return self._advance(state, fed, glimpse), [output_of(state), *glimpse]

        fed = self.feedback(np.concatenate([np.full((1, len(targets)), self._symbols), ids]))
        _, seen = scan(step, self._first(len(targets)), fed[1:])
        scores = self.readout(F.concatenate([*seen, fed[:-1]], -1))
        costs = F.cross_entropy(scores, ids, reduction="none").T
        return costs if kept is None else F.where(kept, costs, 0)

    def sample(
        self,
        annotations: Operand | None = None,
        annotation_mask: Operand | None = None,
        *,
        max_length: int,
        end: int | None = None,
        count: int | None = None,
        temperature: float = 1.0,
    ) -> Samples:
        """Draw a sequence for each example, or `count` of them, until each has drawn `end`.

        A `temperature` of 0 takes the likeliest symbol. Draws come from NumPy's global generator.
        """
        if not 0 <= temperature < np.inf:
            raise ConfigError(f"temperature must be 0 or more, not {temperature!r}")
        if count is None:
            count = 1 if annotations is None else len(as_array(annotations))
        for name, value in (("max_length", max_length), ("count", count)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ConfigError(f"{name} is a whole number, 1 or more, not {value!r}")
        if end is not None and not 0 <= end < self._symbols:
            raise ConfigError(f"end is {end}, but the symbols are 0 to {self._symbols - 1}")
        look, dtype = self._looker(annotations, annotation_mask), self.feedback.weight.dtype

        def step(carry: Any, _: None) -> tuple[Any, Any]:
            state, previous, live = carry
            glimpse, weights = look(state)
            scores = self._predict(state, glimpse, previous)
            symbol = _Draw(temperature).apply((scores,))[0]
            cost = -scores[np.arange(count), symbol]
            symbol = symbol if end is None else F.where(live, symbol, end)
            fed = self.feedback(symbol)
            carry = (
                self._advance(state, fed, glimpse),
                fed,
                live & (symbol != (-1 if end is None else end)),
            )
            return carry, (symbol, live, F.where(live, cost, dtype.type(0)), weights)

        with no_grad():
            first = self._first(count), self.feedback([self._symbols] * count), np.ones(count, bool)
            _, ys = scan(step, first, None, length=max_length, until=lambda c: ~c[2].max())
        return Samples(*(None if y is None else y.data.swapaxes(0, 1) for y in ys))  # type: ignore[arg-type]

    def search(
        self,
        annotations: Operand | None = None,
        *,
        end: int | None,
        max_length: int,
        width: int = 5,
        normalize: float = 0.0,
    ) -> list[Hypothesis]:
        """`beam_search` for one example, whose annotations are (time, features)."""
        if annotations is not None:
            annotations = as_array(annotations)
            if annotations.ndim != 2:
                raise ShapeError(
                    "search takes one example's annotations, of shape (time, features), but got "
                    f"{annotations.shape}"
                )
            annotations = annotations[None]

        def step(carry: Any, symbols: Any) -> tuple[Any, Variable]:
            state, glimpse = carry
            fed = self.feedback([self._symbols] if symbols is None else symbols)
            state = state if symbols is None else self._advance(state, fed, glimpse)
            glimpse, _ = look(state)
            return (state, glimpse), self._predict(state, glimpse, fed)

        with no_grad():
            look = self._looker(annotations, None)
            options: Any = {"end": end, "max_length": max_length, "normalize": normalize}
            return beam_search(step, (self._first(1), []), width=width, **options)

    def _first(self, batch: int) -> Any:
        def tiled(part: Variable) -> Variable:
            return F.broadcast_to(part, (batch, *part.shape[1:]))

        first = self.first_state
        return tuple(map(tiled, first)) if isinstance(first, tuple) else tiled(first)

    def _looker(self, annotations: Operand | None, mask: Operand | None) -> Look:
        attention = self.attention
        if (attention is None) != (annotations is None):
            raise ConfigError("a generator takes annotations if, and only if, it has an attention")
        if attention is None:
            return lambda state: ([], None)
        known = {}
        if isinstance(attention, ContentAttention) and annotations is not None:
            annotations = cleared(annotations, checked_mask(mask, as_array(annotations).shape))
            known["keys"] = attention.key(annotations)

        def look(state: Any) -> tuple[list[Variable], Variable]:
            glimpse, weights = attention(output_of(state), annotations, mask, **known)
            return [glimpse], weights

        return look

    def _predict(self, state: Any, glimpse: list[Variable], previous: Variable) -> Variable:
        return F.log_softmax(
            self.readout(F.concatenate([output_of(state), *glimpse, previous], -1))
        )

    def _advance(self, state: Any, fed: Variable, glimpse: list[Variable]) -> Any:
        return self.cell(F.concatenate([fed, *glimpse], -1) if glimpse else fed, state)


class _Draw(FunctionNode):
    """A symbol for each row of log-probabilities: the largest, after adding Gumbel noise."""

    differentiable = False

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        (scores,) = inputs
        noise = self.temperature and np.random.gumbel(0, self.temperature, scores.shape)
        return ((scores + noise).argmax(-1),)
