"""Losses, and accuracy."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from ._activations import log1p_exp, logistic
from ._arrays import Array, Arrays, Gradients
from ._context import ShapeError
from ._memory import ones, positions
from ._shaping import check_range
from ._tape import Operand, Operation, Variable, alike

Reduction: TypeAlias = Literal["mean", "sum", "none"]


class _Loss(Operation):
    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction

    def _factor(self, count: float, dtype: np.dtype[Any]) -> Any:
        """What the sum of the losses is multiplied by. The mean of nothing is 0."""
        if self.reduction not in ("mean", "sum", "none"):
            raise ShapeError(f'reduction must be "mean", "sum" or "none", not {self.reduction!r}')
        return dtype.type(1 / count if self.reduction == "mean" and count else 1)

    def _reduce(self, losses: Array) -> tuple[Array, Any]:
        factor = self._factor(losses.size, losses.dtype)
        return losses if self.reduction == "none" else np.add.reduce(losses, None) * factor, factor


def _check_labels(logits: Array, labels: Array) -> None:
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ShapeError(
            f"the scores have shape {logits.shape}, with the classes last, so the labels must "
            f"have shape {logits.shape[:-1]}, but have {labels.shape}"
        )


class CrossEntropy(_Loss):
    """The inputs are logits, labels and perhaps class weights."""

    _fresh = True

    def __init__(self, ignore_label: int | None, reduction: Reduction) -> None:
        self.ignore_label, self.reduction = ignore_label, reduction

    def forward(self, inputs: Arrays) -> Arrays:
        logits, labels = inputs[0], inputs[1]
        _check_labels(logits, labels)
        count, classes, dtype = labels.size, logits.shape[-1], logits.dtype
        z, flat = (
            (logits, labels) if labels.ndim == 1 else (logits.reshape(-1, classes), labels.ravel())
        )
        weights = None
        if self.ignore_label is not None:
            kept = flat != self.ignore_label
            flat, weights = flat * kept, kept.astype(dtype)
        # z is (classes, count). NumPy is slow on short runs, so the longer side is contiguous.
        order: Any = "C" if classes < count else "F"
        z = z.T.copy(order)
        try:
            at = np.ravel_multi_index((flat, positions(count)), z.shape, "raise", order)
        except (TypeError, ValueError):
            check_range("label", flat, classes, f"the scores have shape {logits.shape}")
            raise
        if len(inputs) == 3:
            chosen = _class_weights(inputs[2], logits).take(flat)
            weights = chosen if weights is None else weights * chosen
        z -= np.maximum.reduce(z)
        picked = z.ravel(order)[at]
        np.exp(z, z)
        totals = ones(classes, dtype).dot(z)
        losses = np.log(totals)
        losses -= picked
        if weights is None:
            shares, total = ones(count, dtype), float(count)
        else:
            losses[weights == 0] = 0  # an ignored row may hold -inf
            shares, total = weights, float(weights.sum())
        factor = self._factor(total, dtype)
        self.saved = z, order, totals, at, factor, weights
        if self.reduction == "none":
            return ((losses * shares).reshape(labels.shape),)
        return (losses.dot(shares) * factor,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (exps, order, totals, at, factor, weights), (g,) = self.saved, grad_outputs
        scale = g.ravel() if g.ndim else g[()] * factor
        if weights is not None:
            scale = scale * weights
        gz = np.multiply(exps, scale / totals, order=order)
        gz.ravel(order)[at] -= scale
        gx = gz.T if inputs[0].ndim == 2 else gz.T.reshape(inputs[0].shape)
        return (gx, None, None) if len(inputs) == 3 else (gx, None)


def _class_weights(weights: Array, logits: Array) -> Array:
    if weights.shape != logits.shape[-1:]:
        raise ShapeError(
            f"the class weights have shape {weights.shape}, but the scores have shape "
            f"{logits.shape} and need {logits.shape[-1:]}"
        )
    return weights.astype(logits.dtype)


def _check_targets(x: Array, target: Array) -> None:
    if x.dtype.kind != "f":
        raise ShapeError(f"the prediction must be floats, but is {x.dtype} {x.shape}")
    if x.shape != target.shape:
        raise ShapeError(
            f"the prediction has shape {x.shape}, but the target has shape {target.shape}; "
            "reshape one of them"
        )


class SquaredError(_Loss):
    def forward(self, inputs: Arrays) -> Arrays:
        _check_targets(*inputs)
        difference = inputs[0] - inputs[1]
        loss, factor = self._reduce(difference * difference)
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
            raise ShapeError(f"target {target[outside][0]} is out of range: it must be from 0 to 1")
        loss, self.saved = self._reduce(log1p_exp(x) - x * target)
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
    class_weights: Operand | None = None,
    ignore_label: int | None = None,
    reduction: Reduction = "mean",
) -> Variable:
    """Compute the softmax cross-entropy. Unlike in PyTorch, the classes are the last axis.

    Args:
        logits: The scores, shaped (..., classes).
        labels: The integer classes, shaped (...).
        class_weights: One weight for each class. The mean then divides by the sum of the labels'
            weights.
        ignore_label: A label whose examples do not count, such as padding.
        reduction: `"mean"` over the labels that count, `"sum"`, or `"none"` for one loss per label.

    Example:
        >>> round(cross_entropy([[0.0, 0.0]], [1]).item(), 3)
        0.693
    """
    inputs = (logits, labels) if class_weights is None else (logits, labels, class_weights)
    return CrossEntropy(ignore_label, reduction).apply(inputs)[0]


def squared_error(x: Operand, target: Operand, *, reduction: Reduction = "mean") -> Variable:
    """Compute `(x - target) ** 2`, by default its mean.

    Args:
        x: The prediction.
        target: The true values. They must have the shape of `x`, and are not broadcast.
        reduction: `"mean"`, `"sum"`, or `"none"` for one loss per element.

    Example:
        >>> squared_error([1.0, 2.0], [1.0, 4.0]).item()
        2.0
    """
    return SquaredError(reduction).apply(alike(x, target))[0]


def binary_cross_entropy(
    logits: Operand, target: Operand, *, reduction: Reduction = "mean"
) -> Variable:
    """Compute the cross-entropy between `sigmoid(logits)` and a target.

    Args:
        logits: The scores, before the sigmoid.
        target: Values from 0 to 1, of the same shape.
        reduction: `"mean"`, `"sum"`, or `"none"` for one loss per element.

    Example:
        >>> round(binary_cross_entropy([0.0], [1.0]).item(), 3)
        0.693
    """
    return BinaryCrossEntropy(reduction).apply(alike(logits, target))[0]


def accuracy(logits: Operand, labels: Operand, *, ignore_label: int | None = None) -> Variable:
    """Compute the fraction of the labels that have the highest score. It has no gradient.

    Args:
        logits: The scores, shaped (..., classes).
        labels: The integer classes, shaped (...).
        ignore_label: A label whose examples do not count, such as padding.

    Example:
        >>> accuracy([[2.0, 1.0], [2.0, 1.0]], [0, 1]).item()
        0.5
    """
    return Accuracy(ignore_label).apply((logits, labels))[0]
