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
    """What `SequenceGenerator.sample` returns. It is immutable, and its arguments are attributes.

    Args:
        symbols: The symbols drawn, shaped (batch, time).
        mask: True up to and including each sequence's end symbol.
        costs: Each symbol's negative log-probability, or 0 after the end symbol.
        weights: The attention weights, shaped (batch, time, annotations), or None.

    Example:
        >>> from treadle_numpy import GRUCell
        >>> samples = SequenceGenerator(10, GRUCell(8)).sample(count=2, max_length=5)
        >>> samples.symbols.shape
        (2, 5)
    """

    symbols: Array
    mask: Array
    costs: Array
    weights: Array | None


class SequenceGenerator(Module):
    """A recurrent decoder or language model, which can score, sample and search sequences.

    At each step, the attention takes a glimpse of the annotations. The state, the glimpse and the
    previous symbol predict the next symbol. The cell then reads that symbol and the glimpse.

    Args:
        symbols: The size of the vocabulary.
        cell: The recurrent cell, such as `GRUCell(64)`.
        attention: A `ContentAttention`, or a module that is called in the same way. Without one,
            the generator is a language model, and takes no annotations.
        embedding_size: The size of the symbols' embedding.

    Attributes:
        cell: The recurrent cell.
        attention: The attention, or None.
        feedback: The symbols' `Embedding`.
        readout: The `Linear` layer that gives the next symbol's scores.
        first_state: The learned initial state.

    Example:
        >>> from treadle_numpy import GRUCell
        >>> generator = SequenceGenerator(10, GRUCell(8))
        >>> generator.costs(np.array([[3, 1, 0]])).shape
        (1, 3)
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
        """Return the training loss: each sequence's summed `costs`, averaged over the batch.

        Args:
            targets: The true symbols, shaped (batch, time).
            mask: True where there is a target.
            annotations: What to attend to, shaped (batch, time, features).
            annotation_mask: True where there is an annotation.
        """
        return self.costs(targets, mask, annotations, annotation_mask).sum(1).mean()

    def costs(
        self,
        targets: Operand,
        mask: Operand | None = None,
        annotations: Operand | None = None,
        annotation_mask: Operand | None = None,
    ) -> Variable:
        """Return each target's negative log-probability with teacher forcing, or 0 where masked.

        Args:
            targets: The true symbols, shaped (batch, time).
            mask: True where there is a target.
            annotations: What to attend to, shaped (batch, time, features).
            annotation_mask: True where there is an annotation.
        """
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
        """Draw sequences from the model, with NumPy's global generator, and return `Samples`.

        Args:
            annotations: What to attend to, shaped (batch, time, features).
            annotation_mask: True where there is an annotation.
            max_length: The largest number of symbols in a sequence.
            end: The symbol that ends a sequence. Sampling stops once every sequence has drawn it.
            count: How many sequences to draw. By default, one for each example, or 1 without
                annotations.
            temperature: Divides the scores. 0 always takes the most likely symbol.
        """
        if not 0 <= temperature < np.inf:
            raise ConfigError(f"temperature must be 0 or more, not {temperature!r}")
        if count is None:
            count = 1 if annotations is None else len(as_array(annotations))
        for name, value in (("max_length", max_length), ("count", count)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ConfigError(f"{name} must be a whole number, 1 or more, not {value!r}")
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
        """Run `beam_search` for one example, and return its hypotheses, best first.

        Args:
            annotations: The example's annotations, shaped (time, features), without padding.
            end: The symbol that ends a sequence, or None.
            max_length: The largest number of symbols in a sequence.
            width: How many hypotheses to keep, and to return.
            normalize: Hypotheses are ranked by `cost / length ** normalize`. 0 favours short
                sequences, and 1 ranks by the cost per symbol.
        """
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
