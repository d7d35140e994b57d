"""Losses, and accuracy."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from treadle import ConfigError

from ._activations import log1p_exp, logistic
from ._arithmetic import alike
from ._context import mistake
from ._shaping import check_range
from ._tape import Array, Arrays, Gradients, Operand, Operation, Variable

Reduction: TypeAlias = Literal["mean", "sum", "none"]


class _Loss(Operation):
    def __init__(self, reduction: Reduction) -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ConfigError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}')
        self.reduction = reduction

    def _reduce(self, losses: Array, count: float) -> tuple[Array, Any]:
        """The result, and the factor that its gradient takes. The mean of nothing is 0."""
        factor = losses.dtype.type(1 / count if self.reduction == "mean" and count else 1)
        return losses if self.reduction == "none" else np.add.reduce(losses, None) * factor, factor


def _check_labels(logits: Array, labels: Array) -> None:
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise mistake(
            f"the scores have shape {logits.shape}, with the classes last, so the labels must "
            f"have shape {logits.shape[:-1]}, but have {labels.shape}"
        )


class CrossEntropy(_Loss):
    """The inputs are logits, labels and perhaps class weights."""

    _fresh = True

    def __init__(self, ignore_label: int | None, reduction: Reduction) -> None:
        super().__init__(reduction)
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        logits, labels = inputs[:2]
        _check_labels(logits, labels)
        classes, flat, weights = logits.shape[-1], labels.reshape(-1), None
        if self.ignore_label is not None:
            kept = flat != self.ignore_label
            flat, weights = flat * kept, kept.astype(logits.dtype)
        check_range("label", flat, classes, f"the scores have shape {logits.shape}")
        if len(inputs) == 3:
            if inputs[2].shape != (classes,):
                raise mistake(
                    f"the class weights have shape {inputs[2].shape}, but the scores have shape "
                    f"{logits.shape} and need {(classes,)}"
                )
            chosen = inputs[2][flat].astype(logits.dtype)
            weights = chosen if weights is None else weights * chosen
        z = logits.reshape(-1, classes)
        # NumPy reduces short rows slowly, so with few classes lay them out along the columns.
        z = np.array(z, order="F" if classes < len(z) else "C")
        z -= np.maximum.reduce(z, 1, keepdims=True)
        where = np.arange(len(z)), flat
        picked = z[where]
        np.exp(z, out=z)
        totals = np.add.reduce(z, 1)
        losses = np.log(totals) - picked
        count = len(z)
        if weights is not None:
            losses[weights == 0] = 0  # an ignored row may hold -inf
            losses *= weights
            count = weights.sum()
        loss, factor = self._reduce(losses.reshape(labels.shape), count)
        self.saved = z, totals, where, factor if weights is None else weights * factor
        return (loss,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        exps, totals, where, factor = self.saved
        scale = grad_outputs[0].reshape(-1) * factor
        g = np.multiply(exps, (scale / totals)[:, None], order="C")
        g[where] -= scale
        return (g.reshape(inputs[0].shape), *[None] * (len(inputs) - 1))


def _check_targets(x: Array, target: Array) -> None:
    if x.shape != target.shape:
        raise mistake(
            f"the prediction has shape {x.shape}, but the target has shape {target.shape}; "
            "reshape one of them"
        )


class SquaredError(_Loss):
    def forward(self, inputs: Arrays) -> Arrays:
        _check_targets(*inputs)
        difference = inputs[0] - inputs[1]
        loss, factor = self._reduce(difference * difference, difference.size)
        self.saved = difference, factor + factor
        return (loss,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        difference, factor = self.saved
        g = difference * (grad_outputs[0] * factor)
        return g, -g if self.needs_grad[1] else None


class BinaryCrossEntropy(_Loss):
    def forward(self, inputs: Arrays) -> Arrays:
        x, target = inputs
        _check_targets(x, target)
        outside = (target < 0) | (target > 1)
        if outside.any():
            raise mistake(f"target {target[outside][0]} is out of range: it must be from 0 to 1")
        loss, self.saved = self._reduce(log1p_exp(x) - x * target, x.size)
        return (loss,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x, target), g = inputs, grad_outputs[0] * self.saved
        return g * (logistic(x) - target), -g * x if self.needs_grad[1] else None


class Accuracy(Operation):
    differentiable = False

    def __init__(self, ignore_label: int | None) -> None:
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        logits, labels = inputs
        _check_labels(logits, labels)
        right = logits.argmax(-1) == labels
        if self.ignore_label is not None:
            right = right[labels != self.ignore_label]
        return (np.array(np.count_nonzero(right) / (right.size or 1), logits.dtype),)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    weight: Operand | None = None,
    ignore_label: int | None = None,
    reduction: Reduction = "mean",
) -> Variable:
    """Softmax cross-entropy of `logits` (..., classes) and integer `labels` (...).

    `weight` has an entry for each class. The mean divides by the weight of the labels that count.
    """
    inputs = (logits, labels) if weight is None else (logits, labels, weight)
    return CrossEntropy(ignore_label, reduction).apply(inputs)[0]


def squared_error(x: Operand, target: Operand, *, reduction: Reduction = "mean") -> Variable:
    """`(x - target) ** 2`. The shapes must be equal: broadcasting here is nearly always a slip."""
    return SquaredError(reduction).apply(alike(x, target))[0]


def binary_cross_entropy(
    logits: Operand, target: Operand, *, reduction: Reduction = "mean"
) -> Variable:
    """Cross-entropy of `sigmoid(logits)` against targets from 0 to 1 of the same shape."""
    return BinaryCrossEntropy(reduction).apply(alike(logits, target))[0]


def accuracy(logits: Operand, labels: Operand, *, ignore_label: int | None = None) -> Variable:
    """The share of the labels that have the highest score."""
    return Accuracy(ignore_label).apply((logits, labels))[0]
